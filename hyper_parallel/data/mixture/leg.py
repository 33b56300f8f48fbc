"""The settings that may change during a run."""

from typing import Any, NamedTuple

# Runs of consecutive numbers, as [first, stop].
Ranges = list[list[int]]


class Leg(NamedTuple):
    """What holds from one change to the next, as JSON values. The mappings are by key, for the sources in use.

    regroups: 0 unless `packing.balance=window`. Above 1, the steps that a window of known lengths grows to hold.
    weights: each as [tokens, weight] points.
    shards: those that are present, by their numbers in the source's table.
    excluded: how many entries its `exclude` list has, and their fingerprint.
    """

    seq_len: int
    global_batch_size: int
    drop_last: bool
    regroups: int
    weights: dict[str, list[list[float]]]
    max_passes: dict[str, float]
    shards: dict[str, Ranges]
    excluded: dict[str, list[Any]]

    def keeps_rows_of(self, before: "Leg") -> bool:
        """Whether the rows that were planned stay as they are, and only make other steps."""
        same = self._replace(drop_last=before.drop_last)
        return before == (same if self.regroups else same._replace(global_batch_size=before.global_batch_size))


def to_ranges(numbers: list[int]) -> Ranges:
    ranges: Ranges = []
    for number in numbers:
        if ranges and ranges[-1][1] == number:
            ranges[-1][1] += 1
        else:
            ranges.append([number, number + 1])
    return ranges


def from_ranges(ranges: Ranges) -> list[int]:
    return [number for first, stop in ranges for number in range(first, stop)]
