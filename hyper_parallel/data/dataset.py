"""What the loader asks of a dataset. Indices, starts and stops are int64 arrays of one length."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.fields import Fields, MediaLayout, Sample
from hyper_parallel.data.groups import declared_groups
from hyper_parallel.data.layout import AttributeFiles, RecordLayout, shards_by_file
from hyper_parallel.data.metadata import Metadata, SampleTable
from hyper_parallel.data.vocabulary import ATTRIBUTES, LargestToken, Vocabulary

# A file, and a stretch of indices whose records come from it in rising order.
FileRange = tuple[str | None, range]


class Origin(NamedTuple):
    """Where a sample came from. `record` counts from 1 in `file`, or in the dataset where there is no file."""

    file: str | None
    record: int
    source: str | None = None

    def __str__(self) -> str:
        place = f"record {self.record} of {self.file or 'the dataset'}"
        return f"{place} (source {self.source})" if self.source else place


class Shards(NamedTuple):
    """A dataset's files, in order. Each holds consecutive records, or consecutive blocks of a stream.

    identify: gives a fingerprint of each, which does not depend on the others. It may read them.
    """

    names: list[str]
    sizes: list[int]
    identify: Callable[[], list[str]]

    @classmethod
    def of_ranges(cls, ranges: Sequence[FileRange], identify: Callable[[], list[str]]) -> "Shards":
        """One for each run of ranges that lie in the same file."""
        by_file = [(file, sum(len(each) for _, each in own)) for file, own in groupby(ranges, key=itemgetter(0))]
        return cls([str(file) for file, _ in by_file], [size for _, size in by_file], identify)


class SourceLimits(NamedTuple):
    """How often a dataset may be gone through, and what to pass over. A record of 0 stands for a whole file.

    skips_unmatched: an entry of `exclude` that names no document is passed over, and not refused.
    where, repeats: SQL over a document's attributes: whether it is chosen, and how often it comes in a pass.
    max_tokens: the source stops with the piece that reaches so many.
    """

    max_passes: float | None = None
    exclude: tuple[Origin, ...] = ()
    skips_unmatched: bool = False
    where: str | None = None
    repeats: str | None = None
    max_tokens: int | None = None


class Stamp(NamedTuple):
    """JSON values that change whenever a dataset's lengths or masks do, and the cache that it was given."""

    key: Any
    cache_dir: str


class TokenSpans(NamedTuple):
    """Spans end to end: span i is `tokens[offsets[i]:offsets[i + 1]]`. `mask` is true where a token may be a target."""

    tokens: np.ndarray
    offsets: np.ndarray
    mask: np.ndarray | None = None

    def sample(self, position: int) -> Sample:
        """One span as a sample, with labels if there is a mask."""
        span = slice(self.offsets[position], self.offsets[position + 1])
        ids = self.tokens[span].astype(np.int64)
        if self.mask is None:
            return {"input_ids": ids}
        return {"input_ids": ids, "labels": np.where(self.mask[span], ids, IGNORE_INDEX)}


class RemoteTokens(NamedTuple):
    """Where a dataset's tokens lie in an object store. Samples with neighbouring indices are neighbours there too.

    storage: the `Storage` that reads them, with its `block_bytes`.
    record_bytes: a sample's bytes on average.
    index_bytes: those of the index and mask files, which every node copies.
    locate: gives the `ByteRange`s of the spans (indices, starts, stops), except those that lie on a disk.
    """

    storage: Any
    record_bytes: float
    index_bytes: int
    locate: Callable[[np.ndarray, np.ndarray, np.ndarray], list[Any]]


class RowLimits(NamedTuple):
    """How a loader cuts samples. One of up to `whole_tokens` is never cut; `caps_patches` says if patches count."""

    fields: Fields
    whole_tokens: int
    caps_patches: bool


