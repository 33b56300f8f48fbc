"""The number of cores that this process may use, and temporary environment variables."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numba

_cores: ContextVar[int | None] = ContextVar("cores", default=None)


def core_count() -> int:
    return _cores.get() or int(numba.config.NUMBA_DEFAULT_NUM_THREADS)


@contextmanager
def using_cores(count: int | None) -> Iterator[None]:
    """Inside the block, work that takes a process for each core takes `count` of them. None changes nothing."""
    token = _cores.set(count or _cores.get())
    try:
        yield
    finally:
        _cores.reset(token)


@contextmanager
def environment(**values: str | None) -> Iterator[None]:
    """Set these variables inside the block, or unset those that are None.

    `unittest.mock.patch.dict` is not used, because it empties the whole environment for a moment when it exits, while
    other threads may read it.
    """

    def assign(new: dict[str, str | None]) -> None:
        for name, value in new.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)
