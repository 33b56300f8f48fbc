"""The weights that were left out, and the groups of sources that share a weight or a budget."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from hyper_parallel.data.hashing import spread
from hyper_parallel.data.mixture.position import EVERY_RECORD, SelectionRule, SourceGroup
from hyper_parallel.data.mixture.readers import SourceReader
from hyper_parallel.data.mixture.weights import SEPARATOR, Weights, constant

_MEASURED = 4096


class SourceShares:
    """A weight that is left out is 1 beside others. Where a group's members all lack one, each gets its size.

    `blend` is a `BlendDataset`, or None for a lone dataset.
    """

    def __init__(self, blend: Any) -> None:
        self._groups: Mapping[str, Sequence[str]] = blend.groups if blend else {}
        self._budgets: Mapping[str, int | None] = blend.group_budgets if blend else {}
        self._counts_tokens = blend is not None and blend.weight_unit == "tokens"
        self._pass_tokens = cache(_pass_tokens)

    def settings(
        self,
        given: Weights,
        used: Mapping[str, SourceReader],
        rules: Mapping[str, SelectionRule],
        keys: Mapping[str, str],
        may_go_by_size: bool,
    ) -> dict[str, Any]:
        """`PhaseSettings.weights`, `by_size` and `groups`. `used` and `rules` go by key, and `keys` gives each name's.

        may_go_by_size: the sources and groups that are in no group get their sizes too, if they all lack a weight.
        """
        sources = {name: (used[key], rules.get(key, EVERY_RECORD)) for name, key in keys.items() if key in used}
        groups = {group: own for group, names in self._groups.items() if (own := sorted(sources.keys() & names))}
        members = {name: [name] for name in sources} | groups
        by_size = may_go_by_size and all(given.get(name) is None for name in members)
        siblings: dict[str | None, list[str]] = {}
        for name in members:
            holder = next((group for group in groups if name.startswith(group + SEPARATOR)), None)
            siblings.setdefault(holder, []).append(name)

        weights = {name: given.get(name) or constant(1) for name in members}
        for holder, names in siblings.items():
            if (holder or may_go_by_size) and all(given.get(name) is None for name in names):
                is_measured = all(sources[each][0].is_measured for name in names for each in members[name])
                in_tokens = self._counts_tokens and is_measured and not by_size
                for name in names:
                    weights[name] = constant(math.fsum(self._size(*sources[each], in_tokens) for each in members[name]))

        budgets = {key: reader.dataset.source_limits.max_tokens for key, reader in used.items()}
        found = [SourceGroup(key, (key,), max_tokens=budget) for key, budget in budgets.items() if budget]
        for group in groups:
            own_keys = tuple(keys[name] for name in self._groups[group])
            found.append(SourceGroup(group, own_keys, None if by_size else weights[group], self._budgets.get(group)))
        return {"weights": {keys[name]: weights[name] for name in sources}, "by_size": by_size, "groups": tuple(found)}

    def _size(self, reader: SourceReader, rule: SelectionRule, in_tokens: bool) -> float:
        size = self._pass_tokens(reader, rule) if in_tokens else reader.estimate_records(rule)
        return max(size, 1) * min(reader.max_passes or 1, 1)


def _pass_tokens(reader: SourceReader, rule: SelectionRule) -> float:
    """About how many a pass over a measured source has."""
    dataset = reader.dataset
    tokens = reader.selection(rule).tokens if any(rule) else dataset.count_tokens()
    if tokens and (any(rule) or len(dataset) > _MEASURED):
        return tokens
    lengths = dataset.metadata(spread(len(dataset), _MEASURED)).tokens
    return int(lengths.sum()) * reader.estimate_records(rule) / max(len(lengths), 1)
