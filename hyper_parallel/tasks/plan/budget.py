"""The whole run in a plan: its phases, and each source's tokens, passes and end."""

from typing import Any

import numpy as np

from hyper_parallel.distributed_data.run_estimate import Budget, RunEstimate, RunEstimator
from hyper_parallel.tasks.report import COLOURS, GREY, percent, plural

RUN_HEADER = ("Source", "Tokens", "Share", "Passes", "Repeats after step", "Runs out at step")
PHASE_HEADER = ("From step", "Tokens before", "Rows", "Row length", "Mean sample", "Median", "Fill a row")
_LABELLED_SOURCES = 12


def foresee(loader: Any, budget: Budget) -> tuple[RunEstimate, dict[str, Any]]:
    """The whole run and its summary, counted where that is quick, and otherwise estimated.

    An estimate takes sizes from up to 16,384 samples of each source. It takes the rows' fill and the samples' lengths
    from one window of each of up to eight phases. A stream's size is judged by its bytes, and is unknown if it is
    compressed or a table other than Parquet.
    """
    estimator = RunEstimator(loader, budget)
    estimate = estimator.count() if estimator.can_count(estimator.estimate()) else estimator.estimate_from_windows()
    phases = {phase.start: phase for phase in estimator.order.phases}
    reached = [
        {
            "step": step,
            "start": start,
            "seq_len": phases[start].seq_len,
            "global_batch_size": phases[start].global_batch_size,
            "sample_lengths": estimate.lengths[start].to_dict() if start in estimate.lengths else None,
        }
        for start, step in estimate.starts.items()
    ]
    return estimate, {**estimate.to_dict(), "phases": reached}


def run_heading(run: dict[str, Any]) -> str:
    how = "counted from every window" if run["is_exact"] else "estimated from a sample of each source and a few windows"
    return f"The whole run: {plural(run['tokens'], 'token')} in {plural(run['steps'], 'step')}, {how}"


def run_rows(run: dict[str, Any]) -> list[tuple[str, ...]]:
    return [
        (
            name,
            f"{source['tokens']:,}",
            percent(source["tokens"] / max(run["tokens"], 1)),
            "unknown" if source["passes"] is None else f"{source['passes']:,.{2 if source['passes'] >= 0.1 else 4}f}",
            *(f"{step:,}" if step else "-" for step in (source["repeats_after_step"], source["runs_out_at_step"])),
        )
        for name, source in run["sources"].items()
    ]


def phase_rows(run: dict[str, Any]) -> list[tuple[str, ...]]:
    rows = []
    for phase in run["phases"] if len(run["phases"]) > 1 else ():
        cells = [f"{phase[name]:,}" for name in ("step", "start", "global_batch_size", "seq_len")]
        if lengths := phase["sample_lengths"]:
            cells += [f"{lengths['mean']:,.0f}", f"{lengths['median']:,}", percent(lengths["full_row_share"])]
        rows.append((*cells, *["-"] * (len(PHASE_HEADER) - len(cells))))
    return rows


def draw_run(estimate: RunEstimate, figure: Any) -> None:
    from matplotlib.ticker import EngFormatter

    steps, tokens = (np.array(column) for column in zip(*estimate.curve, strict=True))
    # Evenly, for a run of more blocks than a chart has room for.
    shown = np.unique(np.linspace(0, len(steps) - 1, 1000).astype(int))
    passes = tokens * np.nan_to_num(estimate.passes) / np.maximum(estimate.tokens, 1)
    panels = figure.subplots(1, 2, sharex=True)
    for axes, values, title in zip(panels, (tokens, passes), ("Tokens", "Passes"), strict=True):
        for slot, name in enumerate(estimate.names):
            style = {"color": COLOURS[slot % len(COLOURS)], "linestyle": ("-", "--")[slot // len(COLOURS) % 2]}
            axes.plot(steps[shown], values[shown, slot], label=f" {name}", **style)
            if not np.isnan(end := estimate.runs_out_at[slot]):
                axes.plot(end, values[-1, slot], "o", color=style["color"])
        for step in list(estimate.starts.values())[1:]:
            axes.axvline(step - 1, color=GREY, linestyle=":", linewidth=1)
        axes.set(title=title, xlabel="step", ylim=(0, None))
    panels[0].yaxis.set_major_formatter(EngFormatter(sep=""))
    if len(estimate.names) <= _LABELLED_SOURCES:
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=6)
