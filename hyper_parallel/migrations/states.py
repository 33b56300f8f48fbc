"""A loader state of an earlier release, as one of today's.

The migrated state is whole. Within each source's current pass, every token that had not been delivered comes once, and
none that had comes again. Its pools are uncut, so it holds under any row length, weights and window.
"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from hyper_parallel.data.errors import StateError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.mixture.encoding import damaged_state, from_json, pack, pack_json, unpack_json
from hyper_parallel.data.mixture.position import Position, SourceIdentity, SourcePosition
from hyper_parallel.data.mixture.shards import other_data
from hyper_parallel.data.mixture.sources import LONE_NAME, Mixture
from hyper_parallel.distributed_data.dataset_reader import DatasetReader
from hyper_parallel.distributed_data.exchange import Exchange
from hyper_parallel.distributed_data.peers import Peers
from hyper_parallel.distributed_data.phases import Change
from hyper_parallel.distributed_data.run_order import EARLIER_DEFAULTS, record_change
from hyper_parallel.distributed_data.schedule import Schedule
from hyper_parallel.distributed_data.state import (
    STATE_VERSION,
    BegunStep,
    Cursor,
    Grouping,
    State,
    check_layout,
    read_values,
)
from hyper_parallel.migrations.configs import settings_of
from hyper_parallel.migrations.former_reading import FORMER_READING, restore_readings
from hyper_parallel.migrations.order_1 import FirstOrder, OldSource
from hyper_parallel.migrations.order_2 import OldMixture, SecondOrder, read_history
from hyper_parallel.migrations.readings import OldReading, by_record, find_old_reading, first_reading, had_fingerprint
from hyper_parallel.migrations.undelivered import old_packing_default, replay

_RANKS = "the number of ranks that own shards"
# A migrated position does not depend on these. They serve only to replay its last window.
_REPLAY_SETTINGS = ("packing.seq_len", "packing.window", "packing version")


def migrate(saved: Mapping[str, Any], schedule: Schedule, reader: DatasetReader) -> State:
    """The state in today's version, or a `StateError` that says why this loader cannot go on from it.

    On the exchange route, each rank reads the state's open windows by itself.
    """
    values = read_values(saved)
    if values["version"] == STATE_VERSION:
        state = State.from_dict(saved)
        restore_readings(schedule.order.dataset, state.sources)
        has_old_positions = any(source.old_position for source in state.sources.values())
        return _migrate_returning_sources(state, schedule, reader) if has_old_positions else state
    order = schedule.order
    restore_readings(order.dataset, None)
    values["settings"] = settings_of(values)
    mixture = order.new_mixture(values["settings"], OldMixture)
    numbers = {name: values[name] for name in ("epoch", "step", "epoch_step", "bins", "checksum", "micro_batch")}
    cursor = Cursor(window=mixture.start(0), grouping=from_json(Grouping, values["grouping"]), **numbers)
    with old_packing_default(values["settings"]):
        replayed = {name: own for name, own in order.fixed_settings(mixture).items() if name in _REPLAY_SETTINGS}
        settings = {name: own for name, own in values["settings"].items() if name not in _REPLAY_SETTINGS}
        order.check_fixed_settings({_RANKS: 1, EARLIER_DEFAULTS: True, **settings, **replayed}, mixture)
        order.check_grouping(cursor)
        migrate_version = _migrate_version_1 if values["version"] == 1 else _migrate_version_2
        cursor, sources = migrate_version(values, cursor, mixture, schedule, reader)

    cursor = cursor._replace(window=_with_tokens(cursor.window, cursor.tokens))
    # A source that is not open may have records that are read differently today.
    readings = {key: own.dataset.reading for key, own in mixture.readers.items()}
    sources = {key: own._replace(reading=readings.get(key, FORMER_READING)) for key, own in sources.items()}
    phase = order.settings_of(order.phase_at(cursor.total), mixture)
    if order.dataset.gives_rows:  # Megatron's order is the same in every release, so its past steps can be replayed
        cursor = record_change(cursor._replace(history=(Change(0, 0, phase),)), phase, is_jump=True)
    else:
        cursor = record_change(
            cursor, cursor.history[-1].settings if cursor.history else phase, is_jump=True, is_migration=True
        )
    return order.state(cursor, mixture)._replace(sources=sources)


def _with_tokens(position: Position, tokens: Mapping[str, int]) -> Position:
    """Earlier positions had no count of each source's tokens, which `max_tokens` goes by."""
    count = len(position.parts)
    parts = (
        {key: own._replace(tokens=tokens.get(key, 0) // count) for key, own in part.items()} for part in position.parts
    )
    return position._replace(parts=tuple(parts))


def _reading(mixture: Mixture, reader: DatasetReader) -> tuple[Any, Exchange | None]:
    """What answers for a mixture's samples in a process that reads alone, and its `ReadingGroup`."""
    reader = copy.copy(reader)
    reader.dataset = mixture.dataset
    exchange = Exchange(reader, Peers((), 0)) if mixture.exchanges else None
    return exchange or mixture.dataset, exchange


def _check_step(values: Mapping[str, Any], cursor: Cursor, schedule: Schedule) -> None:
    """A step that has begun is replayed with today's dealing, which must therefore be the same."""
    if cursor.micro_batch:
        today = schedule.order.step_layout(cursor.total)
        check_layout({name: (values["layout"] or {}).get(name) for name in today}, today)


def _migrate_version_2(
    values: Mapping[str, Any], cursor: Cursor, mixture: Any, schedule: Schedule, reader: DatasetReader
) -> tuple[Cursor, dict[str, SourceIdentity]]:
    window = values["window"]
    if window.pop("digest", None) != fingerprint(window):
        raise damaged_state()
    cursor = cursor._replace(tokens=window["tokens"], history=read_history(window["history"]))
    sources = from_json(dict[str, SourceIdentity], window["sources"])
    mixture.resume(sources)
    _check_step(values, cursor, schedule)
    if cursor.micro_batch:
        mixture.window = _window_of(values, cursor)
        mixture.open(cursor.history[-1].settings.weights)
    position, begun, closed = SecondOrder(mixture, schedule, *_reading(mixture, reader)).migrate(cursor, window)
    sources |= {key: sources[key]._replace(old_position=pack_json([2, own])) for key, own in closed.items()}
    return cursor.at(position)._replace(begun=begun), sources


def _window_of(values: Mapping[str, Any], cursor: Cursor) -> int | None:
    """`packing.window`. A lone dataset's state named an unset one by its size, which under balance=window differs."""
    return None if cursor.history[-1].settings.grouped_steps > 1 else values["settings"]["packing.window"]


def _migrate_version_1(
    values: Mapping[str, Any], cursor: Cursor, mixture: Mixture, schedule: Schedule, reader: DatasetReader
) -> tuple[Cursor, dict[str, SourceIdentity]]:
    window, blend = values["window"], mixture.blend
    if ("data.weight_unit" in values["settings"]) != (blend is not None):
        raise StateError("The state was saved with other data: of it and today's, one is a blend and one is not.")
    if not window.keys() >= ({"tokens", "parts", "ended"} if blend else {"at", "skipped"}):
        raise damaged_state()
    tokens = window.get("tokens seen")
    by_key = {name if blend else "": count for name, count in (tokens or {}).items()}
    cursor = cursor._replace(tokens=by_key, counts_all_tokens=tokens is not None or not cursor.step)
    _check_step(values, cursor, schedule)
    step_weights = values["layout"]["the blend's weights"] if blend and cursor.micro_batch else {}
    for name in {*window.get("weights", ()), *step_weights}:
        if blend is None or name not in blend.weights:
            raise StateError(
                f"data.sources.{name} was removed, but the state's current window still needs it. "
                "Keep it with weight=0 until the next state is saved."
            )
        blend.open(name)

    saved = {option.removeprefix("data.sources.") if blend else "": own for option, own in values["data"].items()}
    readings = {key: _find_reading(mixture, key, saved[key]) for key in saved.keys() & mixture.readers.keys()}
    try:
        parts, begun = _replay_version_1(values, cursor, mixture, schedule, reader, readings)
    except StateError:
        # Raw records have the same fingerprint however they are read, so only the window's checksum tells.
        first = {key: own or first_reading(mixture.readers[key].dataset, saved[key]) for key, own in readings.items()}
        if first == readings:
            raise
        parts, begun = _replay_version_1(values, cursor, mixture, schedule, reader, first)

    sources, no_shards = mixture.identities(), pack(np.zeros((4, 1), np.int64))
    for key in {*saved, *by_key} - sources.keys():
        old = pack_json([1, {"epoch": cursor.epoch, "parts": [part.get(key, {}) for part in window["parts"]]}])
        sources[key] = SourceIdentity(key or LONE_NAME, saved.get(key, ""), (), no_shards, old_position=old)
    position = Position(parts, window.get("tokens", 0), cursor.epoch if blend else 0)
    if cursor.counts_all_tokens:
        position = position._replace(tokens=cursor.total)
    return cursor.at(position)._replace(begun=begun), sources


def _find_reading(mixture: Mixture, key: str, saved: str) -> OldReading | None:
    """How a source was read when it had this fingerprint. None stands for today's reading."""
    reader = mixture.readers[key]
    today = reader.table.listing.fingerprint
    if had_fingerprint(reader.dataset, saved):
        return None
    if (reading := find_old_reading(reader.dataset, saved)) is None:
        raise other_data(reader.option, saved, today)
    return reading


def _replay_version_1(
    values: Mapping[str, Any],
    cursor: Cursor,
    mixture: Mixture,
    schedule: Schedule,
    reader: DatasetReader,
    readings: Mapping[str, OldReading | None],
) -> tuple[tuple[dict[str, SourcePosition], ...], BegunStep | None]:
    old_datasets = {key: reading.dataset for key, reading in readings.items() if reading}
    dataset: Any = old_datasets.get("", mixture.dataset)
    if mixture.blend is not None:
        dataset = copy.copy(dataset)
        dataset.opened = {**dataset.opened, **old_datasets}
    old = Mixture(dataset, mixture.sampler, mixture.policy, None, schedule.dp_size)
    planner = schedule.order.planner_in(mixture).resized(values["settings"]["packing.seq_len"])
    planner.packing_version = 1
    planner.takes_groups = any(each.dataset.has_groups or each.dataset.has_pairs for each in old.readers.values())
    first = FirstOrder(old, planner, values, *_reading(old, reader))
    settings = schedule.order.settings_at(cursor)._replace(seq_len=planner.seq_len)
    begun = replay(first.windows(), first.pools, cursor, settings, schedule, first.samples, old.keys)

    parts: tuple[dict[str, SourcePosition], ...] = tuple({} for _ in first.sources)
    for key, today in mixture.readers.items():
        sources = [part[key] for part in first.sources]
        if reading := readings.get(key):
            found = by_record(reading, sources, today, planner, _reading(mixture, reader)[1])
        else:
            found = [source.position() for source in sources]
        for part, (position, pools) in zip(parts, found, strict=True):
            part[key] = position._replace(pools=tuple(filter(None, (pool.position() for pool in pools))))
    return parts, begun


def _migrate_returning_sources(state: State, schedule: Schedule, reader: DatasetReader) -> State:
    """A source that was not open when its state was migrated has kept its old position, until it is."""
    mixture: Any = schedule.order.new_mixture(state.settings, OldMixture)
    opened = {mixture.name_of(key): own for key, own in mixture.readers.items()}
    sources, cursor = dict(state.sources), state.cursor
    for key, identity in state.sources.items():
        # Version 1 knew no shards, so its source must be the same as a whole.
        if identity.old_position and not identity.present and (own := opened.get(identity.name)):
            if not had_fingerprint(own.dataset, identity.fingerprint):
                raise other_data(own.option, identity.fingerprint, own.table.listing.fingerprint)
            sources[key] = own.table.identity._replace(name=identity.name, old_position=identity.old_position)
    mixture.resume(sources)
    returning: dict[str, list[SourcePosition]] = {}
    for key, own in mixture.readers.items():
        if key in sources and (packed := sources[key].old_position):
            sources[key], (version, old) = sources[key]._replace(old_position=None), unpack_json(packed)
            if version == 2:
                returning[key] = SecondOrder(mixture, schedule, *_reading(mixture, reader)).migrate_source(key, old)
            else:
                parts = enumerate(old["parts"])
                each = (OldSource(own, (part, mixture.parts), old["epoch"], at, [], None) for part, at in parts)
                returning[key] = [source.position()[0] for source in each]
    if not returning:
        return state

    def with_returning(position: Position) -> Position:
        parts = tuple(map(dict, position.parts))
        for key, positions in returning.items():
            for part, own in zip(parts, positions, strict=True):
                part[key] = own._replace(epoch_end=None)
        return position._replace(parts=parts)

    rest = cursor.rest and with_returning(cursor.rest())
    cursor = cursor._replace(window=with_returning(cursor.window), rest=(lambda: rest) if rest else None)
    return state._replace(cursor=record_change(cursor, cursor.history[-1].settings, is_jump=True), sources=sources)
