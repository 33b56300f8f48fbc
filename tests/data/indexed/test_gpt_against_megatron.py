"""The installed megatron-core as the oracle. It is slow to import, so every comparison is in this file."""

from types import SimpleNamespace

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, EmptySplitError
from hyper_parallel.data.indexed import IndexedDataset, IndexedWriter
from hyper_parallel.data.indexed.gpt import build_gpt_dataset
from tests.data.indexed.corpora import EOD, write_corpus

pytestmark = pytest.mark.slow

SPLITS = ("train", "valid", "test")
FLAGS = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")


@pytest.fixture(scope="module")
def megatron():
    pytest.importorskip("megatron.core", reason="megatron-core is not installed")
    from megatron.core.datasets import blended_megatron_dataset_builder, gpt_dataset, indexed_dataset, utils

    def build(path, sizes, seq_len, seed=1234, split="1", eod=EOD, pad=None, surplus=0.005, **flags):
        def blend(items):
            return utils.get_blend_from_list([str(item) for item in items]) if items else None

        tokenizer = SimpleNamespace(eod=eod, vocab_size=None, unique_identifiers={"eod": eod})
        if pad is not None:
            tokenizer.pad = pad
        by_split = isinstance(path, dict)
        config = gpt_dataset.GPTDatasetConfig(
            random_seed=seed,
            sequence_length=seq_len,
            tokenizer=tokenizer,
            create_attention_mask=bool(flags),
            mid_level_dataset_surplus=surplus,
            **(dict.fromkeys(FLAGS, False) | flags),
            blend_per_split=[blend(path.get(name)) for name in SPLITS] if by_split else None,
            blend=None if by_split else blend(path),
            split=None if by_split else split,
        )
        builder = blended_megatron_dataset_builder.BlendedMegatronDatasetBuilder
        return builder(gpt_dataset.GPTDataset, sizes, lambda: True, config).build()

    return SimpleNamespace(build=build, files=indexed_dataset)


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    return [
        write_corpus(folder / "a", 120, seed=1),
        write_corpus(folder / "b", 70, seed=2, dtype=np.int32, first_id=100_000),
        write_corpus(folder / "c", 45, seed=3, first_id=20_000),
    ]


@pytest.fixture(scope="module")
def openwebtext(shared_data, tmp_path_factory):
    """Links, because Megatron writes its cache beside the data."""
    prefix = tmp_path_factory.mktemp("openwebtext") / "web"
    for ending in (".bin", ".idx"):
        prefix.with_suffix(ending).symlink_to(shared_data / f"megatron/meg-gpt2-openwebtext_text_document{ending}")
    return str(prefix)


def assert_same_samples(ours, theirs, most=300):
    assert len(ours) == len(theirs)
    indices = np.unique(np.linspace(0, len(ours) - 1, most).astype(np.int64))
    tokens = ours.read_tokens(indices, np.zeros_like(indices), np.full_like(indices, ours.seq_len)).tokens
    windows, expected = tokens.reshape(len(indices), -1), [theirs[index] for index in indices.tolist()]
    np.testing.assert_array_equal(windows[:, :-1], np.stack([sample["tokens"] for sample in expected]))
    np.testing.assert_array_equal(windows[:, 1:], np.stack([sample["labels"] for sample in expected]))


def assert_same_splits(megatron, cache_dir, path, sizes, seq_len, split=None, seed=1234):
    theirs = megatron.build(path, sizes, seq_len, seed, split or "1")
    assert len(theirs[0])
    for name, expected in zip(SPLITS, theirs, strict=True):
        settings = {"path": path, "split": split, "split_name": name, "num_samples": sizes, "seq_len": seq_len}
        if expected:
            assert_same_samples(build_gpt_dataset(**settings, seed=seed, cache_dir=cache_dir), expected)
        else:
            with pytest.raises(EmptySplitError):
                build_gpt_dataset(**settings, seed=seed, cache_dir=cache_dir)


@pytest.mark.parametrize("sizes", [[None] * 3, [100, 5, 1], [1400, 200, 30], [2550, 41, 3], [5500, 42, 2]])
def test_openwebtext_gives_megatrons_samples_in_every_split(megatron, openwebtext, cache_dir, sizes):
    assert_same_splits(megatron, cache_dir, [openwebtext], sizes, 1024, "969,30,1")


