"""What commit 06165e9 wrote must open in this one. Never edit `v1_more` to make this pass."""

import json
import shutil

import pytest
from omegaconf import OmegaConf

import hyper_parallel as hp
from tests.stored.more_cases import (
    CACHED,
    LOADERS,
    MORE,
    RUNS,
    WHOLE_RUN,
    cache_entries,
    epoch_digests,
    inspect_run,
    lay_out,
    next_digests,
    open_case,
)

# These were fingerprinted as "partial", whatever the function and its arguments. Only their states have to hold.
AMBIGUOUS = {"transform_bound_uncached", "transform_bound_stream"}


def read(name):
    return json.loads((MORE / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    with lay_out(tmp_path_factory.mktemp("inputs")) as folder:
        yield folder


@pytest.fixture(autouse=True)
def _among_the_inputs(inputs, monkeypatch):
    monkeypatch.chdir(inputs)


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_starts_and_resumes_as_it_did(name, tmp_path):
    stored = read(f"loaders/{name}")
    with open_case(name, tmp_path, "dataloader.order_version=1") as loader:
        if name not in AMBIGUOUS:
            assert json.loads(json.dumps(loader.fingerprints())) == stored["fingerprints"]
        assert next_digests(loader, len(stored["before"])) == stored["before"]
    with open_case(name, tmp_path) as loader:
        loader.load_state_dict(stored["state"])
        assert epoch_digests(loader) == stored["epochs"]
    # An omni key holds the absolute path of its records, so only the one for a store is the same everywhere.
    if name != "omni":
        assert cache_entries(tmp_path) == stored["cache"]


@pytest.mark.parametrize("name", CACHED)
def test_a_stored_cache_entry_is_found_and_not_built_again(name, tmp_path):
    stored = read(f"loaders/{name}")
    cache_dir = shutil.copytree(MORE / "caches" / name, tmp_path / "cache")

    def written():
        return {path: path.stat().st_mtime_ns for path in cache_dir.glob("[!.]*/**/*") if path.is_file()}

    before = written()
    with open_case(name, cache_dir) as loader:
        loader.load_state_dict(stored["state"])
        assert epoch_digests(loader, 1) == stored["epochs"][:1]
    assert cache_entries(cache_dir) == stored["cache"]
    assert written() == before


@pytest.mark.parametrize("name", RUNS)
def test_a_saved_config_builds_its_loader(name, tmp_path):
    batches = read(f"runs/{name}")["batches"]
    cfg = OmegaConf.load(MORE / "runs" / name / "config.yaml")
    cfg.cache_dir = str(tmp_path)
    with hp.build_dataloader(cfg) as loader:
        assert next_digests(loader, len(batches)) == batches


@pytest.mark.parametrize("name", RUNS)
def test_a_saved_run_is_inspected_without_being_trusted(name, tmp_path):
    assert inspect_run(MORE / "runs" / name, tmp_path) == read(f"runs/{name}")["inspect"]


def test_a_saved_run_is_replayed_to_its_last_logged_step(tmp_path):
    run = MORE / "runs" / WHOLE_RUN
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert inspect_run(run, tmp_path, last["step"])["tokens"] == last["tokens"]
