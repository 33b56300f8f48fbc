import inspect
import json
import pickle
import shutil
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hyper_parallel as hp
from hyper_parallel.batching.gpt_batch import fill_rows
from hyper_parallel.data.errors import ConfigError, DataError, EmptySplitError, StateError
from hyper_parallel.data.indexed import IndexedDataset, IndexedWriter
from hyper_parallel.data.indexed import gpt_windows as gpt_windows
from hyper_parallel.data.indexed.demo import demo_indexed
from hyper_parallel.data.indexed.gpt import build_gpt_dataset
from hyper_parallel.data.indexed.gpt_windows import find_starts, interleave
from tests.data.indexed.corpora import EOD, write_corpus


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("gpt") / "a", 120)


@pytest.fixture
def build(corpus, tmp_path):
    return lambda **options: build_gpt_dataset(**{"path": corpus, "seq_len": 16, "cache_dir": tmp_path / "c"} | options)


@pytest.fixture
def loader(corpus, cache_dir):
    def make(*overrides, **ranks):
        common = ["data=gpt", f"data.path={corpus}", "packing.seq_len=16", "dataloader.global_batch_size=8"]
        return hp.build_dataloader(hp.compose_config([*common, f"cache_dir={cache_dir}", *overrides]), **ranks)

    return make


def windows(dataset):
    indices = np.arange(len(dataset))
    return dataset.read_tokens(indices, 0 * indices, 0 * indices + 16).tokens.reshape(-1, 17)


def rows(batches):
    return [row for batch in batches for row in batch["input_ids"].tolist()]


def test_the_order_is_pinned(build, corpus):
    assert windows(build(num_samples=500))[[0, 1, 2, -1], 0].tolist() == [762, 941, 1762, 1]
    blend = build(path=[1, corpus, 3, corpus], num_samples=500)
    assert windows(blend)[:4, 0].tolist() == [762, 1839, 941, 1762]
    assert blend.fingerprint() == "79b7cd728b13f88a2c4d1d50"


def test_one_epoch_holds_each_token_once_but_for_less_than_a_row(build, corpus):
    dataset, stored = build(), IndexedDataset(corpus).index_files[0].token_count
    tokens = windows(dataset)[:, :-1].ravel()
    assert 0 < stored - len(tokens) <= 16
    assert len(set(tokens[tokens != EOD])) == np.count_nonzero(tokens != EOD)
    assert [*dataset[3]["input_ids"], dataset[3]["next_token"]] == windows(dataset)[3].tolist()


def test_a_sample_names_the_documents_that_it_is_cut_from(build, corpus):
    dataset, documents = build(path=[1, corpus, 2, corpus], split=[1, 1], split_name="valid"), IndexedDataset(corpus)
    for index, window in enumerate(windows(dataset)[:40]):
        pieces = dataset.documents(index)
        assert dataset.origin(index) == pieces[0][0]
        cut = [documents[origin.record - 1]["input_ids"][start:stop] for origin, start, stop in pieces]
        assert np.concatenate(cut).tolist() == list(window)


def test_a_folder_of_pairs_reads_as_their_merged_file(build, tmp_path):
    for name in "ab":
        write_corpus(tmp_path / "parts" / name, 40, seed=ord(name))
    parts = IndexedDataset(tmp_path / "parts")
    with IndexedWriter(tmp_path / "merged", np.int32) as writer:
        for number in range(len(parts)):
            writer.add_document(parts[number]["input_ids"])
    for name in ("train", "valid", "test"):
        settings = {"split": [3, 4, 3], "split_name": name}
        merged = build(path=tmp_path / "merged", cache_dir=tmp_path / "other", **settings)
        np.testing.assert_array_equal(windows(build(path=tmp_path / "parts", **settings)), windows(merged))


def test_tables_are_built_once_for_the_same_data_wherever_it_is(build, corpus, tmp_path, monkeypatch):
    first = build(num_samples=300)
    for ending in (".bin", ".idx"):
        shutil.copy(corpus + ending, tmp_path / f"moved{ending}")
    monkeypatch.setattr(gpt_windows, "window_tables", None)
    moved = pickle.loads(pickle.dumps(build(path=tmp_path / "moved", num_samples=300, consumed_samples=9)))
    assert moved.fingerprint() == first.fingerprint()
    np.testing.assert_array_equal(windows(moved), windows(first))
    assert len(pickle.dumps(first)) < 3500


def test_tables_that_were_cut_short_are_built_again(build, tmp_path):
    build()
    (path,) = tmp_path.rglob("order.npy")
    whole = path.read_bytes()
    path.write_bytes(whole[:-8])
    build()
    assert path.read_bytes() == whole


