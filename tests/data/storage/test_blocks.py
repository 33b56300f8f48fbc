"""Token files in a store, read in blocks: the rows are the disk's, and the requests are few."""

import errno
import logging
import os
import signal
import threading
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch.distributed as dist

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.indexed import IndexedWriter
from hyper_parallel.data.logger import logger, tell_once, warn_once
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage.block_cache import BlockCache, ByteRange
from hyper_parallel.data.storage.paths import FileInfo
from hyper_parallel.data.storage.remote import ObjectStore
from hyper_parallel.tasks.cli import run_job
from tests import warm
from tests.object_store import store as store
from tests.ranks import run_ranks
from tests.tasks.configs import compose

pytestmark = pytest.mark.slow
SMALL = ["packing.seq_len=1024", "packing.window=256", "dataloader.global_batch_size=12"]
FOR_BLOCKS = "+dataloader.sampler.strata=2"


def write_shards(folder, documents, shards=2, first_id=0, masked=False):
    """Documents of 128 bytes on average, so blocks have 16 KiB. Every token has an id of its own."""
    for shard in range(shards):
        lengths = np.random.default_rng(shard).integers(2, 63, documents // shards)
        tokens = first_id + np.arange(lengths.sum())
        first_id += len(tokens)
        with IndexedWriter(folder / f"part{shard}", np.int32) as writer:
            writer.add_documents(tokens, lengths, mask=tokens % 3 > 0 if masked else None)
    return folder


def size_of(folder):
    return sum(file.stat().st_size for file in Path(folder).glob("*.bin"))


def cached_bytes(cache_dir):
    return sum(file.stat().st_size for file in Path(cache_dir).glob("objects/blocks-*/[!.]*"))


def plain(batches):
    return [{name: value.numpy().tobytes() for name, value in batch.items()} for batch in batches]


@pytest.fixture(autouse=True)
def _forget_messages():
    tell_once.cache_clear()
    warn_once.cache_clear()


@pytest.fixture
def requests(monkeypatch):
    """The size of each request for a .bin. The URL local://FOLDER reads a folder as a store, with no server."""
    sizes, fetch = [], ObjectStore._fetch

    def counted(self, file, start, stop):
        sizes.extend([stop - start] * file.path.endswith(".bin"))
        return fetch(self, file, start, stop)

    monkeypatch.setattr(ObjectStore, "_fetch", counted)
    # Small reads, as a large corpus has: few of their documents are neighbours.
    monkeypatch.setattr("hyper_parallel.data.indexed.reader.IndexedDataset.tokens_per_read", 1024)
    return sizes


def read(tmp_path, overrides, requests=None, batches=None, state=None, **ranks):
    """An epoch's batches, and the state after them. `requests` then holds those that the batches took."""
    with hp.build_dataloader(compose([*SMALL, f"cache_dir={tmp_path}/cache", *overrides]), **ranks) as loader:
        loader.load_state_dict(state or loader.state_dict())
        if requests is not None:
            requests.clear()
        return plain(islice(loader, batches)), loader.state_dict()


def test_a_corpus_ten_times_the_cache_gives_the_disks_rows_for_a_fiftieth_of_the_requests(tmp_path, requests):
    folder = write_shards(tmp_path / "corpus", 28_000)
    cache_size = size_of(folder) // 10
    remote = [f"data.path=local://{folder}", FOR_BLOCKS, f"storage.cache_size={cache_size}"]
    assert read(tmp_path, remote, requests)[0] == read(tmp_path, [f"data.path={folder}", FOR_BLOCKS])[0]
    assert len(requests) < 28_000 / 50 and size_of(folder) <= sum(requests) < 1.5 * size_of(folder)
    assert cache_size / 2 < cached_bytes(tmp_path / "cache") <= cache_size


def plan(tmp_path, overrides):
    task = ["task=plan", "task.report=false"]
    return run_job(compose([*SMALL, f"cache_dir={tmp_path}/cache", *task, *overrides]), tmp_path / "plan")


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize(
    "settings",
    [[FOR_BLOCKS, "storage.cache_size=400KB"], ["storage.cache_size=400KB"], [], ["sampler=single"]],
)
def test_the_plan_prints_the_requests_and_bytes_that_the_run_then_takes(tmp_path, requests, capsys, settings):
    remote = [f"data.path=local://{write_shards(tmp_path / 'corpus', 8000)}", *settings]
    planned = plan(tmp_path, remote)["store"]
    assert f"{planned['requests']:,}" in capsys.readouterr().out.partition("Requests to the store")[2]
    read(tmp_path, remote, requests)
    assert planned["bytes_used"] == size_of(tmp_path / "corpus")
    # While the cache fills, a read may find a block that was fetched for the next one.
    assert (planned["requests"], planned["bytes"]) == pytest.approx((len(requests), sum(requests)), rel=0.12)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("strata", "limit", "samples", "least", "most"),
    [(2, "_FEWEST_SAMPLES", 10_000, 0.85, 1.15), (8, "_MOST_SAMPLES", 1000, 1, 3), (12, "_MOST_SAMPLES", 1000, 1, 3)],
)
def test_the_plan_estimates_a_long_run_from_its_start(
    tmp_path, requests, monkeypatch, strata, limit, samples, least, most
):
    monkeypatch.setattr("hyper_parallel.distributed_data.store_choice.STRATA", 12)  # stands for the default order
    folder = write_shards(tmp_path / "corpus", 40_000)
    remote = [f"data.path=local://{folder}", f"+dataloader.sampler.strata={strata}", "storage.cache_size=1500KB"]
    counted = plan(tmp_path, remote)["store"]
    monkeypatch.setattr(f"hyper_parallel.distributed_data.store_forecast.{limit}", samples)
    estimated = plan(tmp_path, remote)["store"]
    assert counted["estimated_after_step"] is None and estimated["estimated_after_step"] < counted["steps"] / 2
    assert least <= estimated["requests"] / counted["requests"] <= most
    assert estimated["bytes"] == pytest.approx(counted["bytes"], rel=0.15)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("batches", [24, 60, None])
