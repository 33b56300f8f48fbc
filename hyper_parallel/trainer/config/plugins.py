"""The `plugins` setting."""

from importlib import import_module
from typing import Any

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.trainer.config.target import plain


def import_plugins(cfg: Any) -> None:
    """Import the modules that it names, so that they can register formats."""
    plugins = plain(cfg.plugins, "plugins")
    for name in plugins if isinstance(plugins, list) else [] if plugins is None else [plugins]:
        if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
            raise ConfigError(f"plugins names {name}, but it takes names of modules, such as [my_package.formats].")
        try:
            import_module(name)
        except ImportError as error:
            raise ConfigError(
                f"plugins names {name}, which cannot be imported: {error}. Install it, or put it on PYTHONPATH."
            ) from error
