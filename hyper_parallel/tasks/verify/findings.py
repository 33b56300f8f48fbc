"""What task=verify has found: counts, and a few examples of each kind."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from hyper_parallel.data.storage.paths import redact
from hyper_parallel.data.transform import SkipLimit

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


@dataclass
class Finding:
    """An error makes the corpus unfit. `detail` tells findings of one kind apart, or says why it is only a warning."""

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
    """Those of one source."""

    def __init__(self, source: str | None, examples: int) -> None:
        self.source, self._examples = source, examples
        self._found: dict[tuple[str, str], Finding] = {}

    def add(self, kind: str, count: int, examples: Iterable[object], *, error: bool = True, detail: str = "") -> None:
        """`examples` is read only as far as there is room, since finding a record's line takes time."""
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
