"""The table, CSV and chart that close a sweep."""

import json
from pathlib import Path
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
from hyper_parallel.tasks.report.chart import INSTALL_HINT, can_draw
from hyper_parallel.tasks.report.wording import percent
from hyper_parallel.tasks.sweep.chart import write_sweep_chart
from hyper_parallel.tasks.sweep.ranking import Job, Ranking, gentlest

_SHARES = {
    "Padded": "padding_share",
    "Idle": "idle_share",
    "Lockstep": "lockstep_idle_share",
    "Cut": "cut_share",
    "Dropped": "dropped_share",
}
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

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        if self._folder is None:
            return
        if not self._jobs:
            for name in ("sweep.csv", "sweep.png"):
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
    folder = config.hydra.runtime.output_dir
    # A folder that is used again may hold the summary of an earlier sweep, so a file alone does not mean success.
    succeeded = job_return.status == JobStatus.COMPLETED and not job_return.return_value.get("exit_code")
    summary = json.loads(Path(folder, "summary.json").read_text(encoding="utf-8")) if succeeded else None
    try:
        seq_len = config.packing.seq_len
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
        best, gentle = group[0], gentlest(group)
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
