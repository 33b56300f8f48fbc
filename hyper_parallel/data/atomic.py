"""Local files and folders that appear whole or not at all."""

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(targets: Mapping[Path, Path], stale: Iterable[Path] = ()) -> None:
    """Rename each finished file or folder to its target, in order. `stale` files go once the new ones are safe."""
    # A network disk may report that it is full only now, and a power cut must not leave whole names on empty files.
    for partial in targets:
        for file in filter(Path.is_file, (partial, *partial.rglob("*"))):
            sync(file)
    for file in stale:
        file.unlink(missing_ok=True)
    for partial, target in targets.items():
        partial.replace(target)


@contextmanager
def atomic_file(target: Path) -> Iterator[Path]:
    """A hidden path to write, which becomes `target` unless the block raises."""
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        publish({partial: target})
    finally:
        partial.unlink(missing_ok=True)
