"""Ranks the jobs of a sweep, and writes the table, the CSV file and the chart."""

import csv
import json
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from textwrap import wrap
from typing import Any

from hydra.core.utils import JobReturn, JobStatus, filter_overrides
from hydra.experimental.callback import Callback
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hyper_parallel.data.logger import global_rank, printable
from hyper_parallel.distributed_data.stats import shares_of
from hyper_parallel.tasks.report import COLOURS, INSTALL_HINT, can_draw, percent, render
from hyper_parallel.trainer.run_folder import folder_for

# Shares that differ by less than this are alike: where an epoch happens to end moves them that much.
_TOLERANCE = 0.001
_COLUMNS = (
    *("score", "padding_share", "idle_share", "lockstep_idle_share", "cut_share", "dropped_share"),
    *("steps", "tokens", "dropped_tokens", "whole_epoch", "loss", "valid_loss", "tokens_per_second"),
)


@dataclass(frozen=True)
class Job:
    """One job of a sweep. `summary` is None if it failed.

    drops_steps: apart from truncation, it drops only whole steps, which does not favour its score.
    """

    number: int
    overrides: Sequence[str]
    seq_len: int | None
    folder: str
    summary: dict[str, Any] | None
    drops_steps: bool = False

    @cached_property
    def figures(self) -> dict[str, Any]:
        """The summary with its derived shares. Empty if the job delivered or planned no step."""
        return self.summary | shares_of(self.summary) if self.summary and self.summary.get("predicted_time") else {}

    @property
    def dropped_for_length(self) -> float:
        """The share of tokens that were dropped in a way that could raise the job's score."""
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
    """The jobs of a sweep, in order of merit.

    groups: the jobs of each `seq_len`. Those that drop the fewest tokens come first, sorted by score. The rest follow,
        sorted by how much they drop.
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
        """The settings that distinguish a job in its group.

        Keys are shown without their section where that is clear.
        """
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


def least_lossy(group: Sequence[Job]) -> Job:
    """Of the jobs that drop the fewest tokens, and among those cut the fewest samples, the one that ranks best."""
    for name in ("dropped_share", "cut_share"):
        least = min(job.figures[name] for job in group)
        group = [job for job in group if job.figures[name] <= least + _TOLERANCE]
    return group[0]


def _as_text(cell: Any) -> Any:
    """Quote a cell that a spreadsheet would run as a formula, such as `+experiment=...`."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


_SHARES = {
    "Padded": "padding_share",
    "Idle": "idle_share",
    "Lockstep": "lockstep_idle_share",
    "Cut": "cut_share",
    "Dropped": "dropped_share",
}
_REPORTS = ("sweep.csv", "sweep.png")
_COST_KEYS = ("packing.attention_ratio", "packing.cost_model")


class SweepTable(Callback):
    """Ranks the jobs' summaries, on rank 0. A sweep of a task that counts no steps gets no table.

    It needs Hydra's own launcher, which runs the jobs one after another. `hydra/callbacks=[]` turns it off.
    """

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._jobs: list[Job] = []

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        if global_rank() == 0:
            self._folder = Path(config.hydra.sweep.dir).absolute()
            is_new = not (self._folder / "multirun.yaml").exists()
            for path in (self._folder / name for name in _REPORTS if is_new and (self._folder / name).exists()):
                # Hydra turns a callback's exception into a warning.
                sys.exit(f"Error: {path} was not written by a sweep. Choose another hydra.sweep.dir, or move it.")

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        if self._folder is None:
            return
        if not self._jobs:
            for name in _REPORTS:
                (self._folder / name).unlink(missing_ok=True)
        self._jobs.append(_read_job(config, job_return))
        # After every job, since a signal, or a failure under torchrun, ends the process before the sweep's end.
        if (ranking := Ranking(self._jobs)).groups:
            ranking.write_csv(self._folder / "sweep.csv")

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        if self._folder is None or not (ranking := Ranking(self._jobs)).groups:
            return
        print_ranking(Console(), ranking)
        print(f"\nTable  {printable(str(self._folder / 'sweep.csv'))}", flush=True)
        if can_draw():
            write_sweep_chart(self._folder / "sweep.png", ranking)
        print(f"Chart  {printable(str(self._folder / 'sweep.png')) if can_draw() else INSTALL_HINT}", flush=True)


def _read_job(config: DictConfig, job_return: JobReturn) -> Job:
    folder = str(folder_for(str(config.task.get("_target_")), Path(config.hydra.runtime.output_dir)))
    # A folder that is used again may hold the summary of an earlier sweep, so a file alone does not mean success.
    succeeded = job_return.status == JobStatus.COMPLETED and not job_return.return_value.get("exit_code")
    summary = json.loads(Path(folder, "summary.json").read_text(encoding="utf-8")) if succeeded else None
    try:
        seq_len = config.packing.seq_len or (summary or {}).get("seq_len", config.packing.default_seq_len)
        drops_steps = (
            bool(config.train.skip_steps or config.dataloader.drop_last) and config.packing.oversized != "drop"
        )
    except OmegaConfBaseException:
        seq_len, drops_steps = None, False
    return Job(
        config.hydra.job.num, filter_overrides(job_return.overrides or ()), seq_len, folder, summary, drops_steps
    )


