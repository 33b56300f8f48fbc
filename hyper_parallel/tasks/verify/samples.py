"""The checks that every sample gets, however it was read."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX, PAD_TOKEN_ID, TYPE2INDEX
from hyper_parallel.data.errors import ConfigError, DataError, EmptySplitError, MediaError, RecordError
from hyper_parallel.data.fields import Fields
from hyper_parallel.data.metadata import Metadata, SampleInfo, SampleTable
from hyper_parallel.data.progress import ProgressDisplay
from hyper_parallel.data.record_warnings import remarks
from hyper_parallel.data.splits import SplitWeights, split_range
from hyper_parallel.data.text.field_columns import check_field
from hyper_parallel.data.transform import Transform
from hyper_parallel.distributed_data.outlines import fit_group
from hyper_parallel.tasks.verify.findings import Findings

Where = Callable[[int], object]
CountTargets = Callable[[np.ndarray], np.ndarray]

_MEANINGFUL = [IGNORE_INDEX, PAD_TOKEN_ID, *(index for side in TYPE2INDEX.values() for index in side.values())]
_NO_SAMPLE = SampleInfo(0)


class SampleChecks:
    """One source's totals and findings. `where(n)` names the n-th sample of a call, and is asked for examples only.

    limits: each known size of the vocabulary, by whose it is.
    fields: those that every sample must have.  pairs: how many of the samples are pairs.
    """

    def __init__(
        self, findings: Findings, planner: Any, measure: Callable[[Any], Any], ticker: ProgressDisplay
    ) -> None:
        self.findings, self._planner, self._measure, self._progress = findings, planner, measure, ticker
        self.limits: dict[str, int] = {}
        self.compared: dict[str, int] = {}
        self.fields, self.pairs = Fields(), 0
        self.samples = self.tokens = self.targets = 0
        self.largest_id: int | None = None
        # What training would leave out: bad records, samples with no target, and what is too long for a row.
        self._bad = self._untrained = self._too_long = self._lost_targets = self._longest = 0

    def show(self, done: float) -> None:
        name = f" {self.findings.source}" if self.findings.source else ""
        self._progress.show(f"Verifying{name}: {done:.0%}, {self.samples:,} samples, {self.tokens:,} tokens")

    def check_ids(self, largest: np.ndarray, where: Where) -> None:
        """From each sample's largest id."""
        self.compared |= self.limits
        if len(largest):
            self.largest_id = max(self.largest_id or 0, int(largest.max()))
        for owner, size in self.limits.items():
            beyond = np.flatnonzero(largest >= size)
            examples = (f"{where(at)} holds the id {largest[at]}" for at in beyond.tolist())
            self.findings.add("vocabulary", len(beyond), examples, detail=f"{owner} has {size:,} ids")

    def check_targets(
        self, metadata: Metadata, count_targets: CountTargets, where: Where, groups: Mapping[int, Any] | None = None
    ) -> None:
        """`count_targets(stops)` counts in each sample's first `stops` tokens. `groups` holds those that are one."""
        planner, tokens = self._planner, metadata.tokens
        kept, whole = planner.kept_tokens(metadata), count_targets(tokens)
        left = whole if np.array_equal(kept, tokens) else count_targets(kept)
        sizes = tokens
        if groups:
            planner.for_groups()  # refuses what would part them
            sizes, kept, left = map(np.array, (tokens, kept, left))
            for at, group in groups.items():
                if tokens[at] > planner.seq_len:
                    sizes[at], kept[at], left[at] = fit_group(group, kept[at], planner.seq_len, planner.share_prefixes)
        refused = (sizes > planner.seq_len) & (planner.oversized == "error")
        dropped = (kept == 0) & (whole > 0)
        truncated = (kept < tokens) & (left > 0)
        fate = "packing.oversized=error stops at them" if planner.oversized == "error" else "they are dropped"
        for kind, chosen, detail in (
            ("no_target", whole == 0, ""),
            ("too_long", refused | dropped, f"packing.seq_len={planner.seq_len}, and {fate}"),
            ("no_target_kept", (whole > 0) & (kept > 0) & (left == 0), f"raise it from {planner.seq_len}"),
            ("truncated", truncated, f"at packing.seq_len={planner.seq_len}"),
        ):
            found = np.flatnonzero(chosen)
            examples = (f"{where(at)}" + f" (length {tokens[at]:,})" * bool(tokens[at]) for at in found.tolist())
            is_error = kind == "too_long" and planner.oversized == "error"
            self.findings.add(kind, len(found), examples, error=is_error, detail=detail)
        self._check_refusals(metadata, where)
        self._untrained += int((whole == 0).sum())
        self._too_long += int(((whole > 0) & (left == 0)).sum())
        self._lost_targets += int((whole - left).sum())
        self._longest = max(self._longest, int(sizes[kept < tokens].max(initial=0)))
        self.add_totals(len(tokens), int(tokens.sum()), int(left.sum()))

    def _check_refusals(self, metadata: Metadata, where: Where) -> None:
        planner, none = self._planner, np.zeros(len(metadata.tokens), np.int64)
        patches = none if metadata.patches is None else metadata.patches
        rules = []
        if planner.strategy == "concat":
            whole = sum((each for each in (metadata.masked, metadata.uncut) if each is not None), patches) > 0
            rules.append((whole, "packing=concat cannot take samples with a loss mask or media; use packing=tight"))
        if planner.oversized == "error" and planner.max_patches is not None:
            cause = f"packing.oversized=error stops at samples over packing.max_patches={planner.max_patches}"
            rules.append((patches > planner.max_patches, cause))
        for chosen, detail in rules:
            found = np.flatnonzero(chosen)
            self.findings.add("refused", len(found), map(where, found.tolist()), detail=detail)

    def check_split(self, split: SplitWeights) -> None:
        try:
            split_range(split, "train", max(self._bad + self.samples, 1))
        except EmptySplitError as error:
            self.findings.add("refused", 1, [error])

    def check_losses(self) -> None:
        """Once all is read. Either cause is an error where it alone takes more than half."""
        trainable, targets = self.samples - self._untrained, self.targets + self._lost_targets
        if self.targets and self._untrained > trainable:
            cause = f"{self._untrained:,} of {self.samples:,} samples are empty, rejected or without a target."
            self.findings.add("mostly_lost", 1, [cause])
        if self.targets and (2 * self._too_long > trainable or self._lost_targets > self.targets):
            cause = (
                f"{self._too_long:,} of {trainable:,} samples and {self._lost_targets / targets:.1%} of the targets "
                f"do not fit a row. packing.seq_len={self._longest} would keep them."
            )
            self.findings.add("mostly_lost", 1, [cause])

    @property
    def left_out(self) -> float:
        """The share of records and samples that is not trained on, for whatever cause."""
        return (self._bad + self._untrained + self._too_long) / max(self._bad + self.samples, 1)

    def add_notes(self, transform: Transform) -> None:
        for kind, count in transform.unrendered.items():
            self.findings.add("unrendered", count, [], error=False, detail=kind)
        for remark in remarks(transform.notes):
            if remark.is_warning:
                self.findings.add("misread", remark.count_of_records, [], error=False, detail=remark.text)

    def add_totals(self, samples: int, tokens: int, targets: int) -> None:
        self.samples, self.tokens, self.targets = self.samples + samples, self.tokens + tokens, self.targets + targets

    def check_records(
        self,
        load: Callable[[Sequence[Any]], Any],
        items: Sequence[Any],
        where: Callable[[Any], Any],
        placed: bool = False,
    ) -> None:
        """`load` gives each item's samples or its `RecordError`, which with `placed` already names the item."""
        try:
            outcomes = load(items)
        except ConfigError:
            raise
        except Exception as error:  # A user's transform may raise anything.
            if len(items) == 1:
                kind = "unreadable" if isinstance(error, DataError) else "transform"
                text = f"{type(error).__name__}: {error}"
                self.findings.add_one(kind, lambda: f"{where(items[0])}: {text}")
            for half in (items[: len(items) // 2], items[len(items) // 2 :]) if len(items) > 1 else ():
                self.check_records(load, half, where, placed)
            return
        owners, largest, infos = [], [], list[SampleInfo]()
        groups: dict[int, Any] = {}
        for item, outcome in zip(items, outcomes, strict=True):
            try:
                if isinstance(outcome, Exception):
                    raise outcome
                measured = [(self._measure(sample), largest_id(sample)) for sample in outcome]
                self._check_fields(outcome)
            except RecordError as error:
                self._add_bad_record(error, None if placed and error is outcome else partial(where, item))
                continue
            for at, sample in enumerate(outcome, len(infos)):
                if isinstance(sample, Mapping) and sample.get("group_lengths") is not None:
                    groups[at] = sample
                    self.pairs += bool(sample.get("is_pair"))
            for info, own_largest in measured or [(_NO_SAMPLE, 0)]:
                owners.append(item)
                infos.append(info)
                largest.append(own_largest)
        table, rows = SampleTable.of(infos), np.arange(len(infos))
        self.check_ids(np.array(largest, np.int64), lambda at: where(owners[at]))
        self.check_targets(
            table.metadata(rows),
            lambda stops: table.count_targets(rows, np.zeros_like(rows), stops),
            lambda at: where(owners[at]),
            groups,
        )

    def _check_fields(self, samples: Sequence[Any]) -> None:
        for name in self.fields.extras:
            for sample in samples:
                if len(sample["input_ids"]):
                    check_field(self.fields, sample, name)

    def _add_bad_record(self, error: RecordError, place: Callable[[], Any] | None) -> None:
        def describe() -> str:
            return str(error) if place is None else f"{place()}: {error}"

        self._bad += 1
        self.findings.add_one("media" if isinstance(error, MediaError) else "bad_record", describe)


def largest_id(sample: Any) -> int:
    """Among its ids and labels. A negative one that is no placeholder is a `RecordError`."""
    largest = 0
    for key in ("input_ids", "labels") if isinstance(sample, Mapping) else ():
        if sample.get(key) is not None and (ids := np.asarray(sample[key])).size:
            if ids.min() < 0 and len(wrong := ids[(ids < 0) & ~np.isin(ids, _MEANINGFUL)]):
                raise RecordError(f"its {key} hold the negative id {wrong[0]}.")
            largest = max(largest, int(ids.max()))
    return largest
