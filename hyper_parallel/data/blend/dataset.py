"""Named sources of any type, read as one dataset."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from hyper_parallel.data.constants import ONLINE_BLEND_STRATEGIES, ONLINE_STOPPING_STRATEGIES
from hyper_parallel.data.dataset import Dataset, MeasuredDataset, Origin, RowLimits, SourceLimits, Stamp, TokenSpans
from hyper_parallel.data.errors import ConfigError, EmptySplitError, check_choice
from hyper_parallel.data.fields import merge_layouts
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.indexed.read_ahead import DiskWatch
from hyper_parallel.data.map_style import as_dataset, is_map_style
from hyper_parallel.data.mixture.exclusion import share_out
from hyper_parallel.data.mixture.weights import (
    SEPARATOR,
    Weight,
    Weights,
    constant,
    is_used,
    read_weight,
    source_option,
)
from hyper_parallel.data.permutation import MAX_SAMPLES
from hyper_parallel.data.vocabulary import VOUCH, LargestToken, Vocabulary
from hyper_parallel.data.windows import source_slots

WEIGHT_UNITS = ("tokens", "samples")
_COMPARED_EARLY = 32


def _different_tokenizers(first: str, second: str) -> ConfigError:
    return ConfigError(
        f"{first} and {second} use different tokenizers, so the same id would mean two things. "
        f"Prepare both with the same tokenizer.name. {VOUCH}"
    )


def mixed_pairs(paired: str, other: str) -> ConfigError:
    """The error for a blend of preference pairs with other samples."""
    return ConfigError(
        f"{paired} holds preference pairs and {other} does not, and one loss cannot take both. "
        "Blend pairs only with pairs."
    )


class BlendDataset(Dataset):
    """`sources` maps each name to a dataset, or to a function that opens it when it is first needed.

    With neither weights nor a `stopping_strategy`, an epoch has each record once, and the sources are mixed evenly.
    Otherwise a weight that is None counts as 1, and an epoch lasts until every source has been seen, unless a
    `stopping_strategy` says something else.

    A name in `weights` that is no source, such as `code`, is the group of the sources `code/...`. They divide its
    weight by their own, or by their sizes if none has one. It may have a `max_tokens` in `limits`.

    Sources are ordered by name. With `optional`, one that raises `EmptySplitError` is left out.
    `limits` holds what `read_limits` gives, for those that have any. `check_tokenizers=False` accepts sources of
    different vocabularies.
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Mapping[str, Weight | None] | None = None,
        *,
        weight_unit: str = "tokens",
        blend_strategy: str = "global_interleave",
        stopping_strategy: str | None = None,
        optional: bool = False,
        limits: Mapping[str, SourceLimits] | None = None,
        check_tokenizers: bool = True,
    ) -> None:
        check_choice("data.weight_unit", weight_unit, WEIGHT_UNITS)
        check_choice("data.blend_strategy", blend_strategy, ONLINE_BLEND_STRATEGIES)
        if stopping_strategy is not None:
            check_choice("data.stopping_strategy", stopping_strategy, ONLINE_STOPPING_STRATEGIES)
        weights = dict.fromkeys(sources) if weights is None else weights
        if not weights.keys() >= sources.keys() or not all(isinstance(name, str) for name in weights):
            raise ConfigError("Each of data.sources needs a name that is text, and a weight under that name.")
        # The sources in each group, at any depth. A group comes before the one that holds it.
        self.groups = {
            group: sorted(name for name in sources if name.startswith(group + SEPARATOR))
            for group in sorted(weights.keys() - sources.keys(), reverse=True)
        }
        for group in (group for group, members in self.groups.items() if not members):
            raise ConfigError(f"{source_option(group)} is no source, and holds none. Give it one, or remove it.")
        self.group_budgets = {name: own.max_tokens for name, own in (limits or {}).items() if name in self.groups}
        self.weight_unit, self.stopping_strategy, self.optional = weight_unit, stopping_strategy, optional
        self.sharded = blend_strategy == "local_weighted"
        self.source_names: list[str] = sorted(sources)
        self.weights = {
            name: None if weights[name] is None else read_weight(f"{source_option(name)}.weight", weights[name])
            for name in sorted(weights)
        }
        self.opened: dict[str, Any] = {}
        # A migration sets it, to adapt each source that is opened later to the state that was loaded.
        self.after_opening: Callable[[str, Any], None] | None = None
        # The records in a pass over each source, as the order last saw it. A stream's are known once it has ended one.
        self.pass_sizes: dict[str, int] = {}
        self._unopened, self._check_tokenizers = dict(sources), check_tokenizers
        self.limits_by_source = share_out(limits or {}, self.source_names)
        self._limits: RowLimits | None = None
        self._disk = DiskWatch()
        if not (wanted := self.in_use(self.weights)):
            raise ConfigError("Every source of the blend has weight 0. Give one of data.sources a weight.")
        for name in wanted:
            try:
                self._open(name)
            except EmptySplitError:
                if not optional:
                    raise
                self.weights[name] = constant(0)
            # Each comparison goes over all sources. The first few are compared at once, before the rest are prepared.
            if 0 < len(self.opened) <= _COMPARED_EARLY:
                self._describe_sources()
        if not self.opened:
            raise EmptySplitError("No source of the blend has this split. Set data.split, or a source's own split.")
        self._describe_sources()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_unopened": {}}

    def open(self, name: str) -> Any:
        """The source of this name, opened if it was not."""
        if name not in self.opened:
            self._open(name)
            self._describe_sources()
        return self.opened[name]

    def _open(self, name: str) -> None:
        given = self._unopened[name]
        try:
            source = as_dataset(given if is_map_style(given) or not callable(given) else given())
        except ConfigError as error:
            raise type(error)(f"In {source_option(name)}: {error}") from error
        if source.source_names or source.gives_rows:
            raise ConfigError(
                f"{source_option(name)} has an order of its own, so it cannot be a source. List a blend's sources "
                f"in {source_option(name)}.sources; data=gpt blends by data.path=[0.3,a,0.7,b]."
            )
        if self.after_opening is not None:
            self.after_opening(name, source)
        if self._limits is not None:
            source.fit_rows(self._limits)
        if any(self.limits_by_source.get(name, ())):
            source.source_limits = self.limits_by_source[name]
        self.opened[name] = source

    def in_use(self, weights: Weights) -> list[str]:
        """The sources that have a weight at some time, as do the groups that hold them."""
        idle = {name for group, members in self.groups.items() if not is_used(weights.get(group)) for name in members}
        return [name for name in self.source_names if is_used(weights[name]) and name not in idle]

    def forget(self, names: Collection[str]) -> None:
        """Undo the opening of these sources."""
        for name in self.opened.keys() & names:
            self.opened.pop(name).close()
        self._describe_sources()

    def _describe_sources(self) -> None:
        sources = {source_option(name): self.opened[name] for name in sorted(self.opened)}
        vocabularies = {name: Vocabulary.declared_by(source) for name, source in sources.items()}
        self.declare_vocabulary(Vocabulary.merge(vocabularies, _different_tokenizers, False, self._check_tokenizers))
        paired = {source.has_pairs: name for name, source in sources.items()}
        if len(paired) > 1:
            raise mixed_pairs(paired[True], paired[False])
        self.has_pairs, self.has_groups = True in paired, any(source.has_groups for source in sources.values())
        self.media_layout = merge_layouts(source.media_layout for source in sources.values())
        self.skipped_records = sum(source.skipped_records for source in sources.values())
        measured = [source for source in sources.values() if isinstance(source, MeasuredDataset)]
        self.tokens_per_read = min((source.tokens_per_read for source in measured), default=0)
        self.counts_by_reading = any(source.counts_by_reading for source in measured)
        self.read_tokens = self._read_tokens if all(source.read_tokens for source in sources.values()) else None

    def fit_rows(self, limits: RowLimits) -> None:
        self._limits = limits
        for source in self.opened.values():
            source.fit_rows(limits)

    def source(self, slot: int) -> Any:
        """The open source at this place in `source_names`."""
        return self.opened[self.source_names[slot]]

    def fingerprint(self) -> str:
        return fingerprint({name: source.fingerprint() for name, source in self.opened.items()})

    def stamp_lengths(self) -> Stamp | None:
        stamps = {name: source.stamp_lengths() for name, source in sorted(self.opened.items())}
        if type(self) is not BlendDataset or None in stamps.values():
            return None
        return Stamp({name: stamp.key for name, stamp in stamps.items()}, next(iter(stamps.values())).cache_dir)

    def largest_token_id(self, max_tokens: int = 1 << 26) -> LargestToken:
        found = [
            (source.vocab_size - 1, True)
            if source.vocab_size
            else source.largest_token_id(max_tokens // len(self.opened)) or (0, False)
            for source in self.opened.values()
        ]
        return LargestToken(max(largest for largest, _ in found), all(exact for _, exact in found))

    def close(self) -> None:
        for source in self.opened.values():
            source.close()

    def _by_source(self, indices: np.ndarray, *columns: np.ndarray) -> Iterator[tuple[Any, np.ndarray, list[Any]]]:
        """Each source, which of the samples are its own, and their indices and columns."""
        slots = source_slots(indices)
        order = np.argsort(slots, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(slots[order])) + 1) if len(order) else ():
            yield self.source(slots[own[0]]), own, [indices[own] % MAX_SAMPLES, *(column[own] for column in columns)]

    def _to_read(self, *spans: np.ndarray) -> list[tuple[Any, np.ndarray, list[Any]]]:
        """`_by_source`. Where the read before needed the disk, all sources start on theirs now."""
        parts = list(self._by_source(*spans))
        if self._disk.was_used() and len(parts) > 1:
            for source, _, own in parts:
                if isinstance(source, MeasuredDataset):
                    source.read_ahead(*own)
        return parts

    def count_targets(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        targets = np.empty(len(indices), np.int64)
        for source, own, spans in self._by_source(indices, starts, stops):
            targets[own] = source.count_targets(*spans)
        return targets

    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> list[Any]:
        samples: list[Any] = [None] * len(indices)
        for source, own, spans in self._to_read(indices, starts, stops):
            for position, sample in zip(own.tolist(), source.read(*spans), strict=True):
                samples[position] = sample
        return samples

    def _read_tokens(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> TokenSpans:
        parts = [(own, source.read_tokens(*spans)) for source, own, spans in self._to_read(indices, starts, stops)]
        offsets = np.concatenate([[0], np.cumsum(stops - starts)])
        tokens = np.empty(offsets[-1], np.result_type(*(part.tokens.dtype for _, part in parts)))
        mask = np.ones(offsets[-1], bool) if any(part.mask is not None for _, part in parts) else None
        for own, part in parts:
            edges = part.offsets.tolist()
            for to, end, start, stop in zip(
                offsets[own].tolist(), offsets[own + 1].tolist(), edges, edges[1:], strict=False
            ):
                tokens[to:end] = part.tokens[start:stop]
                if mask is not None and part.mask is not None:
                    mask[to:end] = part.mask[start:stop]
        return TokenSpans(tokens, offsets, mask)

    def origin(self, index: int) -> Origin:
        slot, own = divmod(index, MAX_SAMPLES)
        return self.source(slot).origin(own)._replace(source=self.source_names[slot])

    def describe(self, delivered: np.ndarray | int, parts: np.ndarray | int | None = None) -> dict[str, dict[str, Any]]:
        """From samples and tokens as [2, sources]. `passes` is None for a stream whose end has not been seen.

        parts: the samples, with each piece of a split one counted as its part of it.
        """
        samples, tokens = np.broadcast_to(delivered, (2, len(self.source_names))).tolist()
        whole = samples if parts is None else np.broadcast_to(parts, len(samples)).round(6).tolist()
        units = tokens if self.weight_unit == "tokens" else samples
        described = {}
        for slot, name in enumerate(self.source_names):
            source: Any = self.opened.get(name)
            size = self.pass_sizes.get(name, len(source) if isinstance(source, Sized) else None)
            described[name] = {
                "samples": samples[slot],
                "tokens": tokens[slot],
                "share": units[slot] / max(sum(units), 1),
                "passes": whole[slot] / size if size else None if samples[slot] else 0.0,
            }
        return described
