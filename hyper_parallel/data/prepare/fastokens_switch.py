"""The switch that turns fastokens off, and what happens when it gives other ids than the tokenizer does.

Only a sample of the records is compared, so after one mismatch no earlier result can be trusted. Work that has not
delivered anything yet starts again without fastokens. Any other work stops with an error.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from hyper_parallel.data.environment import environment
from hyper_parallel.data.errors import UserError, check_choice
from hyper_parallel.data.logger import logger

T = TypeVar("T")

# It is an environment variable because workers inherit it, and because no fingerprint may depend on it.
SWITCH = "HYPER_PARALLEL_FASTOKENS"


class FastokensMismatch(UserError):
    """fastokens gave wrong ids. This is not a `DataError`, because the record is good and must not be skipped."""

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
    """Turn fastokens off in this process, and in the workers that it starts from now on."""
    os.environ[SWITCH] = "0"


def switched_off() -> AbstractContextManager[None]:
    return environment(**{SWITCH: "0"})


def retry_without_fastokens(work: Callable[[], T]) -> T:
    """Run `work`, and after a mismatch run it again without fastokens. It must keep nothing from its first try."""
    try:
        return work()
    except FastokensMismatch as error:
        error.warn()
    with switched_off():
        return work()
