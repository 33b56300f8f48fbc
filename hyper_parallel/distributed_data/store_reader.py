"""Reads a store's token files in blocks: a node fetches them ahead of need, and passes their samples to other nodes."""

import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.logger import tell_once
from hyper_parallel.data.storage.block_cache import ByteRange
from hyper_parallel.distributed_data.peers import PeerError, Peers
from hyper_parallel.distributed_data.schedule import Schedule
from hyper_parallel.distributed_data.schema import Bins
from hyper_parallel.distributed_data.state import Cursor
from hyper_parallel.distributed_data.store_choice import StoreBudget, StoreChoice, remote_sources
from hyper_parallel.distributed_data.topology import Topology


class NodePlace(NamedTuple):
    """A rank's node among `nodes`, and its place among that node's `ranks`."""

    node: int = 0
    nodes: int = 1
    rank: int = 0
    ranks: int = 1


def spans_of(bins: Bins) -> np.ndarray:
    """The index, start and stop of each sample, as [3, samples]."""
    return np.stack([bins.indices, bins.starts, bins.read_stops])


class Relayed:
    """Reads the samples that other ranks have sent, by their spans, and any others from the dataset."""

    def __init__(self, dataset: Any, samples: Mapping[tuple[int, ...], Any]) -> None:
        self._dataset, self._samples = dataset, samples

    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> list[Any]:
        spans = list(zip(indices.tolist(), starts.tolist(), stops.tolist(), strict=True))
        own = np.array([span not in self._samples for span in spans], bool)
        direct = iter(self._dataset.read(indices[own], starts[own], stops[own]) if own.any() else ())
        return [next(direct) if is_own else self._samples[span] for span, is_own in zip(spans, own, strict=True)]


class StoreReader:
    """One rank's part in reading blocks. It lasts as long as its loader, so that a cached block serves later epochs.

    cache_size: that of the cache which this rank sees. Nodes that share a cache each count on a part of it.
    """

    def __init__(self, dataset: Any, choice: StoreChoice, place: NodePlace, cache_size: int) -> None:
        self._dataset, self.choice, self._place, self._cache_size = dataset, choice, place, cache_size
        self._budget, self._fetching = StoreBudget(choice), threading.Lock()
        # On several nodes, a sample is read where its block is, and so reading is collective.
        self.relays = place.nodes > 1

    @classmethod
    def open(
        cls, schedule: Schedule, cursor: Cursor, topology: Topology, connect: Callable[[], Peers]
    ) -> "StoreReader | None":
        """One for the open sources, or None if none is read in blocks. It is collective if ranks may span nodes."""
        if not (sources := remote_sources(schedule, cursor)):
            return None
        storage = next(iter(sources.values())).tokens.storage
        place, size = NodePlace(), storage.node_cache_size()
        counted_size = size
        if storage.cache_size != 0 and _may_span_nodes(topology):
            if not topology.peers:
                tell_once(
                    "Tokens are read from the store by ranges, at about a request a document. For nodes to share "
                    "blocks, pass a mesh in place of dp_rank and dp_size."
                )
                return None
            try:
                place, counted_size = _find_nodes(connect(), storage.blocks.identity(), size)
            except PeerError as error:
                raise PeerError(f"{error} With storage.cache_size=0, each rank reads the store by itself.") from None
        choice = StoreChoice(schedule, sources, place.nodes, counted_size)
        if advice := choice.advice():
            tell_once(advice)
        return cls(schedule.dataset, choice, place, size) if choice.chosen else None

    def _own(self, spans: np.ndarray) -> np.ndarray:
        return np.flatnonzero(self.choice.nodes_of(spans[0]) == self._place.node)

    def begin_fetch(self, spans: np.ndarray) -> Future[None]:
        """Start to fetch this node's blocks for some coming samples, which are those of all ranks."""
        executor = ThreadPoolExecutor(1, "hyper_parallel-blocks")
        fetched = executor.submit(self._fetch, self.choice.locate(spans[:, self._own(spans)]))
        executor.shutdown(wait=False)
        return fetched

    def _fetch(self, ranges: Mapping[int, list[ByteRange]]) -> None:
        storages = {slot: self.choice.chosen[slot].tokens.storage for slot in ranges}
        with self._fetching:
            if requests := self._budget.choose(ranges, lambda slot, block: storages[slot].blocks.touch(block)):
                with ThreadPoolExecutor(storages[requests[0][0]].concurrency, "hyper_parallel-blocks") as pool:
                    list(pool.map(lambda each: storages[each[0]].load_blocks(each[1], self._cache_size), requests))

    def finish_fetch(self) -> None:
        """Wait for the fetch that is under way."""
        with self._fetching:
            pass

    def read_share(self, spans: np.ndarray) -> Iterator[tuple[int, Any]]:
        """This rank's share of its node's samples, each with its place among `spans`."""
        self.begin_fetch(spans).result()
        mine = self._own(spans)[self._place.rank :: self._place.ranks]
        return zip(mine.tolist(), self._dataset.read(*spans[:, mine]) if len(mine) else (), strict=True)

    def send(self, bins: Bins, replica_of_row: np.ndarray, peer_replicas: Sequence[int], peers: Peers) -> Any:
        """What this rank's rows among `bins` are read from. It is collective if it `relays`."""
        bins = bins.take(rows := np.flatnonzero(replica_of_row >= 0))
        spans, replicas = spans_of(bins), np.repeat(replica_of_row[rows], np.diff(bins.row_starts))
        if not self.relays:
            self.begin_fetch(spans).result()
            return self._dataset
        messages: dict[int, list[Any]] = {replica: [] for replica in peer_replicas}
        for place, sample in self.read_share(spans):
            messages[int(replicas[place])].append([spans[:, place].tolist(), sample])
        arrived = peers.swap([messages[replica] for replica in peer_replicas])
        return Relayed(self._dataset, {tuple(span): sample for message in arrived for span, sample in message})


def _may_span_nodes(topology: Topology) -> bool:
    """False for one replica with no peers, and where the launcher says that it has started all ranks on this node."""
    on_node, in_job = (int(os.environ.get(name) or 0) for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE"))
    ranks = max(topology.dp_size, len(topology.peers))
    return ranks > 1 and on_node < max(in_job, ranks)


def _find_nodes(peers: Peers, cache: str, cache_size: int) -> tuple[NodePlace, int]:
    """This rank's place, and the bytes of cache that each node can count on. A node is a host with one cache."""
    everyone = peers.gather([socket.gethostname(), cache, cache_size])
    names = [(host, cache) for host, cache, _ in everyone]
    nodes, own = list(dict.fromkeys(names)), names[peers.rank]
    place = NodePlace(nodes.index(own), len(nodes), names[: peers.rank].count(own), names.count(own))
    return place, min(size for *_, size in everyone) * len({cache for _, cache in nodes}) // len(nodes)


def shared_reading(schedule: Schedule, topology: Topology) -> dict[str, list[str]]:
    """What ranks must agree on for `StoreReader.open` to be collective on all of them, or on none."""
    readers = schedule.order.mixture.readers.values() if topology.peers and _may_span_nodes(topology) else ()
    names = [each.option for each in readers if (own := each.dataset.remote_tokens()) and own.storage.cache_size != 0]
    return {"what is read from a store, unless storage.cache_size=0,": names} if names else {}
