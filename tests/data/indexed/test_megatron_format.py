import numpy as np
import pytest
import torch

from hyper_parallel.data.constants import INDEX_DTYPE_CODES
from hyper_parallel.data.indexed import IndexedDataset, IndexedWriter
from tests.word_records import Words, prepare, write_records

DOCUMENTS = [([1, 2, 3], [2, 1], [0, 1]), ([], [], []), ([4], [0, 1], [1, 1]), ([5, 127], [2], [0])]


@pytest.fixture(scope="module")
def megatron():
    return pytest.importorskip("megatron.core.datasets.indexed_dataset")


@pytest.mark.parametrize(
    ("dtype", "has_modes"), [*((dtype, False) for dtype in INDEX_DTYPE_CODES.values()), ("uint16", True)]
)
def test_both_writers_give_the_same_bytes_and_each_reader_opens_the_others(megatron, tmp_path, dtype, has_modes):
    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), getattr(np, dtype), has_modes)
    with IndexedWriter(tmp_path / "ours", dtype) as writer:
        for tokens, lengths, modes in DOCUMENTS:
            builder.add_document(torch.tensor(tokens, dtype=torch.int64).numpy(), lengths, modes)
            writer.add_document(tokens, lengths, modes=modes if has_modes else None)
    builder.finalize(str(tmp_path / "theirs.idx"))

    for ending in ("bin", "idx"):
        assert (tmp_path / f"ours.{ending}").read_bytes() == (tmp_path / f"theirs.{ending}").read_bytes()
    ours = IndexedDataset(tmp_path / "theirs")
    assert [ours[index]["input_ids"].tolist() for index in range(4)] == [tokens for tokens, _, _ in DOCUMENTS]
    theirs = megatron.IndexedDataset(str(tmp_path / "ours"), multimodal=has_modes)
    assert (theirs[4][0] if has_modes else theirs[4]).tolist() == [5, 127]


def test_megatron_reads_every_prepared_shard_even_one_of_dropped_records(megatron, tmp_path):
    texts = ["1 2 3", "", "4 -5 6"]
    manifest = prepare(
        write_records(tmp_path / "a.jsonl", texts), tmp_path / "out", Words(), shard_bytes=1, block_bytes=100
    )
    shards = [megatron.IndexedDataset(str(tmp_path / "out" / shard.name)) for shard in manifest.shards]
    assert [shard[0].tolist() for shard in shards] == [[1, 2, 3], [], [4, 5, 6]]
