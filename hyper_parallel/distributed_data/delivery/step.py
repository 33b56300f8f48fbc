"""The micro-batches of one optimizer step."""

from collections.abc import Iterator, Sequence
from typing import Any


class Step(Sequence[Any]):
    """Each is taken from the loader when it is first asked for, so that making the next overlaps with training."""

    def __init__(self, batches: Iterator[Any], size: int) -> None:
        self._batches, self._size = batches, size
        self._taken: list[Any] = []

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[each] for each in range(self._size)[place]]
        place = range(self._size)[place]
        while len(self._taken) <= place:
            self._taken.append(next(self._batches))
        if len(self._taken) == self._size:
            self._batches = iter(())
        return self._taken[place]
