import json
import multiprocessing
import os
import resource
import shutil
import signal
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest

from hyper_parallel.data.errors import ConfigError, DataError, RecordError
from hyper_parallel.data.indexed import IndexedDataset, IndexedWriter
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.prepare import Preparation
from hyper_parallel.data.prepare.inputs import FileInput
from tests.object_store import store as store
from tests.runs import is_gone, wait_until
from tests.word_records import Words, numbered_texts, prepare, texts_of, write_records

TEXTS = numbered_texts(60)


@pytest.fixture(params=[["a.jsonl"], ["a.jsonl.gz"], ["a.jsonl.gz", "b.jsonl", "c.jsonl"]], ids=" ".join)
def corpus(request, tmp_path):
    for name, texts in zip(request.param, np.array_split(TEXTS, len(request.param)), strict=True):
        write_records(tmp_path / "raw" / name, texts)
    return tmp_path / "raw"


@pytest.fixture
def file(tmp_path):
    return write_records(tmp_path / "a.jsonl", TEXTS)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".receipts"}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 5, 16])
@pytest.mark.sweep(every=2)
def test_ranks_share_the_work_and_write_the_same_bytes_as_one(corpus, tmp_path, ranks):
    alone = prepare(corpus, tmp_path / "one", Words(), shard_bytes=400, workers=2)
    transforms = [Words() for _ in range(ranks)]
    for rank in reversed(range(ranks)):
        manifest = prepare(corpus, tmp_path / "many", transforms[rank], shard_bytes=400, rank=rank, ranks=ranks)
        assert (manifest is not None) == (sum(len(each.seen) for each in transforms) == len(TEXTS))
    assert sorted(text for each in transforms for text in each.seen) == sorted(TEXTS)
    assert max(len(each.seen) for each in transforms) < len(TEXTS)
    assert manifest == alone
    assert files_in(tmp_path / "many") == files_in(tmp_path / "one")
    assert texts_of(IndexedDataset(tmp_path / "many")) == TEXTS


