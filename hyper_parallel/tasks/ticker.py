"""Progress of a long task: one changing line on a terminal, and a log line now and then elsewhere."""

import shutil
import sys
import time

from hyper_parallel.data.logger import logger
from hyper_parallel.trainer.launch.failure import printable

_LIVE_SECONDS, _LOG_SECONDS = 0.2, 10.0


class Ticker:
    def __init__(self) -> None:
        self._is_live = sys.stderr.isatty()
        self._shown = time.monotonic()

    def __enter__(self) -> "Ticker":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_live:
            _replace_line("")

    def show(self, text: str) -> None:
        if time.monotonic() - self._shown >= (_LIVE_SECONDS if self._is_live else _LOG_SECONDS):
            self._shown = time.monotonic()
            if self._is_live:
                _replace_line(printable(text)[: shutil.get_terminal_size().columns - 1])
            else:
                logger.info("%s", printable(text))


def _replace_line(text: str) -> None:
    # The cursor goes back to the line's start, so that a log message replaces the line too.
    print(f"\x1b[2K{text}", end="\r", file=sys.stderr, flush=True)
