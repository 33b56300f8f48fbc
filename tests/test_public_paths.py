"""`public_paths.txt` lists every import path that a release's docs, examples or `conf/` showed.

Add to it at each release. Take a line out only with an upgrade step in CHANGELOG.md.
"""

import re
from pathlib import Path
from pkgutil import resolve_name

from hydra.utils import get_object

from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.trainer.config.target import dotted_name
from tests.versions import can_import

TESTS = Path(__file__).parent


def unresolved(paths, resolve):
    missing = []
    for path in filter(can_import, paths):
        try:
            resolve(path)
        except (ImportError, AttributeError):
            missing.append(path)
    return missing


def test_every_path_that_a_release_showed_still_imports():
    assert unresolved((TESTS / "public_paths.txt").read_text().split(), resolve_name) == []


def test_every_target_in_a_stored_config_still_resolves():
    files = [file for file in (TESTS / "stored").rglob("*") if file.suffix in (".yaml", ".json")]
    found = {path for file in files for path in re.findall(r"_target_\W+(hyper_parallel[\w.]+)", file.read_text())}
    assert "hyper_parallel.distributed_data.loader.PackingDataLoader" in found
    assert unresolved(sorted(found), get_object) == []


def test_builders_keep_the_names_that_saved_configs_hold():
    released = {
        "blend": "blend.build_blend_dataset",
        "chat": "text.build_dataset.build_online_chat_mapping_dataset",
        "dummy": "dummy.DummyDataset",
        "gpt": "indexed.gpt.build_gpt_dataset",
        "indexed": "text.build_dataset.build_indexed_text_dataset",
        "omni": "omni.build_dataset.build_omni_dataset",
        "stream": "text.build_dataset.build_online_iterable_dataset",
        "text": "text.build_dataset.build_online_text_mapping_dataset",
    }
    found = {name: dotted_name(DATASET_REGISTRY.get(name)).removeprefix("hyper_parallel.data.") for name in released}
    assert found == released
