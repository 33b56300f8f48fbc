"""A rank's step as a reader sees it: samples with their places, text and media."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from hyper_parallel.data.attributes.join import JoinedDataset
from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.dataset import MeasuredDataset, Origin
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.fields import target_mask
from hyper_parallel.data.groups import member_lengths
from hyper_parallel.data.omni.dataset import OmniDataset
from hyper_parallel.data.permutation import MAX_SAMPLES
from hyper_parallel.data.text.build_tokenizer import build_tokenizer
from hyper_parallel.data.vocabulary import vocab_fingerprint_of
from hyper_parallel.distributed_data.simulator import Piece, RankStep
from hyper_parallel.tasks.inspect.text import Stretch, decode_stretches
from hyper_parallel.tasks.report import plural
from hyper_parallel.trainer.build import LoaderParts
from hyper_parallel.trainer.config.data import configured_tokenizer


@dataclass
class ShownSample:
    """Tokens `start` to `stop` of the sample from `origin`. A lost one failed after planning, and has none.

    part: which of its group's samples it is, or that `fim` rearranged it.  fields: its values for the loss, in words.
    """

    origin: Origin
    start: int
    stop: int
    ids: np.ndarray
    targets: np.ndarray
    stretches: list[Stretch]
    media: list[Any] = field(default_factory=list)
    lost: bool = False
    truncated: int = 0
    part: str = ""
    fields: dict[str, str] = field(default_factory=dict)

    @property
    def counts(self) -> str:
        outcome = "failed to load, and became padding" if self.lost else plural(int(self.targets.sum()), "target")
        values = "".join(f", {name} {value}" for name, value in self.fields.items())
        span = f"tokens {self.start:,}:{self.stop:,}, {outcome}"
        return f"{self.part}, " * bool(self.part) + span + _dropped(self.truncated) + values

    def to_dict(self) -> dict[str, Any]:
        counts = {"start": self.start, "stop": self.stop, "targets": int(self.targets.sum()), "lost": self.lost}
        more = {name: value for name, value in (("part", self.part), ("fields", self.fields)) if value}
        return {**self.origin._asdict(), **counts, "media": [medium.label for medium in self.media], **more}


@dataclass
class ShownRow:
    """`number` and `micro_batch` count from 1 within the rank's step. `shared` of its tokens take no place."""

    number: int
    micro_batch: int
    tokens: int
    padding: int
    samples: list[ShownSample]
    shared: int = 0

    @property
    def counts(self) -> str:
        if not self.samples:
            return f"micro-batch {self.micro_batch}, empty: it only fills the step"
        targets = sum(int(sample.targets.sum()) for sample in self.samples)
        counts = plural(len(self.samples), "sample"), plural(self.tokens, "token"), plural(targets, "target")
        dropped = _dropped(sum(sample.truncated for sample in self.samples))
        shared = f", {self.shared:,} tokens shared" * bool(self.shared)
        return f"micro-batch {self.micro_batch}, {', '.join(counts)}{shared}, {self.padding:,} padding{dropped}"

    def to_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if value or name != "shared"}
        return {**own, "samples": [sample.to_dict() for sample in self.samples]}


def _dropped(tokens: int) -> str:
    return f", {plural(tokens, 'more token')} cut off and dropped" * bool(tokens)


