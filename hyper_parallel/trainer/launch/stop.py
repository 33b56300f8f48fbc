"""A request to stop, by SIGTERM or Ctrl-C, which the loop honours at the end of a step."""

import os
import signal
import threading
import time
from typing import Any, Self

from hyper_parallel.trainer.launch.ranks import add_up

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_listening: list["StopRequest"] = []


class StopRequest:
    """While entered, notes a signal instead of dying of it. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self._signal = 0
        self._time = 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in _SIGNALS}
        _listening.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _listening.remove(self)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def agree(self) -> int:
        """The number of a signal that any rank has had, or 0. Collective."""
        counts = add_up(*(self._signal == number for number in _SIGNALS))
        return next((int(number) for number, count in zip(_SIGNALS, counts, strict=True) if count), 0)

    def _note(self, number: int, _: object) -> None:
        if not self._signal:
            self._signal, self._time = number, time.monotonic()
        # One key press arrives twice under a launcher: from the terminal, and passed on by the agent.
        elif number == signal.SIGINT and time.monotonic() - self._time > 1:
            raise KeyboardInterrupt


def _leave_process_group() -> None:
    """torchrun and terminals signal a whole process group, and the last step still needs its loader workers."""
    if _listening:
        os.setpgrp()
        _listening[-1].__exit__()


os.register_at_fork(after_in_child=_leave_process_group)
