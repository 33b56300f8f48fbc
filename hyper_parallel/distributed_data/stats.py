"""Counts of what was read, delivered and dropped."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hyper_parallel.data.windows import Window
from hyper_parallel.distributed_data.schema import Bins


@dataclass
class Stats:
    """For the whole job, from the plan; only `lost_*`, media that failed after planning, are one rank's own.

    What is read, cut or dropped counts when its window's first row is delivered, so
    `tokens_read == tokens + dropped_tokens` holds at the end of each epoch.
    `dropped_tokens` includes `truncated_tokens`, excluded documents, skipped steps and what `drop_last` leaves out.
    `dropped_targets` and `truncated_targets` are the targets among those tokens. Where only reading would count
    them, they leave out those of whole steps and of excluded documents.
    `shared_tokens` are those of `tokens` that a row does not hold again, under `packing.share_prefixes`.
    `cost`, `idle_cost` and `predicted_time` are in the cost model's units, summed over ranks.
    Ranks wait `idle_cost` if they meet once a step, and `lockstep_idle_cost` if they meet at every micro-batch.
    """

    steps: int = 0
    rows: int = 0
    tokens: int = 0
    padding: int = 0
    targets: int = 0
    cost: int = 0
    idle_cost: int = 0
    predicted_time: int = 0
    samples_read: int = 0
    tokens_read: int = 0
    split_samples: int = 0
    split_tokens: int = 0
    truncated_samples: int = 0
    truncated_tokens: int = 0
    oversized_samples: int = 0
    dropped_samples: int = 0
    dropped_tokens: int = 0
    skipped_records: int = 0
    lost_samples: int = 0
    lost_tokens: int = 0
    # The blend whose sources are counted, and their delivered samples and tokens as [2, sources].
    blend: Any = field(default=None, repr=False, compare=False)
    by_source: np.ndarray | int = field(default=0, repr=False, compare=False)
    shared_tokens: int = 0
    # Those samples again, with each piece of a split one counted as its part of it.
    sample_parts: np.ndarray | int = field(default=0, repr=False, compare=False)
    lockstep_idle_cost: int = 0
    truncated_targets: int = 0
    dropped_targets: int = 0

    def add(self, other: "Stats") -> None:
        for name, value in vars(other).items():
            if name != "blend":
                setattr(self, name, getattr(self, name) + value)

    def negated(self) -> "Stats":
        return Stats(**{name: -value for name, value in vars(self).items() if name != "blend"})

    def to_dict(self) -> dict[str, Any]:
        counts = {
            name: value for name, value in vars(self).items() if name not in ("blend", "by_source", "sample_parts")
        }
        if self.blend is not None:
            counts["sources"] = self.blend.describe(self.by_source, self.sample_parts)
        return counts


def count_packed(
    window: Window,
    placed: Bins,
    seq_len: int,
    max_patches: int | None,
    lost_targets: np.ndarray | None,
    whole_lengths: np.ndarray | None = None,
    which: np.ndarray | slice = np.s_[:],
) -> Stats:
    """What was read, cut and dropped of the samples `which`, where `Planner.pack` gave `placed` for the window.

    lost_targets: what `Planner.count_lost_targets` gave.
    whole_lengths: where some of the window's samples are pieces, the length of the sample that each is of.
    """
    metadata, size = window.metadata, len(window.indices)
    tokens, rows = metadata.tokens[which], np.bincount(placed.indices, minlength=size)[which]
    kept = np.bincount(placed.indices, placed.stops - placed.starts, size)[which].astype(np.int64)
    is_first = tokens > 0 if window.starts is None else (tokens > 0) & (window.starts[which] == 0)
    is_piece = tokens < (tokens if whole_lengths is None else whole_lengths[which])
    is_split, is_truncated = is_piece | (rows > 1), (rows > 0) & (kept < tokens)
    is_oversized = (kept > seq_len) & (rows == 1)
    if placed.shared is not None:
        in_wide_rows = placed.indices[np.repeat(placed.widths > seq_len, np.diff(placed.row_starts))]
        is_oversized &= np.isin(np.arange(size), in_wide_rows)[which]
    if max_patches is not None and metadata.patches is not None:
        is_oversized |= (metadata.patches[which] > max_patches) & (rows > 0)
    read = int(tokens.sum())
    return Stats(
        samples_read=int(np.count_nonzero(is_first)),
        tokens_read=read,
        split_samples=int(np.count_nonzero(is_first & is_split)),
        split_tokens=int(tokens[is_split].sum()),
        truncated_samples=int(np.count_nonzero(is_truncated)),
        truncated_tokens=int((tokens - kept)[is_truncated].sum()),
        oversized_samples=int(np.count_nonzero(is_oversized)),
        dropped_samples=int(np.count_nonzero(is_first & ~is_piece & (rows == 0))),
        dropped_tokens=read - int(kept.sum()),
        truncated_targets=0 if lost_targets is None else int(lost_targets[which][is_truncated].sum()),
        dropped_targets=0 if lost_targets is None else int(lost_targets[which].sum()),
    )


def count_dropped(bins: Bins) -> Stats:
    """The counts of rows that were planned and are not delivered."""
    return Stats(
        dropped_samples=int(np.count_nonzero(bins.starts == 0)),
        dropped_tokens=int(bins.tokens.sum()),
        dropped_targets=int(bins.targets.sum()),
    )


def shares_of(counts: Mapping[str, Any]) -> dict[str, float]:
    """From `Stats.to_dict()`. `score` is useful tokens for each unit of the ranks' predicted time."""

    def share(part: int, whole: int) -> float:
        return part / whole if whole else 0.0

    idle = {kind: counts[f"{kind}_cost"] for kind in ("idle", "lockstep_idle")}
    return {
        "score": share(counts["tokens"], counts["predicted_time"]),
        "padding_share": share(counts["padding"], counts["padding"] + counts["tokens"] - counts["shared_tokens"]),
        **{f"{kind}_share": share(cost, cost + counts["cost"]) for kind, cost in idle.items()},
        "cut_share": share(counts["split_samples"] + counts["truncated_samples"], counts["samples_read"]),
        "dropped_share": share(counts["dropped_tokens"], counts["tokens_read"]),
    }
