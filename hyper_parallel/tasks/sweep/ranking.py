"""A sweep's jobs, ranked within each row length."""

import csv
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hyper_parallel.distributed_data.stats import shares_of

# Shares that differ by less than this are alike: where an epoch happens to end moves them that much.
_TOLERANCE = 0.001
_COLUMNS = (
    *("score", "padding_share", "idle_share", "lockstep_idle_share", "cut_share", "dropped_share"),
    *("steps", "tokens", "dropped_tokens", "whole_epoch", "loss", "valid_loss", "tokens_per_second"),
)


@dataclass(frozen=True)
class Job:
    """`summary` is None for a job that failed.

    drops_steps: what it drops beyond truncation is whole steps, which are not chosen for their cost.
    """

    number: int
    overrides: Sequence[str]
    seq_len: int | None
    folder: str
    summary: dict[str, Any] | None
    drops_steps: bool = False

    @cached_property
    def figures(self) -> dict[str, Any]:
        """Empty unless the job delivered, or planned, a step."""
        return self.summary | shares_of(self.summary) if self.summary and self.summary.get("predicted_time") else {}

    @property
    def dropped_for_length(self) -> float:
        """The share of tokens whose loss could have raised its score."""
        figures = self.figures
        return (
            figures["truncated_tokens"] / max(figures["tokens_read"], 1)
            if self.drops_steps
            else figures["dropped_share"]
        )

    @property
    def status(self) -> str:
        return "failed" if self.summary is None else "ok" if self.figures else "no steps"

    @cached_property
    def settings(self) -> dict[str, str]:
        return {key: value for key, _, value in (override.partition("=") for override in self.overrides)}

    def command(self) -> str:
        """The overrides that train with this setting, quoted for a POSIX shell."""
        if "whole_epoch" not in self.figures:
            return shlex.join(self.overrides)
        kept = [each for each in self.overrides if not each.lstrip("+~").startswith(("task=", "task."))]
        # An experiment may choose task=plan by itself.
        return shlex.join([*kept, "task=train"] if "+experiment" in self.settings else kept)


class Ranking:
    """groups: the jobs of each `seq_len`: those that drop least by their score, and then the rest by what they drop.

    swept: the keys whose values differ between jobs.
    """

    def __init__(self, jobs: Sequence[Job]) -> None:
        keys = dict.fromkeys(key for job in jobs for key in job.settings)
        self.swept = [key for key in keys if len({job.settings.get(key) for job in jobs}) > 1]
        self.unranked = [job for job in jobs if not job.figures]
        self.groups: dict[Any, list[Job]] = {}
        for job in sorted((job for job in jobs if job.figures), key=lambda job: (job.seq_len, -job.figures["score"])):
            self.groups.setdefault(job.seq_len, []).append(job)
        for group in self.groups.values():
            # Dropping the samples that pack badly or cost most raises the score, and must not win by it.
            least = min(job.dropped_for_length for job in group)
            group.sort(key=lambda job: max(job.dropped_for_length, least + _TOLERANCE))

    def label(self, job: Job) -> str:
        """What sets a job apart in its group. A key loses its section unless another would then look the same."""
        keys = [key for key in self.swept if not (job.figures and key.lstrip("+") == "packing.seq_len")] or self.swept
        short = [key.rpartition(".")[2] for key in keys]
        names = (name if short.count(name) == 1 else key for key, name in zip(keys, short, strict=True))
        return " ".join(f"{name}={job.settings.get(key)}" for key, name in zip(keys, names, strict=True)) or "as given"

    def write_csv(self, path: Path) -> None:
        places = [(job, place) for group in self.groups.values() for place, job in enumerate(group, 1)]
        rows: list[list[Any]] = [["seq_len", "place", "job", "status", *self.swept, *_COLUMNS, "overrides", "folder"]]
        for job, place in [*places, *((job, None) for job in self.unranked)]:
            values = [*map(job.settings.get, self.swept), *map(job.figures.get, _COLUMNS)]
            rows.append([job.seq_len, place, job.number, job.status, *values, job.command(), job.folder])
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            csv.writer(file).writerows(map(_as_text, row) for row in rows)


def gentlest(group: Sequence[Job]) -> Job:
    """The best of the jobs that drop least and, among those, cut least."""
    for name in ("dropped_share", "cut_share"):
        least = min(job.figures[name] for job in group)
        group = [job for job in group if job.figures[name] <= least + _TOLERANCE]
    return group[0]


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula, as `+experiment=...` does."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
