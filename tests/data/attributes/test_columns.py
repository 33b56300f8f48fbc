"""Attribute files, as taggers write them, are matched to their shards or refused."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hyper_parallel.data.attributes import with_attributes
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.storage import Storage
from tests.data.attributes.corpora import SHARDS, copies, dataset, quality, record, write_corpus, write_pair, write_rows
from tests.word_records import Words, prepare

pytest.importorskip("duckdb")

GOOD = [n for n in range(100) if quality(n) > 0.5]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


def chosen(path, attributes, where, storage=None, **options):
    storage = storage or Storage(cache_dir=f"{path}.cache")
    data = IndexedDataset(str(path), storage=storage, **options)
    return list(copies(with_attributes(data, storage=storage, attributes=attributes), where))


def write_scores(folder, names, shards=SHARDS, make=lambda n: {"quality": quality(n)}):
    for name, numbers in zip(names, shards, strict=True):
        write_rows(folder / name, list(map(make, numbers)))
    return folder


@pytest.mark.parametrize(
    ("names", "shards"),
    [
        (["s0.jsonl.gz", "s1.attributes.jsonl", "s2.parquet", "s3.parquet"], [*SHARDS, range(5)]),
        (["a.jsonl", "b.jsonl", "c.jsonl"], SHARDS),
        (["all.parquet"], [range(100)]),
        (["a.parquet", "b.jsonl"], [range(35), range(35, 100)]),
    ],
    ids=["by name", "in order", "one for all", "cut elsewhere"],
)
def test_files_are_matched_to_shards(folder, tmp_path, names, shards):
    assert chosen(folder / "pairs", write_scores(tmp_path, names, shards), "quality > 0.5") == GOOD


@pytest.mark.exhaustive
def test_files_are_copied_by_several_processes(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("hyper_parallel.data.attributes.tables._BYTES_WORTH_WORKERS", 0)
    write_scores(tmp_path, ["s0.jsonl", "s1.jsonl", "s2.jsonl"])
    assert chosen(folder / "pairs", tmp_path, "quality > 0.5") == GOOD


def test_names_win_over_order_and_folders_tell_equal_names_apart(tmp_path):
    for name, numbers in (("2024/0_text_document", range(10)), ("2023/0_text_document", range(10, 20))):
        write_pair(tmp_path / "pairs" / name, numbers)
    write_scores(tmp_path / "scores", ["2024/0.jsonl", "2023/0.jsonl", "2022/0.jsonl"], np.arange(30).reshape(3, 10))
    assert sorted(chosen(tmp_path / "pairs", tmp_path / "scores", "quality > 0.5")) == [n for n in GOOD if n < 20]


@pytest.mark.parametrize(
    ("names", "shards", "message"),
    [
        (["s0.jsonl", "s1.jsonl", "s2.jsonl"], [range(30), range(12), range(58)], r"s1.bin has 11 .*s1.jsonl have 12"),
        (
            ["a.parquet", "b.parquet", "c.parquet"],
            [range(30), range(11), range(58)],
            r"s2.bin has 59 .*c.parquet have 58",
        ),
        (["s0.jsonl", "s2.jsonl"], SHARDS[::2], r"no file for .*s1"),
        (["s1.jsonl", "s2.jsonl", "s3.jsonl"], SHARDS, r"no file for .*s0"),
        (["all.parquet"], [range(40)], r"has 40 rows .* 100 documents .* at .*s1"),
        ([], [], "matches no Parquet"),
    ],
)
def test_a_wrong_count_is_refused_by_the_shards_name(folder, tmp_path, names, shards, message):
    with pytest.raises(DataError, match=message):
        chosen(folder / "pairs", write_scores(tmp_path, names, shards), "quality > 0.5")


@pytest.mark.parametrize("shards", [np.arange(30).reshape(3, 10), [range(10), range(10, 30)]])
def test_files_whose_numbers_sort_otherwise_than_the_shards_must_be_listed(tmp_path, shards):
    for at, numbers in enumerate(np.arange(30).reshape(3, 10).tolist()):
        write_pair(tmp_path / "pairs" / f"tokens_{9 + at:02}", numbers)
    names = [f"scores/{9 + at}.parquet" for at in range(len(shards))]
    write_scores(tmp_path, names, shards)
    with pytest.raises(DataError, match="10 comes before 9"):
        chosen(tmp_path / "pairs", tmp_path / "scores", "quality > 0.5")
    listed = [tmp_path / name for name in names]
    assert chosen(tmp_path / "pairs", listed, "quality > 0.5") == [n for n in GOOD if n < 30]


def test_documents_that_dolma_shuffled_find_their_attributes_by_source_and_line(tmp_path):
    def tagged(n):
        return {"id": f"d,{n}", "attributes": {"hq": [[0, 9, quality(n)]] * (n > 40), "site": "abc"[n % 3]}}

    origins = {n: f"s3://x/documents/s{at}.json.gz,{n - own[0] + 1}" for at, own in enumerate(SHARDS) for n in own}
    (tmp_path / "tokens").mkdir()
    for part, numbers in enumerate(np.random.default_rng(0).permutation(100).reshape(2, 50)):
        (numbers + 1).repeat(2).astype(np.uint32).tofile(tmp_path / "tokens" / f"part-{part}-00000.npy")
        rows = "".join(f'{2 * at},{2 * at + 2},"d,{n}",{origins[n]}\n' for at, n in enumerate(numbers.tolist()))
        (tmp_path / "tokens" / f"part-{part}-00000.csv.gz").write_bytes(gzip.compress(rows.encode()))
    names, where = ["s0.json.gz", "s1.json.gz", "s2.json.gz"], "hq[1][3] > 0.5 and site != 'a'"
    found = chosen(tmp_path / "tokens", write_scores(tmp_path / "tags", names, make=tagged), where)
    assert sorted(found) == [n for n in GOOD if n > 40 and n % 3]
    with pytest.raises(DataError, match=r"s1.json.gz does not have it in that row"):
        shards = [SHARDS[0], SHARDS[1][::-1], SHARDS[2]]
        chosen(tmp_path / "tokens", write_scores(tmp_path / "other", names, shards, tagged), where)
    with pytest.raises(DataError, match=r"no file named as .*s0.json.gz"):
        chosen(tmp_path / "tokens", write_scores(tmp_path / "one", ["all.jsonl"], [range(100)], tagged), where)


def test_documents_that_datatrove_may_have_shuffled_are_not_matched_in_order(tmp_path):
    for name in ("00000_doc_shuffled", "00000_unshuffled"):
        np.arange(1, 101, dtype=np.uint16).tofile(tmp_path / f"{name}.ds")
        np.arange(1, 101, dtype=np.uint64).tofile(tmp_path / f"{name}.ds.index")
    write_scores(tmp_path, ["00000.jsonl.gz", "00000_doc_shuffled.parquet"], [range(100)] * 2)
    with pytest.raises(DataError, match="datatrove may have shuffled"):
        chosen(tmp_path / "00000_doc_shuffled.ds", tmp_path / "00000.jsonl.gz", "quality > 0.5")
    for tokens, scores in (("unshuffled.ds", "00000.jsonl.gz"), ("doc_shuffled.ds", "00000_doc_shuffled.parquet")):
        assert chosen(tmp_path / f"00000_{tokens}", tmp_path / scores, "quality > 0.5") == GOOD


def test_sets_of_dolma_attributes_lie_side_by_side(folder, tmp_path):
    def tagged(name, spans):
        return lambda n: {"id": str(n), "source": "web", "attributes": {name: spans(n)}}

    names = ["s0.json.gz", "s1.json.gz", "s2.json.gz"]
    write_scores(tmp_path / "q", names, make=tagged("q__ft-v2__hq", lambda n: [[0, 9, quality(n)]]))
    write_scores(tmp_path / "pii", names, make=tagged("pii__email", lambda n: [[0, 4, 1], [5, 9, 0.5]] * (n > 89)))
    for attributes, where in (
        (
            [tmp_path / "q", tmp_path / "pii"],
            "attributes['q__ft-v2__hq'][1][3] > 0.5 and len(attributes.pii__email) = 0",
        ),
        (tmp_path, """"q__ft-v2__hq"[1][3] > 0.5 and coalesce(list_max([s[3] for s in PII__email]), 0) < 1"""),
    ):
        assert chosen(folder / "pairs", attributes, where) == [n for n in GOOD if n < 90]


def test_arrow_types_are_read(folder, tmp_path):
    columns = {
        "tags": pa.array([[("q", quality(n))] for n in range(100)], pa.map_(pa.string(), pa.float32())),
        "half": pa.array(np.arange(100, dtype=np.float16)),
        "day": pa.array(np.arange(100).astype("datetime64[D]").astype("datetime64[ms]"), pa.timestamp("ms", "UTC")),
        "meta": [f'{{"n": {n}}}' for n in range(100)],
    }
    pq.write_table(pa.table(columns), tmp_path / "all.parquet")
    where = "tags['q'] > 0.505 and half < 90 and month(day) > 1 and (meta->>'n')::int <> 42"
    assert chosen(folder / "pairs", tmp_path, where) == [n for n in GOOD if 31 <= n < 90 and n != 42]


def test_json_columns_may_begin_as_nulls_or_integers_and_be_absent_from_a_file(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("hyper_parallel.data.attributes.tables._CONVERTED_RECORDS", 8)

    def make(n):
        return {"id": n} | ({} if n < 50 else {"m": {"score": None if n < 60 else 1 if n < 80 else n / 100}})

    write_scores(tmp_path, ["s0.jsonl", "s1.jsonl", "s2.jsonl"], make=make)
    assert chosen(folder / "pairs", tmp_path, "m.score > 0.95") == [*range(60, 80), *range(96, 100)]


def test_damaged_attributes_are_refused_by_their_place(folder, tmp_path):
    path = write_rows(tmp_path / "all.jsonl", [{"quality": "high" if n == 7 else 0.5} for n in range(100)])
    with pytest.raises(DataError, match=r"quality of .*all.jsonl has values of more than one type"):
        chosen(folder / "pairs", path, "quality > 0")
    path.write_text('{"quality": 1}\n{"qual\n')
    with pytest.raises(DataError, match=r"line 2 of .*all.jsonl"):
        chosen(folder / "pairs", path, "quality > 0")
    (tmp_path / "all.parquet").write_bytes(b"PAR1")
    with pytest.raises(DataError, match=r"all.parquet is not a whole Parquet file"):
        chosen(folder / "pairs", tmp_path / "all.parquet", "quality > 0")


@pytest.mark.parametrize("kind", ["pairs", "cached", "stream"])
@pytest.mark.sweep(every=2)
def test_a_misspelt_column_gets_the_list_of_columns(folder, kind):
    with pytest.raises(
        ConfigError, match=r"qualty.* n, site, quality, metadata.lang, length, file. Did you mean quality"
    ):
        copies(dataset(folder, kind), "qualty > 0.5")


@pytest.mark.exhaustive
def test_attribute_files_add_to_the_columns_of_raw_records(folder, tmp_path):
    write_scores(tmp_path, ["s0.jsonl", "s1.jsonl", "s2.jsonl"], make=lambda n: {"toxic": n > 50})
    data = dataset(folder, "cached", attributes=str(tmp_path))
    assert list(copies(data, "quality > 0.5 and not toxic")) == [n for n in GOOD if n <= 50]


@pytest.mark.parametrize("kind", ["cached", "stream"])
@pytest.mark.sweep(every=2)
def test_the_cells_of_a_csv_file_are_text(tmp_path, kind):
    (tmp_path / "a.csv").write_text("input_ids,score\n" + "".join(f'"[{n + 1}, 1]",{n / 10}\n' for n in range(6)))
    data = dataset(tmp_path, kind, path=str(tmp_path / "a.csv"))
    with pytest.raises(ConfigError, match="cast"):
        copies(data, "score > 0.25")
    if kind == "cached":
        assert list(copies(data, "score::double > 0.25")) == [3, 4, 5]


def write_words(folder, ending="jsonl"):
    """Record `n` gives no document, one or two; the second of them has the number `n + 100`."""

    def text(n):
        return ["", f"{n + 1} 1", f"{n + 1} 1|{n + 101} 1"][n % 3]

    for at, numbers in enumerate(SHARDS):
        write_rows(folder / f"s{at}.{ending}", [record(n) | {"text": text(n)} for n in numbers])
    return str(folder)


FROM_WORDS = [each for n in GOOD for each in (n, n + 100)[: n % 3]]


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
@pytest.mark.sweep(every=2)
def test_a_prepared_folder_finds_its_kept_columns_where_records_give_no_or_several_documents(tmp_path, ending):
    raw, output = write_words(tmp_path / "raw", ending), tmp_path / "out"
    for rank in (1, 0):
        prepare(
            raw,
            output,
            Words(),
            shard_bytes=2000,
            keep_columns=["quality", "metadata.lang", "site"],
            rank=rank,
            ranks=2,
        )
    assert len(IndexedDataset(str(output)).pairs) > 3
    assert chosen(output, None, "quality > 0.5") == FROM_WORDS
    assert chosen(output, None, "quality > 0.5 and lang = 'fr' and site <> 'a'") == [n for n in FROM_WORDS if n % 2]
    assert chosen(output, None, "file like '%s1.%'") == [each for n in SHARDS[1] for each in (n, n + 100)[: n % 3]]
    held_out = set(chosen(output, None, "true", split=[1, 1], split_name="valid"))
    assert chosen(output, None, "quality > 0.5", split=[1, 1]) == [n for n in FROM_WORDS if n not in held_out]
    assert pq.read_table(output / "prepared-00001.attributes.parquet").column_names == ["metadata", "quality", "site"]


@pytest.mark.exhaustive
def test_a_prepared_folder_takes_attributes_by_its_raw_files_or_by_its_documents(tmp_path):
    prepare(write_words(tmp_path / "raw"), output := tmp_path / "out", Words(), shard_bytes=2000)
    by_record = write_scores(tmp_path / "records", ["s0.jsonl", "s1.jsonl", "s2.jsonl"])
    assert chosen(output, by_record, "quality > 0.5") == FROM_WORDS
    numbers = [each for n in range(100) for each in (n, n + 100)[: n % 3 or 1]]
    by_document = write_scores(tmp_path / "documents", ["all.parquet"], [numbers], lambda n: {"second": n >= 100})
    assert chosen(output, by_document, "second") == [n for n in numbers if n >= 100]


def test_columns_are_added_to_a_finished_folder_without_tokenising_it_again(tmp_path):
    raw, output, words = write_words(tmp_path / "raw"), tmp_path / "out", Words()
    prepare(raw, output, Words())
    with pytest.raises(ConfigError, match=r"task.keep_columns"):
        chosen(output, None, "quality > 0.5")
    with pytest.raises(ConfigError, match=r"task.keep_columns names the column qualty.*Did you mean quality"):
        prepare(raw, output, words, keep_columns=["qualty"])
    for columns in (["n"], ["n", "quality"]):
        prepare(raw, output, words, keep_columns=columns)
    assert (chosen(output, None, "quality > 0.5"), words.seen) == (FROM_WORDS, [])
    (output / "prepared-00001.attributes.parquet").unlink()
    with pytest.raises(DataError, match=r"s1.jsonl has no kept columns"):
        chosen(output, None, "quality > 0.5")
