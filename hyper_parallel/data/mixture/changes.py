"""What has changed since a state was saved: which of its sources each of today's is, and which settings differ."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

from hyper_parallel.data.errors import StateError
from hyper_parallel.data.mixture.position import PhaseSettings, SourceIdentity
from hyper_parallel.data.mixture.readers import SourceReader


def match_sources(
    names: Sequence[str], readers: Sequence[SourceReader], saved: Mapping[str, SourceIdentity]
) -> list[str]:
    """The key of each of today's `names`: that of the saved source with its name or else its data, or a new one.

    readers: those of the sources that are open.
    """
    by_name = {identity.name: key for key, identity in saved.items()}
    keys = {slot: by_name[name] for slot, name in enumerate(names) if name in by_name}
    # Sources of one corpus are told apart by their rules.
    for by_rule, reader in product((True, False), readers):
        unclaimed = [] if reader.slot in keys else [key for key in saved if key not in keys.values()]
        unclaimed = [key for key in unclaimed if not by_rule or saved[key].rule == reader.rule]
        for key in [key for key in unclaimed if reader.table.listing.shares_content_with(saved[key])][:1]:
            keys[reader.slot] = key
    if not keys:
        raise StateError(
            f"The state was saved with other data: none of its sources ({', '.join(by_name)}) is among today's, "
            "by name or by content. Check the paths, or keep one of them with weight=0."
        )
    for slot, name in enumerate(names):
        # A new source may have the name that another one had when the run began.
        while slot not in keys and (name in saved or name in keys.values()):
            name += "'"
        keys.setdefault(slot, name)
    return [keys[slot] for slot in range(len(names))]


def describe_change(before: PhaseSettings, after: PhaseSettings, name_of: Callable[[str], str]) -> list[str]:
    """What differs between two settings, as phrases. `ShardTable` tells of the shards."""

    def by_name(values: Mapping[str, Any]) -> str:
        return "{" + ", ".join(f"{name_of(key)}: {value}" for key, value in sorted(values.items())) + "}"

    def shown(settings: PhaseSettings) -> dict[str, Any]:
        weights = {
            key: list(map(list, points)) if len(points) > 1 else points[0][1]
            for key, points in settings.weights.items()
        }
        return {
            "seq_len": settings.seq_len,
            "global_batch_size": settings.global_batch_size,
            "weights": by_name(dict.fromkeys(weights, "by size") if settings.by_size else weights),
            "max_passes": by_name(settings.max_passes),
            "groups": {own.name: own.weight[0][1] for own in settings.groups if own.weight},
            "max_tokens": {own.name or name_of(""): own.max_tokens for own in settings.groups if own.max_tokens},
            "fim": by_name(settings.fim),
            "exclude": by_name({key: count_entries(count) for key, (count, _) in settings.excluded.items()}),
            "selection": by_name(settings.rules),
        }

    old, new = shown(before), shown(after)
    changed = [name for name in old if old[name] != new[name]]
    if "exclude" not in changed and before.excluded != after.excluded:
        changed.append("exclude")
    return [f"{name} {old[name]} -> {new[name]}" for name in changed]


def count_entries(count: int) -> str:
    return "1 entry" if count == 1 else f"{count:,} entries"
