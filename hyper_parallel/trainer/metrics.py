"""A run's `metrics.jsonl`: a line a step."""

import json
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from hyper_parallel.data.cache import disk_errors


class MetricsFile:
    """Appends after `step`. Later lines, which a killed run wrote past its last checkpoint, are cut off first."""

    def __init__(self, run: Path, step: int) -> None:
        self._path = run / "metrics.jsonl"
        with self._explained():
            self._file = self._path.open("a+b")
        self._file.seek(0)
        kept = 0
        for line in self._file:
            if not _is_before(line, step):
                break
            kept += len(line)
        self._file.truncate(kept)

    def write(self, metrics: dict[str, Any]) -> None:
        with self._explained():
            self._file.write(json.dumps(metrics).encode() + b"\n")
            self._file.flush()

    def sync(self) -> None:
        with self._explained():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._explained():
            self._file.close()

    def _explained(self) -> AbstractContextManager[None]:
        return disk_errors(self._path, "hydra.run.dir")


def _is_before(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= step
    except ValueError:
        return False
