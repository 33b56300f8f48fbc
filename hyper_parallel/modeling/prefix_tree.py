"""Samples with shared prefixes as a tree, for kernels that work on its nodes and so copy no prefix."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class PrefixTree:
    """Each node is a range of tokens, in the order of their places. Its children go on from its last token.

    parents: the number of each node's parent, which is lower than its own, or -1 where a sample begins.
    """

    starts: np.ndarray
    lengths: np.ndarray
    parents: np.ndarray

    @classmethod
    def of(cls, starts: np.ndarray, predecessors: np.ndarray, tokens: int) -> "PrefixTree":
        """Cut segments wherever another branches off. Each has a start, and the place of the token before it or -1."""
        cuts = np.union1d(starts, predecessors + 1)
        before = cuts - 1
        before[np.searchsorted(cuts, starts)] = predecessors
        return cls(cuts, np.diff(cuts, append=tokens), np.searchsorted(cuts, before, "right") - 1)

    @cached_property
    def depths(self) -> np.ndarray:
        """The number of each node's ancestors."""
        depths: list[int] = []
        for parent in self.parents.tolist():
            depths.append(0 if parent < 0 else depths[parent] + 1)
        return np.array(depths)

    def count_samples(self) -> np.ndarray:
        """For each token, the number of samples that it is in, which is that of the leaves below it."""
        counts = [0] * (len(self.parents) + 1)  # the last entry is the roots' parent
        for node, parent in reversed(list(enumerate(self.parents.tolist()))):
            counts[node] = max(counts[node], 1)
            counts[parent] += counts[node]
        return np.repeat(counts[:-1], self.lengths)

    def preorder(self) -> tuple[np.ndarray, np.ndarray]:
        """Each token's number in a depth-first walk, and the number that follows its last descendant's.

        So a token sees another if its number lies between the other's two.
        """
        lengths, parents = self.lengths.tolist(), self.parents.tolist()
        sizes = [*lengths, 0]  # the last entry, here and below, is the roots' parent
        for node in reversed(range(len(parents))):
            sizes[parents[node]] += sizes[node]
        firsts, free = np.empty_like(self.starts), [0] * len(sizes)
        for node, parent in enumerate(parents):
            firsts[node], free[node] = free[parent], free[parent] + lengths[node]
            free[parent] += sizes[node]
        numbers = np.repeat(firsts - self.starts, self.lengths) + np.arange(sizes[-1])
        return numbers, np.repeat(firsts + sizes[:-1], self.lengths)

    def descendants(self) -> list[list[tuple[int, int]]]:
        """For each node, the tokens below it as (start, stop) ranges. In a depth-first layout there is at most one."""
        below: list[list[tuple[int, int]]] = [[] for _ in self.starts]
        for node, parent in reversed(list(enumerate(self.parents.tolist()))):
            start = int(self.starts[node])
            for first, stop in reversed([(start, start + int(self.lengths[node])), *below[node]] * (parent >= 0)):
                if below[parent] and below[parent][0][0] == stop:
                    stop = below[parent].pop(0)[1]
                below[parent].insert(0, (first, stop))
        return below
