import pytest

from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.indexed import IndexedDataset, IndexedWriter
from hyper_parallel.data.indexed.writer import smallest_dtype


def test_the_mask_format_is_pinned(tmp_path):
    with IndexedWriter(tmp_path / "a", "uint8") as writer:
        writer.add_document([1, 2, 3])
        writer.add_document([4, 5, 6, 7, 8, 9], mask=[1, 0, 0, 1, 0, 1])
    preamble = b"HPMASK\0\0" + b"".join(number.to_bytes(8, "little") for number in (1, 2, 9))
    assert (tmp_path / "a.mask").read_bytes() == preamble + bytes([0b01001111, 1]) + b"\xff\xff\xff\xff\2\0\0\0"
    assert writer.targets == 4


@pytest.mark.parametrize(
    ("dtype", "document", "options"),
    [
        ("uint16", [65536], {}),
        ("int8", [128], {}),
        ("int64", [-1], {}),
        ("float32", [2**24 + 1], {}),
        ("float64", [0.5], {}),
        ("int32", [[1]], {}),
        ("int32", ["a"], {}),
        ("int32", [1, 2], {"lengths": [1]}),
        ("int32", [1, 2], {"mask": [1]}),
        ("int32", [1, 2], {"lengths": [1, 1], "mask": [1, 1]}),
        ("int32", [1, 2], {"modes": [1, 1]}),
    ],
)
def test_what_cannot_be_stored_is_refused_and_leaves_nothing(tmp_path, dtype, document, options):
    with pytest.raises(DataError), IndexedWriter(tmp_path / "a", dtype) as writer:
        writer.add_document([1])
        writer.add_document(document, **options)
    assert not list(tmp_path.iterdir())


def test_a_dtype_outside_the_format_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="uint32"):
        IndexedWriter(tmp_path / "a", "uint32")


def test_rewriting_a_pair_removes_its_old_mask(tmp_path):
    for mask in ([0, 0], None):
        with IndexedWriter(tmp_path / "a", "uint16") as writer:
            writer.add_document([1, 2], mask=mask)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.bin", "a.idx"]


def test_widening_keeps_the_tokens_so_far(tmp_path):
    with IndexedWriter(tmp_path / "a", "uint8") as writer:
        for token in (255, 256, 3, 2**31):
            writer.widen(token)
            writer.add_document([token])
    assert IndexedDataset(tmp_path / "a").read_tokens(range(4), [0] * 4, [1] * 4).tokens.tolist() == [
        255,
        256,
        3,
        2**31,
    ]


def test_the_smallest_dtype_changes_at_each_limit():
    names = [smallest_dtype(largest).name for largest in (255, 256, 65535, 65536, 2**31 - 1, 2**31)]
    assert names == ["uint8", "uint16", "uint16", "int32", "int32", "int64"]
