"""The weights that the configured phases and the calls of `set_weights` give together. The later of the two holds."""

from collections.abc import Mapping, Sequence
from typing import Any

from hyper_parallel.data.errors import ConfigError, suggest
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.mixture.position import WeightSchedule
from hyper_parallel.data.mixture.sources import Mixture
from hyper_parallel.data.mixture.weights import SEPARATOR, Weights, is_used, read_weight
from hyper_parallel.distributed_data.phases import Phase, Reweighing


class RunWeights:
    """Reads, makes and checks the `Reweighing` of a cursor. `phases` are as given, with only what they set."""

    def __init__(self, mixture: Mixture, phases: Sequence[Phase]) -> None:
        self._mixture, self._phases = mixture, [phase for phase in phases if phase.weights]
        groups = {name: name + SEPARATOR for name in mixture.blend.groups} if mixture.blend else {}
        # What a `Reweighing` calls each source and group, by name.
        self._keys = dict(zip(mixture.names, mixture.keys, strict=True)) | groups

    def at(self, reweighing: Reweighing | None, tokens: int) -> Weights:
        """The weights after so many tokens, by name."""
        weights = dict(self._mixture.weights)
        for phase in (phase for phase in self._phases if phase.start <= tokens):
            weights |= phase.weights or {}
        return weights | self._standing(reweighing, tokens)

    def _standing(self, reweighing: Reweighing | None, tokens: int) -> dict[str, WeightSchedule]:
        """Those of the calls that no phase has replaced by then."""
        if reweighing is None:
            return {}
        since = (phase for phase in self._phases if reweighing.tokens < phase.start <= tokens)
        replaced, given = {name for phase in since for name in phase.weights or ()}, reweighing.weights
        return {name: given[key] for name, key in self._keys.items() if key in given and name not in replaced}

    def after_call(self, before: Reweighing | None, tokens: int, given: Any) -> Reweighing:
        """What `set_weights(given)` leaves, after so many tokens."""
        if not isinstance(given, Mapping):
            raise ConfigError('set_weights takes weights by the name of each source, such as {"web": 3, "code": 1}.')
        keys, weights = self._keys, self._standing(before, tokens)
        for name, weight in given.items():
            if name not in keys:
                raise ConfigError(f"set_weights: {name} is no source.{suggest(name, keys)} They are {', '.join(keys)}.")
            number = weight.tolist() if hasattr(weight, "tolist") else weight
            weights[name] = read_weight(f"set_weights: {name}", number)
        self._check_groups(given)
        return Reweighing(tokens, {keys[name]: weights[name] for name in sorted(weights)}, self.identify(tokens))

    def _check_groups(self, given: Mapping[str, Any]) -> None:
        """Refuse values that may be shares of the whole, such as `loader.weights`, where a group would rescale some."""
        groups = self._mixture.blend.groups if self._mixture.blend else {}
        for group in (group for group, members in groups.items() if group not in given and given.keys() >= {*members}):
            for other in (name for name in given if not (name.startswith(group + SEPARATOR) or name in groups)):
                raise ConfigError(
                    f"set_weights names {other} and all members of {group}, whose weights only divide that group's "
                    f"own. Name {group} too. If the values are shares of the whole, give it their sum."
                )

    def identify(self, tokens: int) -> str:
        """A fingerprint of the configured weights after so many tokens, which a rename does not change."""
        return fingerprint({self._keys[name]: own for name, own in self.at(None, tokens).items() if is_used(own)})

    def closed_sources(self, reweighing: Reweighing | None, tokens: int) -> list[str]:
        """The keys of the sources that the calls give a weight, now or in a later phase, and that are not open."""
        blend = self._mixture.blend
        if reweighing is None or blend is None or len(blend.opened) == len(self._mixture.names):
            return []
        starts = [tokens, *(phase.start for phase in self._phases if phase.start > tokens)]
        wanted = {name for start in starts for name in blend.in_use(self.at(reweighing, start))}
        return sorted(self._keys[name] for name in wanted - blend.opened.keys())
