"""The folder that a task writes its results to, and the decorators that say how a task is run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

Task = TypeVar("Task", bound=Callable[..., Any])

_folder: ContextVar[Path] = ContextVar("run_folder")
_on_accept: ContextVar[Callable[[], None] | None] = ContextVar("on_accept", default=None)


def run_folder() -> Path:
    """The running job's folder: rank 0's Hydra output folder, the same on every rank."""
    try:
        return _folder.get()
    except LookupError:
        raise RuntimeError("No job is running. Call the task inside `with use_run_folder(path):`.") from None


@contextmanager
def use_run_folder(path: str | Path) -> Iterator[Path]:
    """Create the folder, and make `run_folder` return it inside the block."""
    folder = Path(path).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    token = _folder.set(folder)
    try:
        yield folder
    finally:
        _folder.reset(token)


@contextmanager
def when_accepted(action: Callable[[], None]) -> Iterator[None]:
    """Inside the block, the first call of `accept_job` runs `action`."""
    token = _on_accept.set(action)
    try:
        yield
    finally:
        _on_accept.reset(token)


def accept_job() -> None:
    """Say that the task's checks have passed, so that its config may replace an earlier job's in the run folder."""
    if (action := _on_accept.get()) is not None:
        _on_accept.set(None)
        action()


def checks_first(task: Task) -> Task:
    """Mark a task that calls `accept_job` itself. Until it does, an earlier job's files in the folder are kept."""
    task.checks_first = True  # type: ignore[attr-defined]
    return task


def single_process(task: Task) -> Task:
    """Mark a task that runs once: `launcher.nproc` starts no ranks for it, and under torchrun only rank 0 runs it."""
    task.is_single_process = True  # type: ignore[attr-defined]
    return task
