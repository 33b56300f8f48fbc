"""Raw records in folders that Mosaic's writer wrote, and what their index.json vouches for."""

import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from hyper_parallel.data.errors import ConfigError, DataError, UserError
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.listing import find_files
from hyper_parallel.data.online.record_index import IndexedRecords
from hyper_parallel.data.storage import Storage
from tests.data.mds.records import CODECS, PIXELS, TEXTS, VALUES
from tests.data.online.reading import check_resumes, read, save

FOLDERS = Path(__file__).parent / "folders"


def copy_of(name, target):
    return Path(shutil.copytree(FOLDERS / name, target))


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index["shards"])
    (folder / "index.json").write_text(json.dumps(index))


def unpack(shard):
    import pyarrow as pa

    shard.with_suffix("").write_bytes(pa.input_stream(shard, "zstd").read())


def listed(path, root):
    return [str(Path(file.path).relative_to(root)) for file in find_files(str(path), Storage())]


@pytest.mark.parametrize("name", ["text", *(f"text_{codec}" for codec in CODECS)])
def test_plain_and_compressed_shards_give_the_records_that_were_written(tmp_path, name):
    assert read(FOLDERS / name) == read(FOLDERS / name, block_bytes=100) == TEXTS
    check_resumes(files := pickle.loads(pickle.dumps(RecordFiles(FOLDERS / name, block_bytes=300, columns=["text"]))))
    records = IndexedRecords(files, str(tmp_path))
    assert records[5]["text"] == TEXTS[5]["text"] and "score" not in records[5]
    assert records.where(5) == f"sample 6 of {files.files[0].path}"


def test_every_encoding_gives_its_value():
    image = pytest.importorskip("PIL.Image")
    (record,) = read(FOLDERS / "values")
    for name, value in VALUES.items():
        assert record.pop(name) == (value.tolist() if isinstance(value, np.ndarray) else value)
    images = [record.pop("pil"), record.pop("png"), *record.pop("list[pil]"), *record.pop("list[png]")]
    assert [np.array_equal(image.open(io.BytesIO(each)), PIXELS) for each in images] == [True] * 5
    assert image.open(io.BytesIO(record.pop("jpeg"))).size == (6, 8)
    assert record == {"str_decimal": "1.10", "list[jpeg]": [], "jpeg_array": [b"ab", b"c"]}


def test_a_pickled_column_is_refused_by_name_whatever_the_index_says(tmp_path):
    with pytest.raises(DataError, match=r"column 'extra' of .*pickled is pickled"):
        read(FOLDERS / "pickled", columns=["text"])
    edit_index(folder := copy_of("pickled", tmp_path / "a"), lambda s: s[0].update(column_encodings=["bytes", "str"]))
    with pytest.raises(DataError, match=r"column 'extra' of .*\.mds is pickled"):
        read(folder)


def test_a_bad_or_large_sample_keeps_the_others_in_their_places(tmp_path):
    shard = copy_of("text", tmp_path / "a") / "shard.00000.mds"
    shard.write_bytes(shard.read_bytes().replace(b"Note 1:", b"Note \xff:"))
    records = read(tmp_path / "a")
    assert records[1].startswith("sample 2: of its column 'text', it is not UTF-8") and records[2:] == TEXTS[2:]
    for name in ("text", "text_gz"):
        records = read(FOLDERS / name, max_record_bytes=85)
        assert records[4].startswith("sample 5: it is over data.max_record_bytes") and records[5] == TEXTS[5]


