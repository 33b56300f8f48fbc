"""One rank's slice of a micro-batch: its runs of tokens, and what they need from the other context ranks.

A run is a segment whose earlier keys lie elsewhere, much as with a shared prefix. Every rank works out what it sends
and receives on the host, from `ContextSlices`, with no message.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from hyper_parallel.batching.context_slices import ContextSlices
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.metadata import expand_ranges
from hyper_parallel.distributed_data.device import on_host, upload
from hyper_parallel.modeling.attention_kernels import Locality
from hyper_parallel.modeling.context_group import ContextGroup, Exchange
from hyper_parallel.modeling.segments import Segments, moved

# A model with media makes its mask from these, if an image's tokens see each other.
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class Reach(NamedTuple):
    """The keys that one kind of layer sees from a slice.

    segments: the slice's, with their prefixes among those keys.
    places: each key's place in the whole micro-batch, or -1 for padding.
    exchange: what fetches the keys. None if no sample is divided, and the keys are the slice's own tokens.
    """

    segments: Segments
    places: np.ndarray
    exchange: Exchange | None


class ContextSlice:
    """This rank's view of a divided micro-batch.

    whole: the segments of the whole micro-batch.
    owners: the rank of each of its tokens, or -1 for padding.
    places: the place in it of each token of this slice, or -1 for padding.
    """

    def __init__(self, cp_token_index: torch.Tensor, group: ContextGroup) -> None:
        if (slices := ContextSlices.of(cp_token_index)) is None:
            raise ConfigError(
                "cp_token_index is a copy of the tensor that loader.get_batch gave, and does not tell how the "
                "micro-batch is divided. Give the model that tensor itself; dataloader.device puts it on a device."
            )
        if (slices.rank, slices.size) != (group.rank, group.size):
            raise ConfigError(
                f"This is context slice {slices.rank} of {slices.size}, on rank {group.rank} of the {group.size} in "
                "cp_group. Call hp.prepare_model(model, cp_group=loader.cp_group)."
            )
        self.group, self.fields = group, slices.whole
        self._shape, self._device = tuple(cp_token_index.shape), cp_token_index.device
        described = {name: self.fields.get(name) for name in ("input_ids", "cu_seq_lens_q", "mm_token_type_ids")}
        self.whole = cast(Segments, Segments.of(described, self.fields["shift_labels"]))  # it has no mask
        self.owners = np.where(np.repeat(self.whole.padding, self.whole.lengths), -1, slices.owners)
        given = on_host(cp_token_index).numpy().ravel()
        self.places = np.where((given < 0) | (self.owners[given] < 0), -1, given)
        starts = np.union1d(self.whole.starts, np.flatnonzero(np.diff(self.owners)) + 1)
        runs = np.stack([starts, np.append(starts[1:], len(self.owners))])
        self._runs = [runs[:, self.owners[starts] == rank] for rank in range(group.size)]
        samples = self._samples_at(starts[self.owners[starts] >= 0])
        self.is_divided = bool((np.diff(samples) == 0).any())
        self.has_whole_types = False
        self._reaches: dict[tuple[Locality, bool], Reach] = {}

    def _samples_at(self, places: np.ndarray) -> np.ndarray:
        """The number of each place's segment in `whole`, and -1 for -1."""
        return self.whole.starts.searchsorted(places, "right") - 1

    def segments(self) -> Segments:
        """The slice's runs and padding."""
        return replace(self._own_segments, context=self)

    @cached_property
    def _own_segments(self) -> Segments:
        return self.segments_at(self.places, self._shape)

    def segments_at(self, places: np.ndarray, shape: Any) -> Segments:
        """The runs of consecutive tokens of one sample, in rows that hold the tokens at these places."""
        begins = np.append(True, (np.diff(self._samples_at(places)) != 0) | (np.diff(places) != (places[1:] >= 0)))
        begins[:: shape[1]] = True
        is_padding = places < 0
        if is_padding.all():  # one token keeps every weight and collective in the backward pass
            is_padding[0], begins[:2] = False, True
        starts = np.flatnonzero(begins)
        return Segments(shape, np.diff(starts, append=len(places)), is_padding[starts], self._device)

    def with_whole_types(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs with the `TOKEN_TYPES` of all slices, so that a mask that is made from them covers those too."""
        names = [name for name in TOKEN_TYPES if inputs.get(name) is not None]
        self.has_whole_types = bool(names) and all(name in self.fields for name in names)
        return {**inputs, **{name: moved(self.fields[name], self._device) for name in names if self.has_whole_types}}

    def largest_positions(self) -> np.ndarray:
        """For each of the slice's segments, the largest position in its whole sample."""
        positions = on_host(self.fields["position_ids"]).numpy()
        axes = positions.reshape(-1, len(self.owners))
        if positions.ndim == 3 and len(positions) >= 4:
            axes = axes[1:]  # the first holds plain positions, which no rotary embedding gets
        largest = np.append(np.maximum.reduceat(axes.max(0), self.whole.starts), 0)
        return largest[self._samples_at(self.places[self._own_segments.starts])]

    def reach(self, locality: Locality, is_causal: bool = True) -> Reach:
        """Made once for all layers of a kind, and like `computed_once` hidden from selective checkpointing."""
        if not self.is_divided:
            return Reach(self._own_segments, self.places, None)
        if (locality, is_causal) not in self._reaches:
            with _disable_current_modes():
                self._reaches[locality, is_causal] = self._find_reach(locality, is_causal)
        return self._reaches[locality, is_causal]

    def _seen_by(self, runs: np.ndarray, locality: Locality, is_causal: bool) -> tuple[np.ndarray, np.ndarray]:
        """The range of places that each (start, stop) sees. If its mask is not causal, that is its whole sample."""
        starts, stops = runs
        samples = self._samples_at(starts)
        firsts = self.whole.starts[samples]
        if not is_causal:
            return firsts, firsts + self.whole.lengths[samples]
        return starts - locality.behind(starts - firsts), stops

    def _find_reach(self, locality: Locality, is_causal: bool) -> Reach:
        rank, real = self.group.rank, np.flatnonzero(self.places >= 0)
        own, leaving, most = self.places[real], [], 0
        for other, runs in enumerate(self._runs):
            firsts, stops = self._seen_by(runs, locality, is_causal)
            firsts = np.maximum(firsts, np.append(0, stops[:-1]))  # so that no two ranges overlap
            most = max(most, int((stops - firsts).sum() - np.diff(runs, axis=0).sum()))
            if other == rank:
                places = expand_ranges(firsts, stops - firsts)
            leaving.append(
                real[(firsts.searchsorted(own, "right") > stops.searchsorted(own, "right")) & (other != rank)]
            )
        # The keys are the tokens at `places`, and then this slice's padding.
        senders, tokens = self.owners[places], len(self.places)
        arriving = np.flatnonzero(senders != rank)
        own_keys = len(places) + np.cumsum(self.places < 0) - 1
        own_keys[real] = np.flatnonzero(senders == rank)
        order = np.empty(tokens + len(arriving), np.int64)
        order[np.concatenate([own_keys, arriving[np.argsort(senders[arriving], kind="stable")]])] = np.arange(
            len(order)
        )
        exchange = Exchange(
            self.group,
            leaving=upload(np.concatenate(leaving), self._device),
            sent=list(map(len, leaving)),
            received=np.bincount(senders[arriving], minlength=self.group.size).tolist(),
            order=upload(order, self._device),
            own=upload(own_keys, self._device),
            load=most * self.group.size / len(self.owners),
        )
        segments = self._among_keys(own_keys[self._own_segments.starts], locality, is_causal)
        return Reach(segments, np.append(places, np.full(tokens - len(real), -1)), exchange)

    def _among_keys(self, key_starts: np.ndarray, locality: Locality, is_causal: bool) -> Segments:
        """The slice's segments, whose own keys begin at `key_starts`. Any later keys come in the prefix too."""
        segments = self._own_segments
        starts, lengths = self.places[segments.starts], segments.lengths
        firsts, stops = self._seen_by(np.stack([starts, starts + lengths]), locality, is_causal)
        before, after = (np.where(starts < 0, 0, each) for each in (starts - firsts, stops - starts - lengths))
        ranges = zip(key_starts - before, key_starts, key_starts + lengths, key_starts + lengths + after, strict=True)
        prefixes = [np.r_[first:start, stop:last] for first, start, stop, last in ranges]
        return replace(segments, prefixes=prefixes, key_starts=key_starts)
