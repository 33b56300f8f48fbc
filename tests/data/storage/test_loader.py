"""Whole loaders over a disk, s3:// and msc://."""

import gzip
import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.indexed import IndexedWriter
from hyper_parallel.tasks.cli import run_job
from tests.data.indexed.corpora import write_corpus
from tests.object_store import SECRET
from tests.object_store import store as store
from tests.tasks.configs import compose

pytestmark = pytest.mark.slow


@pytest.fixture
def config(store, tmp_path):
    small = ["packing.seq_len=32", "dataloader.global_batch_size=4", "dataloader.micro_batch_size=2"]
    return lambda *overrides: compose([*small, f"cache_dir={tmp_path}/cache", *store.overrides, *overrides])


def plain(batches):
    return [{name: value.tolist() for name, value in batch.items()} for batch in batches]


def everything(cfg):
    with hp.build_dataloader(cfg) as loader:
        return plain(loader)


def relay(configs):
    """One epoch, whose state goes from each loader to the next after two steps."""
    batches, state = [], None
    for cfg in configs:
        with hp.build_dataloader(cfg) as loader:
            if state is not None:
                loader.load_state_dict(state)
            batches += plain(islice(loader, None if cfg is configs[-1] else 4))
            state = json.dumps(loader.state_dict())
            assert SECRET not in state and "://" not in state
            state = json.loads(state)
    return batches


def write_raw_files(folder):
    records = [{"input_ids": list(range(40 * number, 40 * number + 5 + number % 27))} for number in range(60)]
    lines = [json.dumps(record) + "\n" for record in records]
    folder.mkdir()
    (folder / "a.jsonl").write_text("".join(lines[:20]))
    (folder / "b.jsonl.gz").write_bytes(gzip.compress("".join(lines[20:40]).encode()))
    pq.write_table(pa.Table.from_pylist(records[40:]), folder / "c.parquet", row_group_size=7)
    return folder


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    "overrides",
    [
        ["data.path=ROOT"],
        ["data.path=ROOT/a", "storage.mode=download"],
        ["data=gpt", "data.path=[0.3,ROOT/a,0.7,ROOT/b]", "data.num_samples=24", "dataloader.num_workers=1"],
    ],
)
def test_indexed_files_give_the_same_batches_everywhere_and_a_state_moves_between(store, config, tmp_path, overrides):
    folder = tmp_path / "corpus"
    write_corpus(folder / "a", 24)
    write_corpus(folder / "b", 4, dtype=np.int32, first_id=70_000)
    roots = [store.upload(folder, "s3"), store.upload(folder, "msc"), str(folder)]
    configs = [config(*(override.replace("ROOT", root) for override in overrides)) for root in roots]
    expected = everything(configs[-1])
    for fault in ("throttle", "cut", "short"):
        store.proxy.fail(fault, containing=".bin")
    assert len(expected) > 8 and relay(configs) == expected
    if len(overrides) == 1:
        assert everything(configs[0]) == everything(configs[1]) == expected


@pytest.mark.parametrize("data", [["data=stream"], ["data=text", "data.cache=false"]])
def test_raw_files_give_the_same_batches_everywhere_and_a_state_moves_between(store, config, tmp_path, data):
    folder = write_raw_files(tmp_path / "raw")
    roots = [store.upload(folder, "s3"), store.upload(folder, "msc"), folder]
    configs = [config(*data, f"data.path={root}", "packing.window=16") for root in roots]
    expected = everything(configs[-1])
    assert len(expected) > 8 and relay(configs) == expected


@pytest.mark.parametrize("protocol", ["s3", "msc"])
def test_prepare_reads_from_a_store_and_writes_to_one(store, config, tmp_path, protocol):
    folder, output = write_raw_files(tmp_path / "raw"), store.url(protocol)
    for source, target in ((folder, tmp_path / "prepared"), (store.upload(folder, protocol), output)):
        run_job(config("task=prepare", "data=text", f"data.path={source}", f"task.output={target}"), tmp_path / "run")
    expected = everything(config(f"data.path={tmp_path}/prepared"))
    assert len(expected) > 8 and everything(config(f"data.path={output}")) == expected


@pytest.mark.parametrize("data", ["indexed", "gpt"])
def test_a_rank_fetches_little_more_than_its_own_tokens_and_a_node_fetches_the_index_once(
    store, config, tmp_path, data
):
    with IndexedWriter(tmp_path / "corpus" / "web", np.uint16) as writer:
        writer.add_documents(np.arange(64 * 20_000) % 50_000, [20_000] * 64)
    url = store.upload(tmp_path / "corpus")
    cfg = config(f"data={data}", f"data.path={url}/web", "packing.seq_len=20000", "dataloader.global_batch_size=16")
    for rank in range(2):
        with hp.build_dataloader(cfg, dp_rank=rank, dp_size=4) as loader:
            loader.state_dict()
            opening = len(store.proxy.gets(".bin"))
            used = 2 * sum(int(batch["packing_length"].sum()) for batch in loader)
        assert used <= sum(get.size for get in store.proxy.gets(".bin")[opening:]) <= 1.26 * used
    assert len(store.proxy.gets(".idx")) == 1


@pytest.mark.parametrize("protocol", ["s3", "msc"])
def test_a_corpus_that_is_replaced_under_a_loader_stops_it(store, config, tmp_path, protocol):
    write_corpus(tmp_path / "corpus" / "a", 20)
    url = store.upload(tmp_path / "corpus", protocol)
    with hp.build_dataloader(config(f"data.path={url}/a")) as loader:
        store.write(f"{url}/a.bin", (tmp_path / "corpus" / "a.bin").read_bytes()[::-1])
        with pytest.raises(DataError, match=f"{url}/a.bin changed during the run"):
            next(iter(loader))


@pytest.mark.parametrize("override", [f"+storage.options.secret={SECRET}", f"data.path='s3://id:{SECRET}@corpora/a'"])
def test_a_loader_refuses_a_credential_without_showing_it(store, override):
    with pytest.raises(ConfigError, match="credential") as caught:
        hp.build_dataloader(hp.compose_config([*store.overrides, override]))
    assert SECRET not in str(caught.value) and not store.proxy.requests