class Dataset(ABC):
    """What every dataset can tell the trainer. It pickles without open files, for workers.

    - `vocab_size`, `pad_id`, `tokenizer_name`, `vocab_fingerprint`, `media_token_ids`, `chat_templates`: its
      `Vocabulary`, fact by fact.
    - `media_layout`: what batches must know of its media, if it has any.
    - `skipped_records`: bad records that `data.on_error=skip` passed over before training.
    - `corpus`: the `RecordCorpus` that it was made from, if a built-in transform reads its records.
    - `notes`: that transform's counts over all records, if they were read ahead.
    - `refusal`: why it cannot be trained on until an option is set. A loader raises it before its first step, and not
      sooner, because a state of an earlier release may yet be loaded, and go on.
    - `reading`: set once such a state has made it read its records as that release did.
    - `read_tokens(indices, starts, stops) -> TokenSpans`: a method of one that holds only tokens and masks, which lets
      the compiled constructor build its batches.
    - `documents(index) -> [(Origin, start, stop)]`: a method of one whose samples are windows over several documents.
    - `tokens_per_read`: how many tokens of the coming micro-batches one read should cover; 0 for one micro-batch.
    - `counts_by_reading`: `count_targets` reads payloads, so it is asked for the coming steps and not for a window.
    - `source_names`: those of a blend.
    - `sharded`: each data-parallel rank draws from a part of its own.
    - `gives_rows`: its samples are finished rows in a fixed order, so it takes no transform and joins no blend.
    - `is_split`: its files hold other records too, which belong to another split.
    - `row_limits`: what the loader has given to `fit_rows`.
    - `source_limits`: its `max_passes`, `max_tokens`, `exclude`, `where` and `repeats`.
    - `fim`: the `Fim` by which the order rearranges its documents, if any.
    - `attribute_files`: what `where` and `repeats` read beside its records' own columns.
    - `raw_records`: the `RecordFiles` or the map-style dataset that a cached dataset was made from.
    - `has_groups`: its samples may be groups, as groups.py describes them.
    - `has_pairs`: all of them are pairs.
    - `first_position`, `drop_last`: where its first epoch starts, and whether it never trains on a short last step.

    A record's address is two integers: (0, index) in a dataset that has a length, and (file, place) in a stream.
    """

    vocab_size: int | None = None
    pad_id: int | None = None
    tokenizer_name: str | None = None
    vocab_fingerprint: str | None = None
    media_token_ids: Mapping[int, int] | None = None
    chat_templates: Sequence[Any] | None = None
    media_layout: MediaLayout | None = None
    skipped_records: int = 0
    corpus: Any = None
    notes: Mapping[str, int] | None = None
    refusal: str | None = None
    reading: int | None = None
    read_tokens: Any = None
    documents: Any = None
    tokens_per_read: int = 0
    counts_by_reading: bool = False
    source_names: Sequence[str] = ()
    sharded: bool = False
    gives_rows: bool = False
    is_split: bool = False
    has_groups: bool = False
    has_pairs: bool = False
    first_position: int = 0
    drop_last: bool = False
    source_limits = SourceLimits()
    fim: Any = None
    attribute_files: AttributeFiles | None = None
    raw_records: Any = None
    row_limits: RowLimits | None = None

    def declare_vocabulary(self, vocabulary: Vocabulary) -> None:
        """`Vocabulary.declared_by(dataset)` reads it back."""
        vars(self).update(zip(ATTRIBUTES, vocabulary, strict=True))

    def declare_groups(self, giver: Any) -> None:
        """Take them from the user's dataset, or the transform, that gives its samples."""
        self.has_groups, self.has_pairs = declared_groups(giver)

    @abstractmethod
    def fingerprint(self) -> str:
        """From sizes and a bounded sample of content: never from a path or a time, so a moved corpus keeps it."""

    def stamp_lengths(self) -> Stamp | None:
        """One that gives it has its plans kept in the cache, and is asked for metadata by several threads at once."""
        return None

    def shards(self) -> Shards | None:
        """The parts that may come and go on resume. None where it is known only as a whole."""
        return None

    def remote_tokens(self) -> RemoteTokens | None:
        """What lets a loader read it in blocks. None unless it reads tokens from an object store by ranges."""
        return None

    def origin_at(self, group: int, place: int) -> Origin:
        """Where the record with this address came from."""
        return Origin(None, place + 1)

    def named_tokenizers(self) -> dict[str, str]:
        """The tokenizers that other tools' token files name, each with one such file."""
        return {}

    def record_finder(self) -> "RecordFinder":
        """What finds the records that origins name."""
        return RecordFinder(self)

    def record_layout(self) -> RecordLayout:
        """Its files and their records, to which the rows of attributes belong. Only one that has a length is asked."""
        assert isinstance(self, Sized)
        return RecordLayout(shards_by_file([None], [0, len(self)], [None]), self)

    def largest_token_id(self, max_tokens: int = 1 << 26) -> LargestToken | None:
        """From about `max_tokens` tokens at most; None where the ids cannot be had cheaply."""
        return None

    def check_loader(self, sampler: Any, planner: Any, constructor: Any) -> None:  # noqa: B027
        """Refuse settings under which it would be served wrongly."""

    def fit_rows(self, limits: RowLimits) -> None:  # noqa: B027
        """Told by the loader before any read, for a dataset that cuts whole samples itself."""

    def close(self) -> None:  # noqa: B027
        """Release files and threads. A later read opens them again."""


