"""Ranks as a grid, so that each talks to a few others however many there are."""

from typing import NamedTuple

# Up to this many ranks all talk to each other.
WIDTH = 16


class Line(NamedTuple):
    """The `ranks` whose numbers differ from one rank's only in the digit that counts `ranks.step`, and its `place`."""

    ranks: range
    place: int

    def toward(self, rank: int) -> int:
        """The place whose digit is that rank's; this rank's own, if the line is too short to have one."""
        place = rank // self.ranks.step % WIDTH
        return place if place < len(self.ranks) else self.place


def lines_of(rank: int, size: int) -> list[Line]:
    """From the lowest digit up."""
    lines, step = [], 1
    while step < size:
        place = rank // step % WIDTH
        first = rank - place * step
        lines.append(Line(range(first, min(first + WIDTH * step, size), step), place))
        step *= WIDTH
    return lines


def count_sweeps(size: int) -> int:
    """How often a parcel must go along every line to reach any rank.

    A grid that is not full lacks some ranks on the way. But lowering a digit always leads to a rank, so after one
    sweep no digit is above its goal's, and then every rank on the way is below the goal.
    """
    return 2 if size % lines_of(0, size)[-1].ranks.step else 1
