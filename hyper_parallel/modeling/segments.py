"""Where the samples of a micro-batch lie, and the same samples each in a row of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.metadata import expand_ranges

OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
# Samples share a padded call while the shortest is at least this part of the longest.
_ALIKE = 0.75


@dataclass(frozen=True)
class Segments:
    """Runs of tokens that cover `shape` = (rows, width) in order. Those marked in `padding` need not be computed.

    prefixes: where samples share their beginnings, the flat places of the tokens that come before each run.
    """

    shape: tuple[int, int]
    lengths: np.ndarray
    padding: np.ndarray
    device: torch.device
    prefixes: list[np.ndarray] | None = None

    @classmethod
    def of(cls, inputs: Mapping[str, Any], targets: torch.Tensor | None = None) -> "Segments | None":
        """From a model's inputs. None where a mask asks for something else than separate samples."""
        tokens = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"]
        rows, width = tokens.shape[:2]
        parents = flat_parents(inputs["prefix_parents"]) if "prefix_parents" in inputs else None
        begins = _beginnings(inputs, rows, width) if parents is None else begins_a_run(parents)
        if begins is None:
            return None
        starts = np.flatnonzero(begins)
        lengths, padding = np.diff(starts, append=rows * width), np.zeros(len(starts), bool)
        if targets is not None and tokens.ndim == 2:
            # Padding ends a row, repeats one id, and holds neither a target nor media.
            used = targets != IGNORE_INDEX
            used |= tokens != tokens[:, -1:]
            if inputs.get("mm_token_type_ids") is not None:
                used |= inputs["mm_token_type_ids"] > 0
            padding = ((starts + lengths) % width == 0) & ~np.logical_or.reduceat(
                used.numpy(force=True).ravel(), starts
            )
        if parents is not None:
            padding &= parents[starts] < 0
            if (parents[starts] >= 0).any():
                return cls((rows, width), lengths, padding, tokens.device, prefixes_of(parents, starts))
        if padding.all():  # one token keeps every weight in the backward pass, which other ranks wait for
            lengths, padding = np.concatenate([[1, lengths[0] - 1], lengths[1:]]), np.concatenate([[False], padding])
            lengths, padding = lengths[lengths > 0], padding[lengths > 0]
        return cls((rows, width), lengths, padding, tokens.device)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def edges(self) -> torch.Tensor:
        """As `cu_seq_lens`."""
        return edges_of(self.lengths, self.device)

    @cached_property
    def before(self) -> np.ndarray:
        """How many tokens of other runs each one attends to."""
        return np.zeros_like(self.lengths) if self.prefixes is None else np.array(list(map(len, self.prefixes)))

    @cached_property
    def key_edges(self) -> torch.Tensor:
        return self.edges if self.prefixes is None else edges_of(self.before + self.lengths, self.device)

    def keys_from(self, states: torch.Tensor) -> torch.Tensor:
        """From [tokens, ...]: for each run in turn, its prefix and then its own."""
        return states if self.prefixes is None else states.index_select(0, self._key_places.to(states.device))

    @cached_property
    def _key_places(self) -> torch.Tensor:
        runs = zip(self.prefixes or (), self.starts, self.starts + self.lengths, strict=True)
        parts = [part for prefix, start, stop in runs for part in (prefix, np.arange(start, stop))]
        return torch.from_numpy(np.concatenate(parts)).to(self.device)

    @property
    def are_packed(self) -> bool:
        return len(self.lengths) > self.shape[0]

    def real_tokens(self) -> torch.Tensor:
        """1 outside the padding, as an `attention_mask`."""
        real = np.repeat(~self.padding, self.lengths).astype(np.int64)
        return torch.from_numpy(real).view(self.shape).to(self.device)

    @cached_property
    def in_one_group(self) -> "SampleRows":
        return SampleRows(self, [np.flatnonzero(~self.padding)])

    @cached_property
    def by_length(self) -> "SampleRows":
        groups: list[list[int]] = []
        for number in np.argsort(-self.lengths, kind="stable").tolist():
            if not self.padding[number]:
                if not groups or self.lengths[number] < _ALIKE * self.lengths[groups[-1][0]]:
                    groups.append([])
                groups[-1].append(number)
        return SampleRows(self, list(map(np.array, groups)))


def edges_of(lengths: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)).to(device)


def _beginnings(inputs: Mapping[str, Any], rows: int, width: int) -> np.ndarray | None:
    """Which tokens begin a sample, as transformers would read the inputs: by a mask, offsets or positions."""
    mask, edges, positions = (inputs.get(name) for name in ("attention_mask", "cu_seq_lens_q", "position_ids"))
    begins = np.zeros((rows, width), bool)
    begins[:, 0] = True
    if mask is not None:
        if not torch.is_tensor(mask) or mask.shape not in ((rows, width), (rows, 1, width, width)):
            return None
        if mask.ndim == 2:
            return begins if mask.all() else None
        allowed = mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0
        begins[:, 1:] = ~allowed.diagonal(-1, 1, 2).numpy(force=True)
        numbers = torch.from_numpy(begins.cumsum(1)).to(mask.device)
        return begins if allowed.equal((numbers[:, :, None] == numbers[:, None]).tril_()) else None
    if edges is not None:
        begins.ravel()[edges.numpy(force=True)[:-1]] = True
    elif positions is not None:
        plain = positions if positions.ndim == 2 else inputs.get("text_position_ids", positions[0])
        if plain is not positions and "text_position_ids" not in inputs and len(positions) < 4:
            return begins  # three axes alone do not tell
        begins[:, 1:] = (plain.diff() != 1).numpy(force=True)
    return begins


