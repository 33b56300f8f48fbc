"""Shows the progress of long work: a bar on a terminal, and an occasional plain line elsewhere."""

import logging
import math
import sys
import time
from typing import TYPE_CHECKING, Self

from hyper_parallel.data.logger import global_rank, logger, printable

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

SECONDS_BETWEEN_LINES = 2
_BAR_SECONDS, _LOG_SECONDS = 0.2, 10.0


class ProgressDisplay:
    """Shows the latest status text and, if there is a `total`, how much of it is `done`.

    By default it writes to standard error or the log, and erases its bar at the end. With `is_output` it is the
    program's result: it writes to standard output, and its first and last texts remain.
    """

    def __init__(self, total: int | None = None, done: int = 0, *, is_output: bool = False) -> None:
        self._is_output, self._held = is_output, ""
        self._done: int | None = done
        self._shown = -math.inf if is_output else time.monotonic()
        self._seconds: float = SECONDS_BETWEEN_LINES if is_output else _LOG_SECONDS
        self._bar: Bar | None = None
        if (sys.stdout if is_output else sys.stderr).isatty() and global_rank() == 0:
            self._bar, self._seconds = _make_bar(is_output), _BAR_SECONDS
            self._task = self._bar.add_task("", total=total, completed=done)
            self._bar.start()
            logger.addFilter(self._make_room)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def show(self, text: str, done: int | None = None, *, keep: bool = False) -> None:
        """Update the status. Updates are throttled, but a text with `keep` is always printed, above the bar."""
        self._held, self._done = text, done
        if keep and self._bar is not None:
            self._bar.console.out(printable(text), highlight=False)
        if keep or time.monotonic() - self._shown >= self._seconds:
            self._draw()

    def close(self) -> None:
        if self._is_output and self._held:
            self._draw()
        if self._bar is not None:
            logger.removeFilter(self._make_room)
            self._bar.stop()

    def _draw(self) -> None:
        text, self._held, self._shown = printable(self._held), "", time.monotonic()
        if self._bar is not None:
            self._bar.update(self._task, completed=self._done, description=text, refresh=True)
        elif self._is_output:
            print(text, flush=True)
        else:
            logger.info("%s", text)

    def _make_room(self, record: logging.LogRecord) -> bool:
        """Erase the bar before a log message is printed, because log handlers bypass rich. It is redrawn below."""
        if self._bar is not None:
            print("\r\x1b[2K", end="", file=self._bar.console.file, flush=True)
        return True


def _make_bar(is_output: bool) -> "Bar":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=not is_output),
        # No refreshing thread, because workers are forked while it shows.
        auto_refresh=False,
        transient=not is_output,
        # Rich would move what is printed to one stream, perhaps a file, to the bar's.
        redirect_stdout=sys.stdout.isatty(),
        redirect_stderr=sys.stderr.isatty(),
    )
