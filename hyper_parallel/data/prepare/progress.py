"""How far preparing has come, in words."""

import time

from hyper_parallel.data.progress import ProgressDisplay


class Progress:
    """`total` is the stored size of the input that this rank has left. A compressed file counts when it ends."""

    def __init__(self, total: int) -> None:
        self._total = max(total, 1)
        self._records = self._tokens = 0
        self._started = time.perf_counter()
        self._display = ProgressDisplay(self._total)

    def add(self, records: int, tokens: int, done: int) -> None:
        self._records += records
        self._tokens += tokens
        rate = self._tokens / (time.perf_counter() - self._started)
        counts = f"{self._records:,} records, {self._tokens:,} tokens, {rate:,.0f} a second"
        self._display.show(f"Preparing: {done / self._total:.0%}, {counts}", done)

    def close(self) -> None:
        self._display.close()
