"""The exchange route: each rank reads a part of a window, shares its metadata, and sends the samples on."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from hyper_parallel.data.dataset import Origin
from hyper_parallel.data.metadata import SampleTable
from hyper_parallel.data.permutation import INDEX_BITS, MAX_SAMPLES
from hyper_parallel.data.windows import LoadedRecords, source_slots
from hyper_parallel.distributed_data.dataset_reader import DatasetReader, Loaded, LoadJob
from hyper_parallel.distributed_data.peers import Peers
from hyper_parallel.distributed_data.prefix_index import compact_sample
from hyper_parallel.distributed_data.provenance import Addresses
from hyper_parallel.distributed_data.schema import Bins

# Without workers, a job is as large as a tokenizer's own threads want it; with them, small enough to spread evenly.
_RECORDS_A_JOB = 1024
_JOBS_A_WORKER = 8


def _serials(indices: np.ndarray) -> np.ndarray:
    return ~indices & (MAX_SAMPLES - 1)


class Received:
    """Reads the samples of one block. Negative indices were sent by other ranks, and the rest are in the dataset."""

    def __init__(self, dataset: Any, pieces: dict[tuple[int, int], Any], addresses: Addresses | None = None) -> None:
        self.dataset, self.pieces, self.addresses = dataset, pieces, addresses

    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> list[Any]:
        own = indices >= 0
        direct = iter(self.dataset.read(indices[own], starts[own], stops[own]) if own.any() else ())
        keys = zip(indices.tolist(), starts.tolist(), strict=True)
        return [next(direct) if key[0] >= 0 else self.pieces[key] for key in keys]


class Exchange:
    """The `ReadingGroup` and `Samples` of one pass. A sample stays on the rank that read it until it is dealt."""

    counts_by_reading = False

    def __init__(
        self,
        reader: DatasetReader,
        peers: Peers,
        run_jobs: Callable[[list[LoadJob]], Iterable[Loaded]] | None = None,
        workers: int = 0,
    ) -> None:
        self.reader, self.rank, self.size = reader, peers.rank, peers.size
        self.gather, self.join, self.swap = peers.gather, peers.join, peers.swap
        self._run_jobs = run_jobs or (lambda jobs: map(reader.load, jobs))
        self._workers = workers
        # Every rank's view of the samples with these serials, and this rank's own samples with their records.
        self._serials, self._measured = np.empty(0, np.int64), 0
        self._table = SampleTable.of([])
        self._holders = np.empty(0, np.int64)
        self._held: dict[int, tuple[Any, Any]] = {}

    def measure(self, slot: int, items: Sequence[Any]) -> LoadedRecords:
        """Transform this rank's records and keep their samples.

        Return the metadata of all ranks' samples. Collective.
        """
        size = min(-(-len(items) // (self._workers * _JOBS_A_WORKER or 1)), _RECORDS_A_JOB) or 1
        jobs = [LoadJob(slot, items[first : first + size]) for first in range(0, len(items), size)]
        loaded = list(self._run_jobs(jobs)) if jobs else []
        table = SampleTable.concatenate([SampleTable.of([]), *(part.table for part in loaded)])
        counts = np.array([count for part in loaded for count in part.counts], np.int64)
        errors = [error for part in loaded for error in part.errors]

        # Where a sample's spans begin follows from their counts, so that column carries its reader instead.
        columns = table.columns.copy()
        columns[:, 4] = self.rank
        faults = np.zeros((len(errors), 1), np.int64)
        columns, spans, all_counts, faults = self.join(columns, table.spans, counts[:, None], faults)
        errors = [error for part in self.gather(errors) for error in part] if len(faults) else []
        self._holders = np.concatenate([self._holders, columns[:, 4]])
        span_counts = np.maximum(columns[:, 5], 0)
        columns[:, 4] = np.cumsum(span_counts) - span_counts
        first = len(self._table)
        self._table = SampleTable.concatenate([self._table, SampleTable(columns, spans)])
        rows = np.arange(first, len(self._table))
        serials, self._measured = self._measured + rows - first, self._measured + len(rows)
        self._serials = np.concatenate([self._serials, serials])
        indices = ~((slot << INDEX_BITS) | serials)
        samples = (sample for part in loaded for sample in part.samples)
        records = (item for item, count in zip(items, counts.tolist(), strict=True) for _ in range(count))
        mine = indices[self._holders[first:] == self.rank].tolist()
        self._held.update(zip(mine, zip(samples, records, strict=True), strict=True))

        counts = all_counts[:, 0]
        return LoadedRecords(
            indices, self._table.metadata(rows), np.repeat(np.arange(len(counts)), counts), len(counts), errors
        )

    def _rows(self, indices: np.ndarray) -> np.ndarray:
        return self._serials.searchsorted(_serials(indices))

    def count_targets(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        targets, own = np.empty(len(indices), np.int64), indices >= 0
        targets[~own] = self._table.count_targets(self._rows(indices[~own]), starts[~own], stops[~own])
        if own.any():
            targets[own] = self.reader.dataset.count_targets(indices[own], starts[own], stops[own])
        return targets

    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Sequence[Any]:
        """Give every rank the parts of these spans that decide their groups and shared prefixes. Collective."""
        lengths, mine = self._table.columns[:, 0], []
        for index, start, stop in zip(indices.tolist(), starts.tolist(), stops.tolist(), strict=True):
            if index in self._held:
                sample = self._held[index][0]
                is_whole = stop - start == lengths[self._rows(np.array(index))]
                mine.append(
                    [index, start, compact_sample(sample if is_whole else self.reader.fields.cut(sample, start, stop))]
                )
        pieces = {(index, start): piece for message in self.gather(mine) for index, start, piece in message}
        return Received(self.reader.dataset, pieces).read(indices, starts, stops)

    def origin(self, index: int) -> Origin:
        """The file and record of a sample. Collective, because only the rank that read it knows them."""
        if index >= 0:
            return self.reader.dataset.origin(index)
        known = None
        if index in self._held:
            slot = int(source_slots(np.array(index)))
            names = self.reader.dataset.source_names
            known = (
                self.reader.source(slot).origin(self._held[index][1])._replace(source=names[slot] if names else None)
            )
        return Origin(*next(origin for origin in self.gather(known) if origin is not None))

    def address(self, index: int) -> tuple[int, int]:
        """The address in its source of a sample that this rank has read."""
        return self.reader.source(~index >> INDEX_BITS).address(self._held[index][1])

    def send(self, bins: Bins, replica_of_row: np.ndarray, peer_replicas: Sequence[int]) -> Received:
        """Send each row's samples to every rank of the replica that trains on it. Replica -1 means that none does."""
        replicas = np.repeat(replica_of_row, np.diff(bins.row_starts))
        moved = np.flatnonzero((bins.indices < 0) & (replicas >= 0))
        rows = self._rows(bins.indices[moved])
        mine = self._holders[rows] == self.rank
        moved, lengths = moved[mine], self._table.columns[rows[mine], 0]
        messages: dict[int, list[Any]] = {replica: [] for replica in peer_replicas}
        columns = (column[moved].tolist() for column in (replicas, bins.indices, bins.starts, bins.read_stops))
        for replica, index, start, stop, length in zip(*columns, lengths.tolist(), strict=True):
            sample = self._held[index][0]
            piece = sample if stop - start == length else self.reader.fields.cut(sample, start, stop)
            address = self.address(index) if self.reader.provenance else ()
            messages[replica].append([index, start, piece, *address])
        arrived = self.swap([messages[replica] for replica in peer_replicas])
        pieces = {(index, start): piece for message in arrived for index, start, piece, *_ in message}
        addresses = (
            {entry[0]: entry[3:] for message in arrived for entry in message} if self.reader.provenance else None
        )
        return Received(self.reader.dataset, pieces, addresses)

    def keep_only(self, bins: Bins, pooled: Sequence[np.ndarray] = ()) -> None:
        """Forget all samples except those in `bins` and those whose indices are in `pooled`."""
        indices = np.concatenate([own[own < 0] for own in (bins.indices, *pooled)])
        self._held = {index: self._held[index] for index in indices.tolist() if index in self._held}
        rows = np.unique(self._rows(indices))
        self._table, self._holders, self._serials = self._table.select(rows), self._holders[rows], self._serials[rows]
