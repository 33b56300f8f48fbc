"""`released_names.json` lists each released module with the public names that it defined. Entries are only added."""

import json
import pickle
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest

from hyper_parallel.aliases import MOVED
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.trainer.config.target import Target, dotted_name
from tests.stored.signatures import parameters

RELEASED = json.loads(Path(__file__).with_name("released_names.json").read_text())


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_module_still_has_its_public_names(path):
    module = import_module(path)
    assert [name for name in RELEASED[path] if not hasattr(module, name)] == []


def test_every_alias_leads_somewhere():
    for old, new in MOVED.items():
        path, _, name = old.partition(":")
        new_path, _, new_name = new.partition(":")
        found, expected = import_module(f"hyper_parallel.{path}"), import_module(f"hyper_parallel.{new_path}")
        assert (getattr(found, name) is getattr(expected, new_name or name)) if name else (found is expected), old


def test_an_old_path_serves_as_a_target_and_pickles():
    limits = Target("hyper_parallel.trainer.model_limits.ModelLimits", vocab_size=7).build()
    assert pickle.loads(pickle.dumps(limits)).vocab_size == 7


def test_an_unknown_name_is_still_an_error():
    with pytest.raises(ImportError, match="no_such_name"):
        from hyper_parallel.trainer.loss import no_such_name  # noqa: F401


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


def test_every_released_call_can_still_be_made():
    broken = []
    for line in Path(__file__).with_name("released_signatures.txt").read_text().splitlines():
        place, *released = line.split()
        path, _, name = place.partition(":")
        try:
            now = parameters(attrgetter(name)(import_module(path)))
        except AttributeError:
            broken.append(f"{place} is gone")
            continue
        by_place = [[each.strip("?") for each in side if each[0] not in "=*"] for side in (released, now)]
        names = [{each.strip("=?") for each in side} for side in (released, now)]
        needed = [{each.strip("=") for each in side if each[-1] != "?" and each[0] != "*"} for side in (released, now)]
        if by_place[1][: len(by_place[0])] != by_place[0] or names[0] - names[1] or needed[1] - needed[0]:
            broken.append(f"{place} took {released} and takes {now}")
    assert not broken, "\n".join(broken)
