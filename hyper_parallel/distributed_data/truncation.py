"""Long samples before the first step: the refusal of those that cannot be whole, and what a named policy loses."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.blend.dataset import BlendDataset
from hyper_parallel.data.dataset import Dataset, MeasuredDataset, RecordDataset
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.hashing import spread
from hyper_parallel.data.logger import global_rank, logger, printable
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.mixture.position import SelectionRule
from hyper_parallel.data.mixture.readers import SourceReader
from hyper_parallel.data.record_warnings import NOTABLE_SHARE
from hyper_parallel.data.windows import Window, source_slots
from hyper_parallel.distributed_data.planner import NO_LIMIT, Planner, Samples
from hyper_parallel.distributed_data.prefix_index import fit_group

# Enough to tell a share of 1% from none, in a time that does not grow with the corpus.
_MEASURED, _MEASURED_BY_READING = 8192, 1024
_CHECKED_AT_ONCE = 1 << 16

CountTargets = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def survey(source: Dataset, most: int = _MEASURED_BY_READING) -> Metadata | None:
    """The metadata of some of a source's samples, or None if nothing is known before it is read."""
    if isinstance(source, MeasuredDataset):
        return source.metadata(spread(len(source), most))
    if isinstance(source, RecordDataset) and source.surveyed:
        return source.surveyed.metadata(np.arange(len(source.surveyed)))
    return None


def may_hold_chats(source: Dataset) -> bool:
    """False for a source that is known to have no loss masks, media or groups."""
    if source.has_groups or source.has_pairs or (metadata := survey(source, 1)) is None:
        return True
    columns = [each for each in (metadata.masked, metadata.uncut, metadata.patches) if each is not None]
    return bool(columns) if isinstance(source, MeasuredDataset) else any(each.any() for each in columns)


def check_lengths(rules: Mapping[SourceReader, SelectionRule], planner: Planner) -> None:
    """Refuse measured sources whose rule chooses a sample which the planner would refuse. Plain text costs no pass."""
    if planner.oversized not in (None, "error") or (planner.limit == NO_LIMIT and planner.max_patches is None):
        return
    total = refused = longest = 0
    for reader in (each for each in rules if each.is_measured and may_hold_chats(each.dataset)):
        source, rule = reader.dataset, rules[reader]
        for first in range(0, len(source), _CHECKED_AT_ONCE):
            indices = np.arange(first, min(first + _CHECKED_AT_ONCE, len(source)))
            indices = indices[reader.selection(rule).copies(indices) > 0] if any(rule) else indices
            total += len(indices)
            if reader.exclude:
                indices = indices[~reader.excluded(reader.exclusion).hold(np.stack([0 * indices, indices], axis=1))]
            places, lengths = planner.find_refused(Window(indices, source.metadata(indices)), source)
            refused += len(places)
            if lengths.max(initial=0) > longest:
                longest = int(lengths.max())
                origin = source.origin(int(indices[places[lengths.argmax()]]))._replace(source=reader.name)
    if refused:
        raise planner.refusal(f"{refused:,} of {total:,} samples", origin, longest)


class TruncationReport(NamedTuple):
    """What is lost of so many `samples` and `tokens`. Plain text that is split loses nothing, so it is not `cut`.

    keeps_all, keeps_most: the seq_len at which none would be too long, and at which at most 1% would.
    is_rough: these are groups, and only their whole lengths were known.
    """

    samples: int
    tokens: int
    cut: int
    dropped: int
    lost_tokens: int
    seq_len: int
    keeps_all: int
    keeps_most: int
    is_whole: bool
    is_rough: bool = False

    @classmethod
    def of(
        cls,
        metadata: Metadata,
        indices: np.ndarray,
        count_targets: CountTargets | None,
        planner: Any,
        is_whole: bool,
        read: Callable[[int], Any] | None = None,
    ) -> "TruncationReport":
        """Without `count_targets`, a sample that truncation leaves no target counts as cut and not as dropped.

        read: gives the group of an index.
        """
        tokens, kept = metadata.tokens, np.array(planner.kept_tokens(metadata))
        sizes = tokens.copy()
        for at in np.flatnonzero(kept < tokens).tolist() if read else ():
            assert read is not None
            sizes[at], stay, targets = fit_group(read(indices[at]), kept[at], planner)
            kept[at] = stay if targets else 0
        cut = (kept > 0) & (kept < tokens)
        if metadata.masked is not None and read is None:
            asked = np.flatnonzero(cut & metadata.masked)
            if len(asked) and count_targets is not None:
                kept[asked] *= count_targets(indices[asked], np.zeros_like(asked), kept[asked]) > 0
            if planner.oversized == "split":  # which parts an answer from its question
                cut |= metadata.masked & (tokens > planner.seq_len)
        dropped = (kept == 0) & (tokens > 0)
        samples, longest = int(np.count_nonzero(tokens)), np.sort(sizes[cut | dropped])[::-1]
        spared = np.searchsorted(np.cumsum(longest), NOTABLE_SHARE * tokens.sum(), "right")
        keeps_all, keeps_most = (int(longest[min(at, len(longest) - 1)]) if len(longest) else 0 for at in (0, spared))
        total, cuts, drops, lost = (int(each.sum()) for each in (tokens, cut & ~dropped, dropped, tokens - kept))
        is_rough = planner.takes_groups and read is None
        return cls(samples, total, cuts, drops, lost, planner.limit, keeps_all, keeps_most, is_whole, is_rough)

    @property
    def is_notable(self) -> bool:
        return self.cut + self.dropped > NOTABLE_SHARE * self.samples or self.lost_tokens > NOTABLE_SHARE * self.tokens

    def __str__(self) -> str:
        scope = (
            f"the data's {self.samples:,} samples"
            if self.is_whole
            else f"the {self.samples:,} samples that were measured"
        )
        if not self.cut + self.dropped and self.seq_len == NO_LIMIT:
            return "No sample is truncated or dropped: a chat or a pair that is longer than a row gets one of its own."
        if not self.cut + self.dropped:
            return f"None of {scope} is truncated or dropped at packing.seq_len={self.seq_len}."
        if self.keeps_all <= self.seq_len:
            fix = "Their media are over packing.max_patches; raise it to keep them."
        else:
            most = f", and {self.keeps_most} all but 1%" * (self.keeps_most < self.keeps_all)
            fix = f"packing.seq_len={self.keeps_all} would keep them all{most}."
        fix += " Groups were judged by their whole lengths, before any sharing; task=verify is exact." * self.is_rough
        return (
            f"Of {scope}, packing.seq_len={self.seq_len} cuts {self.cut:,} ({self.cut / self.samples:.1%}) and drops "
            f"{self.dropped:,} ({self.dropped / self.samples:.1%}), so that {self.lost_tokens / self.tokens:.1%} "
            f"of the tokens are never trained on. {fix}"
        )


