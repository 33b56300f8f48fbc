import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from omegaconf import OmegaConf

from hyper_parallel.data.dataset import Origin
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.trainer.config.target import Target

HERE = "tests.trainer.config.test_target"


@dataclass
class Box:
    size: int = 1
    content: object = None


class Crate(Box):
    def __init__(self, label="", **options):
        super().__init__(**options)


def anything(name=None, **options):
    return {"name": name, **options}


def scale(samples, factor=1):
    return [sample * factor for sample in samples]


def make_scaler(factor=1):
    return lambda samples: scale(samples, factor)


def fail():
    raise DataError("a.jsonl is missing.")


def test_run_time_arguments_win_and_those_not_named_are_left_out():
    target = Target(f"{HERE}.Box", size=2)
    assert vars(target.build(content="a", other=1)) == {"size": 2, "content": "a"}
    assert target.build(size=3).size == 3
    assert Target(f"{HERE}.anything", extra=1).build(name="a", seed=7) == {"name": "a", "extra": 1}


def test_a_subclass_that_passes_its_keywords_on_accepts_those_of_its_base():
    assert Target(Crate).build(size=5, other=1).size == 5


@pytest.mark.parametrize("value", [Box(), Origin("a", 1), np.arange(3), {"_target_": "x"}, OmegaConf.create({"a": 1})])
def test_run_time_objects_arrive_untouched(value):
    assert Target(f"{HERE}.Box").build(content=value).content is value


def test_configured_values_arrive_resolved_once_and_plain():
    cfg = OmegaConf.create({"n": 3, "a": {"_target_": f"{HERE}.Box", "content": {"list": ["${n}", r"\${n}"]}}})
    content = Target.from_config(cfg.a, "a").build().content
    assert type(content) is dict and content == {"list": [3, "${n}"]}


def test_nested_targets_are_built_unless_replaced():
    assert Target(Box, content=[{"_target_": f"{HERE}.Box", "size": 4}]).build().content[0].size == 4
    assert Target(Box, content={"_target_": f"{HERE}.fail"}).build(content=1).content == 1
    assert Target(Box, _recursive_=False, content={"_target_": "no.such"}).build().content == {"_target_": "no.such"}


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"_target_": "no_such_module.f"}, "a._target_=no_such_module.f cannot be loaded: No module named"),
        ({"_target_": f"{HERE}.Bx"}, r"a._target_=.*Bx cannot be loaded"),
        ({"size": 1}, "a._target_ must be the dotted name"),
        ({"_target_": f"{HERE}.Box", "sise": 1}, "a.sise is not an option .* Did you mean size"),
        ({"_target_": f"{HERE}.Box", "content": {"b": {"_target_": f"{HERE}.Box", "x": 1}}}, "a.content.b.x is not"),
        (OmegaConf.create({"_target_": f"{HERE}.Box", "size": "${nowhere}"}), "size: .*nowhere"),
        ("text", "a='text' must be a section"),
    ],
)
def test_a_mistake_is_refused_on_loading_with_its_key(node, message):
    with pytest.raises(ConfigError, match=message):
        Target.from_config(node, "a")


def test_a_missing_argument_is_named():
    with pytest.raises(ConfigError, match=r"\+a.samples="):
        Target.from_config({"_target_": f"{HERE}.scale"}, "a").build()


def test_our_errors_come_out_unwrapped():
    with pytest.raises(DataError, match=r"^a.jsonl is missing.$"):
        Target(Box, content={"_target_": f"{HERE}.fail"}).build()


def test_a_callback_is_a_bound_function_or_what_a_class_or_factory_returns():
    assert Target(scale).build_callback(pad_id=0) is scale
    assert Target(f"{HERE}.scale", factor=2).build_callback()([1]) == [2]
    assert Target(f"{HERE}.make_scaler").build_callback(factor=3)([1]) == [3]
    assert Target(Box).build_callback(size=2) == Box(2)


def test_a_target_gives_its_yaml_back_and_copies_and_pickles():
    node = {"_target_": f"{HERE}.anything", "name": "a", "inner": {"_target_": f"{HERE}.Box"}}
    target = Target.from_config(node, "a")
    assert target.to_dict() == node and target.name == "a"
    assert copy.deepcopy(target) == pickle.loads(pickle.dumps(target)) == target
    assert not hasattr(target, "other")
