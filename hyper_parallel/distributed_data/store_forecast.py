"""The requests and bytes that a run will ask of an object store for its tokens, found without reading any."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from hyper_parallel.data.hashing import spread
from hyper_parallel.data.storage.block_cache import ByteRange
from hyper_parallel.distributed_data.rank_jobs import JobGroup, RankJobs
from hyper_parallel.distributed_data.simulator import Simulator
from hyper_parallel.distributed_data.store_choice import RemoteSource, StoreBudget, StoreChoice
from hyper_parallel.distributed_data.store_reader import spans_of

# So many nodes, and so many data-parallel ranks, stand for all.
_FOLLOWED = 8
# A long run is followed until its caches have filled, within these numbers of samples.
_FEWEST_SAMPLES, _MOST_SAMPLES = 1 << 21, 1 << 24


class StoreForecast:
    """Follows the decisions that the nodes will make, from empty caches. `run` counts.

    copies: the ranks that read each replica's rows, as under tensor parallelism.
    """

    def __init__(self, loader: Any, sources: Mapping[int, RemoteSource], nodes: int, copies: int = 1) -> None:
        storage = next(iter(sources.values())).tokens.storage
        self._loader, self._schedule, self._copies = loader, loader.schedule, copies
        self.choice = StoreChoice(self._schedule, sources, nodes, storage.node_cache_size())
        self._budgets = {node: StoreBudget(self.choice) for node in spread(nodes, _FOLLOWED).tolist()}
        # For each slot: the requests, the bytes that they fetch, the bytes that are used, and the spans.
        self._by_source = np.zeros((max(sources) + 1, 4))
        # After each job group: the tokens so far, and the first three columns of `_by_source` over all sources.
        self._totals = [np.zeros(4)]
        self.steps, self._is_whole = 0, True
        self._settling_samples = max(3 * self.choice.records_in_use(), _FEWEST_SAMPLES)

    def run(self, steps: int, most_samples: float) -> Iterator[None]:
        """Count up to that step, or until the rest can be estimated, pausing so that the caller may report."""
        order, simulator = self._schedule.order, Simulator(self._loader)
        jobs, cursor = RankJobs(self._schedule, self._loader.source, 0, self._loader.skip_steps), order.start()
        left = min(self._settling_samples, _MOST_SAMPLES, most_samples)
        while not order.has_run_out(cursor):
            for block in simulator.epoch_blocks(cursor):
                for group in jobs.job_groups(block, simulator.samples):
                    rows = group.all_rows()
                    self._by_source += self._count_nodes(spans_of(rows)) + self._count_ranks(group)
                    tokens = self._totals[-1][0] + rows.tokens.sum()
                    self._totals.append(np.append(tokens, self._by_source.sum(axis=0)[:3]))
                    self.steps, left = block.start.step + int(group.steps[-1]) + 1, left - len(rows.indices)
                    self._settling_samples -= len(rows.indices)
                    if self.steps >= steps or left <= 0:
                        self._is_whole = self.steps >= steps
                        return
                yield
            cursor = block.cursor(block.steps)

    def _count_nodes(self, spans: np.ndarray) -> np.ndarray:
        """The blocks that nodes fetch, and on several nodes the reads of the samples that they send on."""
        choice, counts, nodes = self.choice, np.zeros_like(self._by_source), self.choice.nodes_of(spans[0])
        ranks = max(self._schedule.dp_size * self._copies // choice.nodes, 1)
        for node, budget in self._budgets.items():
            ranges = choice.locate(spans[:, nodes == node])
            for slot, blocks in budget.choose(ranges):
                counts[slot, :2] += 1, sum(block.size for block in blocks)
            for rank in range(ranks if choice.nodes > 1 else 0):
                self._count_read({slot: own[rank::ranks] for slot, own in ranges.items()}, budget.held, counts)
        return counts * (nodes >= 0).sum() / max(np.isin(nodes, list(self._budgets)).sum(), 1)

    def _count_ranks(self, group: JobGroup) -> np.ndarray:
        """The reads that ranks make for their own rows."""
        choice, counts = self.choice, np.zeros_like(self._by_source)
        if choice.nodes > 1 and len(choice.chosen) == len(choice.sources):
            return counts
        bins, dealt = self._schedule.dealt(group.block, group.steps)
        ranks, job_rows = spread(self._schedule.dp_size, _FOLLOWED), group.jobs[0][0].bins.rows
        for rows in (dealt[:, rank].ravel() for rank in ranks):
            for first in range(0, len(rows), job_rows):
                own = spans_of(bins.take(rows[first : first + job_rows]))
                own = own if choice.nodes == 1 else own[:, choice.nodes_of(own[0]) < 0]
                self._count_read(choice.locate(own), self._budgets[0].held, counts)
        return counts * [self._copies, self._copies, 1, 1] * self._schedule.dp_size / len(ranks)

    def _count_read(
        self, ranges: Mapping[int, list[ByteRange]], held: Container[ByteRange], counts: np.ndarray
    ) -> None:
        """Add one read to `counts`, where the cache has the blocks `held`."""
        from hyper_parallel.data.storage.remote import merge_ranges, split_range  # a run on a disk needs no fsspec

        for slot, own in ranges.items():
            size = self.choice.sources[slot].tokens.storage.block_bytes
            parts = (part for each in own for part in each.by_block(size))
            missing = [(block.file, start, stop) for block, start, stop in parts if block not in held]
            sizes = [stop - start for _, *span in merge_ranges(missing) for start, stop in split_range(*span)]
            counts[slot] += len(sizes), sum(sizes), sum(each.size for each in own), len(own)

    def _estimate(self, tokens: int) -> np.ndarray:
        """The requests, fetched bytes and used bytes of a run that is longer than what was followed."""
        followed = self._totals[-1]
        if self._settling_samples <= 0:
            late = followed - self._totals[(len(self._totals) - 1) * 3 // 4]
            return (followed + late * max(tokens - followed[0], 0) / late[0])[1:]
        counts = self._by_source * tokens / followed[0]
        for slot in self.choice.chosen:
            counts[slot, :2] = self.choice.estimate_fetches(slot, *counts[slot, 2:])
        return counts.sum(axis=0)[:3]

    def summary(self, tokens: int) -> dict[str, Any]:
        """For a run of so many tokens, over all nodes."""
        totals = self._totals[-1][1:] if self._is_whole else self._estimate(tokens)
        return {
            "nodes": self.choice.nodes,
            "cache_size": self.choice.cache_size,
            **dict(zip(("requests", "bytes", "bytes_used"), map(round, totals.tolist()), strict=True)),
            "index_bytes": sum(source.tokens.index_bytes for source in self.choice.sources.values()),
            "estimated_after_step": None if self._is_whole else self.steps,
        }