@pytest.mark.parametrize("name", ["text", "text_zstd", "text_gz", "text_bz2", "text_br", "text_snappy", "values"])
def test_a_damaged_byte_is_never_a_crash(tmp_path, name):
    shard = min(copy_of(name, tmp_path / "a").glob("shard.*"))
    if name == "values":
        unpack(shard)
        shard = shard.with_suffix("")
    content, refused = shard.read_bytes(), 0
    for at in range(0, len(content), len(content) // 23):
        shard.write_bytes(content[:at] + bytes([content[at] ^ 0xF1]) + content[at + 1 :])
        try:
            refused += any(isinstance(record, str) for record in read(shard))
        except UserError:
            refused += 1
    assert refused > 5


@pytest.mark.parametrize("entry", ["", "index.json", "*", "*.mds", "**/*.mds"])
def test_a_missing_cut_or_extra_shard_is_noticed_however_the_folder_is_named(tmp_path, entry):
    folder = copy_of("text", tmp_path / "a")
    assert read(folder / entry) == TEXTS
    (folder / "shard.00001.mds").rename(folder / "shard.00007.mds")
    faults = []
    assert len(find_files(str(folder / entry), Storage(), faults.append)) == 2
    assert "shard.00001.mds is missing" in str(faults[0]) and "shard.00007.mds is not listed" in str(faults[1])
    save(folder, "shard.00001.mds", (folder / "shard.00007.mds").read_bytes()[:-1])
    with pytest.raises(DataError, match=r"shard.00001.mds has 778 bytes, and .*index.json promises 779"):
        read(folder / entry)


def test_a_folder_that_lost_its_index_or_all_its_shards_is_refused(tmp_path):
    (copy_of("text", tmp_path / "a") / "index.json").unlink()
    with pytest.raises(DataError, match=r"not listed in the index.json of its dataset, or there is none"):
        read(tmp_path / "a")
    for name in ("text", "merged"):
        with pytest.raises(DataError, match=r"shard.00000.mds\S* is missing"):
            read(save(tmp_path, f"{name}/index.json", (FOLDERS / name / "index.json").read_bytes()).parent)
    with pytest.raises(DataError, match="lists no shard"):
        read(save(tmp_path, "b/index.json", '{"shards": [], "version": 2}').parent)
    assert read(save(tmp_path, "c/index.json", '{"text": "shards"}').parent) == [{"text": "shards"}]


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda shards: shards.append(shards[0]), "lists shard.00000.mds twice"),
        (lambda shards: shards[0]["raw_data"].update(basename="../a.mds"), "not an .mds file in its folder"),
        (lambda shards: shards[0].update(format="csv"), "in the format 'csv'"),
        (lambda shards: shards[0].pop("raw_data"), "not a whole index"),
    ],
)
def test_an_index_that_cannot_be_followed_is_refused(tmp_path, change, message):
    edit_index(copy_of("text", tmp_path / "a"), change)
    with pytest.raises(DataError, match=message):
        read(tmp_path / "a")


def test_each_shard_is_read_once_in_the_order_of_the_outermost_index(tmp_path):
    folder = copy_of("merged", tmp_path / "corpus [1]")
    edit_index(folder, list.reverse)
    unpack(folder / "0/shard.00000.mds.zstd")
    save(folder, "stats.json", '{"text": "no record"}')
    both = ["1/shard.00000.mds.zstd", "0/shard.00000.mds"]
    assert listed(folder, folder) == listed(folder / "index.json", folder) == both
    (folder / "0/shard.00000.mds.zstd").unlink()
    (folder / "0/index.json").unlink()
    assert listed(folder, folder) == both
    assert listed(folder / "0", folder) == both[1:] and listed(folder / both[0], folder) == both[:1]


def test_a_glob_of_plain_shards_takes_those_that_are_still_compressed(tmp_path):
    unpack(copy_of("merged", tmp_path / "a") / "0/shard.00000.mds.zstd")
    assert listed(tmp_path / "a/*/*.mds", tmp_path / "a") == ["0/shard.00000.mds", "1/shard.00000.mds.zstd"]


def test_a_folder_of_splits_trains_on_train_and_other_files_are_read_beside_it(tmp_path):
    copy_of("text", tmp_path / "train")
    copy_of("text_gz", tmp_path / "val")
    save(tmp_path, "more.jsonl", '{"text": "more"}')
    assert read(tmp_path) == [*TEXTS, {"text": "more"}]


def test_the_small_copy_of_a_train_split_is_not_read_beside_it(tmp_path):
    copy_of("text", tmp_path / "train_small")
    assert read(tmp_path) == TEXTS
    copy_of("text", tmp_path / "train")
    with pytest.raises(DataError, match="train_small, which llm-foundry fills"):
        read(tmp_path)


def test_token_ids_are_not_taken_for_text():
    with pytest.raises(ConfigError, match="Read it with data=indexed"):
        read(FOLDERS / "tokens_bytes", columns=["text", "input_ids"])
