"""The checks that `task=verify` makes on samples, and its findings: a count and a few examples of each kind."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from hyper_parallel.data.dataset import Origin
from hyper_parallel.data.errors import MediaError, RecordError, UndecidedRecordError
from hyper_parallel.data.fields import Fields
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.mixture.exclusion import files_named
from hyper_parallel.data.progress import ProgressDisplay
from hyper_parallel.data.record_warnings import remarks
from hyper_parallel.data.storage.paths import redact
from hyper_parallel.data.transform import SkipLimit, Transform
from hyper_parallel.distributed_data.prefix_index import fit_group

TITLES = {
    "unreadable": "Files or indexes that are damaged or cannot be read",
    "tokenizer": "Data prepared with another tokenizer",
    "vocabulary": "Samples with ids beyond the vocabulary",
    "bad_record": "Bad records",
    "media": "Records with missing or corrupt media",
    "transform": "Records on which the transform fails, which data.on_error cannot skip",
    "nothing_to_train": "Nothing to train on",
    "refused": "Settings under which training refuses this data",
    "mostly_lost": "Most of the data would not be trained on",
    "too_long": "Samples too long for a row",
    "no_target": "Samples with no target, which are not trained on",
    "no_target_kept": "Samples with no target left after truncation at packing.seq_len",
    "truncated": "Samples that are truncated",
    "misread": "Records that may not be read as they are meant",
    "unrendered": "Conversations with data that the chat template leaves out",
    "skipped_at_prepare": "Bad records that task=prepare skipped",
}
_EXAMPLE_CHARACTERS = 600


Where = Callable[[int], object]
CountTargets = Callable[[np.ndarray], np.ndarray]


@dataclass
class Finding:
    """One kind of problem in one source. An error makes the corpus unfit to train on.

    `detail` tells findings of one kind apart, or says why this one is only a warning.
    """

    kind: str
    source: str | None
    is_error: bool
    detail: str
    count: int = 0
    examples: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        values = {name: value for name, value in vars(self).items() if name != "is_error"}
        return {"severity": "error" if self.is_error else "warning", "title": TITLES[self.kind], **values}


class Findings:
    """The findings of one source."""

    def __init__(self, source: str | None, examples: int) -> None:
        self.source, self._examples = source, examples
        self._found: dict[tuple[str, str], Finding] = {}

    def add(self, kind: str, count: int, examples: Iterable[object], *, error: bool = True, detail: str = "") -> None:
        """Count occurrences of a problem. Only as many `examples` as are kept are read, since locating one is slow."""
        if count:
            finding = self._found.setdefault((kind, detail), Finding(kind, self.source, error, detail))
            finding.count += int(count)
            for example in islice(examples, self._examples - len(finding.examples)):
                text = redact(str(example))
                finding.examples.append(text[:_EXAMPLE_CHARACTERS] + "…" * (len(text) > _EXAMPLE_CHARACTERS))

    def add_unreadable(self, fault: object) -> None:
        self.add("unreadable", 1, [fault])

    def add_one(self, kind: str, describe: Callable[[], object]) -> None:
        self.add(kind, 1, (describe() for _ in range(1)))

    def allow_skips(self, limit: int) -> None:
        """Bad records are only warnings while a run would skip them all."""
        skippable = [finding for finding in self if finding.kind in ("bad_record", "media")]
        within = SkipLimit(limit).allows(sum(finding.count for finding in skippable))
        for finding in skippable if limit else ():
            finding.is_error = not within
            finding.detail = "data.on_error=skip passes over them" if within else f"over data.max_skipped={limit}"

    def __iter__(self) -> Any:
        return iter(sorted(self._found.values(), key=lambda finding: list(TITLES).index(finding.kind)))


class SampleChecks:
    """Checks one source's samples, and keeps its totals and findings.

    A method's `where(n)` gives the location of its n-th sample, and is called only for examples.

    limits: each known vocabulary size, by its owner, such as "the model".
    exclude: the entries of the source's `exclude` list.
    has_where: some samples may not be chosen, so it is left to the rehearsal to refuse those that do not fit a row.
    fields: the fields that every sample must have.
    pairs: how many of the samples are preference pairs.
    shares_pairs: training would share their prompts.
    """

    def __init__(
        self, findings: Findings, planner: Any, measure: Callable[[Any], Any], progress: ProgressDisplay
    ) -> None:
        self.findings, self._planner, self.measure, self._progress = findings, planner, measure, progress
        self.limits: dict[str, int] = {}
        self.compared: dict[str, int] = {}
        self.fields, self.pairs, self.shares_pairs = Fields(), 0, False
        self.exclude: Sequence[Origin] = ()
        self.has_where = False
        self.samples = self.tokens = self.targets = 0
        self.largest_id: int | None = None
        # What training would leave out: bad records, samples with no target, and what is too long for a row.
        self._bad = self._untrained = self._too_long = self._lost_targets = self._longest = 0

    def show(self, done: float) -> None:
        name = f" {self.findings.source}" if self.findings.source else ""
        self._progress.show(f"Verifying{name}: {done:.0%}, {self.samples:,} samples, {self.tokens:,} tokens")

    def check_ids(self, largest: np.ndarray, where: Where) -> None:
        """Report ids that are beyond a vocabulary. `largest` has each sample's largest id."""
        self.compared |= self.limits
        if len(largest):
            self.largest_id = max(self.largest_id or 0, int(largest.max()))
        for owner, size in self.limits.items():
            beyond = np.flatnonzero(largest >= size)
            examples = (f"{where(at)} holds the id {largest[at]}" for at in beyond.tolist())
            self.findings.add("vocabulary", len(beyond), examples, detail=f"{owner} has {size:,} ids")

    def check_samples(
        self,
        metadata: Metadata,
        count_targets: CountTargets,
        where: Where,
        origin: Callable[[int], Origin],
        groups: Mapping[int, Any] | None = None,
    ) -> None:
        """`check_targets`, without the samples over a row's length that `exclude` names. Others are not looked up."""
        is_long = (metadata.tokens > self._planner.seq_len) & bool(self.exclude)
        gone = [at for at in np.flatnonzero(is_long).tolist() if self._is_excluded(origin(at))]
        if not gone:
            self.check_targets(metadata, count_targets, where, groups)
            return
        kept = np.setdiff1d(np.arange(len(is_long)), gone)

        def count_kept(stops: np.ndarray) -> np.ndarray:
            all_stops = np.zeros(len(is_long), np.int64)
            all_stops[kept] = stops
            return count_targets(all_stops)[kept]

        kept_groups = {new: groups[at] for new, at in enumerate(kept.tolist()) if groups and at in groups}
        self.check_targets(metadata.select(kept), count_kept, lambda at: where(int(kept[at])), kept_groups)

    def _is_excluded(self, origin: Origin) -> bool:
        entries = (entry for entry in self.exclude if entry.record in (0, origin.record))
        return any(files_named(entry.file, [origin.file]) for entry in entries)

    def check_targets(
        self, metadata: Metadata, count_targets: CountTargets, where: Where, groups: Mapping[int, Any] | None = None
    ) -> None:
        """Report samples that have no target or would lose some, and add all the samples to the totals.

        `count_targets(stops)` counts the targets in each sample's first `stops` tokens. `groups` has the samples that
        are groups, by position.
        """
        planner, tokens = self._planner.for_groups() if groups else self._planner, metadata.tokens
        kept, whole = planner.kept_tokens(metadata), count_targets(tokens)
        left = whole if np.array_equal(kept, tokens) else count_targets(kept)
        sizes = tokens
        if groups:
            planner.share_prefixes |= self.shares_pairs and any(group.get("is_pair") for group in groups.values())
            sizes, kept, left = map(np.array, (tokens, kept, left))
            for at, group in groups.items():
                if tokens[at] > planner.limit:
                    sizes[at], kept[at], left[at] = fit_group(group, kept[at], planner)
        stops = planner.oversized in (None, "error")
        refused = planner.refuses(metadata) & (sizes > (planner.limit if groups else 0))
        refused &= sizes > min(planner.limit, planner.seq_len)
        dropped = (kept == 0) & (whole > 0)
        truncated = (kept < tokens) & (left > 0)
        action = f"packing.oversized={planner.oversized or 'null'} stops at them" if stops else "they are dropped"
        action += " if where chooses them" * self.has_where
        limit = f"packing.seq_len={planner.seq_len}"
        limit = f"a context of {planner.limit:,} tokens" if planner.goes_by_model else limit
        for kind, chosen, detail in (
            ("no_target", whole == 0, ""),
            ("too_long", refused | dropped, f"{limit}, and {action}"),
            ("no_target_kept", (whole > 0) & (kept > 0) & (left == 0), f"raise it from {planner.limit}"),
            ("truncated", truncated, f"at {limit}"),
        ):
            found = np.flatnonzero(chosen)
            examples = (f"{where(at)}" + f" (length {tokens[at]:,})" * bool(tokens[at]) for at in found.tolist())
            is_error = kind == "too_long" and stops and not self.has_where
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
        if planner.oversized in (None, "error") and planner.max_patches is not None:
            cause = f"training stops at samples over packing.max_patches={planner.max_patches}"
            rules.append((patches > planner.max_patches, cause))
        for chosen, detail in rules:
            found = np.flatnonzero(chosen)
            self.findings.add("refused", len(found), map(where, found.tolist()), detail=detail)

    def check_losses(self) -> None:
        """After the last sample, report an error if most samples have no target, or most do not fit a row."""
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
        if transform.record_warnings and (refusal := transform.record_warnings.refusal(transform.notes)):
            self.findings.add("refused", 1, [refusal])
        for kind, count in transform.unrendered.items():
            self.findings.add("unrendered", count, [], error=False, detail=kind)
        for remark in remarks(transform.notes):
            if remark.is_warning:
                self.findings.add("misread", remark.count_of_records, [], error=False, detail=remark.text)

    def add_totals(self, samples: int, tokens: int, targets: int) -> None:
        self.samples, self.tokens, self.targets = self.samples + samples, self.tokens + tokens, self.targets + targets

    def add_bad_record(self, error: RecordError, describe: Callable[[], object]) -> None:
        self._bad += 1
        kind = "media" if isinstance(error, MediaError) else "bad_record"
        self.findings.add_one("refused" if isinstance(error, UndecidedRecordError) else kind, describe)