class SampleRows:
    """Groups of segments. Each group is a batch with a segment a row, whose last token is repeated to fill it."""

    def __init__(self, whole: Segments, groups: Sequence[np.ndarray]) -> None:
        self.whole, self.groups = whole, []
        taken, real = [], []
        for numbers in groups:
            lengths = whole.lengths[numbers]
            width = int(lengths.max())
            taken.append((whole.starts[numbers, None] + np.minimum(np.arange(width), lengths[:, None] - 1)).ravel())
            real.append((np.arange(width) < lengths[:, None]).ravel())
            runs, padding = np.stack([lengths, width - lengths], 1).ravel(), np.tile([False, True], len(numbers))
            self.groups.append(Segments((len(numbers), width), runs[runs > 0], padding[runs > 0], whole.device))
        order = np.concatenate(groups)
        places = expand_ranges(whole.starts[order], whole.lengths[order])
        self._taken, self._real, self._places = (
            torch.from_numpy(array).to(whole.device)
            for array in (np.concatenate(taken), np.flatnonzero(np.concatenate(real)), places)
        )

    def take(self, tensor: torch.Tensor, dim: int = 0) -> list[torch.Tensor]:
        """Each group's part of a tensor whose rows and columns are the dimensions `dim` and the next."""
        taken = tensor.flatten(dim, dim + 1).index_select(dim, self._taken.to(tensor.device))
        parts = taken.split([group.shape[0] * group.shape[1] for group in self.groups], dim)
        return [part.unflatten(dim, group.shape) for part, group in zip(parts, self.groups, strict=True)]

    def take_mask(self, mask: torch.Tensor) -> list[torch.Tensor]:
        """Each group's part of a causal mask of [rows, heads, width, width], in that mask's own values."""
        rows, width = self.whole.shape
        places = self.take(torch.arange(rows * width, device=mask.device).view(rows, width))
        mask, parts = mask.expand(rows, -1, -1, -1).permute(0, 2, 3, 1), []
        for own in places:
            part = mask[own[:, :1, None] // width, own[:, :, None] % width, own[:, None] % width].permute(0, 3, 1, 2)
            later = torch.ones(part.shape[-2:], dtype=torch.bool, device=mask.device).triu_(1)
            parts.append(torch.where(later, mask[0, 0, -1, 0], part))
        return parts

    def put_back(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """The groups' results in the places of their tokens, and zeros in the padding."""
        joined = torch.cat([part.flatten(0, 1) for part in parts])
        rows, width = self.whole.shape
        real, places = self._real.to(joined.device), self._places.to(joined.device)
        whole = joined.new_zeros(rows * width, *joined.shape[1:]).index_copy(0, places, joined.index_select(0, real))
        return whole.unflatten(0, (rows, width))


def flat_parents(prefix_parents: torch.Tensor) -> np.ndarray:
    """As places in the flattened rows."""
    columns = prefix_parents.numpy(force=True).astype(np.int64)
    return np.where(columns < 0, -1, columns + np.arange(len(columns))[:, None] * columns.shape[1]).ravel()


def begins_a_run(parents: np.ndarray) -> np.ndarray:
    """Within a run each token follows its left neighbour."""
    return (parents < 0) | (parents != np.arange(len(parents)) - 1)


def prefixes_of(parents: np.ndarray, starts: np.ndarray) -> list[np.ndarray]:
    """For each run, the places of the tokens that come before it in its samples."""
    prefixes: list[np.ndarray] = []
    for parent in parents[starts].tolist():
        prefixes.append(np.empty(0, np.int64) if parent < 0 else _path(parent, starts, prefixes))
    return prefixes


def _path(place: int, starts: np.ndarray, prefixes: list[np.ndarray]) -> np.ndarray:
    run = int(np.searchsorted(starts, place, "right")) - 1
    return np.concatenate([prefixes[run], np.arange(starts[run], place + 1)])


def unshared(model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any]) -> tuple[dict[str, Any], torch.Tensor]:
    """The same samples in full, in one packed row, and its `shift_labels`."""
    parents, ids = flat_parents(model_inputs["prefix_parents"]), model_inputs["input_ids"]
    starts = np.flatnonzero(begins_a_run(parents))
    prefixes = prefixes_of(parents, starts)
    # A micro-batch with no sample keeps one token.
    paths = [_path(end, starts, prefixes) for end in loss_inputs["sample_ends"].tolist() or [0]]
    places = torch.from_numpy(np.concatenate(paths)).to(ids.device)
    inputs = {name: value for name, value in model_inputs.items() if name != "prefix_parents"}
    inputs |= {name: model_inputs[name].flatten()[places][None] for name in ("input_ids", "position_ids")}
    firsts = torch.tensor(np.cumsum([0, *map(len, paths)]), device=ids.device)
    # `target_sample` may be numbered otherwise, but a sample's targets are together and in order.
    owners = torch.repeat_interleave(loss_inputs["sample_targets"].to(ids.device))
    predicting = firsts[owners] + model_inputs["position_ids"].flatten()[loss_inputs["target_places"]]
    labels = torch.full_like(places, IGNORE_INDEX).index_put((predicting,), loss_inputs["target_ids"])
    return inputs, labels[None]