def test_the_default_order_never_fetches_over_twice_the_bytes_that_it_reads(tmp_path, requests, batches):
    remote = [
        f"data.path=local://{write_shards(tmp_path / 'corpus', 8000)}",
        "dataloader.use_background_prefetcher=false",
    ]
    by_ranges, ranges = read(tmp_path, [*remote, "storage.cache_size=0"], requests, batches)[0], list(requests)
    assert read(tmp_path, remote, requests, batches)[0] == by_ranges
    step = 12 * 1024 * 4  # one is fetched ahead
    assert len(requests) <= 1.02 * len(ranges) and sum(requests) <= 2 * (4096 * len(by_ranges) + step)


@pytest.mark.exhaustive
def test_neighbouring_blocks_share_a_request_as_neighbouring_ranges_do(tmp_path, requests):
    remote = [f"data.path=local://{write_shards(tmp_path / 'corpus', 8000)}", "sampler=single", "packing=concat"]
    read(tmp_path, [*remote, "dataloader.global_batch_size=48"], requests)
    assert len(requests) <= 8 and sum(requests) == size_of(tmp_path / "corpus")


def test_a_default_order_that_does_not_fit_keeps_to_ranges_and_names_the_setting_that_would(tmp_path, requests, caplog):
    remote = [f"data.path=local://{write_shards(tmp_path / 'corpus', 40_000)}", "storage.cache_size=2MB"]
    with caplog.at_level(logging.INFO, logger.name):
        read(tmp_path, remote, batches=24)
    assert "+dataloader.sampler.strata=16 " in caplog.text and not cached_bytes(tmp_path / "cache")
    assert "+dataloader.sampler.strata=16 " in plan(tmp_path, [*remote, "task.max_steps=1"])["notes"][-1]
    read(tmp_path, [*remote, "+dataloader.sampler.strata=16"], batches=1)
    assert cached_bytes(tmp_path / "cache")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("settings", "most_requests"),
    [
        (["data.where='length > 10'"], 300),
        (["data.where='length > 55'"], 2000),
        (["data.repeats='2'"], 600),
        (["data.split=[9,1,0]", "data.split_by=hash"], 300),
        (["phases=[{start: 100000, seq_len: 48}]"], 300),
        (["dataloader.num_workers=1"], 300),
    ],
)
def test_blocks_give_the_disks_rows_under_other_features_and_after_a_resume(
    tmp_path, requests, settings, most_requests
):
    folder = write_shards(tmp_path / "corpus", 8000)
    remote = [f"data.path=local://{folder}", FOR_BLOCKS, "storage.cache_size=800KB", *settings]
    expected = read(tmp_path, [f"data.path={folder}", FOR_BLOCKS, *settings])[0]
    first, state = read(tmp_path, remote, batches=41)
    assert first + read(tmp_path, remote, requests, state=state)[0] == expected
    assert len(requests) < most_requests


