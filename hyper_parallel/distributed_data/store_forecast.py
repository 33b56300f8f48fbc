"""The requests and bytes that a run will ask of an object store for its tokens, found without reading any."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from hyper_parallel.data.hashing import spread
from hyper_parallel.data.storage.block_cache import ByteRange
from hyper_parallel.distributed_data.block_choice import BlockBudget, BlockChoice, RemoteSource
from hyper_parallel.distributed_data.block_reader import spans_of
from hyper_parallel.distributed_data.rank_jobs import JobGroup, RankJobs
from hyper_parallel.distributed_data.simulator import Simulator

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
        self.choice = BlockChoice(self._schedule, sources, nodes, storage.node_cache_size())
        self._budgets = {node: BlockBudget(self.choice) for node in spread(nodes, _FOLLOWED).tolist()}
        # After each job group: the tokens so far, and the requests, fetched bytes and used bytes.
        self._totals = [np.zeros(4)]
        self.steps, self._is_whole = 0, True

    def run(self, steps: int, most_samples: float) -> Iterator[None]:
        """Count up to that step, or until the rest can be estimated, pausing so that the caller may report."""
        order, simulator = self._schedule.order, Simulator(self._loader)
        jobs, cursor = RankJobs(self._schedule, self._loader.source, 0, self._loader.skip_steps), order.start()
        left = min(max(3 * self.choice.records_in_use(), _FEWEST_SAMPLES), _MOST_SAMPLES, most_samples)
        while not order.has_run_out(cursor):
            for block in simulator.epoch_blocks(cursor):
                for group in jobs.job_groups(block, simulator.samples):
                    rows = group.all_rows()
                    self._totals.append(self._totals[-1] + [rows.tokens.sum(), *self._count(group, spans_of(rows))])
                    self.steps, left = block.start.step + int(group.steps[-1]) + 1, left - len(rows.indices)
                    if self.steps >= steps or left <= 0:
                        self._is_whole = self.steps >= steps
                        return
                yield
            cursor = block.cursor(block.steps)

    def _count(self, group: JobGroup, spans: np.ndarray) -> np.ndarray:
        choice, dp_size = self.choice, self._schedule.dp_size
        by_nodes, by_ranks, nodes = np.zeros(3), np.zeros(3), choice.nodes_of(spans[0])
        node_ranks = max(dp_size * self._copies // choice.nodes, 1)
        for node, budget in self._budgets.items():
            ranges = choice.locate(spans[:, nodes == node])
            requests = budget.choose(ranges)
            by_nodes += len(requests), sum(block.size for _, blocks in requests for block in blocks), 0
            for rank in range(node_ranks if choice.nodes > 1 else 0):
                by_nodes += self._count_ranges(
                    {slot: own[rank::node_ranks] for slot, own in ranges.items()}, budget.held
                )
        ranks = spread(dp_size, _FOLLOWED)
        if choice.nodes == 1 or len(choice.chosen) < len(choice.sources):
            bins, dealt = self._schedule.dealt(group.block, group.steps)
            job_rows = group.jobs[0][0].bins.rows
            for rows in (dealt[:, rank].ravel() for rank in ranks):
                for first in range(0, len(rows), job_rows):
                    own = spans_of(bins.take(rows[first : first + job_rows]))
                    own = own if choice.nodes == 1 else own[:, choice.nodes_of(own[0]) < 0]
                    by_ranks += self._count_ranges(choice.locate(own), self._budgets[0].held)
        by_ranks[:2] *= self._copies
        return by_nodes * choice.nodes / len(self._budgets) + by_ranks * dp_size / len(ranks)

    def _count_ranges(self, ranges: Mapping[int, list[ByteRange]], held: Container[ByteRange]) -> tuple[int, int, int]:
        """The requests, fetched bytes and used bytes of one read, where the cache has the blocks `held`."""
        from hyper_parallel.data.storage.remote import merge_ranges, split_range  # a run on a disk needs no fsspec

        requests, used = [], 0
        for slot, own in ranges.items():
            size = self.choice.sources[slot].tokens.storage.block_bytes
            parts = (part for each in own for part in each.by_block(size))
            missing = [(block.file, start, stop) for block, start, stop in parts if block not in held]
            requests += [part for _, start, stop in merge_ranges(missing) for part in split_range(start, stop)]
            used += sum(each.size for each in own)
        return len(requests), sum(stop - start for start, stop in requests), used

    def summary(self, tokens: int) -> dict[str, Any]:
        """For a run of so many tokens, over all nodes. What was not followed goes on at the last quarter's rate."""
        totals = self._totals[-1]
        if not self._is_whole:
            late = totals - self._totals[(len(self._totals) - 1) * 3 // 4]
            totals = totals + late * max(tokens - totals[0], 0) / late[0]
        return {
            "nodes": self.choice.nodes,
            "cache_size": self.choice.cache_size,
            **dict(zip(("requests", "bytes", "bytes_used"), map(round, totals[1:].tolist()), strict=True)),
            "index_bytes": sum(source.tokens.index_bytes for source in self.choice.sources.values()),
            "estimated_after_step": None if self._is_whole else self.steps,
        }
