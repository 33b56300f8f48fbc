"""The records that pass from the planner to the reader and the constructor."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import numpy as np

from hyper_parallel.data.dataset import TokenSpans
from hyper_parallel.data.fields import Sample
from hyper_parallel.data.metadata import expand_ranges


@dataclass(frozen=True, order=True)
class SampleKey:
    """Tokens `start` to `stop` of a sample. `slot`, its place in the micro-batch, tells repeats apart."""

    reader_rank: int
    dataset_index: int
    start: int = 0
    stop: int = 0
    slot: int = 0


@dataclass(frozen=True)
class PackingBinPlan:
    """The plan of one row. It has no keys where it only fills a step."""

    sample_keys: Sequence[SampleKey]
    pack_tokens: int
    oversized: bool = False


class Bins(NamedTuple):
    """Many bins as int64 arrays. Row r holds samples `row_starts[r]` to `row_starts[r + 1]`.

    `indices`, `starts` and `stops` have an entry a sample; `tokens`, `targets` and `costs` have one a row.
    So has `shared`, where prefixes are shared: the tokens that the row does not hold again.
    `details`, where rows may be packed again, is [samples, 3]: each one's targets, patches and encoder cost.
    """

    row_starts: np.ndarray
    indices: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    tokens: np.ndarray
    targets: np.ndarray
    costs: np.ndarray
    shared: np.ndarray | None = None
    details: np.ndarray | None = None

    @property
    def widths(self) -> np.ndarray:
        """The places that each row fills."""
        return self.tokens if self.shared is None else self.tokens - self.shared

    @property
    def rows(self) -> int:
        """The number of rows."""
        return len(self.tokens)

    @classmethod
    def empty(cls, rows: int = 0) -> "Bins":
        """Rows that hold no sample."""
        none, zeros = np.empty(0, np.int64), np.zeros(rows, np.int64)
        return cls(np.zeros(rows + 1, np.int64), none, none, none, zeros, zeros, zeros)

    @classmethod
    def concatenate(cls, parts: Sequence["Bins"]) -> "Bins":
        """The rows of all parts, in order."""
        sizes = np.concatenate([[0], *(np.diff(part.row_starts) for part in parts)])
        joined = cls(np.cumsum(sizes), *map(np.concatenate, zip(*(part[1:7] for part in parts), strict=True)))
        filled = [part for part in parts if len(part.indices)]
        details = [part.details for part in filled if part.details is not None]
        if details and len(details) == len(filled):
            joined = joined._replace(details=np.concatenate(details))
        if all(part.shared is None for part in parts):
            return joined
        return joined._replace(shared=joined.tokens - np.concatenate([part.widths for part in parts]))

    def take(self, rows: np.ndarray) -> "Bins":
        """These rows, in this order."""
        firsts = self.row_starts[rows]
        sizes = self.row_starts[rows + 1] - firsts
        row_starts = np.zeros(len(rows) + 1, np.int64)
        np.cumsum(sizes, out=row_starts[1:])
        return self._select(row_starts, expand_ranges(firsts, sizes), rows)

    def between(self, first: int, stop: int) -> "Bins":
        """The rows from `first` up to `stop`."""
        row_starts = self.row_starts[first : stop + 1]
        return self._select(row_starts - row_starts[0], slice(row_starts[0], row_starts[-1]), slice(first, stop))

    def _select(self, row_starts: np.ndarray, samples: Any, rows: Any) -> "Bins":
        by_sample = self.indices[samples], self.starts[samples], self.stops[samples]
        shared = None if self.shared is None else self.shared[rows]
        details = None if self.details is None else self.details[samples]
        return Bins(row_starts, *by_sample, self.tokens[rows], self.targets[rows], self.costs[rows], shared, details)


def sum_by_row(values: np.ndarray, row_starts: np.ndarray) -> np.ndarray:
    """Each row's total of `values`, which have an entry a sample."""
    # The running total may wrap around; the differences are exact all the same.
    totals = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values, out=totals[1:])
    return np.diff(totals[row_starts])


class MicroBatchPlan(Sequence[PackingBinPlan]):
    """One micro-batch's bins. They stay arrays until someone looks at one."""

    __slots__ = ("indices", "reader_rank", "row_starts", "seq_len", "starts", "stops")

    def __init__(
        self,
        row_starts: np.ndarray,
        indices: np.ndarray,
        starts: np.ndarray,
        stops: np.ndarray,
        seq_len: int,
        reader_rank: int = 0,
    ) -> None:
        self.row_starts, self.indices, self.starts, self.stops = row_starts, indices, starts, stops
        self.seq_len, self.reader_rank = seq_len, reader_rank

    def __len__(self) -> int:
        return len(self.row_starts) - 1

    def key(self, slot: int) -> SampleKey:
        """The key of the sample at this place in the micro-batch."""
        return SampleKey(self.reader_rank, int(self.indices[slot]), int(self.starts[slot]), int(self.stops[slot]), slot)

    @overload
    def __getitem__(self, row: int) -> PackingBinPlan: ...
    @overload
    def __getitem__(self, row: slice) -> list[PackingBinPlan]: ...
    def __getitem__(self, row: int | slice) -> PackingBinPlan | list[PackingBinPlan]:
        if isinstance(row, slice):
            return [self[each] for each in range(len(self))[row]]
        row = range(len(self))[row]
        keys = tuple(map(self.key, range(self.row_starts[row], self.row_starts[row + 1])))
        tokens = sum(key.stop - key.start for key in keys)
        return PackingBinPlan(keys, tokens, tokens > self.seq_len)


class TokenPayloads(Mapping[SampleKey, Sample]):
    """A plan's samples as one run of tokens. They stay arrays until someone looks at one."""

    __slots__ = ("plan", "spans")

    def __init__(self, plan: MicroBatchPlan, spans: TokenSpans) -> None:
        self.plan, self.spans = plan, spans

    def __len__(self) -> int:
        return len(self.plan.indices)

    def __iter__(self) -> Iterator[SampleKey]:
        return map(self.plan.key, range(len(self)))

    def __getitem__(self, key: SampleKey) -> Sample:
        if not 0 <= key.slot < len(self) or key != self.plan.key(key.slot):
            raise KeyError(key)
        return self.spans.sample(key.slot)