@hypothesis.settings(max_examples=15)
@given(seq_len=st.integers(2, 70), size=st.none() | st.integers(1, 1500), seed=st.integers(0, 2**32 - 1))
def test_any_length_seed_and_number_of_epochs_gives_megatrons_samples(
    megatron, corpora, cache_dir, seq_len, size, seed
):
    assert_same_splits(megatron, cache_dir, corpora[:1], [size, None, None], seq_len, seed=seed)


def test_each_size_around_the_ends_of_epochs_treats_the_last_one_as_megatron_does(megatron, cache_dir, tmp_path):
    with IndexedWriter(tmp_path / "even", np.uint16) as writer:
        writer.add_documents(np.arange(80), [8, 1, 7, 16, 3, 5, 40])
    for size in range(1, 33):
        assert_same_splits(megatron, cache_dir, [str(tmp_path / "even")], [size, None, None], 8)


@hypothesis.settings(max_examples=15)
@given(
    weights=st.lists(st.sampled_from([0.1, 0.3, 0.7, 1 / 3, 1, 2, 30, 0.013]), min_size=1, max_size=10),
    size=st.integers(1, 900),
)
def test_weighted_blends_give_megatrons_samples(megatron, corpora, cache_dir, weights, size):
    path = [item for number, weight in enumerate(weights) for item in (weight, corpora[number % 3])]
    settings = {"path": path, "num_samples": size, "seq_len": 16, "cache_dir": cache_dir}
    try:
        theirs = megatron.build(path, [size, 0, 0], 16)[0]
    except IndexError:
        assume(False)
    assert_same_samples(build_gpt_dataset(**settings), theirs, most=60)


def test_a_weighted_blend_is_split_as_megatron_splits_it(megatron, corpora, openwebtext, cache_dir):
    path = [0.3, corpora[1], "0.7", openwebtext]
    assert_same_splits(megatron, cache_dir, path, [2001, 77, 13], 64, "80,15,5")


@pytest.mark.parametrize("sizes", [[None] * 3, [50, 7, 3], [10**6] * 3])
def test_a_list_without_weights_is_blended_by_size(megatron, corpora, cache_dir, sizes):
    assert_same_splits(megatron, cache_dir, corpora, sizes, 8, "6,3,1")


def test_each_split_may_have_its_own_blend(megatron, corpora, cache_dir):
    a, b, c = corpora
    assert_same_splits(
        megatron, cache_dir, {"train": [2, a, 1, b], "valid": [1.0, c], "test": [b, c]}, [500, 90, 9], 16
    )


def test_a_blend_that_megatron_finds_too_small_is_refused_and_the_same_surplus_mends_it(megatron, cache_dir, tmp_path):
    with IndexedWriter(tmp_path / "few", np.uint16) as writer:
        writer.add_documents(np.arange(9), [4, 5])
    path = [item for weight in (90, 1, 1, 1, 1) for item in (weight, str(tmp_path / "few"))]
    settings = {"path": path, "num_samples": 10, "seq_len": 8, "cache_dir": cache_dir}
    with pytest.raises(IndexError):
        megatron.build(path, [10, 0, 0], 8)
    with pytest.raises(ConfigError, match=r"data\.blend_surplus"):
        build_gpt_dataset(**settings)
    theirs = megatron.build(path, [10, 0, 0], 8, surplus=0.5)[0]
    assert_same_samples(build_gpt_dataset(**settings, blend_surplus=0.5), theirs)


