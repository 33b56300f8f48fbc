"""The package's logger, which prints info from rank 0 and warnings and errors from every rank."""

import logging
import os
import re
import sys
from datetime import datetime
from functools import lru_cache

from hyper_parallel.data.constants import DATASET_DATE_FORMAT, DATASET_LOG_FORMAT, DATASET_LOGGER_NAME

# Controls, and characters that hide text or turn it around.
_CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\ud800-\udfff"
    r"\U000e0000-\U000e007f]"
)


def printable(text: str) -> str:
    """Escape control characters, so that text from data or from a path is safe to print in a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)


def global_rank() -> int:
    """This process's rank, without importing torch."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return int(dist.get_rank())
    return int(os.environ.get("RANK", "0"))


def _filter_by_rank(record: logging.LogRecord) -> bool:
    record.rank_id = rank = global_rank()
    return rank == 0 or record.levelno >= logging.WARNING


def _write_out_controls(record: logging.LogRecord) -> bool:
    """Escape control characters. It is a filter on the logger, so it applies to a user's handlers too."""
    if (shown := printable(message := record.getMessage())) != message:
        record.msg, record.args = shown, None
    return True


class DatasetFormatter(logging.Formatter):
    """The package's line format, with the microseconds that logging's own formatter lacks."""

    def __init__(self) -> None:
        super().__init__(DATASET_LOG_FORMAT, DATASET_DATE_FORMAT)

    def formatTime(self, record: logging.LogRecord, datefmt: str | None = None) -> str:
        return datetime.fromtimestamp(record.created).strftime(datefmt or DATASET_DATE_FORMAT)


logger = logging.getLogger(DATASET_LOGGER_NAME)
logger.addFilter(_filter_by_rank)
logger.addFilter(_write_out_controls)


def enable_logging(level: int = logging.INFO) -> None:
    """Print the package's messages to standard error. Calling it again adds no second handler."""
    if not any(isinstance(handler.formatter, DatasetFormatter) for handler in logger.handlers):
        handler = logging.StreamHandler()
        handler.setFormatter(DatasetFormatter())
        logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    """Log a warning unless the same one was logged recently, as happens when several splits open the same files."""
    logger.warning("%s", message)


@lru_cache(maxsize=256)
def tell_once(message: str) -> None:
    """`warn_once`, for a message that is no warning."""
    logger.info("%s", message)
