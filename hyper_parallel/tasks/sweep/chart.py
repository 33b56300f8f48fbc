"""A sweep as bars: each job's score, and beside it what the job cuts and drops."""

from functools import partial
from pathlib import Path
from textwrap import wrap
from typing import Any

from hyper_parallel.data.logger import printable
from hyper_parallel.tasks.report.chart import render
from hyper_parallel.tasks.report.page import COLOURS
from hyper_parallel.tasks.report.wording import percent
from hyper_parallel.tasks.sweep.ranking import Job, Ranking, gentlest

_MOST_BARS = 60
_LABEL_WIDTH = 48
_PANELS = (
    ("score", "Useful tokens per unit of predicted time", COLOURS[0]),
    ("cut_share", "Samples cut", COLOURS[1]),
    ("dropped_share", "Tokens dropped", COLOURS[5]),
)

# A group's heading has no job.
Line = tuple[str, Job | None]


def write_sweep_chart(path: Path, ranking: Ranking) -> None:
    """A large sweep shows each group's best jobs, and its gentlest."""
    lines: list[Line] = []
    for seq_len, group in ranking.groups.items():
        most, gentle = max(_MOST_BARS // len(ranking.groups), 1), gentlest(group)
        shown = [job for place, job in enumerate(group) if place < most or job is gentle]
        extent = f" ({len(shown)} of {len(group)} jobs)" if len(shown) < len(group) else ""
        lines.append((f"seq_len {seq_len:,}{extent}", None))
        for job in shown:
            label = wrap(printable(f"{ranking.label(job)}  (job {job.number})"), _LABEL_WIDTH, max_lines=2)
            lines.append(("\n".join(label), job))
    pitch = 0.4 if any("\n" in label for label, _ in lines) else 0.29
    path.write_bytes(render(partial(_draw, lines), 10, 0.5 + pitch * len(lines), "png"))


def _draw(lines: list[Line], figure: Any) -> None:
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