def print_ranking(console: Console, ranking: Ranking) -> None:
    """Print the table, and the overrides of the best job at each row length."""
    jobs = [job for group in ranking.groups.values() for job in group]
    console.print("", _table(ranking, jobs), "")
    notes = [
        "Score: useful tokens per unit of predicted time, padding charged.",
        "Idle, like the score: if ranks meet once a step. Lockstep: idle if they meet at every micro-batch.",
        "Cut: samples split or truncated. Dropped: tokens never trained on.",
        "A job that drops more long samples than another is ranked after it, whatever its score.",
    ]
    if any(key.lstrip("+").startswith(_COST_KEYS) for key in ranking.swept):
        notes.append("These jobs differ in their cost model, so their scores are not in the same unit.")
    if not all(job.figures.get("whole_epoch", True) for job in jobs):
        notes.append("Some plans cover only the start of the epoch. Raise task.max_steps for more.")
    for note in notes:
        console.print(Text(note))
    for seq_len, group in ranking.groups.items():
        best, gentle = group[0], least_lossy(group)
        console.print()
        _recommend(console, f"Best at seq_len {seq_len:,}", best)
        if gentle is not best:
            cost = percent(1 - gentle.figures["score"] / best.figures["score"])
            _recommend(console, f"Gentler, scoring {cost} less", gentle)


def _recommend(console: Console, title: str, job: Job) -> None:
    cut, dropped = job.figures["cut_share"], job.figures["dropped_share"]
    harm = [f"cuts {percent(cut)} of samples"] * bool(cut) + [f"drops {percent(dropped)} of tokens"] * bool(dropped)
    console.print(
        Text.assemble((title, "bold"), f": job {job.number}", f", which {' and '.join(harm)}" if harm else "")
    )
    # Not wrapped, so that it can be pasted.
    console.out(f"  {printable(job.command())}", highlight=False)


def _table(ranking: Ranking, jobs: list[Job]) -> Table:
    formats = {"Steps": ("steps", ","), "Loss": ("loss", ".3f"), "Tokens/s": ("tokens_per_second", ",.0f")}
    extras = {name: way for name, way in formats.items() if any(job.figures.get(way[0]) is not None for job in jobs)}
    if "Tokens/s" in extras:
        del extras["Steps"]
    gap = int(len(extras) < 2)  # training's columns must fit 80 too
    table = Table(box=box.SIMPLE_HEAD, padding=(0, gap), pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("Job", justify="right", no_wrap=True)
    table.add_column("Setting", overflow="fold")
    for name in ("Score", *_SHARES, *extras):
        table.add_column(name, justify="right", no_wrap=True)
    for seq_len, group in ranking.groups.items():
        table.add_row("", Text(f"seq_len {seq_len:,}", "bold"))
        for job in group:
            figures = job.figures
            cells = [f"{figures['score']:.3f}", *(percent(figures[key]) for key in _SHARES.values())]
            cells += ["" if figures.get(key) is None else format(figures[key], spec) for key, spec in extras.values()]
            table.add_row(str(job.number), Text(printable(ranking.label(job))), *cells)
        table.add_section()
    for job in ranking.unranked:
        table.add_row(str(job.number), Text(printable(ranking.label(job))), job.status)
    return table


_MOST_BARS = 60
_LABEL_WIDTH = 48
_PANELS = (
    ("score", "Useful tokens per unit of predicted time", COLOURS[0]),
    ("cut_share", "Samples cut", COLOURS[1]),
    ("dropped_share", "Tokens dropped", COLOURS[5]),
)

# A group's heading has no job.
ChartLine = tuple[str, Job | None]


def write_sweep_chart(path: Path, ranking: Ranking) -> None:
    """Draw the ranking. A large sweep shows only each group's best jobs and its least lossy one."""
    lines: list[ChartLine] = []
    for seq_len, group in ranking.groups.items():
        most, gentle = max(_MOST_BARS // len(ranking.groups), 1), least_lossy(group)
        shown = [job for place, job in enumerate(group) if place < most or job is gentle]
        extent = f" ({len(shown)} of {len(group)} jobs)" if len(shown) < len(group) else ""
        lines.append((f"seq_len {seq_len:,}{extent}", None))
        for job in shown:
            label = wrap(printable(f"{ranking.label(job)}  (job {job.number})"), _LABEL_WIDTH, max_lines=2)
            lines.append(("\n".join(label), job))
    pitch = 0.4 if any("\n" in label for label, _ in lines) else 0.29
    path.write_bytes(render(partial(_draw, lines), 10, 0.5 + pitch * len(lines), "png"))


def _draw(lines: list[ChartLine], figure: Any) -> None:
    jobs = {place: job for place, (_, job) in enumerate(lines) if job is not None}
    panels = figure.subplots(1, 3, sharey=True, width_ratios=(3, 1.2, 1.2))
    for axes, (key, title, colour) in zip(panels, _PANELS, strict=True):
        values = [job.figures[key] for job in jobs.values()]
        bars = axes.barh(list(jobs), values, height=0.7, color=colour)
        axes.bar_label(bars, [f"{value:.3f}" if key == "score" else percent(value) for value in values], padding=3)
        # Both shares are drawn out of 100%, so that a small one looks small.
        axes.set(title=title, xticks=[], xlim=(0, max(values) * 1.15 if key == "score" else 1.45))
        axes.spines["bottom"].set_visible(False)
        axes.tick_params(axis="y", length=0, labelcolor="#1c2430")
    panels[0].set_yticks(range(len(lines)), [label for label, _ in lines])
    panels[0].set_ylim(len(lines) - 0.4, -0.5)
    for label, (_, job) in zip(panels[0].get_yticklabels(), lines, strict=True):
        label.set_fontweight("bold" if job is None else "normal")
