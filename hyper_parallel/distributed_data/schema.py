"""The records that pass from the planner to the reader and the constructor."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import numpy as np

from hyper_parallel.data.dataset import TokenSpans
from hyper_parallel.data.fields import Sample
from hyper_parallel.data.metadata import expand_ranges
from hyper_parallel.data.mixture.fim import MARKERS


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
    """Many rows as int64 arrays. Row r holds the samples `row_starts[r]` to `row_starts[r + 1]`.

    `indices`, `starts` and `stops` have an entry for each sample, and `tokens`, `targets` and `costs` for each row.

    shared: where prefixes are shared, the tokens of each row that it does not hold a second time.
    details: where rows may be packed again, each sample's targets, patches and encoder cost, as [samples, 3].
    fractions: in a blend, how much of its whole sample each entry is, as floats.
    exclusions: [samples, 3], which is 0 except for a sample that an `exclude` list names. That has a 1, its targets,
        and the shared tokens that its row loses with it.
    fim_seeds: not 0 for a sample that `fim` rearranges. Its stop is moved on by the markers that it gets.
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
    fractions: np.ndarray | None = None
    exclusions: np.ndarray | None = None
    fim_seeds: np.ndarray | None = None

    @property
    def read_stops(self) -> np.ndarray:
        """Where each span ends in its sample."""
        return self.stops if self.fim_seeds is None else self.stops - MARKERS * (self.fim_seeds > 0)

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
        """The rows of all parts, in order. Where only some have an optional column, the others get zeros."""
        columns = {}
        for name in cls._fields[1:]:
            given = [getattr(part, name) for part in parts]
            if (like := next((each for each in given if each is not None), None)) is not None:
                sizes = (len(part.indices if name in _BY_SAMPLE else part.tokens) for part in parts)
                filled = zip(given, sizes, strict=True)
                columns[name] = np.concatenate(
                    [np.zeros((size, *like.shape[1:]), like.dtype) if own is None else own for own, size in filled]
                )
        return cls(np.cumsum(np.concatenate([[0], *(np.diff(part.row_starts) for part in parts)])), **columns)

    def take(self, rows: np.ndarray) -> "Bins":
        """These rows, in this order."""
        firsts = self.row_starts[rows]
        sizes = self.row_starts[rows + 1] - firsts
        row_starts = np.zeros(len(rows) + 1, np.int64)
        np.cumsum(sizes, out=row_starts[1:])
        return self.select(row_starts, expand_ranges(firsts, sizes), rows)

    def between(self, first: int, stop: int) -> "Bins":
        """The rows from `first` up to `stop`."""
        row_starts = self.row_starts[first : stop + 1]
        return self.select(row_starts - row_starts[0], slice(row_starts[0], row_starts[-1]), slice(first, stop))

    def select(self, row_starts: np.ndarray, samples: Any, rows: Any) -> "Bins":
        """With these entries of the columns by sample, and these of the columns by row."""
        columns = zip(self._fields[1:], self[1:], strict=True)
        selected = (own if own is None else own[samples if name in _BY_SAMPLE else rows] for name, own in columns)
        return Bins(row_starts, *selected)  # type: ignore[arg-type]

    def without_excluded(self) -> "Bins":
        """The same rows with the excluded samples left out. Their costs stay, so they go to the same ranks."""
        if self.exclusions is None:
            return self
        is_kept = self.exclusions[:, 0] == 0
        kept = self.select(np.concatenate([[0], np.cumsum(is_kept)])[self.row_starts], is_kept, slice(None))
        targets, shared = (sum_by_row(column, self.row_starts) for column in self.exclusions.T[1:])
        return kept._replace(
            tokens=sum_by_row(kept.stops - kept.starts, kept.row_starts),
            targets=self.targets - targets,
            shared=None if self.shared is None else self.shared - shared,
            exclusions=None,
        )


_BY_SAMPLE = frozenset({"indices", "starts", "stops", "details", "fractions", "exclusions", "fim_seeds"})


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
