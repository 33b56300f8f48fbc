import pytest

from hyper_parallel.data.registry import DATASET_REGISTRY, DatasetRegistry, build_dataset


def test_a_registry_files_builders_by_name():
    registry = DatasetRegistry()
    assert registry.register("b")(dict) is dict
    registry.register("a")(list)
    assert (registry.names(), list(registry), registry.get("a")) == (["a", "b"], ["a", "b"], list)
    assert "a" in registry and "c" not in registry
    with pytest.raises(ValueError, match="Known types: a, b"):
        registry.get("c")
    with pytest.raises(ValueError, match="already registered"):
        registry.register("a")(set)
    with pytest.raises(ValueError, match="non-empty"):
        registry.register(" ")


def test_each_built_in_format_is_registered_and_keeps_its_name():
    assert {"blend", "chat", "dummy", "gpt", "indexed", "omni", "stream", "text"} <= set(DATASET_REGISTRY)
    assert len(build_dataset("dummy", num_samples=7)) == 7
    with pytest.raises(ValueError, match="already registered"):
        DATASET_REGISTRY.register("gpt")(dict)