class RecordFinder:
    """Finds records by file and number, in a dataset that has a length. `files` are those that its origins name.

    ranges: given by a dataset that knows them. Otherwise they are found by bisecting its origins.
    """

    def __init__(self, dataset: Dataset, ranges: Sequence[FileRange] | None = None) -> None:
        self._dataset = dataset
        self.ranges = list(self._bisect_files()) if ranges is None else ranges
        self._by_file: dict[str | None, list[range]] = {}
        for file, indices in self.ranges:
            self._by_file.setdefault(file, []).append(indices)
        self.files = list(self._by_file)

    def _bisect_files(self) -> Iterator[FileRange]:
        dataset = self._dataset
        first, indices = 0, range(len(dataset) if isinstance(dataset, Sized) else 0)
        while first < len(indices):
            file = dataset.origin_at(0, first).file
            stop = bisect_left(indices, True, first, key=lambda index: dataset.origin_at(0, index).file != file)
            yield file, range(first, stop)
            first = stop

    def find(self, file: str | None, records: Sequence[int]) -> list[list[tuple[int, range]]]:
        """The addresses of each of these records of a file, as (group, places). The number 0 stands for all of them."""

        def narrow(indices: range, record: int) -> range:
            edges = (edge(indices, record, key=number_of) for edge in (bisect_left, bisect_right))
            return indices[slice(*edges)] if record else indices

        def number_of(index: int) -> int:
            return self._dataset.origin_at(0, index).record

        ranges = self._by_file[file]
        return [[(0, found) for indices in ranges if (found := narrow(indices, record))] for record in records]


class MeasuredDataset(Dataset):
    """Samples whose metadata is known ahead: the direct route."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of samples."""

    @abstractmethod
    def metadata(self, indices: np.ndarray) -> Metadata:
        """What the planner needs of these samples. It is asked for every sample, on every rank."""

    @abstractmethod
    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Sequence[Sample | None]:
        """Tokens `start` to `stop` of each sample. None stands for one that failed and is to become padding."""

    def read_ahead(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        """Start what a read of these spans would wait for. A blend asks all its sources before it reads any."""

    def count_targets(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The targets in each span, whose first token is never one."""
        return np.maximum(stops - starts - 1, 0)

    def count_tokens(self) -> int | None:
        """In all its samples, where that is known without a pass over them."""
        return None

    def origin(self, index: int) -> Origin:
        """Where a sample came from."""
        return Origin(None, index + 1)

    def origin_at(self, group: int, place: int) -> Origin:
        return self.origin(place)

    def __getitem__(self, index: int) -> Sample | None:
        indices = np.array([range(len(self))[index]])
        return self.read(indices, np.zeros(1, np.int64), self.metadata(indices).tokens)[0]


class RecordDataset(Dataset):
    """Records that must be read and transformed before they can be measured: the exchange route.

    - `max_skipped`: how many bad records an epoch may pass over; 0 stops at the first.
    - `surveyed`: the measures of some of its samples, if any were read when it was opened.
    """

    max_skipped: int = 0
    surveyed: SampleTable | None = None

    @abstractmethod
    def load(self, items: Sequence[Any]) -> list[list[Any] | Exception]:
        """For each item its samples, or the `RecordError` that names it. Runs in workers where there are any.

        An item is an index in a dataset that has a length, and a raw record in a stream.
        """

    @abstractmethod
    def origin(self, item: Any) -> Origin:
        """Where an item came from."""

    def record_sizes(self, indices: np.ndarray) -> np.ndarray | None:
        """The bytes of these records, where that is known without reading them."""
        return None

    def address(self, item: Any) -> tuple[int, int]:
        """What `origin_at` takes to name this item's record."""
        return 0, item if isinstance(item, int) else -1

    def origin_at(self, group: int, place: int) -> Origin:
        return self.origin(place)
