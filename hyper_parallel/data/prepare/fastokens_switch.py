"""Whether fastokens may be used, and what follows when it is caught giving other ids than the tokenizer's own.

Only a sample of records is compared, so one that differs puts all the others in doubt. Work that has handed out
nothing begins again without fastokens. Anything else stops.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from hyper_parallel.data.environment import environment
from hyper_parallel.data.errors import UserError, check_choice
from hyper_parallel.data.logger import logger

T = TypeVar("T")

# In the environment, because workers inherit it however they are started, and no fingerprint may depend on it.
SWITCH = "HYPER_PARALLEL_FASTOKENS"


class FastokensMismatch(UserError):
    """No `DataError`: the record is good, and must not be skipped."""

    def __init__(self, finding: str) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return (
            f"{self.finding} Records that were not compared may have got wrong ids too. "
            f"Set {SWITCH}=0 in the environment, and resume or start again."
        )

    def warn(self) -> None:
        logger.warning("%s Tokenising again from the start, without fastokens.", self.finding)


def is_fastokens_on() -> bool:
    value = os.environ.get(SWITCH) or "1"
    check_choice(SWITCH, value, ("0", "1"))
    return value == "1"


def switch_off() -> None:
    """For this process, and the workers that it starts from now on."""
    os.environ[SWITCH] = "0"


def switched_off() -> AbstractContextManager[None]:
    return environment(**{SWITCH: "0"})


def retry_without_fastokens(work: Callable[[], T]) -> T:
    """For work that can begin again, and keeps nothing of its first try."""
    try:
        return work()
    except FastokensMismatch as error:
        error.warn()
    with switched_off():
        return work()
