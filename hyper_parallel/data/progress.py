"""How far preparing has come: a bar on a terminal, and a log line now and then elsewhere."""

import sys
import time
from typing import Any

from hyper_parallel.data.logger import global_rank, logger

_BAR_SECONDS, _LINE_SECONDS = 0.2, 10.0


class Progress:
    """`total` is the stored size of the input that this rank has left. A compressed file counts when it ends."""

    def __init__(self, total: int) -> None:
        self._total = max(total, 1)
        self._records = self._tokens = 0
        self._started = self._shown = time.monotonic()
        self._bar: Any = None
        if sys.stderr.isatty() and global_rank() == 0:
            from rich.console import Console
            from rich.progress import Progress as Bar

            # No refreshing thread, because workers are forked while it shows.
            self._bar = Bar(console=Console(stderr=True), auto_refresh=False, transient=True)
            self._task = self._bar.add_task("Preparing", total=self._total)
            self._bar.start()

    def add(self, records: int, tokens: int, done: int) -> None:
        self._records += records
        self._tokens += tokens
        now = time.monotonic()
        if now - self._shown < (_LINE_SECONDS if self._bar is None else _BAR_SECONDS):
            return
        self._shown = now
        text = (
            f"{self._records:,} records, {self._tokens:,} tokens, {self._tokens / (now - self._started):,.0f} a second"
        )
        if self._bar is None:
            logger.info("Preparing: %.0f%%, %s", 100 * done / self._total, text)
        else:
            self._bar.update(self._task, completed=done, description=text, refresh=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