def test_damaged_tables_are_an_error_that_names_their_folder(build, tmp_path):
    build()
    (path,) = tmp_path.rglob("order.npy")
    np.save(path, np.load(path)[::-1])
    with pytest.raises(DataError, match=f"{path.parent}.*Delete"):
        windows(build())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": [0.3, "a", 0.7]}, "a weight before each"),
        ({"path": ["a", 0.3]}, "a weight before each"),
        ({"path": []}, "a weight before each"),
        ({"path": [0, "a", 1, "b"]}, "above 0"),
        ({"path": ["nan", "a"]}, "above 0"),
        ({"num_samples": 1.5}, "data.num_samples"),
        ({"num_samples": [1, 2, 3, 4]}, "up to three"),
        ({"num_samples": 10**12}, "limit"),
        ({"num_samples": 10**10, "seq_len": 4096}, "not tokens"),
        ({"consumed_samples": 10**6}, "--train-samples"),
        ({"eod_mask_loss": True}, f"needs data.eod_id.*all end in {EOD}"),
        ({"eod_mask_loss": "yes"}, "bool"),
        ({"eod_id": 3, "masked_id": 3}, "masked_id"),
        ({"seed": 2**32}, "seed"),
        ({"blend_surplus": -1}, "blend_surplus"),
    ],
)
def test_a_bad_option_is_refused_by_name(build, options, message):
    with pytest.raises(ConfigError, match=message):
        build(**options)


def test_a_split_too_small_for_a_sample_is_empty(build):
    for options in ({"split_name": "valid"}, {"seq_len": 10**5}, {"split": [1, 1], "split_name": "test"}):
        with pytest.raises(EmptySplitError):
            build(**options)


def test_data_with_loss_masks_is_refused(build, tmp_path):
    with IndexedWriter(tmp_path / "chat", np.uint16) as writer:
        writer.add_document(np.arange(40), mask=np.arange(40) > 9)
    with pytest.raises(ConfigError, match="loss masks"):
        build(path=tmp_path / "chat")


@pytest.mark.slow
def test_corpora_of_different_vocabularies_are_not_blended(build, cache_dir, tmp_path):
    demo = demo_indexed(cache_dir)
    manifest = shutil.copytree(demo, tmp_path / "other") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"vocab_fingerprint": "another"}))
    with pytest.raises(ConfigError, match="different vocabularies"):
        build(path=[demo, tmp_path / "other"], seq_len=512)


@pytest.mark.slow
def test_the_yaml_repeats_the_builders_defaults_and_runs_on_demo_data(cache_dir):
    cfg = hp.compose_config(["data=gpt"])
    defaults = {name: each.default for name, each in inspect.signature(build_gpt_dataset).parameters.items()}
    shared = {"split_name", "seq_len", "seed", "storage", "cache_dir", "fields"}
    assert {name: cfg.data[name] for name in defaults.keys() - shared}.items() <= defaults.items()
    by_split = hp.compose_config(["data=gpt", "+data.path={train:[0.3,a,0.7,b],valid:c}"]).data.path
    assert by_split == {"train": [0.3, "a", 0.7, "b"], "valid": "c"}
    with hp.build_dataloader(
        hp.compose_config(["data=gpt", "data.eod_mask_loss=true", f"cache_dir={cache_dir}"])
    ) as it:
        assert next(iter(it))["input_ids"].shape == (1, 512)
        assert it.source.eod_id is not None and it.source.vocab_size is not None


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sampler=cyclic", "sampler=single"),
        ("packing.balance=step", "balance=none"),
        ("packing.balance=window", "balance=none"),
        ("dataloader.pack_fn._target_=hyper_parallel.distributed_data.data_constructor.default_pack_fn", "pack_fn"),
        ("dataloader.constructor._target_=hyper_parallel.batching.token_constructor.build_constructor", "GPTConstr"),
        ("data.type=indexed", "data"),
    ],
)
def test_a_setting_that_would_change_megatrons_batches_is_refused(loader, override, message):
    with pytest.raises(ConfigError, match=message):
        loader(override)


def test_megatrons_samples_cannot_be_a_source_of_a_blend(corpus, cache_dir):
    source = f"+data.sources.a={{type:gpt,path:'{corpus}',weight:1}}"
    with pytest.raises(ConfigError, match="gpt"):
        next(iter(hp.build_dataloader(hp.compose_config(["data=blend", source, f"cache_dir={cache_dir}"]))))


