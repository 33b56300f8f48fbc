"""A source's weight: a number, or a schedule over the tokens of a run."""

import math
from bisect import bisect_right
from collections.abc import Container, Mapping, Sequence
from numbers import Real
from typing import Any

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.mixture.position import PhaseSettings, WeightSchedule

# A number, or [[tokens, weight], ...]: straight lines between those points, and level before and after them.
Weight = float | Sequence[Sequence[float]]
# Each source's schedule by its name. None stands for a weight that was not given.
Weights = Mapping[str, WeightSchedule | None]
# Between the name of a group and that of its member.
SEPARATOR = "/"


def source_option(name: str | None) -> str:
    """The key of a source's section in the config. A lone dataset has no name."""
    return "data" if name is None else "data.sources." + name.replace(SEPARATOR, ".sources.")


def constant(weight: float) -> WeightSchedule:
    return ((0.0, float(weight)),)


def read_weight(option: str, weight: Any) -> WeightSchedule:
    """Check a number or a schedule. `option` names it in the error."""
    points: Any = [[0, weight]] if isinstance(weight, Real) else weight
    try:
        numbers = [number for tokens, value in points for number in (tokens, value)]
    except (TypeError, ValueError):
        numbers = []
    if not numbers or not all(map(_is_in_range, numbers)) or numbers[::2] != sorted(numbers[::2]):
        raise ConfigError(
            f"{option}={weight} must be 0, a number from 1e-30 to 1e30, or a schedule of "
            "[tokens, weight] points in rising order, such as [[0,3],[1e9,1]]."
        )
    return tuple((float(tokens), float(value)) for tokens, value in points)


def _is_in_range(number: Any) -> bool:
    """Whether it is far enough from a float's limits that no share rounds to 0 and no sum overflows."""
    if isinstance(number, bool) or not isinstance(number, Real):
        return False
    return number == 0 or 1e-30 <= float(number) <= 1e30


def is_used(schedule: WeightSchedule | None) -> bool:
    """Whether a source with this weight is drawn from at any time."""
    return schedule is None or any(value for _, value in schedule)


def weights_at(schedules: Mapping[str, WeightSchedule], tokens: int) -> dict[str, float]:
    """The weights after so many tokens, of the sources whose weight is above 0 there."""
    weights = {name: _weight_at(points, tokens) for name, points in schedules.items()}
    if not any(weights.values()):
        raise _all_zero(tokens)
    return {name: weight for name, weight in weights.items() if weight}


def shares_at(settings: PhaseSettings, tokens: int, among: Container[str] | None = None) -> dict[str, float]:
    """`weights_at` by key, where the sources of a group divide its weight. Only those `among` some keys take part."""
    weights = {key: own for key, own in weights_at(settings.weights, tokens).items() if among is None or key in among}
    for group in settings.groups:
        if group.weight is not None and (members := [key for key in group.keys if key in weights]):
            scale = _weight_at(group.weight, tokens) / math.fsum(weights[key] for key in members)
            for key in members:
                weights[key] *= scale
                if not scale:
                    del weights[key]
    if among is None and not weights:
        raise _all_zero(tokens)
    return weights


def _all_zero(tokens: int) -> ConfigError:
    return ConfigError(f"Every weight of data.sources is 0 at {tokens:,} tokens. Keep one above 0 throughout.")


def _weight_at(points: WeightSchedule, tokens: int) -> float:
    following = bisect_right([point[0] for point in points], tokens)
    if following in (0, len(points)):
        return points[min(following, len(points) - 1)][1]
    (start, low), (stop, high) = points[following - 1 : following + 1]
    return low + (high - low) * ((tokens - start) / (stop - start))
