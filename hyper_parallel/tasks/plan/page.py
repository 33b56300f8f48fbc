"""A plan as a page: its figures, the samples' lengths, some rows, and the ranks' costs."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hyper_parallel.data.windows import source_slots
from hyper_parallel.distributed_data.forecast import Forecast, LengthHistogram, ShownRows
from hyper_parallel.distributed_data.schema import Bins
from hyper_parallel.tasks.plan.table import SOURCE_HEADER, figure_rows, heading, source_rows
from hyper_parallel.tasks.report.chart import GREY, render
from hyper_parallel.tasks.report.page import COLOURS, Content, Html, image, table, tag, write_page
from hyper_parallel.tasks.report.wording import percent

_SAMPLES_DRAWN = 200  # in a row; the rest are one bar
_STYLE = """
.rows { display: grid; grid-template-columns: auto 1fr auto auto; gap: 4px 14px; align-items: center; font-size: 13px;
        font-variant-numeric: tabular-nums }
.row { display: flex; height: 18px; background: repeating-linear-gradient(135deg, #c9cfd8 0 2px, #f3f5f7 2px 6px) }
.row span { flex: none; box-shadow: inset -1px 0 #fff }
.key { display: inline-block; width: 12px; height: 12px; margin: 0 5px 0 12px }
"""


def write_plan_page(path: Path, summary: dict[str, Any], forecast: Forecast) -> None:
    body: list[Content] = [
        _quiet(heading(summary)),
        table(((name, tag("b", value), context) for name, value, context in figure_rows(summary)), numbers=[1]),
        tag("br"),
        _quiet(
            "Score is useful tokens per unit of predicted time, which charges attention, padding and waiting. "
            "Higher is better; compare it only at one row length."
        ),
        [tag("p", note, class_="note") for note in summary["notes"]],
    ]
    if "sources" in summary:
        body += [
            tag("h2", "Sources"),
            _quiet("Passes is how many times a source is gone through; above 1, its samples repeat."),
            table(source_rows(summary), SOURCE_HEADER, numbers=range(1, len(SOURCE_HEADER))),
        ]
    if forecast.shown is not None:
        body += [
            tag("h2", "Sample lengths"),
            _quiet("As read, before any cut. Samples beyond the dashed line are longer than a row."),
            _chart(partial(_draw_lengths, forecast.lengths, summary["seq_len"]), "A histogram of sample lengths"),
            _rows(forecast.shown, summary),
            tag("h2", "Cost by rank"),
            _costs(forecast.ladders, summary),
        ]
    write_page(path, "What this run will do", body, style=_STYLE)


def _quiet(*text: Content) -> Html:
    return tag("p", *text, class_="quiet")


def _chart(draw: Any, description: str) -> Html:
    return image(render(draw, 10, 2.9, "svg"), "image/svg+xml", description)


def _costs(ladders: np.ndarray, summary: dict[str, Any]) -> Content:
    if summary["dp_size"] == 1:
        return _quiet("One rank takes all of every step. Set task.dp_size to see how evenly more would share it.")
    return [
        _quiet("Each step's ranks from slowest to fastest, averaged over the steps. All wait for the slowest."),
        _chart(partial(_draw_costs, ladders, summary), "Cost by rank, without and with balancing"),
    ]


def _colour(number: int) -> str:
    return f"background:{COLOURS[number % len(COLOURS)]}"


def _rows(shown: ShownRows, summary: dict[str, Any]) -> list[Content]:
    bins, names = shown.bins, list(summary.get("sources", ()))
    widest = max(int(bins.tokens.max()), summary["seq_len"])
    cells = [tag("span"), tag("span"), tag("b", "Tokens", class_="number"), tag("b", "Cost", class_="number")]
    for row, rank in enumerate(shown.ranks.tolist()):
        width = max(int(bins.tokens[row]), summary["seq_len"])
        bars = _bars(bins.between(row, row + 1), width, names)
        cells += [
            tag("span", f"rank {rank}", class_="quiet"),
            tag("div", bars, class_="row", style=f"width:{width / widest:.3%}"),
            *(tag("span", f"{column[row]:,}", class_="number") for column in (bins.tokens, bins.costs)),
        ]
    keys = [(tag("span", class_="key", style=_colour(slot)), name) for slot, name in enumerate(names)]
    return [
        tag("h2", f"Rows of step {shown.step:,}"),
        _quiet(
            f"{bins.rows} of its {summary['global_batch_size']:,}. Each bar is a sample, and hatching is padding.",
            keys if len(keys) <= len(COLOURS) else "",
        ),
        tag("div", cells, class_="rows"),
    ]


def _bars(row: Bins, width: int, names: list[str]) -> list[Html]:
    bars, drawn = [], slice(_SAMPLES_DRAWN)
    columns = (column[drawn].tolist() for column in (source_slots(row.indices), row.starts, row.stops))
    for number, (slot, start, stop) in enumerate(zip(*columns, strict=True)):
        title = f"{stop - start:,} tokens" + (f", from token {start:,} of a split sample" if start else "")
        style = f"width:{(stop - start) / width:.3%};{_colour(slot if names else number)}"
        bars.append(tag("span", style=style, title=f"{names[slot]}: {title}" if names else title))
    if len(rest := (row.stops - row.starts)[_SAMPLES_DRAWN:]):
        style = f"width:{rest.sum() / width:.3%};background:{GREY}"
        bars.append(tag("span", style=style, title=f"{len(rest):,} more samples"))
    return bars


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