@pytest.mark.parametrize(
    "overrides",
    [["packing=tight", "packing.window=7"], ["packing=concat"], ["dataloader.num_workers=2"], ["packing=greedy"]],
)
def test_other_settings_leave_the_batches_as_they_are(loader, build, overrides):
    expected = windows(build())[:, :-1].tolist()
    with loader(*overrides) as it:
        assert rows(it) == expected[: len(expected) // 8 * 8]


def test_a_run_that_took_over_from_megatron_resumes_on_other_ranks_without_consumed_samples(loader, build):
    expected = windows(build(num_samples=400))[:, :-1].tolist()
    with loader("data.num_samples=400", "data.consumed_samples=43") as first:
        assert rows(islice(first, 16)) == expected[43:59]
        state = json.loads(json.dumps(first.state_dict()))
    with loader("data.num_samples=400", dp_rank=1, dp_size=4) as second:
        second.load_state_dict(state)
        assert rows(islice(second, 4)) == expected[60:75:4]
    with pytest.raises(StateError):
        loader("data.num_samples=900").load_state_dict(state)


def test_evaluation_keeps_every_sample_and_fills_its_last_step_with_empty_rows(loader, build):
    with loader("data.split=[4,1]", "data.consumed_samples=8", "dataloader.micro_batch_size=2", split="valid") as it:
        batches = [(batch, *it.get_batch(batch)) for batch in it]
    expected = windows(build(split=[4, 1], split_name="valid"))
    targets = torch.cat([loss["shift_labels"] for _, _, loss in batches])
    assert len(expected) % 8 and targets[: len(expected)].tolist() == expected[:, 1:].tolist()
    assert (targets[len(expected) :] == -100).all() and all(inputs["input_ids"].min() >= 0 for _, inputs, _ in batches)
    assert sum(int(batch["num_items_in_batch"]) for batch, _, _ in batches[::4]) == 16 * len(expected)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(("positions", "mask"), [(False, False), (False, True), (True, False), (True, True)])
def test_a_stock_model_attends_across_documents_exactly_where_megatrons_would(loader, attention, positions, mask):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 4096, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.5, attn_implementation=attention)
    model = LlamaForCausalLM(config).eval()
    flags = [f"data.reset_position_ids={positions}", f"data.reset_attention_mask={mask}", f"data.eod_id={EOD}"]
    with loader(*flags, "dataloader.micro_batch_size=8") as it:
        inputs, _ = it.get_batch(next(iter(it)))
    ends = inputs["input_ids"] == EOD
    documents = (ends.cumsum(1) - ends.long()) * mask
    assert ends[:, :-1].any()
    allowed = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
    expected = model(**inputs | {"attention_mask": torch.where(allowed, 0.0, -torch.inf)}).logits
    torch.testing.assert_close(model(**inputs).logits, expected, atol=1e-4, rtol=1e-4)


@given(st.lists(st.integers(0, 12), min_size=1).filter(sum), st.integers(1, 7))
def test_find_starts_equals_its_plain_twin(lengths, seq_len):
    expected = [[position, offset] for position, length in enumerate(lengths) for offset in range(length)][::seq_len]
    starts = np.empty((len(expected), 2), np.int32)
    find_starts(np.repeat(np.array(lengths, np.int32), 2)[::2], seq_len, starts)
    assert starts.tolist() == expected


@given(st.lists(st.integers(1, 20), min_size=1, max_size=5))
def test_interleave_equals_its_plain_twin(limits):
    shares, taken, expected = np.array(limits) / sum(limits), [0] * len(limits), []
    for position in range(sum(limits)):
        unspent = [source for source, limit in enumerate(limits) if taken[source] < limit]
        source = max(unspent, key=lambda source: shares[source] * max(position, 1) - taken[source])
        expected.append((source, taken[source]))
        taken[source] += 1
    sources, samples = np.empty(len(expected), np.int16), np.empty(len(expected), np.int32)
    interleave(shares, np.array(limits), sources, samples)
    assert list(zip(sources, samples, strict=True)) == expected


@given(
    st.lists(st.none() | st.lists(st.integers(0, 3), min_size=6, max_size=6), min_size=1, max_size=4),
    st.tuples(st.just(9), *[st.sampled_from([-1, each]) for each in (3, EOD, EOD)]),
)
def test_fill_rows_equals_its_plain_twin(given_rows, special):
    _, masked_id, position_eod, segment_eod = special
    expected, edges = [], [0]
    for number, window in enumerate(given_rows):
        ids = [9] * 5 if window is None else window[:5]
        targets = [-100 if window is None or window[at] == masked_id else window[at] for at in range(1, 6)]
        starts = [
            max(start for start in range(at + 1) if not start or ids[start - 1] == position_eod) for at in range(5)
        ]
        positions = [at - start for at, start in enumerate(starts)]
        inputs = [0 if token == masked_id else token for token in ids]
        expected.append([inputs, [-100, *targets[:4]], positions, 0 if window is None else 5, targets[4]])
        edges += [5 * number + at + 1 for at in range(5) if at == 4 or ids[at] == segment_eod]
    tokens = np.array([0] + [token for window in given_rows for token in window or ()], np.uint16)
    row_starts = np.cumsum([0, *(window is not None for window in given_rows)])
    fields, by_row = np.empty((3, len(given_rows), 5), np.int64), np.empty((2, len(given_rows)), np.int64)
    mask = tokens != masked_id if masked_id >= 0 else np.empty(0, bool)
    found = fill_rows(tokens, mask, 1 + 6 * np.arange(row_starts[-1] + 1), row_starts, special, fields, by_row)
    assert found.tolist() == edges
    assert [list(row) for row in zip(*fields.tolist(), *by_row.tolist(), strict=True)] == expected
