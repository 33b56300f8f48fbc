"""How a failure is shown: a user's mistake in a few lines, a fault with its traceback, and once for all ranks."""

import os
import re
import sys
import traceback
from contextlib import suppress
from datetime import timedelta

import yaml
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from hyper_parallel.data.errors import UserError
from hyper_parallel.data.logger import printable
from hyper_parallel.data.storage.secrets import redact
from hyper_parallel.trainer.config.refusals import explain
from hyper_parallel.trainer.launch.ranks import connect

TRACEBACK_VARIABLE = "HYPER_PARALLEL_TRACEBACK"
CONFIG_ERRORS = (UserError, HydraException, OmegaConfBaseException, yaml.YAMLError)

# The lines that OmegaConf adds about its own types.
_OMEGACONF_DETAIL = re.compile(r"^\s+(object_type|reference_type)=.*\n?", re.MULTILINE)


def describe(error: BaseException, mistakes: tuple[type[BaseException], ...] = CONFIG_ERRORS) -> str:
    if not isinstance(error, mistakes) or os.environ.get(TRACEBACK_VARIABLE):
        return printable("".join(traceback.format_exception(error)).rstrip())
    text = str(explain(error) if isinstance(error, HydraException) else error).strip()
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
