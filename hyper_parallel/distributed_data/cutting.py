"""A window's samples as the pieces that are packed. Stored states depend on every cut."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.metadata import expand_ranges
from hyper_parallel.data.windows import Window
from hyper_parallel.distributed_data.schema import Bins
from hyper_parallel.distributed_data.stats import Stats

OVERSIZED_POLICIES = ("split", "truncate", "drop", "error", "single")
# A sample's fate: one of those policies, or none.
SPLIT, TRUNCATE, DROP, ERROR, SINGLE, FITS = range(6)

CountTargets = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class Pieces(NamedTuple):
    """What is packed. `sample` is a position in the window; `alone` marks a piece that takes a row of its own."""

    sample: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    alone: np.ndarray

    def select(self, which: Any) -> "Pieces":
        return Pieces(*(column[which] for column in self))

    def first_only(self, values: np.ndarray) -> np.ndarray:
        """A sample's media are all in its first piece."""
        return np.where(self.starts == 0, values[self.sample], 0)


def cut_samples(tokens: np.ndarray, fate: np.ndarray, seq_len: int, splits: bool) -> Pieces:
    """Without `splits`, what is to be split stays whole, for `cut_at_row_ends`."""
    counts = ((tokens > 0) & (fate != DROP)).astype(np.int64)
    cut = fate == TRUNCATE
    if splits:
        split = fate == SPLIT
        counts[split] = -(-tokens[split] // seq_len)
        cut |= split
    sample = np.repeat(np.arange(len(tokens)), counts)
    starts = expand_ranges(np.zeros_like(counts), counts) * seq_len
    stops = tokens[sample]
    np.minimum(stops, starts + seq_len, out=stops, where=cut[sample])
    return Pieces(sample, starts, stops, (fate == SINGLE)[sample])


def cut_at_row_ends(pieces: Pieces, seq_len: int) -> tuple[Pieces, np.ndarray]:
    """For `packing=concat`. Also gives the row of each piece that is not alone."""
    lengths = np.where(pieces.alone, 0, pieces.stops - pieces.starts)
    begins = np.cumsum(lengths) - lengths
    first_rows = begins // seq_len
    counts = np.where(pieces.alone, 1, (begins + lengths - 1) // seq_len - first_rows + 1)
    rows, parent = expand_ranges(first_rows, counts), np.repeat(np.arange(len(counts)), counts)
    sample, starts, stops, alone = pieces.select(parent)
    row_begins = starts + rows * seq_len - begins[parent]
    starts = np.where(alone, starts, np.maximum(starts, row_begins))
    stops = np.where(alone, stops, np.minimum(stops, row_begins + seq_len))
    return Pieces(sample, starts, stops, alone), rows[~alone]


def with_targets(pieces: Pieces, window: Window, masked: np.ndarray, count_targets: CountTargets) -> Pieces:
    """Without those known to have no target. Each sample decides for itself, so a blend's other sources have no say."""
    uncounted = window.metadata.uncounted
    asked = (masked if uncounted is None else masked & ~uncounted)[pieces.sample]
    kept = ~asked
    if asked.any():
        sample, starts, stops, _ = pieces.select(asked)
        kept[asked] = count_targets(window.indices[sample], starts, stops) > 0
    return pieces.select(kept)


def count_cuts(window: Window, fate: np.ndarray, pieces: Pieces, bins: Bins) -> Stats:
    """What was read, cut and dropped."""
    tokens = window.metadata.tokens
    counts = np.bincount(pieces.sample, minlength=len(tokens))
    split, truncated = counts > 1, (fate == TRUNCATE) & (counts > 0)
    read = int(tokens.sum())
    return Stats(
        samples_read=int(np.count_nonzero(tokens)),
        tokens_read=read,
        split_samples=int(split.sum()),
        split_tokens=int(tokens[split].sum()),
        truncated_samples=int(truncated.sum()),
        truncated_tokens=int(tokens[truncated].sum() - (pieces.stops - pieces.starts)[truncated[pieces.sample]].sum()),
        oversized_samples=int(pieces.alone.sum()),
        dropped_samples=int(np.count_nonzero(tokens[counts == 0])),
        dropped_tokens=read - int(bins.tokens.sum()),
        skipped_records=window.skipped,
    )
