"""The records that describe a place in the order, and the settings that hold there.

All are immutable. `encoding.py` writes them as JSON, so the names of their fields are part of the stored format.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

# Runs of consecutive shard numbers, each as (first, stop).
ShardRanges = tuple[tuple[int, int], ...]
# Where one lane of a stream stands: a position among the shuffled blocks, and an offset in that block.
# It is None once the lane has ended.
LanePlace = tuple[int, int] | None
# A place in a shuffle: a count of records, or for a stream a place in each lane.
Offset = int | tuple[LanePlace, ...]
# A weight as (tokens, weight) points, which are joined by straight lines.
WeightSchedule = tuple[tuple[float, float], ...]


class SelectionRule(NamedTuple):
    """A source's `where` and `repeats`, as SQL."""

    where: str | None = None
    repeats: str | None = None

    def __str__(self) -> str:
        return " and ".join(f'{name}="{text}"' for name, text in self._asdict().items() if text) or "every document"


EVERY_RECORD = SelectionRule()


class Rounds(NamedTuple):
    """The rounds in which a stream's files are read in one sweep. Every record may come in any of the `shared` first.

    total: it grows when a record turns up that has more copies.
    """

    current: int = 0
    total: int = 1
    shared: int = 1


class Sweep(NamedTuple):
    """A part of a pass that a change of rule has ended. See `sweeps.py`.

    stop, rounds: how far it had read.
    undelivered: the spans that it had read and not delivered, packed.
    older_passes: earlier passes that still had such spans. The sweeps after it finish those passes too.
    """

    rule: SelectionRule
    stop: Offset
    rounds: Rounds = Rounds()
    undelivered: str | None = None
    older_passes: int = 0


class ShardGroup(NamedTuple):
    """Shards that are shuffled together: those that a pass began with, or some that were appended during it.

    name, epoch: with the seed, they select the shuffle.
    strata: the number of strata in that shuffle, or 0 for the plain one.
    part: (rank, ranks) where each data-parallel rank reads its own part of the shards.
    rule: which of their records come, and how often.
    earlier, share_done: the sweeps over them that this pass has made under other rules, and its share that those did.
    """

    shards: ShardRanges
    name: str
    epoch: int
    strata: int = 0
    part: tuple[int, int] = (0, 1)
    rule: SelectionRule = EVERY_RECORD
    rounds: Rounds = Rounds()
    earlier: tuple[Sweep, ...] = ()
    share_done: float = 0.0

    @property
    def chooses(self) -> bool:
        """Whether some records may come more or less than once."""
        return any(self.rule) or bool(self.earlier)

    @property
    def shuffle_name(self) -> str:
        return f"{self.name} sweep {len(self.earlier)}" if self.earlier else self.name

    @property
    def passes(self) -> int:
        """How many passes its sweep finishes."""
        return 1 + sum(sweep.older_passes for sweep in self.earlier)

    def ended_sweeps(self) -> Iterator[tuple["ShardGroup", Offset]]:
        """The group as it was in each earlier sweep, and where that stopped."""
        for number, sweep in enumerate(self.earlier):
            yield self._replace(rule=sweep.rule, rounds=sweep.rounds, earlier=self.earlier[:number]), sweep.stop


class RecordRange(NamedTuple):
    """A stretch of a group's shuffle. With no `stop`, it is all that has not been read yet.

    It gives the same records again whichever shards have been removed since, less those of the removed shards.
    is_full: it ended at the limit on a window's bytes.
    """

    group: ShardGroup
    start: Offset
    stop: Offset | None = None
    is_full: bool = False


class Progress(NamedTuple):
    """Which of a pool's pieces are done. The strings are arrays that `encoding.pack` has compressed.

    below, beyond: every piece with a key under `below` is done, and none with a key from `beyond` on.
    bits: one for each piece between the two, shard by shard.
    shards: those shards' numbers and their counts of bits, as [2, shards].
    spans: the parts of done pieces that were not delivered after all, as [3, spans]: record id, start and stop.
    """

    below: int = 0
    beyond: int = 0
    bits: str | None = None
    shards: str | None = None
    spans: str | None = None


class Cut(NamedTuple):
    """One cutting of a pool into pieces. It takes what the cut before it has left, and adds the records of `ranges`.

    seq_len: the length of a piece, or 0 to leave every record whole.
    tokens: those in all of its pieces when they were first made, which sets how far a document is spread.
    fim_rate: the share of its documents whose pieces leave room for the markers of `fim`.
    """

    seq_len: int
    ranges: tuple[RecordRange, ...] = ()
    tokens: int | None = None
    progress: Progress = Progress()
    fim_rate: float = 0.0


class PoolPosition(NamedTuple):
    """A pool that still has pieces to give. A change of row length or of shards adds a cut.

    pools_in_pass: about how many pools of this size its pass has.
    ends_window: a window that went on into the next pool could hold two copies of a record.
    """

    pass_number: int
    cuts: tuple[Cut, ...]
    pools_in_pass: int = 1
    ends_window: bool = False


