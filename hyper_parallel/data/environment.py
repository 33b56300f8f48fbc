"""The process's surroundings: its cores, and variables that are set for a while."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def environment(**values: str | None) -> Iterator[None]:
    """With these variables set, or for None unset."""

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