@pytest.mark.parametrize(
    ("bits", "pad"),
    [
        # Each flag is tried with and without a pad id, which needs only half of the combinations.
        pytest.param(bits, pad, marks=() if bool(pad) == (bits in (0, 3, 5, 6)) else pytest.mark.exhaustive)
        for bits in range(8)
        for pad in (None, 7)
    ],
)
def test_each_rank_gets_megatrons_micro_batches_under_every_flag(megatron, cache_dir, tmp_path, bits, pad):
    flags = {name: bool(bits >> bit & 1) for bit, name in enumerate(FLAGS)}
    # So few ids that ends of documents come in runs, and first and last in a row.
    with IndexedWriter(tmp_path / "runs", np.uint16) as writer:
        writer.add_documents(np.random.default_rng(0).choice([EOD, EOD, 5, 6, 7], 600), [20] * 30)
    theirs = megatron.build([tmp_path / "runs"], [60, None, None], 12, pad=pad, **flags)[0]
    # With every flag off, Megatron would go on masking the places where its first sample had a pad token.
    theirs.masks_and_position_ids_are_cacheable = False
    ranks, rows, batch_size, consumed = 3, 2, 12, 18
    cfg = hp.compose_config(
        [
            *("data=gpt", f"data.path={tmp_path}/runs", "data.num_samples=60", f"data.consumed_samples={consumed}"),
            *(f"data.{name}={value}" for name, value in flags.items()),
            *(f"data.eod_id={EOD}", f"data.masked_id={pad or 'null'}", "packing.seq_len=12", f"cache_dir={cache_dir}"),
            *(f"dataloader.global_batch_size={batch_size}", f"dataloader.micro_batch_size={rows}"),
        ]
    )
    samples = torch.utils.data.default_collate([theirs[index] for index in range(consumed, len(theirs))])
    steps = len(samples["tokens"]) // batch_size
    for rank in range(ranks):
        with hp.build_dataloader(cfg, dp_rank=rank, dp_size=ranks) as loader:
            batches = [(batch, *loader.get_batch(batch)) for batch in loader]
        assert len(batches) == steps * 2 > 0
        for number, (batch, model_inputs, loss_inputs) in enumerate(batches):
            # Megatron's `single` sampler cuts each run of ranks x rows samples into one micro-batch a rank.
            expected = {name: value[(number * ranks + rank) * rows :][:rows] for name, value in samples.items()}
            kept = expected["loss_mask"].bool()
            assert torch.equal(model_inputs["input_ids"], expected["tokens"])
            assert torch.equal(model_inputs["position_ids"], expected["position_ids"])
            assert torch.equal(loss_inputs["shift_labels"], expected["labels"].masked_fill(~kept, -100))
            assert batch["num_items_in_batch"] == samples["loss_mask"][number // 2 * batch_size :][:batch_size].sum()
            segments = torch.bucketize(torch.arange(rows * 12), batch["cu_seq_lens"], right=True).view(rows, 12)
            assert torch.equal((segments[:, :, None] == segments[:, None]).tril(), ~expected["attention_mask"][:, 0])
            assert batch["cu_seq_lens"].diff().min() > 0


DOCUMENTS = [([1, 2, 3, 4, 5], [2, 3], [0, 1]), ([6], [1], [2]), ([7, 8, 9, 10], [1, 1, 2], [1, 0, 1])]


@pytest.mark.parametrize("with_modes", [False, True])
@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_both_sides_write_the_same_files_and_read_each_others(megatron, cache_dir, tmp_path, dtype, with_modes):
    builder = megatron.files.IndexedDatasetBuilder(f"{tmp_path}/theirs.bin", dtype, multimodal=with_modes)
    with IndexedWriter(tmp_path / "ours", dtype) as writer:
        for tokens, lengths, modes in DOCUMENTS:
            builder.add_document(torch.tensor(tokens), lengths, modes if with_modes else None)
            writer.add_document(tokens, lengths=lengths, modes=modes if with_modes else None)
    builder.finalize(f"{tmp_path}/theirs.idx")
    for ending in (".bin", ".idx"):
        assert (tmp_path / f"ours{ending}").read_bytes() == (tmp_path / f"theirs{ending}").read_bytes()

    theirs = megatron.files.IndexedDataset(f"{tmp_path}/ours", multimodal=with_modes)
    ours = IndexedDataset(tmp_path / "theirs")
    assert [ours[number]["input_ids"].tolist() for number in range(3)] == [tokens for tokens, _, _ in DOCUMENTS]
    assert theirs.document_indices.tolist() == [0, 2, 3, 6]
    if with_modes:
        assert [theirs[number][1] for number in range(6)] == ours.index_files[0].modes.tolist() == [0, 1, 2, 1, 0, 1]
    # Megatron splits and shuffles sequences, not documents.
    assert_same_splits(megatron, cache_dir, [f"{tmp_path}/theirs"], [20, 9, None], 2, "1,1")
