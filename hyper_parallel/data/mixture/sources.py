"""A dataset as the sources that a run draws windows from."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from hyper_parallel.data.dataset import Dataset, SourceLimits
from hyper_parallel.data.errors import ConfigError, DataError, EmptySplitError, StateError
from hyper_parallel.data.logger import logger
from hyper_parallel.data.mixture.changes import count_entries, match_sources
from hyper_parallel.data.mixture.cursor import DrawContext, SourceCursor
from hyper_parallel.data.mixture.exclusion import check_matches
from hyper_parallel.data.mixture.pool import PoolCache, SplitPolicy
from hyper_parallel.data.mixture.position import (
    EVERY_RECORD,
    PhaseSettings,
    Position,
    SelectionRule,
    SourceIdentity,
    SourcePosition,
)
from hyper_parallel.data.mixture.readers import SourceReader
from hyper_parallel.data.mixture.shares import SourceShares
from hyper_parallel.data.mixture.sized_reader import SizedReader
from hyper_parallel.data.mixture.stopping import is_active, is_epoch_over, spent_sources
from hyper_parallel.data.mixture.stream_reader import StreamReader
from hyper_parallel.data.mixture.weights import Weights, shares_at
from hyper_parallel.data.mixture.window import MixedWindow, choose_pieces, end_at_budgets, size_after_change
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.data.windows import DIRECT_WINDOW, EXCHANGE_WINDOW, ReadingGroup

LONE_NAME = "data"
EACH_ONCE = "all_exhausted_without_replacement"
_MAX_FILES_IDENTIFIED_EARLY = 256


class Blend(Protocol):
    """What a mixture needs of a `BlendDataset`."""

    weights: Weights
    opened: dict[str, Any]
    limits_by_source: dict[str, SourceLimits]
    pass_sizes: dict[str, int]
    weight_unit: str
    stopping_strategy: str | None
    optional: bool
    groups: dict[str, list[str]]
    group_budgets: dict[str, int | None]

    def open(self, name: str) -> Any: ...

    def in_use(self, weights: Weights) -> list[str]: ...

    def forget(self, names: Collection[str]) -> None: ...


class Mixture:
    """Draws windows from a dataset's sources. It holds no position, so one mixture serves any number of runs over it.

    names: today's name of each source, by slot.
    keys: what positions call each source, by slot. It is the name that the source had when the run first saw it, or ""
        for a lone dataset, so a source keeps its place when it is renamed.
    parts: 1, or the number of ranks where each reads its own part of every source.
    named_strategy: the blend's `stopping_strategy`, or that of a state which was saved with one. None if it is unset.
    """

    cursor_type = SourceCursor

    def __init__(
        self,
        dataset: Dataset,
        sampler: Sampler,
        policy: Callable[[int], SplitPolicy],
        window: int | None,
        dp_size: int,
    ) -> None:
        self.dataset, self.sampler, self.policy, self.window = dataset, sampler, policy, window
        self.blend: Blend | None = dataset if dataset.source_names else None  # type: ignore[assignment]
        self.names = list(dataset.source_names) or [LONE_NAME]
        self.keys = list(dataset.source_names) or [""]
        self.parts = dp_size if sampler.data_sharding or dataset.sharded else 1
        self.named_strategy = self.blend.stopping_strategy if self.blend else None
        # What a state has said of the sources, which it must say again of those that are not open now.
        self._saved: dict[str, SourceIdentity] = {}
        self._readers: dict[int, SourceReader] = {}
        self._shares = SourceShares(self.blend)
        self._check_sampler()

    def _check_sampler(self) -> None:
        is_stream = isinstance(next(iter(self.readers.values())), StreamReader)
        self.sampler.check_size(None if self.blend or is_stream else len(self.dataset))  # type: ignore[arg-type]
        if self.sampler.data_sharding and self.blend:
            raise ConfigError("For a blend, set data.blend_strategy=local_weighted and not dataloader.data_sharding.")
        if self.sampler.data_sharding and is_stream:
            raise ConfigError(
                "dataloader.data_sharding needs a dataset with a length. A stream's ranks already share the reading."
            )

    @property
    def readers(self) -> dict[str, SourceReader]:
        """The readers of the open sources, by key."""
        opened: dict[Any, Any] = self.blend.opened if self.blend else {None: self.dataset}
        for name, dataset in opened.items() if len(opened) > len(self._readers) else ():
            if (slot := 0 if name is None else self.names.index(name)) not in self._readers:
                self._readers[slot] = open_reader(dataset, name, slot, self.sampler)
        return {self.keys[slot]: self._readers[slot] for slot in sorted(self._readers)}

    @property
    def exchanges(self) -> bool:
        """Whether a source must be read before it can be measured, which puts the run on the exchange route."""
        return not all(reader.is_measured for reader in self.readers.values())

    @property
    def weights(self) -> Weights:
        """The weights that were given, by name."""
        return self.blend.weights if self.blend else {LONE_NAME: None}

    def name_of(self, key: str) -> str:
        return self.names[self.keys.index(key)] if key in self.keys else self._saved[key].name

    def check_exclusions(self) -> None:
        """Refuse an entry of an `exclude` list that names no document, or one in each of two sources."""
        readers = [reader for reader in self.readers.values() if reader.exclude]
        for reader in readers:
            logger.info("%s.exclude has %s.", reader.option, count_entries(len(reader.exclude)))
        limits = self.blend.limits_by_source if self.blend else {}
        closed = [own for name, own in limits.items() if self.blend and name not in self.blend.opened]
        check_matches({reader.option: reader.excluded(reader.exclusion) for reader in readers}, closed)

    def rules(self, where: Mapping[str, str | None], repeats: Mapping[str, str | None]) -> dict[str, SelectionRule]:
        """The open sources' rules by key, where a phase has given these by name."""
        return {
            key: SelectionRule(where.get(name, reader.rule.where), repeats.get(name, reader.rule.repeats))
            for key, reader in self.readers.items()
            for name in [self.names[reader.slot]]
        }

    def source_settings(self, weights: Weights, rules: Mapping[str, SelectionRule] = {}) -> dict[str, Any]:
        """The fields of `PhaseSettings` that follow from these weights, these rules and today's data."""
        wanted = set(self.blend.in_use(weights) if self.blend else self.names)
        used = {key: reader for key, reader in self.readers.items() if self.names[reader.slot] in wanted}
        if not used:
            raise ConfigError("These weights leave every source at 0. Give one a weight.")
        rules = {key: rules[key] for key in used if any(rules.get(key, ()))}
        for key in [key for key, rule in rules.items() if not used[key].estimate_records(rule)]:
            if self.blend is None or not self.blend.optional or len(used) == 1:
                raise _nothing_chosen(used[key], rules[key])
            del used[key], rules[key]
        by_size = self.blend is not None and self.named_strategy is None
        return {
            **self._shares.settings(weights, used, rules, dict(zip(self.names, self.keys, strict=True)), by_size),
            "max_passes": {key: reader.max_passes for key, reader in used.items() if reader.max_passes},
            "shards": {key: reader.table.present for key, reader in used.items()},
            "excluded": {key: reader.exclusion for key, reader in used.items() if reader.exclude},
            "fim": {key: reader.dataset.fim for key, reader in used.items() if reader.dataset.fim},
            "rules": rules,
        }

    def stopping_strategy(self, settings: PhaseSettings) -> str:
        """Unless one is named: with no weights each record comes once, and with weights every source is seen."""
        return self.named_strategy or (EACH_ONCE if settings.by_size or self.blend is None else "all_exhausted")

    def counts_tokens(self, settings: PhaseSettings) -> bool:
        """Whether the weights are shares of the tokens, and not of the samples."""
        return self.blend is None or (self.blend.weight_unit == "tokens" and not settings.by_size)

    def start(self, epoch: int) -> Position:
        """The position at which every source begins a pass under that epoch's shuffle."""
        return Position(
            tuple({} for _ in range(self.parts)), first_shuffle=epoch, first_record=self.dataset.first_position
        )

    def cursors(
        self,
        position: Position,
        settings: PhaseSettings,
        ranks: ReadingGroup | None = None,
        cache: PoolCache | None = None,
    ) -> list[list[SourceCursor]]:
        """For each part, a cursor in every source that has a weight at this position. Making them reads nothing."""
        keys, readers = sorted(shares_at(settings, position.tokens)), self.readers
        context = DrawContext(
            settings,
            self.policy,
            ranks,
            cache or PoolCache(),
            self.window,
            position.first_shuffle,
            position.first_record,
            by_tokens=self.counts_tokens(settings),
            needs_whole_pass=self.stopping_strategy(settings) == "first_exhausted" and len(keys) > 1,
        )
        return [
            [self.cursor_type(key, readers[key], saved.get(key), (part, self.parts), context) for key in keys]
            for part, saved in enumerate(position.parts)
        ]

    def draw(
        self, position: Position, settings: PhaseSettings, ranks: ReadingGroup | None, cache: PoolCache
    ) -> MixedWindow:
        """The window that begins at a position. On the exchange route this is a collective."""
        strategy, by_part, chosen = self.stopping_strategy(settings), self.cursors(position, settings, ranks, cache), []
        for cursors, part in zip(by_part, position.parts, strict=True):
            spent = spent_sources(cursors, part, {}, settings, self.parts)
            is_over = is_epoch_over(cursors, {}, spent, strategy)
            active = [each for each in cursors if not is_over and each.key not in spent and is_active(each, strategy)]
            weights = shares_at(settings, position.tokens, {cursor.key for cursor in active})
            total = math.fsum(weights.values())
            for cursor in active:
                cursor.share = weights[cursor.key] / total
            owners = self._choose_pieces(active, settings, position.is_rest)
            budgets = [(group.keys, group.tokens_left(part, self.parts)) for group in settings.groups]
            budgets += [((each.key,), each.position.tokens_left(each.max_passes)) for each in active]
            chosen.append((active, end_at_budgets(active, owners, budgets)))
        window = MixedWindow(position, chosen)
        moved = [{c.key: window.after.parts[c.part[0]][c.key] for c in active} for active, _ in chosen]
        window.ends_epoch = all(
            is_epoch_over(cursors, own, spent_sources(cursors, part, own, settings, self.parts), strategy)
            for cursors, part, own in zip(by_part, position.parts, moved, strict=True)
        )
        for each in by_part[0] if self.blend else ():
            if isinstance(each.reader, SizedReader):
                self.blend.pass_sizes[each.reader.name] = sum(each.reader.counts(each.rule))  # type: ignore[union-attr,index]
        for of_source in zip(*by_part, strict=True):
            # One source's cursors, in the parts that have any of its records.
            places = [(each, own.get(each.key, each.position)) for each, own in zip(of_source, moved, strict=True)]
            places = [(each, at) for each, at in places if not each.is_absent(at)]
            has_moved = any(of_source[0].key in own for own in moved)
            if has_moved and all(each.passes(at) > at.pass_number for each, at in places):
                self._check_finished_pass(of_source[0].reader, [at for _, at in places])
        return window

    def _choose_pieces(self, cursors: Sequence[SourceCursor], settings: PhaseSettings, is_rest: bool) -> np.ndarray:
        is_measured = all(cursor.reader.is_measured for cursor in cursors)
        size = max((self.window or (DIRECT_WINDOW if is_measured else EXCHANGE_WINDOW)) // self.parts, 1)
        min_tokens = 0
        if is_measured and settings.grouped_steps > 1:
            min_tokens = settings.grouped_steps * settings.global_batch_size * settings.seq_len
        elif is_measured and is_rest and cursors:
            size = min(size, size_after_change(cursors, self.parts))
        elif is_measured and len(cursors) == 1 and self.window is None and self.parts == 1:
            size = self._fit_to_pool(cursors[0], size)
        return choose_pieces(cursors, size, self.stopping_strategy(settings) == "all_exhausted", min_tokens)

    def _fit_to_pool(self, cursor: SourceCursor, size: int) -> int:
        """A window size that divides the pool evenly, so that a start or a resume looks up only one pool."""
        waiting = cursor.enter_pool()
        return -(-waiting // max(round(waiting / size), 1)) or size

    def _check_finished_pass(self, reader: SourceReader, parts: Sequence[SourcePosition]) -> None:
        """Refuse a source whose pass gave nothing, and note a stream's size. Each of its parts has ended a pass."""
        blend, records = self.blend, sum(part.records for part in parts)
        rules = [each.group.rule for part in parts for each in part.unread if any(each.group.rule)]
        if rules and not records and not (blend and blend.optional):
            raise _nothing_chosen(reader, rules[0])
        if blend is not None and all(part.is_empty for part in parts) and not blend.optional:
            raise DataError(
                f"{reader.option} has no record to train on. Check its path and split, or set its weight to 0."
            )
        if isinstance(reader, StreamReader):
            if blend is not None and reader.name is not None:
                blend.pass_sizes[reader.name] = records
            elif not records and reader.dataset.shares != (0, 1):
                raise EmptySplitError(
                    f"data.split gives {reader.dataset.split_name} no record. Raise its weight, or add data."
                )

    def run_out(self, position: Position, settings: PhaseSettings) -> set[str]:
        """The keys of the sources in use that have reached a `max_passes` or a `max_tokens`."""
        if not settings.has_limits:
            return set()
        by_part = zip(self.cursors(position, settings), position.parts, strict=True)
        return set.intersection(
            *(
                spent_sources(cursors, part, {}, settings, self.parts)
                | {c.key for c in cursors if c.is_absent(c.position)}
                for cursors, part in by_part
            )
        )

    def has_run_out(self, position: Position, settings: PhaseSettings) -> bool:
        """Whether every source in use has."""
        return settings.has_limits and self.run_out(position, settings) >= shares_at(settings, position.tokens).keys()

    def passes(self, position: Position, settings: PhaseSettings) -> dict[str, tuple[int, float]]:
        """For each source that has begun: its complete passes, and its size now over its size in the current pass."""
        found: dict[str, tuple[int, float]] = {}
        for cursor in (cursor for cursors in self.cursors(position, settings) for cursor in cursors):
            if unread := cursor.position.unread:
                size_of = cursor.reader.table.size_of
                growth = size_of(cursor.present) / max(sum(size_of(each.group.shards) for each in unread), 1)
                own = cursor.passes(cursor.position), growth
                found[cursor.key] = min(found.get(cursor.key, own), own)
        return found

    def raise_refusals(self) -> None:
        """Raise if an open source cannot be trained on until an option is set."""
        for reader in self.readers.values():
            if refusal := reader.dataset.refusal:
                raise DataError(f"{reader.option}: {refusal}" if self.blend else refusal)

    def identify_raw_files(self) -> None:
        """Fingerprint them now, so that a state can still be saved after one is damaged. Very many wait for a state."""
        for reader in self.readers.values():
            listing = reader.table.listing
            has_files = isinstance(reader, StreamReader) or not (reader.is_measured or listing.is_whole)
            if has_files and len(listing.names) <= _MAX_FILES_IDENTIFIED_EARLY:
                _ = reader.table.identity

    def identities(self) -> dict[str, SourceIdentity]:
        """What a state says of the sources, by key."""
        own = {
            key: reader.table.identity._replace(
                name=self.name_of(key), rule=reader.rule, selections=dict(sorted(reader.table.selections.items()))
            )
            for key, reader in self.readers.items()
        }
        return dict(sorted({**self._saved, **own}.items()))

    def fingerprints(self, settings: PhaseSettings | None = None) -> dict[str, str]:
        """Those of the open sources, or of the ones that these settings use, by the option that names each."""
        used = [reader for key, reader in self.readers.items() if settings is None or key in settings.weights]
        return {reader.option: reader.table.listing.fingerprint for reader in used}

    def open(self, keys: Iterable[str]) -> None:
        """Open sources that have no weight in the config, for a step in which they have one."""
        for key in sorted(set(keys) - self.readers.keys()):
            if key not in self.keys or self.blend is None:
                raise StateError(
                    f"At that step the run drew from {self.name_of(key)}. Give that source, with weight=0."
                )
            self.blend.open(self.name_of(key))
            if key in self._saved:
                reader = self.readers[key]
                reader.table = reader.table.resumed(self._saved[key])

    def forget(self, keys: Collection[str]) -> None:
        """Undo `open`."""
        assert self.blend is not None
        self.blend.forget(list(map(self.name_of, keys)))
        self._readers = {slot: reader for slot, reader in self._readers.items() if self.keys[slot] not in keys}

    def resume(self, saved: Mapping[str, SourceIdentity]) -> list[str]:
        """Take up a state's keys and shard tables, or raise `StateError`. Returns what has changed, as phrases."""
        readers, notes = list(self.readers.values()), []
        keys = match_sources(self.names, readers, saved)
        for reader in readers:
            if (identity := saved.get(keys[reader.slot])) is not None:
                if identity.name != self.names[reader.slot]:
                    notes.append(f"{reader.option} goes on from the place of {identity.name}, whose data it has")
                reader.table = reader.table.resumed(identity)
                notes += reader.table.describe_changes(reader.unit)
        self.keys = keys
        names = dict(zip(self.keys, self.names, strict=True))
        self._saved = {key: identity._replace(name=names.get(key, identity.name)) for key, identity in saved.items()}
        return notes

    def check_rules(self, position: Position, settings: PhaseSettings) -> None:
        """Refuse a resumed position if a rule that its passes have followed now chooses other documents."""
        if any(reader.table.selections for reader in self.readers.values()):
            for cursor in (each for cursors in self.cursors(position, settings) for each in cursors):
                for group in () if cursor.begins_pass else (each.group for each in cursor.position.unread):
                    for rule in {group.rule, *(sweep.rule for sweep in group.earlier)} - {EVERY_RECORD}:
                        cursor.reader.selection(rule)


def open_reader(dataset: Dataset, name: str | None, slot: int, sampler: Sampler) -> SourceReader:
    reader: SourceReader
    if isinstance(dataset, StreamDataset):
        reader = StreamReader(dataset, len(dataset.files.blocks), name, slot, sampler)
        if (reader.max_passes or 0) % 1:
            raise ConfigError(
                f"{reader.option}.max_passes={reader.max_passes} must be whole: a stream has no known size. "
                f"Set {reader.option}.max_tokens."
            )
    else:
        reader = SizedReader(dataset, len(dataset), name, slot, sampler)  # type: ignore[arg-type]
    if dataset.gives_rows and reader.exclude:
        raise ConfigError("data.exclude names documents, and data=gpt gives windows over them. Use train.skip_steps.")
    return reader


def _nothing_chosen(reader: SourceReader, rule: SelectionRule) -> EmptySplitError:
    way_on = "Loosen it" + ", or set the source's weight to 0" * (reader.name is not None)
    return EmptySplitError(f"{reader.option} has no document with {rule}. {way_on}. A null chooses nothing.")
