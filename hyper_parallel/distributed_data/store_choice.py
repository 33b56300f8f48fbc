"""Which sources in an object store are read in blocks, and which of their blocks a node fetches.

A block pays only if it stays in the cache until the order has taken its documents. So a source is read in blocks if
all that the order has in use of it fits the nodes' caches. A run may end, or pass over documents, before a block has
paid, so a node also keeps to a budget of bytes.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from hyper_parallel.data.dataset import RemoteTokens
from hyper_parallel.data.disk import format_size
from hyper_parallel.data.mixture.position import EVERY_RECORD, SelectionRule
from hyper_parallel.data.mixture.sized_reader import SizedReader
from hyper_parallel.data.permutation import BLOCK, MAX_SAMPLES, is_stratified
from hyper_parallel.data.samplers import STRATA, Sampler
from hyper_parallel.data.storage.block_cache import KEPT_SHARE, ByteRange
from hyper_parallel.data.windows import DIRECT_WINDOW, source_slots
from hyper_parallel.distributed_data.schedule import Schedule
from hyper_parallel.distributed_data.state import Cursor

# The bytes that a node may fetch, and that ranges fetch at most, for each byte that is used.
_MOST_FETCHED, _FETCHED_BY_RANGES = 2.0, 1.25
# Nodes take turns at stretches of this many blocks. A block in which a stretch ends is read by two of them.
_STRETCH_BLOCKS = 16
# What is in use may fill this share of the caches. The rest is for eviction, and for nodes that get more than others.
_FILLED_SHARE = 0.8
_FEWEST_STRATA = 16
_SAMPLED_RECORDS = 64
_TOKEN_BYTES = 4
_REQUEST_BYTES = 8 << 20


class RemoteSource(NamedTuple):
    """A source whose tokens lie in a store.

    copies: how often a pass has each document that it chooses.
    density: the share of a chosen document's neighbours that are chosen too.
    """

    reader: SizedReader
    tokens: RemoteTokens
    copies: float = 1
    density: float = 1

    @classmethod
    def under(cls, rule: SelectionRule, reader: SizedReader, tokens: RemoteTokens) -> "RemoteSource":
        if not any(rule):
            return cls(reader, tokens)
        near = (reader.sample(rule, _SAMPLED_RECORDS)[:, None] + np.arange(_SAMPLED_RECORDS)) % len(reader.dataset)
        counts = reader.counts(rule)
        return cls(reader, tokens, sum(counts) / counts[0], float((reader.copies(rule, near.ravel()) > 0).mean()))

    @property
    def size(self) -> float:
        """The bytes of its tokens."""
        return len(self.reader.dataset) * self.tokens.record_bytes

    @property
    def block_records(self) -> float:
        return self.tokens.storage.block_bytes / self.tokens.record_bytes

    def records_in_use(self, strata: int | None, parts: int) -> float:
        """The records in the blocks that its order has begun and not finished, where it is cut into `parts`."""
        size, places, sampler = len(self.reader.dataset), parts * self.copies, self.reader.sampler
        if type(sampler) is Sampler and not sampler.shuffles and sampler.rearranged is None:
            return min(places * self.block_records, size)
        if self.reader.is_shuffled and strata and is_stratified(size // parts, strata):
            return min(places * strata * (BLOCK + self.block_records), size)
        return size


def remote_sources(schedule: Schedule, cursor: Cursor) -> dict[int, RemoteSource]:
    """The open sources that read tokens from a store, by slot, under their rules at a cursor."""
    return {
        reader.slot: RemoteSource.under(schedule.order.settings_at(cursor).rules.get(key, EVERY_RECORD), reader, tokens)
        for key, reader in schedule.order.mixture.readers.items()
        if isinstance(reader, SizedReader) and (tokens := reader.dataset.remote_tokens()) is not None
    }


class StoreChoice:
    """Chooses among `sources`, for `nodes` that have `cache_size` bytes each. Every rank makes the same choice.

    chosen: the sources that are read in blocks, by slot.
    is_for_blocks: the order was set for them, so the budget starts with a whole cache.
    """

    def __init__(self, schedule: Schedule, sources: Mapping[int, RemoteSource], nodes: int, cache_size: int) -> None:
        self.sources, self.nodes, self.cache_size = sources, nodes, cache_size
        self._parts, self._strata = schedule.order.mixture.parts, schedule.sampler.strata
        self.is_for_blocks = self._strata not in (None, STRATA)
        self._dense = [slot for slot, source in sources.items() if source.density >= 1 / 2]
        # A window's samples come in any order, and the blocks of the next job group are fetched beside them.
        row_bytes = _TOKEN_BYTES * schedule.planner.seq_len
        sample_bytes = min(max(source.tokens.record_bytes for source in sources.values()), row_bytes)
        window = (schedule.planner.window or DIRECT_WINDOW) * sample_bytes
        group = min(_TOKEN_BYTES * schedule.dataset.tokens_per_read * schedule.dp_size, window)
        self._window_bytes = window + max(group, row_bytes * schedule.batch_size)
        self.chosen = {slot: sources[slot] for slot in self._fitting(self._strata)}

    def _bytes_in_use(self, slot: int, strata: int | None) -> float:
        return self.sources[slot].records_in_use(strata, self._parts) * self.sources[slot].tokens.record_bytes

    def _needs(self, slots: list[int], strata: int | None) -> np.ndarray:
        """The size of a node's cache that the first so many of these sources need."""
        in_use = np.cumsum([self._bytes_in_use(slot, strata) for slot in slots]) + self._window_bytes
        whole = np.cumsum([self.sources[slot].size for slot in slots])
        return np.minimum(in_use, whole) / (_FILLED_SHARE * self.nodes)

    def _fitting(self, strata: int | None) -> list[int]:
        slots = sorted(self._dense, key=lambda slot: self._bytes_in_use(slot, strata))
        return slots[: int((self._needs(slots, strata) <= self.cache_size).sum())]

    def records_in_use(self) -> float:
        """Those of the chosen sources."""
        return sum(source.records_in_use(self._strata, self._parts) for source in self.chosen.values())

    def estimate_fetches(self, slot: int, used: float, spans: float) -> tuple[float, float]:
        """Roughly the requests and bytes for a chosen source, in a run that reads `used` bytes of it in `spans`."""
        source, in_use = self.sources[slot], self._bytes_in_use(slot, self._strata)
        # The bytes that are fetched for each that is used, once the cache is full.
        steady = 0 if in_use >= source.size else (1 + source.block_records / BLOCK) / source.density
        if self.is_for_blocks:
            fetched = in_use + steady * used
            return fetched / source.tokens.storage.block_bytes, fetched
        # Until then the share of ranges falls evenly, as what they leave of the budget buys blocks.
        filling = in_use / max(_MOST_FETCHED - (_FETCHED_BY_RANGES + steady) / 2, 1 / 4)
        early = min(used, filling)
        by_ranges = early * (1 - early / filling / 2)
        fetched = _MOST_FETCHED * early + min(steady, _MOST_FETCHED) * (used - early)
        return by_ranges * spans / max(used, 1) + (fetched - by_ranges) / source.tokens.storage.block_bytes, fetched

    def nodes_of(self, indices: np.ndarray) -> np.ndarray:
        """The node that reads each sample, or -1 for one that is not read in blocks."""
        stretches = np.zeros(max(self.sources) + 2, np.int64)
        for slot, source in self.chosen.items():
            stretches[slot] = max(round(_STRETCH_BLOCKS * source.block_records), 1)
        slots = source_slots(indices)
        own = stretches[np.minimum(slots, len(stretches) - 1)]
        return np.where(own > 0, (indices % MAX_SAMPLES // np.maximum(own, 1) + slots) % self.nodes, -1)

    def locate(self, spans: np.ndarray) -> dict[int, list[ByteRange]]:
        """The bytes of those `spans` that lie in a store, by slot. Their shape is [3, samples]: index, start, stop."""
        slots = source_slots(spans[0])
        return {
            slot: self.sources[slot].tokens.locate(own[0] % MAX_SAMPLES, own[1], own[2])
            for slot in np.unique(slots).tolist()
            if slot in self.sources
            for own in [spans[:, slots == slot]]
        }

    def advice(self) -> str | None:
        """Where tokens cost about a request a document, what would bring that down."""
        ranged = [source.reader.option for slot, source in self.sources.items() if slot not in self.chosen]
        names = ", ".join(ranged[:3]) + f" and {len(ranged) - 3:,} more" * (len(ranged) > 3)
        by_ranges = f"The tokens of {names} are read from the store by ranges, at about a request a document."
        if not self.cache_size:
            return f"{by_ranges} Unset storage.cache_size to read them in blocks."
        if len(self.chosen) == len(self._dense):
            if ranged:
                return f"{by_ranges} Their where leaves out most documents of any block."
            in_use = sum(self._bytes_in_use(slot, self._strata) for slot in self.chosen)
            is_shuffled = any(source.reader.is_shuffled for source in self.chosen.values())
            if self.is_for_blocks or not is_shuffled or in_use < sum(each.size for each in self.chosen.values()) / 100:
                return None
            by_ranges = (
                f"The order has {format_size(int(in_use))} of the store's tokens in use at once, and about as much is "
                "read by ranges while the cache fills with blocks."
            )
        strata = STRATA // 2
        while strata >= _FEWEST_STRATA and len(self._fitting(strata)) < len(self._dense):
            strata //= 2
        if strata >= _FEWEST_STRATA:
            return f"{by_ranges} +dataloader.sampler.strata={strata} gives another order, which is read in blocks."
        needed = math.ceil(self._needs(self._dense, _FEWEST_STRATA)[-1] / 1e6)
        return f"{by_ranges} Blocks need storage.cache_size={needed}MB or more, or a smaller packing.window."


class StoreBudget:
    """Decides which blocks one node fetches. With its ranges, they come to at most twice the bytes that it has used.

    All ranks of the node decide alike, since they go by what they have decided before and not by what is on the disk.
    """

    def __init__(self, choice: StoreChoice) -> None:
        self._choice, self._credit = choice, float(choice.is_for_blocks * choice.cache_size)
        # The blocks that it has fetched and that eviction has spared, with the least recently used first.
        self.held: OrderedDict[ByteRange, None] = OrderedDict()
        self._held_bytes = 0

    def choose(
        self, ranges: Mapping[int, Iterable[ByteRange]], touch: Callable[[int, ByteRange], bool] | None = None
    ) -> list[tuple[int, list[ByteRange]]]:
        """The requests to make for the coming `ranges`: each a source's slot, and some neighbouring blocks.

        touch: marks a held block as used, and says whether it is still there.
        """
        used: Counter[ByteRange] = Counter()
        slots: dict[ByteRange, int] = {}
        for slot, own in ranges.items():
            block_bytes = self._choice.chosen[slot].tokens.storage.block_bytes
            for each in own:
                for block, start, stop in each.by_block(block_bytes):
                    used[block] += stop - start
                    slots[block] = slot
        missing, chosen = [], []
        for block, size in used.most_common():
            if block in self.held and (touch is None or touch(slots[block], block)):
                self.held.move_to_end(block)
            else:
                self._forget(block)
                missing.append((block, size))
        self._credit += _MOST_FETCHED * used.total() - _FETCHED_BY_RANGES * sum(size for _, size in missing)
        room = KEPT_SHARE * self._choice.cache_size
        for block, size in missing:
            cost = block.size - _FETCHED_BY_RANGES * size
            if cost <= self._credit and block.size <= room:
                self._credit, room = self._credit - cost, room - block.size
                self.held[block] = None
                self._held_bytes += block.size
                chosen.append((slots[block], block))
        while self._held_bytes > KEPT_SHARE * self._choice.cache_size:
            self._forget(next(iter(self.held)))
        return _join_neighbours(chosen)

    def _forget(self, block: ByteRange) -> None:
        if block in self.held:
            del self.held[block]
            self._held_bytes -= block.size


def _join_neighbours(blocks: list[tuple[int, ByteRange]]) -> list[tuple[int, list[ByteRange]]]:
    requests: list[tuple[int, list[ByteRange]]] = []
    end = None
    for slot, block in sorted(blocks):
        if end != (slot, block.file, block.start) or block.stop - requests[-1][1][0].start > _REQUEST_BYTES:
            requests.append((slot, []))
        requests[-1][1].append(block)
        end = slot, block.file, block.stop
    return requests