class RowViewer:
    """Tokens and targets come from the micro-batches themselves. `notes` says where they could not."""

    def __init__(self, loader: Any, parts: LoaderParts) -> None:
        self._loader, self._parts = loader, parts
        self.notes: dict[str, None] = {}
        self._tokenizer = cache(self._find_tokenizer)

    def rows(self, step: RankStep) -> list[ShownRow]:
        rows, size = [], self._loader.micro_batch_size
        self._planner = self._loader.schedule.planner
        if step.seq_len != self._planner.seq_len:
            self._planner = self._planner.resized(step.seq_len)
        for number, pieces in enumerate(step.rows):
            batch, place = step.batches[number // size], number % size
            samples: list[ShownSample] = []
            tokens = 0
            for piece in pieces:
                samples += self._samples(piece, *self._tokens(piece, batch, place, tokens))
                tokens += 0 if piece.sample is None else piece.stop - piece.start + piece.markers
            held = int(batch["packing_length"][place]) if _shares(batch) else tokens
            width = batch["input_ids"].shape[1] if _shares(batch) or _has_rows(batch, size) else step.seq_len
            rows.append(ShownRow(number + 1, number // size + 1, tokens, max(width - held, 0), samples, tokens - held))
        return rows

    def _tokens(self, piece: Piece, batch: Any, row: int, column: int) -> tuple[np.ndarray, np.ndarray]:
        sample = piece.sample
        if not isinstance(sample, Mapping) or "input_ids" not in sample:
            if sample is not None:
                self.notes["These samples have no input_ids, so only their places are shown."] = None
            return np.empty(0, np.int64), np.empty(0, bool)
        ids = np.asarray(sample["input_ids"], np.int64)
        span = row, slice(column, column + len(ids))
        if _has_rows(batch, self._loader.micro_batch_size) and np.array_equal(batch["input_ids"][span], ids):
            targets = np.asarray(batch["labels"][span]) != IGNORE_INDEX
            if "next_token" in batch and (following := int(batch["next_token"][row])) != IGNORE_INDEX:
                self.notes["Each row ends with the target of its last token, which is no input."] = None
                return np.append(ids, following), np.append(targets, True)
            return ids, targets
        if _shares(batch):
            self.notes["Each sample is shown whole, though its row holds common beginnings once."] = None
        else:
            self.notes["dataloader.pack_fn lays out rows in its own way, so samples are shown as it gets them."] = None
        mask = target_mask(sample)
        return ids, (np.arange(len(ids)) > 0) & (True if mask is None else mask)

    def _source(self, name: str | None) -> Any:
        dataset = self._loader.source
        return dataset.opened[name] if dataset.source_names else dataset

    def _samples(self, piece: Piece, ids: np.ndarray, targets: np.ndarray) -> Iterator[ShownSample]:
        source, first = self._source(piece.origin.source), 0
        # A sample of data=gpt is a window over several documents.
        documents = source.documents(piece.dataset_index) if source.documents else [(piece.origin, *piece[1:3])]
        if isinstance(source, JoinedDataset) and piece.sample is not None:
            members = source.members(piece.place, piece.start, piece.stop)
            documents = [(origin._replace(source=piece.origin.source), *span) for origin, *span in members]
            if piece.markers:  # its members' tokens are no longer in order
                documents = [(documents[0][0], piece.start, piece.stop)]
        parts = ["fill-in-the-middle" * bool(piece.markers)] * len(documents)
        if is_group := isinstance(piece.sample, Mapping) and piece.sample.get("group_lengths") is not None:
            documents = [(piece.origin, 0, length) for length in member_lengths(piece.sample).tolist()]
            numbered = [f"part {at + 1} of {len(documents)}" for at in range(len(documents))]
            parts = ["chosen", "rejected"] if piece.sample.get("is_pair") else numbered
        fields = self._loader.reader.fields
        values = {name: fields.extra(piece.sample, name) for name in fields.extras if piece.sample is not None}
        for (origin, start, stop), part in zip(documents, parts, strict=True):
            span = slice(first, first + stop - start + piece.markers)
            stretches = decode_stretches(ids[span], targets[span], self._tokenizer(piece.origin.source))
            shown = ShownSample(origin, start, stop, ids[span], targets[span], stretches, lost=piece.sample is None)
            shown.part = part
            shown.fields = {
                name: _in_words(own[span][targets[span]], fields.extras[name]) for name, own in values.items()
            }
            if isinstance(source, MeasuredDataset) and not source.documents and span.stop >= len(ids):
                metadata = source.metadata(np.array([piece.dataset_index % MAX_SAMPLES]))
                kept = piece.stop if is_group else self._planner.kept_tokens(metadata)
                cut = int((metadata.tokens - kept)[0])
                shown.truncated = cut and cut + piece.markers
            if isinstance(source, OmniDataset) and not start:
                from hyper_parallel.tasks.inspect.media import media_of

                shown.media = media_of(source, piece.dataset_index % MAX_SAMPLES, part == "rejected")
            first = span.stop
            yield shown

    def _find_tokenizer(self, name: str | None) -> Any:
        source, parts = self._source(name), self._parts
        tokenizer = configured_tokenizer(parts.sources.get(name or "", parts.data), parts.cfg)
        if isinstance(source, OmniDataset) and source.measured.transform.processor is not None:
            # A processor may have added tokens.
            return getattr(source.measured.transform.processor, "tokenizer", tokenizer)
        of = f" of source {name}" if name else ""
        if tokenizer is not None:
            if source.vocab_fingerprint not in (None, vocab_fingerprint_of(tokenizer)):
                self.notes[
                    f"The data{of} was prepared with {source.tokenizer_name}, whose vocabulary is not that of "
                    "tokenizer.name. The text below is what tokenizer.name makes of its ids."
                ] = None
            return tokenizer
        try:
            tokenizer, cause = build_tokenizer(source.tokenizer_name), "is not known"
        except ConfigError:
            cause = f"({source.tokenizer_name}) cannot be loaded"
        if tokenizer is None:
            self.notes[f"The tokenizer{of} {cause}, so token ids are shown. Set tokenizer.name for text."] = None
        return tokenizer


def _in_words(by_target: np.ndarray, kind: str) -> str:
    values = by_target[0] if kind == "sample" and len(by_target) else by_target
    return " ".join(np.array2string(np.asarray(values), precision=4, threshold=6, edgeitems=2).split())


def _shares(batch: Any) -> bool:
    return isinstance(batch, Mapping) and "prefix_parents" in batch


def _has_rows(batch: Any, rows: int) -> bool:
    shapes = (
        [tuple(getattr(batch.get(key), "shape", ())) for key in ("input_ids", "labels")]
        if isinstance(batch, Mapping)
        else [()]
    )
    return len(shapes[0]) == 2 and shapes[0] == shapes[1] and shapes[0][0] == rows
