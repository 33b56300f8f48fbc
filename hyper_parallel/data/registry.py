"""The registry of dataset builders, by the name that `data.type` gives."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, TypeVar

from hyper_parallel.data.errors import ConfigError, suggest

Builder = TypeVar("Builder", bound=Callable[..., Any])


class DatasetRegistry:
    """Maps names to builders. `modules` are imported at the first lookup, so that their formats can register."""

    def __init__(self, modules: tuple[str, ...] = ()) -> None:
        self._builders: dict[str, Callable[..., Any]] = {}
        self._modules = modules

    def register(self, name: str) -> Callable[[Builder], Builder]:
        """Return a decorator that registers a builder under `name`."""
        if not isinstance(name, str) or not name.strip():
            raise ConfigError(f"A dataset type needs a non-empty name, not {name!r}.")

        def add(builder: Builder) -> Builder:
            # A built-in format registers while its module is being imported, and must not import the others.
            known = self._builders if builder.__module__ in self._modules else self._all()
            if name in known:
                raise ConfigError(f"The dataset type {name!r} is already registered. Choose another name.")
            self._builders[name] = builder
            return builder

        return add

    def get(self, name: str) -> Callable[..., Any]:
        """The builder of this name, or a `ConfigError` that lists the known ones."""
        if name not in self._builders and name not in self._all():
            names = self.names()
            raise ConfigError(
                f"The dataset type {name!r} is unknown.{suggest(name, names)} Known types: {', '.join(names)}. "
                "A module listed in plugins=[...] can register more."
            )
        return self._builders[name]

    def names(self) -> list[str]:
        """All registered names, sorted."""
        return sorted(self._all())

    def __contains__(self, name: object) -> bool:
        return name in self._all()

    def __iter__(self) -> Iterator[str]:
        return iter(self.names())

    def _all(self) -> dict[str, Callable[..., Any]]:
        for module in self._modules:
            import_module(module)
        return self._builders


DATASET_REGISTRY = DatasetRegistry(
    (
        "hyper_parallel.data.blend",
        "hyper_parallel.data.dummy",
        "hyper_parallel.data.indexed.gpt",
        "hyper_parallel.data.omni.build_dataset",
        "hyper_parallel.data.text.build_dataset",
    )
)


def build_dataset(name: str, /, **kwargs: Any) -> Any:
    """Call the builder that is registered as `name`."""
    return DATASET_REGISTRY.get(name)(**kwargs)