class TruncationReports:
    """The reports of a dataset, by the name of each source. Rank 0 warns of any that is over 1%.

    A source that is measured only as it is read is judged by what was read to open it, and then by the first window.

    chosen: for a source's name and a count, a sample of the indices that its `where` chooses, or None for all.
    """

    def __init__(self, dataset: Dataset, planner: Any, chosen: Callable[[str | None, int], np.ndarray | None]) -> None:
        self._chosen = chosen
        self.found: dict[str | None, TruncationReport] = {}
        self._planner, self._unmeasured = planner, dict[int, str | None]()
        self._waiting: dict[str | None, MeasuredDataset] = {}
        sources = dataset.opened if isinstance(dataset, BlendDataset) else {None: dataset}
        for name, source in sources.items() if global_rank() == 0 and not dataset.gives_rows else ():
            if isinstance(source, MeasuredDataset):
                self._waiting[name] = source
                continue
            if isinstance(source, RecordDataset) and source.surveyed and not source.source_limits.where:
                rows = np.arange(len(source.surveyed))
                self._add(name, source.surveyed.metadata(rows), rows, source.surveyed.count_targets, False)
            if name not in self.found or not self.found[name].is_notable:
                self._unmeasured[0 if name is None else dataset.source_names.index(name)] = name
        # With no policy or cap named there is nothing to warn of, so a start need not look all over a large index.
        if planner.oversized is not None or planner.max_patches is not None:
            self._measure_waiting()

    def _measure_waiting(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for name, source in waiting.items():
            # Damage is reported by the plan that meets it.
            with suppress(DataError):
                self._measure(name, source)

    def _measure(self, name: str | None, source: MeasuredDataset) -> None:
        read = source.__getitem__ if source.has_groups and self._planner.takes_groups else None
        most = _MEASURED_BY_READING if source.counts_by_reading or read else _MEASURED
        indices = spread(len(source), most) if (chosen := self._chosen(name, most)) is None else chosen
        is_whole = len(indices) < most or len(indices) == len(source)
        counter = None if source.counts_by_reading else source.count_targets
        self._add(name, source.metadata(indices), indices, counter, is_whole, read)

    @property
    def wants_window(self) -> bool:
        """Whether a source is still to be judged by a window."""
        return bool(self._unmeasured)

    def see(self, window: Window, samples: Samples) -> None:
        """Judge the sources that are measured as they are read by the first window that has any sample."""
        if len(window.indices):
            count_targets = None if samples.counts_by_reading else samples.count_targets
            unmeasured, self._unmeasured = self._unmeasured, {}
            for slot, name in unmeasured.items():
                own = np.flatnonzero((source_slots(window.indices) == slot) | (name is None))
                if len(own):
                    self._add(name, window.metadata.select(own), window.indices[own], count_targets, False)

    def _add(
        self,
        name: str | None,
        metadata: Metadata,
        indices: np.ndarray,
        count_targets: CountTargets | None,
        is_whole: bool,
        read: Callable[[int], Any] | None = None,
    ) -> None:
        self.found[name] = found = TruncationReport.of(metadata, indices, count_targets, self._planner, is_whole, read)
        if found.is_notable:
            logger.warning("%s", self._sentence(name))

    def _sentence(self, name: str | None) -> str:
        return ("" if name is None else f"Source {printable(name)}: ") + str(self.found[name])

    def sentences(self, notable: bool) -> list[str]:
        self._measure_waiting()
        return [self._sentence(name) for name, found in self.found.items() if found.is_notable == notable]
