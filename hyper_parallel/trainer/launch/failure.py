"""How a failure is shown: a user's mistake in a few lines, a fault with its traceback, and once for all ranks."""

import os
import re
import sys
import traceback
from contextlib import suppress
from datetime import timedelta

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from hyper_parallel.data.errors import UserError, suggest
from hyper_parallel.data.logger import printable
from hyper_parallel.data.storage.secrets import redact
from hyper_parallel.trainer.launch.ranks import connect

TRACEBACK_VARIABLE = "HYPER_PARALLEL_TRACEBACK"
CONFIG_ERRORS = (UserError, HydraException, OmegaConfBaseException, yaml.YAMLError)

# The lines that OmegaConf adds about its own types.
_OMEGACONF_DETAIL = re.compile(r"^\s+(object_type|reference_type)=.*\n?", re.MULTILINE)


def describe(error: BaseException, mistakes: tuple[type[BaseException], ...] = CONFIG_ERRORS) -> str:
    if not isinstance(error, mistakes) or os.environ.get(TRACEBACK_VARIABLE):
        return printable("".join(traceback.format_exception(error)).rstrip())
    text, cause = str(error).strip(), error.__cause__
    if isinstance(error, OverrideParseException):
        text += "\nQuote a value that holds =, ~, a comma or non-ASCII letters twice: \"data.path='a=b.jsonl'\"."
    elif isinstance(error, MissingConfigException):
        text = " ".join(text.partition("Config search path")[0].replace("\n\n", ". ").split())
        text += "." + suggest(str(error.missing_cfg_file).rpartition("/")[2], error.options or ())
    elif isinstance(error, HydraException) and isinstance(cause, OmegaConfBaseException):
        if isinstance(cause, KeyError | AttributeError):
            section = cause.parent_node
            hint = suggest(cause.key, map(str, section)) if hasattr(section, "keys") else ""
            text = text.replace("\n", f"{hint}\n", 1) if "\n" in text else text + hint
        else:
            text += f"\n{cause}"
    return f"Error: {printable(redact(_OMEGACONF_DETAIL.sub('', text).rstrip()))}"


def report(error: BaseException, mistakes: tuple[type[BaseException], ...] = CONFIG_ERRORS) -> None:
    """Print the error, unless another rank failed first: this one is then the same, or only a broken connection."""
    stores = connect() if connect.cache_info().currsize else None
    # The store is gone if the process that held it has died.
    with suppress(RuntimeError):
        if stores is not None and stores.attempt.add("failures", 1) > 1:
            stores.attempt.wait(["reported"], timedelta(seconds=10))
            return
    print(describe(error, mistakes), file=sys.stderr, flush=True)
    with suppress(RuntimeError):
        if stores is not None:
            stores.attempt.set("reported", "")
