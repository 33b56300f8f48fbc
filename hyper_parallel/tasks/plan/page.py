"""A plan as a page: its figures, the samples' lengths, some rows, and the ranks' costs."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.windows import source_slots
from hyper_parallel.distributed_data.forecast import Forecast, LengthHistogram, ShownRows
from hyper_parallel.distributed_data.run_estimate import RunEstimate
from hyper_parallel.distributed_data.schema import Bins
from hyper_parallel.tasks.plan.budget import PHASE_HEADER, RUN_HEADER, draw_run, phase_rows, run_heading, run_rows
from hyper_parallel.tasks.plan.selections import SELECTION_HEADER, selection_rows
from hyper_parallel.tasks.plan.table import SOURCE_HEADER, figure_rows, heading, source_rows
from hyper_parallel.tasks.report import COLOURS, GREY, percent, render, write_template

_SAMPLES_DRAWN = 200  # in a row; the rest are one bar


class _Bar(NamedTuple):
    width: str
    colour: str
    title: str


class _Row(NamedTuple):
    rank: int
    width: str
    bars: list[_Bar]
    tokens: int
    cost: int


def write_plan_page(
    path: Path, summary: dict[str, Any], forecast: Forecast, estimate: RunEstimate | None = None
) -> None:
    names = list(summary.get("sources", ()))
    values: dict[str, Any] = {"heading": heading(summary), "figures": figure_rows(summary)}
    if "sources" in summary:
        values |= {"source_header": SOURCE_HEADER, "sources": source_rows(summary)}
    values |= {"selection_header": SELECTION_HEADER, "selections": selection_rows(summary)}
    if estimate is not None:
        run = summary["run"]
        tables = [(RUN_HEADER, run_rows(run)), (PHASE_HEADER, phase_rows(run))]
        values |= {"run_heading": run_heading(run), "run_tables": tables, "run_chart": _chart(draw_run, estimate)}
    if forecast.shown is not None:
        values |= {
            "lengths_chart": _chart(_draw_lengths, forecast.lengths, summary["seq_len"]),
            "rows": list(_rows(forecast.shown, summary["seq_len"], names)),
            "legend": zip(names, COLOURS, strict=False) if len(names) <= len(COLOURS) else (),
            "costs_chart": _chart(_draw_costs, forecast.rank_costs, summary) if summary["dp_size"] > 1 else None,
        }
    write_template(path, "plan.html", "What this run will do", summary=summary, shown=forecast.shown, **values)


def _chart(draw: Any, *arguments: Any) -> bytes:
    return render(partial(draw, *arguments), 10, 2.9, "svg")


def _rows(shown: ShownRows, seq_len: int, names: list[str]) -> Iterator[_Row]:
    bins = shown.bins
    widest = max(int(bins.widths.max()), seq_len)
    for row, rank in enumerate(shown.ranks.tolist()):
        width = max(int(bins.widths[row]), seq_len)
        # The bars of samples that share their beginnings shrink alike, to what the row holds.
        bars = list(_bars(bins.between(row, row + 1), width * bins.tokens[row] / max(bins.widths[row], 1), names))
        yield _Row(rank, f"{width / widest:.3%}", bars, bins.tokens[row], bins.costs[row])


def _bars(row: Bins, width: float, names: list[str]) -> Iterator[_Bar]:
    columns = (column[:_SAMPLES_DRAWN].tolist() for column in (source_slots(row.indices), row.starts, row.stops))
    for number, (slot, start, stop) in enumerate(zip(*columns, strict=True)):
        title = f"{stop - start:,} tokens" + (f", from token {start:,} of a split sample" if start else "")
        colour = COLOURS[(slot if names else number) % len(COLOURS)]
        yield _Bar(f"{(stop - start) / width:.3%}", colour, f"{names[slot]}: {title}" if names else title)
    if len(rest := (row.stops - row.starts)[_SAMPLES_DRAWN:]):
        yield _Bar(f"{rest.sum() / width:.3%}", GREY, f"{len(rest):,} more samples")


def _draw_lengths(lengths: LengthHistogram, seq_len: int, figure: Any) -> None:
    from matplotlib.ticker import NullLocator, PercentFormatter, StrMethodFormatter

    first, last = np.flatnonzero(lengths.samples)[[0, -1]]
    edges = np.concatenate([[0.8], lengths.edges])[first : last + 2]
    axes = figure.subplots()
    samples, tokens = (column[first : last + 1] / column.sum() for column in (lengths.samples, lengths.tokens))
    axes.stairs(samples, edges, fill=True, color=COLOURS[0], alpha=0.75, label="share of samples")
    axes.stairs(tokens, edges, color=COLOURS[1], linewidth=2, label="share of tokens")
    axes.axvline(seq_len, color="#1c2430", linestyle="--", linewidth=1, label=f"a row: {seq_len:,} tokens")
    axes.set_xscale("log", base=2)
    axes.set(xlabel="tokens in a sample", xlim=(min(edges[0], seq_len / 4) / 1.2, max(edges[-1], seq_len) * 1.2))
    axes.xaxis.set(major_formatter=StrMethodFormatter("{x:,.0f}"), minor_locator=NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper right", ncols=3)


def _draw_costs(ladders: np.ndarray, summary: dict[str, Any], figure: Any) -> None:
    from matplotlib.ticker import MaxNLocator

    ranks = ladders.shape[1]
    # Neighbours on a ladder cost alike, so a few hundred of them draw it as well as thousands.
    firsts = np.unique(np.arange(256) * ranks // 256)
    edges = np.append(firsts, ranks) + 0.5
    titles = (
        f"Without balancing: {percent(summary['unbalanced_idle_share'])} idle",
        f"With balance={summary['balance']}: {percent(summary['idle_share'])} idle",
    )
    panels = figure.subplots(1, 2, sharey=True)
    for axes, ladder, title in zip(panels, ladders, titles, strict=True):
        costs = ladder[firsts] / (ladder.mean() or 1)
        axes.stairs(costs, edges, fill=True, color=COLOURS[0], alpha=0.75, label="working")
        axes.stairs(np.full_like(costs, costs[0]), edges, baseline=costs, fill=True, color=COLOURS[1], label="waiting")
        if ranks <= 64:
            axes.vlines(edges, 0, costs[0], color="white", linewidth=1)
        axes.set(title=title, xlabel="ranks, slowest first", xlim=edges[[0, -1]])
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    panels[0].set(ylabel="cost / mean cost", ylim=(0, 1.08 * (ladders[:, 0] / ladders.mean(axis=1).clip(1)).max() or 1))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
