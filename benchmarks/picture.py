"""Draws the README's picture: the first step of the lengths of balance.py, packed in order and by our defaults."""

from pathlib import Path

import numpy as np
from balance import SEQ_LEN, Lengths

from hyper_parallel.data.samplers import Sampler
from hyper_parallel.distributed_data.forecast import Forecast
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.distributed_data.planner import Planner
from hyper_parallel.tasks.report import COLOURS, GREY, render

RANKS, ROWS = 4, 4
SIDES = {"In order, unbalanced": {"strategy": "greedy", "balance": "none"}, "hyper_parallel": {}}


def first_step(options):
    planner = Planner(seq_len=SEQ_LEN, **options)
    layout = {"global_batch_size": RANKS * ROWS, "dp_rank": 0, "dp_size": RANKS}
    with PackingDataLoader(Lengths(1 << 16), planner=planner, sampler=Sampler("cyclic"), **layout) as loader:
        forecast = Forecast(loader)
        list(forecast.run(1))
        return forecast.shown.bins, forecast.shown.ranks


def draw(figure):
    panels = figure.subplots(1, 4, sharey=True, width_ratios=[3, 1, 3, 1])
    for (title, options), rows, work in zip(SIDES.items(), panels[::2], panels[1::2], strict=True):
        bins, ranks = first_step(options)
        for place, row in enumerate(np.argsort(ranks, kind="stable")):
            own, height = bins.between(row, row + 1), place + ranks[row] * 0.6
            lengths = np.sort(own.stops - own.starts)[::-1]
            rows.barh(height, SEQ_LEN, color="#e3e7ec")
            rows.barh(height, lengths, left=lengths.cumsum() - lengths, color=COLOURS[0], ec="white", lw=0.6)
        costs, middles = np.bincount(ranks, bins.costs), np.arange(RANKS) * (ROWS + 0.6) + (ROWS - 1) / 2
        work.barh(middles, costs.max(), ROWS - 0.2, color=COLOURS[1])
        work.barh(middles, costs, ROWS - 0.2, color=GREY)
        rows.set(title=f"{title}: {1 - bins.tokens.mean() / SEQ_LEN:.1%} padding", xlim=(0, SEQ_LEN))
        rows.set(xlabel=f"samples in rows of {SEQ_LEN:,} tokens")
        rows.set_yticks(middles, [f"rank {rank}" for rank in range(RANKS)])
        work.set(title=f"{1 - costs.mean() / costs.max():.1%} waiting", xlabel="predicted time")
    for axes in panels:
        axes.set_xticks([])
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    panels[0].invert_yaxis()


if __name__ == "__main__":
    (Path(__file__).resolve().parents[1] / "docs/images/step.png").write_bytes(render(draw, 10, 2.6, "png"))
