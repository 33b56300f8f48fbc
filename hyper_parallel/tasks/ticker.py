"""Progress of a long task: one changing line on a terminal, and a log line now and then elsewhere."""

import sys
import time

from rich.console import Console
from rich.live import Live
from rich.text import Text

from hyper_parallel.data.logger import logger
from hyper_parallel.trainer.failure import printable

_LIVE_SECONDS, _LOG_SECONDS = 0.2, 10.0


class Ticker:
    def __init__(self) -> None:
        # No refreshing thread, because workers may be forked while it shows.
        live = Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
        self._live = live if sys.stderr.isatty() else None
        self._shown = time.monotonic()

    def __enter__(self) -> "Ticker":
        if self._live is not None:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live is not None:
            self._live.stop()

    def show(self, text: str) -> None:
        if time.monotonic() - self._shown >= (_LOG_SECONDS if self._live is None else _LIVE_SECONDS):
            self._shown = time.monotonic()
            if self._live is None:
                logger.info("%s", printable(text))
            else:
                self._live.update(Text(printable(text)), refresh=True)