class SourcePosition(NamedTuple):
    """How far one source has come.

    shards: those that it had when this position was reached.
    pass_number: the last pass that has begun, from 0.
    unread: what that pass has not yet put in a pool.
    pools: the open ones, oldest first.
    credit: the tokens or samples by which it is ahead of its share.
    epoch_end: the number of complete passes at which it has done its part of this epoch. None before the epoch begins.
    records, bad_records: how many the last pass has read so far.
    is_empty: none of those had a token to train on.
    tokens: those in its done pieces, over all passes.
    pass_start, pass_size: how many of those came before the last pass, and how many that pass has, or 0 if unknown.
    """

    shards: ShardRanges
    pass_number: int = -1
    unread: tuple[RecordRange, ...] = ()
    pools: tuple[PoolPosition, ...] = ()
    credit: float = 0.0
    epoch_end: int | None = None
    records: int = 0
    bad_records: int = 0
    is_empty: bool = False
    tokens: int = 0
    pass_start: int | None = None
    pass_size: int = 0

    def tokens_left(self, max_passes: float) -> float:
        """Until a fractional `max_passes` is reached. It is infinite until the last pass has begun and has a size."""
        fraction = max_passes - self.pass_number
        if self.pass_start is None or not self.pass_size or not 0 < fraction < 1:
            return math.inf
        return self.pass_start + fraction * self.pass_size - self.tokens


class Position(NamedTuple):
    """A place in the order, from which a window can be drawn.

    parts: each source's position by its key. There is one such mapping, or one for each rank in a sharded order.
    tokens: those drawn so far over all epochs, which weight schedules follow.
    first_shuffle: the epoch whose shuffle the first pass has.
    first_record: where that pass begins, in a run that took over from another loader.
    is_rest: the window before it was left in its middle, so its first rows make up for the sources' credit.
    """

    parts: tuple[dict[str, SourcePosition], ...]
    tokens: int = 0
    first_shuffle: int = 0
    first_record: int = 0
    is_rest: bool = False

    def in_next_epoch(self) -> "Position":
        """The same place in each source, as the start of an epoch."""
        parts = ({key: own._replace(epoch_end=None) for key, own in part.items()} for part in self.parts)
        return self._replace(parts=tuple(parts))


class SourceGroup(NamedTuple):
    """Sources that share one weight or one budget: those of a source that holds sources, or a single one.

    weight: what their weights are scaled to add up to, or None to leave them.
    """

    name: str
    keys: tuple[str, ...]
    weight: WeightSchedule | None = None
    max_tokens: int | None = None

    def tokens_left(self, part: dict[str, SourcePosition], parts: int) -> float:
        """What is left of its budget in one of `Position.parts`, which share it equally."""
        if self.max_tokens is None:
            return math.inf
        return self.max_tokens / parts - sum(part[key].tokens for key in self.keys if key in part)


class Fim(NamedTuple):
    """A source's `fim`, in token ids.

    rate, spm_rate: the share of documents that are rearranged, and the share of their pieces that are in SPM order.
    bos, eod: the tokens that stay at a piece's start and at its end, if they stand there. -1 stands for none.
    """

    rate: float
    spm_rate: float
    prefix: int
    middle: int
    suffix: int
    bos: int = -1
    eod: int = -1


class PhaseSettings(NamedTuple):
    """The settings that a phase or a resume may change. The mappings are by source key, for the sources in use.

    grouped_steps: 0 unless `packing.balance=window`. Above 1, a window grows to hold that many steps.
    shards: those that are present, by their numbers in the source's `ShardTable`.
    excluded: the number of entries in the source's `exclude` list, and their fingerprint.
    by_size: no weights were given, so each source's weight is its number of records.
    groups: each comes after those that it holds.
    rules: those of the sources that have a `where` or `repeats`.
    """

    seq_len: int
    global_batch_size: int
    drop_last: bool
    grouped_steps: int
    weights: dict[str, WeightSchedule]
    max_passes: dict[str, float]
    shards: dict[str, ShardRanges]
    excluded: dict[str, tuple[int, str]]
    by_size: bool
    groups: tuple[SourceGroup, ...] = ()
    fim: dict[str, Fim] = {}  # noqa: RUF012  it is never changed
    rules: dict[str, SelectionRule] = {}  # noqa: RUF012

    @property
    def has_limits(self) -> bool:
        """Whether a source may run out."""
        return bool(self.max_passes) or any(group.max_tokens for group in self.groups)

    @property
    def limit_names(self) -> str:
        """The options by which it may, for messages."""
        return "max_passes" + " or max_tokens" * any(group.max_tokens for group in self.groups)

    def keeps_rows_of(self, before: "PhaseSettings") -> bool:
        """Whether the rows that were planned under `before` still hold, though they may make other steps."""
        same = self._replace(drop_last=before.drop_last, excluded=before.excluded)
        return before == (same if self.grouped_steps else same._replace(global_batch_size=before.global_batch_size))


class SourceIdentity(NamedTuple):
    """What a state keeps of a source, to recognise it and its shards on resume.

    table: `ShardTable.columns`, packed.
    archives: the compressed files that may prove to have been cut short, packed.
    old_position: its place in an earlier release's order, packed. It is migrated once the source is opened again.
    reading: set where its records are read as the earlier release read them that began the run.
    rule: the one that it was given, which tells apart sources of one corpus that are renamed.
    selections: by the fingerprint of each rule that the run has used, a hash of what it chose in each shard, packed.
    """

    name: str
    fingerprint: str
    present: ShardRanges
    table: str
    archives: str | None = None
    old_position: str | None = None
    reading: int | None = None
    rule: SelectionRule = EVERY_RECORD
    selections: dict[str, str] = {}  # noqa: RUF012


def to_ranges(numbers: list[int]) -> ShardRanges:
    ranges: list[tuple[int, int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number:
            ranges[-1] = ranges[-1][0], number + 1
        else:
            ranges.append((number, number + 1))
    return tuple(ranges)


def from_ranges(ranges: ShardRanges) -> list[int]:
    return [number for first, stop in ranges for number in range(first, stop)]