@pytest.mark.exhaustive
def test_an_appended_shard_is_read_in_blocks_and_every_token_comes_once(tmp_path, requests):
    folder = write_shards(tmp_path / "corpus", 9000, shards=3)
    remote = [FOR_BLOCKS, "storage.cache_size=2MB"]  # the open pool is shuffled anew, and here it is the whole corpus
    first, state = read(tmp_path, [f"data.path='local://{folder}/part[01]'", *remote], batches=48)
    rest = read(tmp_path, [f"data.path=local://{folder}", *remote], requests, state=state)[0]
    ids = np.frombuffer(b"".join(batch["input_ids"] for batch in first + rest), np.int64)
    assert np.array_equal(np.sort(ids[ids >= 0]), np.arange(size_of(folder) // 4)) and len(requests) < 200


def test_joined_documents_are_read_in_blocks(tmp_path, requests):
    folder = write_shards(tmp_path / "corpus", 2000)
    pq.write_table(pa.table({"repo": np.arange(2000) // 3}), tmp_path / "repos.parquet")
    joined = [FOR_BLOCKS, f"data.attributes={tmp_path}/repos.parquet", "data.join_by=repo"]
    expected = read(tmp_path, [f"data.path={folder}", *joined])[0]
    assert read(tmp_path, [f"data.path=local://{folder}", *joined], requests)[0] == expected
    assert len(requests) < 20 and sum(requests) == size_of(folder)


def test_a_full_cache_disk_loses_nothing(tmp_path, requests, monkeypatch, caplog):
    folder, write, written = write_shards(tmp_path / "corpus", 2000), Path.write_bytes, []

    def until_full(path, data):
        written.append(write(path, data[: None if len(written) < 4 else 100]))
        if len(written) > 4:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    expected = read(tmp_path, [f"data.path={folder}", FOR_BLOCKS])[0]
    monkeypatch.setattr(Path, "write_bytes", until_full)
    assert read(tmp_path, [f"data.path=local://{folder}", FOR_BLOCKS])[0] == expected
    assert "No space left" in caplog.text and not list((tmp_path / "cache").rglob("*.partial"))


def block(number):
    return ByteRange(FileInfo("s3://corpora/a.bin", 10_000, "v1"), 100 * number, 100 * number + 100)


def die_while_writing(folder):
    def half(path, data):
        path.write_text("h" * 50)
        os.kill(os.getpid(), signal.SIGKILL)

    Path.write_bytes = half
    BlockCache(folder, "").load([block(0)], lambda _: [bytes(100)], 300)


@pytest.mark.exhaustive
def test_a_killed_download_leaves_no_block_and_no_lock_and_its_remains_are_evicted(tmp_path):
    process = warm.start(die_while_writing, str(tmp_path))
    process.join()
    cache = BlockCache(str(tmp_path), "")
    assert process.exitcode == -signal.SIGKILL and list(tmp_path.rglob("*.partial"))
    assert cache.read(block(0), 0, 10) is None
    for number in range(3):
        cache.load([block(number)], lambda _: [b"x" * 100], 300)
    assert cache.read(block(2), 210, 213) == b"xxx" and not list(tmp_path.rglob("*.partial"))


def test_ranks_that_want_one_block_download_it_once_and_another_version_is_another_block(tmp_path):
    downloads = []

    def load():
        BlockCache(str(tmp_path), "").load(
            [block(0)], lambda some: [downloads.append(1) or bytes(100) for _ in some], 1000
        )

    ranks = [threading.Thread(target=load) for _ in range(8)]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, ranks))
    cache, newer = BlockCache(str(tmp_path), ""), block(0)._replace(file=block(0).file._replace(stamp="v2"))
    assert len(downloads) == 1 and cache.read(block(0), 0, 5) == bytes(5) and cache.read(newer, 0, 5) is None


def test_the_least_recently_used_block_goes_first_and_one_that_was_cut_short_is_fetched_again(tmp_path):
    cache = BlockCache(str(tmp_path), "")
    for number in range(3):
        cache.load([block(number)], lambda _: [bytes(100)], 350)
    for age, file in enumerate(sorted(tmp_path.glob("objects/blocks-*/[!.]*"))):
        os.utime(file, (age, age))
    cache.touch(block(0))
    cache.load([block(3)], lambda _: [bytes(100)], 350)
    assert [cache.touch(block(number)) for number in range(4)] == [True, False, True, True]
    os.truncate(file, 50)
    assert cache.read(block(2), 200, 210) is None
    cache.load([block(2)], lambda _: [b"x" * 100], 350)
    assert cache.read(block(2), 290, 300) == b"x" * 10


def test_a_cache_size_that_is_no_size_is_refused():
    with pytest.raises(ConfigError, match=r"storage\.cache_size=big must be a size"):
        Storage(cache_size="big")


def test_blocks_take_at_most_half_of_the_caches_cap_by_default(tmp_path):
    run_job(compose(["task=cache", "task.cap=3MB", f"cache_dir={tmp_path}/cache"]), tmp_path / "run")
    assert Storage(cache_dir=tmp_path / "cache").node_cache_size() == 1 << 20


def on_nodes(cfg, node_of_rank, weights=None):
    """One rank's batches, which it reads partly before and partly after a resume. Each node has a cache of its own."""
    cfg.cache_dir = f"{cfg.cache_dir}{node_of_rank[dist.get_rank()]}"
    with hp.build_dataloader(cfg) as loader:
        batches, state = plain(islice(loader, 13)), loader.state_dict()
    with hp.build_dataloader(cfg) as loader:
        loader.load_state_dict(state)
        return batches + rest_of_epoch(loader, weights)


def rest_of_epoch(loader, weights):
    batches = []
    for step in loader.steps():
        batches += plain(step)
        if weights and loader.step == 6:
            loader.set_weights(weights)
    return batches


def from_disk(cfg, size, weights=None):
    for rank in range(size):
        with hp.build_dataloader(cfg, dp_rank=rank, dp_size=size) as loader:
            yield rest_of_epoch(loader, weights)


def test_each_block_goes_to_one_node_which_passes_its_samples_on(store, tmp_path):
    folder = write_shards(tmp_path / "corpus", 8000, masked=True)
    settings = [*SMALL, FOR_BLOCKS, f"cache_dir={tmp_path}/node"]
    remote = compose([*settings, f"data.path={store.upload(folder)}", *store.overrides])
    batches = run_ranks(3, on_nodes, remote, [0, 0, 1])
    assert batches == list(from_disk(compose([*settings, f"data.path={folder}"]), 3))
    held = [cached_bytes(tmp_path / f"node{node}") / size_of(folder) for node in range(2)]
    assert min(held) > 0.4 and sum(held) < 1.1
    # The fingerprints of six loaders are small requests, and so would be any document that was read by itself.
    blocks = [get.size for get in store.proxy.gets(".bin") if get.size > 4096]
    assert sum(blocks) < 1.1 * size_of(folder) and len(store.proxy.gets(".bin")) < 8000 / 10


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("other", "settings", "weights"),
    [
        ("{type: indexed, path: FOLDER, weight: 1}", [], {"a": 3}),
        ("{type: indexed, path: FOLDER, weight: 1}", ["packing.balance=lockstep", "train.skip_steps=[8,9]"], None),
        ("{type: stream, kind: identity, path: FOLDER.jsonl, weight: 1}", [], {"a": 3}),
    ],
)
@pytest.mark.parametrize("nodes", [[0, 1, 2], [0, 0, 0]])
def test_a_blend_of_a_store_and_a_disk_gives_the_disks_rows_on_any_nodes(tmp_path, other, settings, weights, nodes):
    folder, local = write_shards(tmp_path / "a", 6000), write_shards(tmp_path / "b", 4000, first_id=10**6)
    Path(f"{local}.jsonl").write_text("".join(f'{{"input_ids": {list(range(n % 60 + 2))}}}\n' for n in range(3000)))

    def config(path):
        sources = f"{{a: {{type: indexed, path: '{path}', weight: 1}}, b: {other.replace('FOLDER', str(local))}}}"
        return compose(
            [*SMALL, FOR_BLOCKS, f"cache_dir={tmp_path}/node", "data=blend", f"data.sources={sources}", *settings]
        )

    assert run_ranks(3, on_nodes, config(f"local://{folder}"), nodes, weights) == list(
        from_disk(config(folder), 3, weights)
    )
    assert 1 <= sum(cached_bytes(tmp_path / f"node{node}") for node in range(3)) / size_of(folder) < 1.1


def until_error(cfgs):
    try:
        with hp.build_dataloader(cfgs[dist.get_rank()]) as loader:
            if dist.get_rank() and "changed" in cfgs[0].data.path:
                os.utime(cfgs[0].data.path.removeprefix("local://") + "/part1.bin", (5, 5))
            list(loader)
    except (ConfigError, DataError) as error:
        return str(error)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "other", "message"), [("a", "", "read from a store"), ("changed", "local://", "changed")]
)
def test_all_nodes_stop_if_one_reads_a_disk_or_an_object_changes(tmp_path, name, other, message):
    folder = write_shards(tmp_path / name, 8000)
    paths = enumerate([f"local://{folder}", f"{other}{folder}"])
    cfgs = [compose([*SMALL, FOR_BLOCKS, f"cache_dir={tmp_path}/node{n}", f"data.path={path}"]) for n, path in paths]
    assert all(message in error for error in run_ranks(2, until_error, cfgs))
