"""Every check that needs no data, so that a mistake fails before any work starts."""

from typing import Any

from hyper_parallel.data.errors import check_integer, suggest
from hyper_parallel.data.logger import logger
from hyper_parallel.data.storage.secrets import check_no_credentials
from hyper_parallel.trainer.config.schema import SECTIONS, read_section
from hyper_parallel.trainer.config.target import Target, plain

_VALUES = ("seed", "cache_dir", "plugins", "phases", "fields")
_TARGETS = ("data", "dataloader", "packing", "storage", "model", "task")


def check_config(cfg: Any) -> None:
    """Raise `ConfigError` for a wrong key or value. An unknown top-level key may be the user's, so it only warns."""
    from hyper_parallel.trainer.build import LoaderParts

    check_no_credentials({key: plain(cfg[key], key) for key in ("storage", "data", "dataloader", "task") if key in cfg})
    known = (*_VALUES, *_TARGETS, *SECTIONS)
    for key in cfg:
        if key not in known:
            logger.warning("%s is not a setting of hyper_parallel, and has no effect.%s", key, suggest(key, known))
    check_integer("seed", cfg.seed, least=0)
    for key, schema in SECTIONS.items():
        read_section(schema, cfg[key], key)
    LoaderParts(cfg)
    for key in ("model", "task"):
        if key in cfg:
            Target.from_config(cfg[key], key, shipped=tuple)