def test_the_size_of_shards_changes_neither_fingerprint_nor_origins(corpus, tmp_path):
    datasets = []
    for size in (None, 150):
        prepare(corpus, tmp_path / str(size), Words(), shard_bytes=size)
        datasets.append(IndexedDataset(tmp_path / str(size)))
    assert len(datasets[0].pairs) == 1 < len(datasets[1].pairs)
    assert datasets[0].fingerprint() == datasets[1].fingerprint()
    names = sorted(map(str, corpus.iterdir()))
    expected = [(name, record + 1, None) for name in names for record in range(len(TEXTS) // len(names))]
    assert [[dataset.origin(index) for index in range(60)] for dataset in datasets] == [expected, expected]


def test_dropped_skipped_masked_and_multiplied_records_are_stored_and_counted(tmp_path):
    path = write_records(tmp_path / "a.jsonl", ["1 2", "", "3 | 4 -5 6 | 300", "bad", "-7 70000"])
    manifest = prepare(path, tmp_path / "out", Words(), max_skipped=1)
    dataset = IndexedDataset(tmp_path / "out")
    assert texts_of(dataset) == ["1 2", "", "3", "4 -5 6", "300", "", "-7 70000"]
    assert [dataset.origin(index).record for index in range(7)] == [1, 2, 3, 3, 3, 4, 5]
    assert dataset.metadata(np.arange(7)).masked.tolist() == [False, False, False, True, False, False, True]
    assert manifest.totals() == {"records": 5, "documents": 7, "tokens": 9, "targets": 3, "dropped": 1, "skipped": 1}
    assert (dataset.skipped_records, dataset.vocab_size, dataset.index_files[0].dtype) == (1, 70001, np.int32)
    assert manifest.errors == [f"line 4 of {path}: it is bad."]


def test_bad_records_stop_it_by_line_and_past_the_limit(tmp_path):
    path = write_records(tmp_path / "a.jsonl", ["1 2", "bad", *TEXTS, "bad", "bad"])
    with pytest.raises(RecordError, match=r"line 2 of .*a\.jsonl: it is bad\. .*on_error=skip"):
        prepare(path, tmp_path / "out", Words())
    with pytest.raises(RecordError, match=r"line 64 .* data.max_skipped=2"):
        prepare(path, tmp_path / "out", Words(), max_skipped=2)
    assert prepare(path, tmp_path / "out", Words(), max_skipped=3).totals()["skipped"] == 3
    with pytest.raises(RecordError, match="line 2"):
        prepare(path, tmp_path / "out", Words())


def test_the_limit_on_bad_records_holds_over_all_ranks(tmp_path):
    for name in "ab":
        write_records(tmp_path / "raw" / f"{name}.jsonl", ["bad", "1 2"])
    options = {"shard_bytes": 40, "max_skipped": 1, "ranks": 2}
    assert prepare(tmp_path / "raw", tmp_path / "out", Words(), rank=0, **options) is None
    with pytest.raises(RecordError, match="max_skipped=1"):
        prepare(tmp_path / "raw", tmp_path / "out", Words(), rank=1, **options)


@pytest.mark.parametrize(("texts", "message"), [([], "no records"), (["", "-1 -2", "bad"], "None of the 3 records")])
def test_data_with_nothing_to_train_on_is_an_error(tmp_path, texts, message):
    with pytest.raises(DataError, match=message):
        prepare(write_records(tmp_path / "a.jsonl", texts), tmp_path / "out", Words(), max_skipped=9)
    assert not (tmp_path / "out" / "manifest.json").exists()


class Gives(Words):
    def __init__(self, sample):
        super().__init__()
        self.sample = sample

    def __call__(self, record):
        return [self.sample] if record["text"] == TEXTS[2] else super().__call__(record)


@pytest.mark.parametrize(
    "fields",
    [
        {"labels": [2, -100]},
        {"position_ids": [5, 6]},
        {"pixel_values": np.zeros((3, 4))},
        {"loss_mask": [0.5, 1]},
        {"attention_mask": [1, 0]},
        {"input_ids": [1, -200]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_the_format_cannot_hold_is_never_dropped_or_skipped(file, tmp_path, fields):
    with pytest.raises(DataError, match=r"line 3 of .*data\.cache=false"):
        prepare(file, tmp_path / "out", Gives({"input_ids": [1, 2]} | fields), max_skipped=100)


def test_a_loss_mask_and_a_full_attention_mask_are_stored_as_labels(file, tmp_path):
    sample = {"input_ids": [1, 2, 3], "attention_mask": [1, 1, 1], "loss_mask": [1, 0, 1], "id": "a"}
    prepare(file, tmp_path / "out", Gives(sample))
    assert texts_of(IndexedDataset(tmp_path / "out"))[2] == "1 -2 3"


class Stalls(Words):
    """Never gets past one record, and leaves its process id in a file."""

    def __init__(self, marker):
        super().__init__()
        self.marker = marker

    def __call__(self, record):
        if record["text"] == TEXTS[40]:
            self.marker.write_text(str(os.getpid()))
            time.sleep(600)
        return super().__call__(record)


Stalls.__qualname__ = Words.__qualname__


def test_a_killed_run_leaves_no_workers_and_goes_on_from_its_finished_shards(corpus, tmp_path):
    out, marker = tmp_path / "out", tmp_path / "stalled"
    options = {"shard_bytes": 200, "workers": 2}
    process = multiprocessing.get_context("fork").Process(
        target=prepare, args=(corpus, out, Stalls(marker)), kwargs=options
    )
    process.start()
    try:
        wait_until(lambda: marker.exists() and len(list(out.glob(".receipts/p*"))) >= 3, seconds=60)
        workers = psutil.Process(process.pid).children()
    finally:
        process.kill()
    wait_until(lambda: all(map(is_gone, workers)), seconds=60)
    process.join()
    assert len(workers) == 2
    for path in (out, next(out.glob("*.bin"))):
        with pytest.raises(DataError, match="unfinished"):
            IndexedDataset(path)

    finished = sum(json.loads(path.read_text())["shard"]["records"] for path in out.glob(".receipts/p*"))
    transform = Words()
    prepare(corpus, out, transform, shard_bytes=200)
    assert finished and transform.seen == TEXTS[finished:]
    assert texts_of(IndexedDataset(out)) == TEXTS
    assert not list(out.glob(".prepared*"))


def test_a_worker_that_dies_is_an_error_and_not_a_hang(file, tmp_path):
    parent = os.getpid()

    class Dies(Words):
        def __call__(self, record):
            return super().__call__(record) if os.getpid() == parent else os._exit(1)

    with pytest.raises(DataError, match="worker process died"):
        prepare(file, tmp_path / "out", Dies(), shard_bytes=200, workers=2)


@pytest.mark.slow
def test_one_compressed_file_uses_every_worker_in_flat_memory(tmp_path):
    class Pids(Words):
        def __call__(self, record):
            return [{"input_ids": np.array([os.getpid(), 0])}]

    peaks = []
    for count in (1000, 10_000):
        path = write_records(tmp_path / f"{count}.jsonl.gz", ["7 " * 2000] * count)
        tracemalloc.start()
        prepare(path, tmp_path / str(count), Pids(), workers=2)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
    tokens = np.fromfile(
        next((tmp_path / "10000").glob("*.bin")), IndexedDataset(tmp_path / "10000").index_files[0].dtype
    )
    assert len(set(tokens.tolist()) - {0, os.getpid()}) == 2


@pytest.mark.parametrize("limit", [20, 300, 700])
def test_a_full_disk_leaves_nothing_that_a_later_run_trusts(file, tmp_path, limit):
    preparation = Preparation(FileInput(RecordFiles(file)), Words())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    # A limit on the size of files fails writes part-way, as a full disk does.
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    failures = []
    try:
        for attempt in (
            lambda: preparation.cached(tmp_path / "cache"),
            lambda: preparation.write(str(tmp_path / "out")),
        ):
            with pytest.raises(DataError) as failure:
                attempt()
            failures.append(str(failure.value))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert "set cache_dir" in failures[0] and "set task.output" in failures[1]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path != file and path.suffix != ".lock"]
    assert texts_of(IndexedDataset(preparation.cached(tmp_path / "cache"))) == TEXTS


def test_the_same_output_is_left_alone_and_a_lost_shard_is_made_again(file, tmp_path):
    out, transform = tmp_path / "out", Words()
    manifest = prepare(file, out, Words(), shard_bytes=400)
    assert prepare(file, out, transform, shard_bytes=400) == manifest and not transform.seen
    for path in out.glob(f"{manifest.shards[1].name}.*"):
        path.unlink()
    with pytest.raises(DataError, match="the manifest lists it"):
        IndexedDataset(out)
    assert len(IndexedDataset(out / manifest.shards[0].name)) == manifest.shards[0].documents
    prepare(file, out, transform, shard_bytes=400)
    assert len(transform.seen) == manifest.shards[1].records
    assert texts_of(IndexedDataset(out)) == TEXTS


def test_another_dataset_at_the_output_is_never_overwritten(file, tmp_path):
    prepare(file, tmp_path / "whole", Words(2))
    prepare(file, tmp_path / "half", Words(2), shard_bytes=400, ranks=2)
    for prefix in ("bare/a", "prefix"):
        with IndexedWriter(tmp_path / prefix, "uint8") as writer:
            writer.add_document([1])
    write_records(tmp_path / "foreign" / "manifest.json", ["1"])
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for name in ("whole", "half", "bare", "prefix", "foreign"):
        with pytest.raises(ConfigError, match="already holds"):
            prepare(file, tmp_path / name, Words(), shard_bytes=400)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_prepared_folder_that_lost_or_changed_a_part_is_refused(tmp_path):
    prepare(write_records(tmp_path / "a.jsonl", ["1 -2 3"]), tmp_path / "good", Words())
    manifest = json.loads((tmp_path / "good" / "manifest.json").read_text())
    name, shard = "prepared-00000-00000", manifest["shards"][0]
    for number, (file, content, message) in enumerate(
        [
            (f"{name}.mask", None, r"\.mask is missing"),
            ("manifest.json", "{", "damaged"),
            ("manifest.json", json.dumps(manifest | {"version": 2}), "manifest version 2"),
            ("manifest.json", json.dumps(manifest | {"shards": []}), "not in the manifest"),
            (
                "manifest.json",
                json.dumps(manifest | {"shards": [shard | {"tokens": 4}]}),
                "does not match the manifest",
            ),
        ]
    ):
        copy = Path(shutil.copytree(tmp_path / "good", tmp_path / str(number)))
        (copy / file).unlink() if content is None else (copy / file).write_text(content)
        with pytest.raises(DataError, match=message):
            IndexedDataset(copy)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["s3", "msc"])
def test_ranks_write_to_a_url(store, tmp_path, protocol):
    texts = ["1 -2 3 | 4 5", *TEXTS[:10]]
    path, url, storage = write_records(tmp_path / "a.jsonl", texts), store.url(protocol), store.storage()
    options = {"storage": storage, "shard_bytes": 200, "ranks": 2}
    assert prepare(path, url, Words(), rank=1, **options) is None
    with pytest.raises(DataError, match="unfinished"):
        IndexedDataset(url, storage=storage)
    with pytest.raises(ConfigError, match="already holds"):
        prepare(path, url, Words(2), rank=0, **options)
    assert prepare(path, url, Words(), rank=0, **options) is not None
    dataset = IndexedDataset(url, storage=storage)
    assert texts_of(dataset) == ["1 -2 3", "4 5", *texts[1:]]
    assert dataset.origin(2).record == 2
    assert not list(Path(storage.cache_dir, "uploads").iterdir())
