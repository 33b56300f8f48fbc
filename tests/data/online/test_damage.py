"""Files that are cut short before a run or under it, and the bounds on what a stream holds."""

import gzip
import json
import os
import resource

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import DataError, StateError
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.record_index import IndexedRecords
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.data.online.transformed import TransformedDataset
from tests.corpus import join_ranks, make_loader, rows_of, run_job, take_steps, tokens_of
from tests.ranks import run_ranks

OPTIONS = {"window": 40, "global_batch_size": 4}
PACKERS = {"gz": lambda data: gzip.compress(data, 0), "zst": lambda data: pa.compress(data, "zstd", asbytes=True)}


def lines(shard, count=300, pad=600):
    """Every token is its own number. `pad` makes a shard longer than what a reader takes at once."""
    records = ({"input_ids": [10_000 * shard + 5 * n + at for at in range(5)], "pad": "x" * pad} for n in range(count))
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def ids_only(record):
    return {"input_ids": record["input_ids"]}


def stream(folder, **options):
    return lambda: StreamDataset(RecordFiles(str(folder)), ids_only, **options)


def until_failure(make, named, after_first=lambda: None):
    """The tokens that were delivered, and the state."""
    tokens = []
    with make_loader(make(), **OPTIONS) as loader:
        with pytest.raises(DataError, match=named):
            for number, batch in enumerate(loader):
                tokens += tokens_of([rows_of(batch)])
                if not number:
                    after_first()
        assert tokens and loader.stats.tokens == len(tokens)
        return tokens, loader.state_dict()


def write_shards(folder, ending="gz"):
    wholes = {folder / f"{shard}.jsonl.{ending}": PACKERS[ending](lines(shard, 600)) for shard in range(3)}
    for path, whole in wholes.items():
        path.write_bytes(whole)
    return folder / f"1.jsonl.{ending}", wholes[folder / f"1.jsonl.{ending}"]


@pytest.mark.parametrize(("ending", "options"), [("gz", {}), ("zst", {}), ("gz", {"split": [9, 1, 0]})])
def test_a_run_goes_on_exactly_once_a_cut_archive_is_mended(tmp_path, ending, options):
    shard, whole = write_shards(tmp_path, ending)
    make = stream(tmp_path, **options)
    unbroken, last = run_job(make, **OPTIONS)
    shard.write_bytes(whole[:-20])
    tokens, state = until_failure(make, f"{shard} is not a whole")
    shard.write_bytes(whole)
    rest, after = run_job(make, 1, state, **OPTIONS)
    assert rest == unbroken[-len(rest) :] and sorted(tokens + tokens_of(rest)) == tokens_of(unbroken)
    assert after == last


@pytest.mark.parametrize("when", ["before the run", "during the run"])
def test_a_run_goes_on_without_a_cut_archive_and_keeps_all_of_the_others(tmp_path, when):
    shard, whole = write_shards(tmp_path)

    def cut():
        os.truncate(shard, len(whole) * 2 // 3)

    if when == "before the run":
        cut()
    tokens, state = until_failure(stream(tmp_path), str(shard), cut if when == "during the run" else lambda: None)
    shard.unlink()
    tokens += tokens_of(run_job(stream(tmp_path), 2, state, **OPTIONS)[0])
    assert len(set(tokens)) == len(tokens)
    assert sorted(token for token in tokens if token // 10_000 != 1) == [*range(3000), *range(20_000, 23_000)]


@pytest.mark.parametrize("later", ["grown", "another"])
def test_only_the_rest_of_a_cut_archive_counts_as_mending(tmp_path, later):
    shard, whole = write_shards(tmp_path)
    shard.write_bytes(whole if later == "grown" else whole[:-20])
    _, state = run_job(stream(tmp_path), most=2, **OPTIONS)
    shard.write_bytes(whole + gzip.compress(lines(5)) if later == "grown" else PACKERS["gz"](lines(5, 700)))
    with pytest.raises(StateError, match=f"{shard} of data was edited"):
        run_job(stream(tmp_path), 1, state, **OPTIONS)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet"])
def test_a_file_that_is_cut_while_it_is_open_is_an_error_and_not_an_early_end(tmp_path, name):
    path, records = tmp_path / name, list(map(json.loads, lines(0).splitlines()))
    if name == "a.parquet":
        plain = {"compression": "none", "use_dictionary": False}
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=20, **plain)
    else:
        path.write_bytes(lines(0) if name == "a.jsonl" else json.dumps(records).encode())
    whole, make = path.read_bytes(), stream(path)
    tokens, state = until_failure(make, f"{path} changed during", lambda: os.truncate(path, len(whole) * 3 // 4))
    path.write_bytes(whole)
    assert sorted(tokens + tokens_of(run_job(make, 1, state, **OPTIONS)[0])) == list(range(1500))


@pytest.mark.slow
@pytest.mark.parametrize(("streams", "spare"), [(100, 128), pytest.param(500, 1024, marks=pytest.mark.exhaustive)])
def test_many_streams_hold_a_quarter_of_the_allowed_open_files(tmp_path, streams, spare):
    table = pa.table({"input_ids": [[1, 2, 3]] * 40})
    (tmp_path / "a.jsonl").write_bytes(lines(0, 40, 0))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(lines(1, 40, 0)))
    pq.write_table(table, tmp_path / "a.parquet")
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write(table)
    config = hp.compose_config(
        ["data=blend", f"packing.window={streams}", "packing.seq_len=16", "data.allow_overlap=true"]
    )
    source = {"type": "stream", "kind": "identity", "path": str(tmp_path), "weight": 1}
    config.data.sources = {f"s{number}": source for number in range(streams)}
    limits, open_before = resource.getrlimit(resource.RLIMIT_NOFILE), len(os.listdir("/dev/fd"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit := 2 * open_before + spare, limits[1]))
    try:
        with hp.build_dataloader(config) as loader:
            assert len(take_steps(loader, 2)) == 2
            assert len(os.listdir("/dev/fd")) - open_before < limit // 4 + 16
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def _steps_in_small_windows(folder, route, state=None, most=None):
    """With a cap of 20 KB on a window, and the most records that this rank was given to load at once."""
    from hyper_parallel.data.mixture import cursor

    files, loaded = RecordFiles(folder, block_bytes=20_000), []
    records = IndexedRecords(files, f"{folder}/.cache")
    dataset = StreamDataset(files, ids_only) if route == "stream" else TransformedDataset(records, ids_only)
    load, dataset.load = dataset.load, lambda items: loaded.append(len(items)) or load(items)
    with pytest.MonkeyPatch.context() as patch, make_loader(dataset, global_batch_size=4) as loader:
        patch.setattr(cursor, "WINDOW_BYTES", 20_000)
        if state:
            loader.load_state_dict(state)
        return take_steps(loader, most), loader.state_dict(), max(loaded)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["stream", "indexed records"])
def test_a_window_ends_at_its_bytes_in_the_same_place_on_any_ranks(tmp_path, route):
    (tmp_path / "a.jsonl").write_bytes(lines(0, 200))
    steps, _, most = _steps_in_small_windows(str(tmp_path), route)
    assert tokens_of(steps) == list(range(1000))
    assert most <= 20_000 // 600 + 7  # each of seven lanes may go over by a record
    heads, states, _ = zip(*run_ranks(2, _steps_in_small_windows, str(tmp_path), route, None, 7), strict=True)
    rest = _steps_in_small_windows(str(tmp_path), route, states[0])[0]
    assert join_ranks(heads) + join_ranks([rest]) == join_ranks([steps])
