"""Pairs, turns and fields through a loader: from the cache, as they are read, and from a stream."""

import pickle
from itertools import islice

import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.data.errors import DataError, RecordError
from hyper_parallel.data.prepare.sample_store import CachedSamples
from hyper_parallel.data.registry import build_dataset
from tests.data.text.corpora import write_lines
from tests.data.text.tokenizers_offline import byte_tokenizer
from tests.group_records import KINDS, group_records
from tests.tasks.configs import compose

TOKENIZER = byte_tokenizer()
FIELDS = {"number": "sample"}


def loader(folder, kind, *overrides, route="cached", **ranks):
    path = folder / "a.jsonl"
    if not path.exists():
        write_lines(path, group_records(kind))
    name, *options = KINDS[kind]
    options += {"cached": [], "uncached": ["data.cache=false"], "stream": [f"data.kind={name}"]}[route]
    options += [f"data={'stream' if route == 'stream' else name}", f"data.path={path}", f"cache_dir={folder}/cache"]
    options += ["data.model_assets.chat_template=chatml", "+fields.number=sample", "dataloader.provenance=true"]
    options += ["packing.seq_len=256", "packing.oversized=cut", "packing.window=16"]
    options += ["dataloader.global_batch_size=2", *overrides]
    return hp.build_dataloader(compose(options), tokenizer=TOKENIZER, **ranks)


def plain(batch):
    return {name: value.tolist() for name, value in batch.items()}


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_cache_gives_the_batches_of_reading_and_each_record_once(tmp_path, kind, share):
    runs = []
    for route in ("cached", "uncached"):
        with loader(tmp_path, kind, f"packing.share_prefixes={share}", route=route) as own:
            assert isinstance(own.source, CachedSamples) == (route == "cached")
            runs.append([(batch, own.origins(batch), own.get_batch(batch)[1]) for batch in own])
            assert own.stats.truncated_samples
    assert [(plain(batch), origins) for batch, origins, _ in runs[0]] == [
        (plain(batch), origins) for batch, origins, _ in runs[1]
    ]
    numbers = []
    for _, origins, loss_inputs in runs[0]:
        assert loss_inputs["number"].tolist() == [origins[at].record for at in loss_inputs["target_sample"].tolist()]
        numbers += torch.unique(loss_inputs["number"]).tolist()
    assert sorted(numbers) == list(range(1, 25))


@pytest.mark.parametrize("route", ["cached", "uncached", "stream"])
@pytest.mark.parametrize("kind", ["pairs", "turns"])
def test_a_step_is_the_same_on_two_ranks_and_after_a_resume(tmp_path, kind, route):
    def open_loader(**ranks):
        return loader(tmp_path, kind, "packing.share_prefixes=true", route=route, **ranks)

    def rows(batches):
        return sorted(str([batch[name].tolist() for name in ("input_ids", "target_ids")]) for batch in batches)

    with open_loader() as whole:
        steps = list(map(rows, whole.steps()))
    with open_loader() as stopped:
        list(map(list, islice(stopped.steps(), 1)))
        state = stopped.state_dict()
    rest = []
    for rank in range(2):
        with open_loader(dp_rank=rank, dp_size=2) as resumed:
            resumed.load_state_dict(state)
            rest.append(list(map(list, resumed.steps())))
    assert len(steps) > 2 and [rows([*first, *second]) for first, second in zip(*rest, strict=True)] == steps[1:]


def open_pairs(folder, **options):
    shared = {"tokenizer": TOKENIZER, "chat_template": "chatml", "cache_dir": str(folder / "cache"), "fields": FIELDS}
    return build_dataset("preference", path=str(folder / "*.jsonl"), **shared, **options)


def test_an_entry_is_built_once_and_has_splits_origins_and_shards(tmp_path, logged):
    records = group_records("pairs")
    first, second = write_lines(tmp_path / "a.jsonl", records[:20]), write_lines(tmp_path / "b.jsonl", records[20:])
    whole, valid = (
        open_pairs(tmp_path),
        pickle.loads(pickle.dumps(open_pairs(tmp_path, split=[3, 1], split_name="valid"))),
    )
    assert sum("Tokenising" in line for line in logged) == 1
    assert [valid[at]["number"] for at in range(len(valid))] == [16, 17, 18, 19, 20, 24]
    assert [valid.origin(at)[:2] for at in (4, 5)] == [(str(first), 20), (str(second), 4)]
    assert whole.shards()[:2] == ([str(first), str(second)], [20, 4]) and valid.shards().sizes == [5, 1]
    shards = whole.shards().identify()
    first.unlink()
    assert open_pairs(tmp_path).shards().identify() == shards[1:]


def test_skipped_records_stay_counted_and_a_stricter_run_refuses_the_entry(tmp_path):
    write_lines(tmp_path / "a.jsonl", [*group_records("pairs")[:2], {"prompt": "q"}])
    assert open_pairs(tmp_path, on_error="skip").skipped_records == 1
    with pytest.raises(RecordError, match=r"line 3 of .*on_error=skip"):
        open_pairs(tmp_path)


@pytest.mark.parametrize("name", ["samples.bin", "columns.npy", "summary.json"])
def test_an_entry_that_is_cut_short_is_built_again(tmp_path, name):
    write_lines(tmp_path / "a.jsonl", group_records("pairs")[:2])
    path = open_pairs(tmp_path).store.folder / name
    path.write_bytes(path.read_bytes()[:-20])
    assert open_pairs(tmp_path)[1]["number"] == 2


def test_an_entry_that_cannot_be_read_is_named(tmp_path):
    write_lines(tmp_path / "a.jsonl", group_records("pairs")[:2])
    path = open_pairs(tmp_path).store.folder / "columns.npy"
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(DataError, match=r"is damaged .* Delete it"):
        open_pairs(tmp_path)


def test_pairs_in_memory_are_cached_by_their_content(tmp_path):
    cfg = hp.compose_config(["data=preference", "data.model_assets.chat_template=chatml", f"cache_dir={tmp_path}"])
    with hp.build_dataloader(cfg, dataset=group_records("pairs"), tokenizer=TOKENIZER) as own:
        assert isinstance(own.source, CachedSamples) and sum(len(batch["pairs"]) for batch in own) == 24


def weigh(sample):
    return {"input_ids": sample["input_ids"], "weights": sample["input_ids"] / 2}


def test_a_transform_can_give_fields_to_data_that_has_none():
    transform = f"+data.data_transform._target_={__name__}.weigh"
    cfg = hp.compose_config(["data=dummy", "data.num_samples=9", transform, "+fields.weights=token"])
    with hp.build_dataloader(cfg) as own:
        loss_inputs = own.get_batch(next(iter(own)))[1]
    targets = loss_inputs["shift_labels"]
    assert (2 * loss_inputs["weights"]).tolist() == targets[targets != -100].tolist() != []
