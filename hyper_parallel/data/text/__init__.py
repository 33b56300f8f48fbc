"""Text and chat records to samples. Names load on first use, so importing this does not import transformers."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from hyper_parallel.data.constants import TEXT_LAZY_EXPORTS

__all__ = list(TEXT_LAZY_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in TEXT_LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(TEXT_LAZY_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *TEXT_LAZY_EXPORTS})


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Importing a submodule binds it on its package, which would hide the function `build_tokenizer`.
        if not (name in TEXT_LAZY_EXPORTS and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
