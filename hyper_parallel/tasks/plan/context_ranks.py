"""What `parallel.cp_layout` will cost the context ranks in traffic, waiting and memory, from lengths alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hyper_parallel.batching.get_batch import context_owners, sample_owners
from hyper_parallel.distributed_data.forecast import MicroBatchLengths
from hyper_parallel.tasks.report import percent


def predict_slices(
    micro_batches: Sequence[MicroBatchLengths], size: int, layout: str, attention_ratio: int
) -> dict[str, Any]:
    """The figures of `size` context ranks, which meet in every micro-batch. Padding is not counted.

    received_tokens: the tokens whose keys and values one layer of full attention sends forward, over all ranks.
    exchanged_share: those, of what gathering all keys on every rank would send.
    divided_share: the samples that lie on more than one rank.
    idle_share: the time spent waiting for the context rank with the most work.
    peak_tokens_ratio: the most tokens that a rank ever holds, over an even share of the fullest micro-batch.
    """
    received = divided = samples = most_held = 0
    tokens, work, slowest = [], 0.0, 0.0
    for micro_batch in micro_batches:
        lengths, owners = np.concatenate(micro_batch.rows), _owners(micro_batch, size, layout, attention_ratio)
        # Runs of one sample on one rank, by their places among all tokens and then within the sample.
        origins = np.cumsum(lengths) - lengths
        edges = np.union1d(np.append(origins, len(owners)), np.flatnonzero(owners[1:] != owners[:-1]) + 1)
        numbers, ranks = origins.searchsorted(edges[:-1], "right") - 1, owners[edges[:-1]]
        starts, stops = edges[:-1] - origins[numbers], edges[1:] - origins[numbers]
        # A rank needs each sample as far as its own last token in it.
        needed = np.zeros((len(lengths), size), np.int64)
        np.maximum.at(needed, (numbers, ranks), stops)
        costs = np.bincount(ranks, (stops - starts) * (1 + (starts + stops) / attention_ratio), size)
        received += int(needed.sum()) - len(owners)
        divided, samples = divided + int((np.count_nonzero(needed, axis=1) > 1).sum()), samples + len(lengths)
        work, slowest = work + float(costs.mean()), slowest + float(costs.max())
        most_held = max(most_held, int(np.bincount(ranks, stops - starts, size).max()))
        tokens.append(len(owners))
    return {
        "cp_size": size,
        "cp_layout": layout,
        "micro_batches": len(tokens),
        "received_tokens": received,
        "exchanged_share": received / max(sum(tokens) * (size - 1), 1),
        "divided_share": divided / max(samples, 1),
        "idle_share": 1 - work / slowest if slowest else 0.0,
        "peak_tokens": most_held,
        "peak_tokens_ratio": most_held * size / max([1, *tokens]),
    }


def _owners(micro_batch: MicroBatchLengths, size: int, layout: str, attention_ratio: int) -> np.ndarray:
    """The rank of each of the samples' tokens."""
    rows, width = micro_batch
    ends = (number * width + np.append(np.cumsum(row), width) for number, row in enumerate(rows))
    edges = np.unique(np.concatenate([[0], *ends]))
    is_token = (np.arange(width) < np.array([[row.sum()] for row in rows])).ravel()
    if layout == "per_sample":
        return sample_owners(edges, ~is_token, size, attention_ratio)[is_token]
    return context_owners(len(rows), width, edges, size, layout)[:, :width].ravel()[is_token]


def context_rows(summary: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each figure's name, value and context. There are none without `parallel.cp`."""
    if (figures := summary.get("context")) is None:
        return []
    ranks = f"{figures['cp_size']} context ranks, {figures['cp_layout']}"
    even = f"{figures['peak_tokens_ratio']:.2f} times an even share; activation memory follows it"
    return [
        ("Samples divided", percent(figures["divided_share"]), f"over {ranks}"),
        ("Key bytes exchanged", percent(figures["exchanged_share"]), "of gathering all keys on every context rank"),
        ("Idle context ranks", percent(figures["idle_share"]), "they meet in every layer"),
        ("Most tokens a rank", f"{figures['peak_tokens']:,}", even),
    ]


def context_notes(summary: dict[str, Any]) -> list[str]:
    if (figures := summary.get("context")) is None:
        return []
    last = figures["micro_batches"]
    return [f"The context ranks' figures are predicted for full attention, from lengths up to micro-batch {last:,}."]
