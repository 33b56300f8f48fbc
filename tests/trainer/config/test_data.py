import copy
import functools
import pickle

import pytest

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.registry import DatasetRegistry
from hyper_parallel.trainer.config import data
from hyper_parallel.trainer.config.data import DataLoaderConfig, DatasetConfig, ModelAssetsConfig
from hyper_parallel.trainer.config.target import Target

HERE = "tests.trainer.config.test_data"


def built_in(*, path=None, block=16, weights=(1, 2)):
    return "built in"


def wants_all(*, path=None, tokenizer=None, chat_template=None, data_transform=None):
    return tokenizer, chat_template, data_transform


def wants_nothing():
    return "nothing"


def make_tokenizer():
    return object()


def make_assets():
    return {"tokenizer": "own tokenizer"}


def make_template(tokenizer):
    return ["template", tokenizer]


def transform(record, tokenizer):
    return [record, tokenizer]


def make_loader(dataset, batch_size=1, collate_fn=None, sampler_type=None):
    return dataset, batch_size, collate_fn, sampler_type


def fail():
    raise AssertionError("built without need")


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    registry = DatasetRegistry()
    registry.register("own")(Target(f"{HERE}.wants_nothing").callable)
    # A builder counts as shipped by the package that it comes from.
    shipped = registry.register("shipped")(functools.wraps(built_in)(lambda **options: built_in(**options)))
    shipped.__module__ = "hyper_parallel.data.shipped"
    monkeypatch.setattr(data, "DATASET_REGISTRY", registry)


def test_type_or_target_decides_and_two_that_disagree_are_refused():
    for node in ({"type": "own"}, {"type": "own", "_target_": f"{HERE}.wants_nothing"}):
        assert DatasetConfig.from_config(node).build() == "nothing"
    assert DatasetConfig.from_config({"type": None, "_target_": f"{HERE}.built_in"}).build() == "built in"
    with pytest.raises(ConfigError, match=r"data.type=own .* data._target_"):
        DatasetConfig.from_config({"type": "own", "_target_": f"{HERE}.built_in"})
    with pytest.raises(ConfigError, match=r"Set data.type"):
        DatasetConfig.from_config({"path": "a"})


def test_shipped_keys_that_a_swapped_builder_lacks_are_dropped_only_while_unchanged():
    node = {"type": "own", "path": None, "block": 16, "weights": [1, 2]}
    assert DatasetConfig.from_config(node).target.arguments == {}
    with pytest.raises(ConfigError, match=r"data.block is not an option"):
        DatasetConfig.from_config(node | {"block": 17})


def test_one_tokenizer_serves_the_builder_the_template_and_the_transform():
    assets = {"tokenizer": Target(make_tokenizer), "chat_template": {"_target_": f"{HERE}.make_template"}}
    node = {"_target_": wants_all, "model_assets": assets, "data_transform": {"_target_": f"{HERE}.transform"}}
    tokenizer, template, bound = DatasetConfig.from_config(node).build(seed=1)
    assert template == ["template", tokenizer] and bound("record") == ["record", tokenizer]
    assert DatasetConfig.from_config(node).build(tokenizer="given")[1] == ["template", "given"]


def test_a_tokenizer_is_not_built_for_a_builder_that_does_not_ask():
    assert DatasetConfig(Target(wants_nothing), ModelAssetsConfig(tokenizer=Target(fail))).build() == "nothing"


def test_a_transform_that_the_builder_would_ignore_is_refused():
    with pytest.raises(ConfigError, match="data_transform is set"):
        DatasetConfig(Target(wants_nothing), data_transform=Target(transform)).build()


def test_model_assets_may_be_a_target_that_replaces_the_shipped_ones():
    assets = {"_target_": f"{HERE}.make_assets", "tokenizer": {"_target_": f"{HERE}.fail"}, "chat_template": None}
    config = DatasetConfig.from_config({"_target_": wants_all, "model_assets": assets})
    assert config.build() == ("own tokenizer", None, None)


def test_a_mistyped_asset_is_refused():
    with pytest.raises(ConfigError, match="Did you mean tokenizer"):
        ModelAssetsConfig.from_config({"tokeniser": None})


def test_the_loader_gets_the_fields_that_it_names():
    node = {"_target_": f"{HERE}.make_loader", "batch_size": 4, "collate_fn": Target(transform), "data_sharding": True}
    config = DataLoaderConfig.from_config(node)
    assert config.build(dataset="d") == ("d", 4, transform, "single")
    assert (config.batch_size, config.data_sharding, config.use_background_prefetcher) == (4, True, False)
    with pytest.raises(ConfigError, match="Did you mean cyclic"):
        DataLoaderConfig.from_config(node | {"sampler_type": "cyclc"})


@pytest.mark.parametrize(
    "config",
    [
        DatasetConfig(Target(f"{HERE}.wants_all", path="a"), ModelAssetsConfig("chatml", Target(f"{HERE}.fail"))),
        DataLoaderConfig(Target(f"{HERE}.make_loader", batch_size=2), get_batch=Target(f"{HERE}.transform")),
    ],
)
def test_a_section_is_flat_and_copies_and_pickles(config):
    assert config.to_dict().items() >= config.target.to_dict().items()
    assert type(config).from_config(config.to_dict()) == config
    assert copy.deepcopy(config) == pickle.loads(pickle.dumps(config)) == config
