"""Where the samples of a micro-batch lie, and how to give each a row of its own.

All of it is worked out on the host, from the CPU copies of the inputs, so that nothing here waits for the device.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.metadata import expand_ranges
from hyper_parallel.distributed_data.device import on_host, upload
from hyper_parallel.modeling.prefix_tree import PrefixTree

Value = TypeVar("Value")
# The names under which transformers takes the bounds of packed samples.
OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
# Samples share a padded call while the shortest has at least this fraction of the longest one's tokens.
_SIMILAR_LENGTH = 0.75


def computed_once(method: Callable[[Any], Value]) -> "cached_property[Value]":
    """A cached property whose work is hidden from selective checkpointing, which expects a layer to repeat it."""
    return cached_property(_disable_current_modes()(method))


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A tensor that was uploaded, on any device, without waiting."""
    return tensor if tensor.device == device else upload(on_host(tensor), device)


def _array(tensor: torch.Tensor) -> np.ndarray:
    return on_host(tensor).numpy()


@dataclass(frozen=True, eq=False)
class Segments:
    """Consecutive ranges of tokens that cover `shape` = (rows, width). Each is a sample, a part of one, or padding.

    padding: which segments need not be computed.
    prefixes: where samples share their beginnings, the flat places of the tokens that come before each segment.
    key_starts: where each segment's own keys begin, if other slices' keys lie in between. Then `prefixes` count so too.
    context: the `ContextSlice`, if these are a slice's segments.
    """

    shape: tuple[int, int]
    lengths: np.ndarray
    padding: np.ndarray
    device: torch.device
    prefixes: list[np.ndarray] | None = None
    key_starts: np.ndarray | None = None
    context: Any = None

    @classmethod
    def of(cls, inputs: Mapping[str, Any], targets: torch.Tensor | None = None) -> "Segments | None":
        """Read them from a model's inputs. Returns None if a mask asks for anything but separate samples."""
        tokens = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"]
        rows, width = tokens.shape[:2]
        parents = flat_parents(inputs["prefix_parents"]) if "prefix_parents" in inputs else None
        begins = _sample_beginnings(inputs, rows, width) if parents is None else segment_beginnings(parents)
        if begins is None:
            return None
        starts = np.flatnonzero(begins)
        lengths, padding = np.diff(starts, append=rows * width), np.zeros(len(starts), bool)
        if targets is not None and tokens.ndim == 2:
            # Padding ends a row, repeats one id, and holds neither a target nor media.
            ids = _array(tokens)
            used = (_array(targets) != IGNORE_INDEX) | (ids != ids[:, -1:])
            if inputs.get("mm_token_type_ids") is not None:
                used |= _array(inputs["mm_token_type_ids"]) > 0
            padding = ((starts + lengths) % width == 0) & ~np.logical_or.reduceat(used.ravel(), starts)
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
    def before(self) -> np.ndarray:
        """The length of each segment's prefix."""
        return np.zeros_like(self.lengths) if self.prefixes is None else np.array(list(map(len, self.prefixes)))

    @cached_property
    def paths(self) -> np.ndarray:
        """For each segment in turn, the flat places of its prefix and then its own. They are the keys that it sees."""
        if self.prefixes is None:
            return np.arange(self.lengths.sum())
        starts = self.starts if self.key_starts is None else self.key_starts
        ranges = zip(self.prefixes, starts, starts + self.lengths, strict=True)
        return np.concatenate([part for prefix, start, stop in ranges for part in (prefix, np.arange(start, stop))])

    @cached_property
    def path_edges(self) -> np.ndarray:
        """Where each segment's part of `paths` starts, and then their length."""
        return np.append(0, np.cumsum(self.before + self.lengths))

    @cached_property
    def passes(self) -> list[slice]:
        """Runs of segments whose paths together are no longer than the micro-batch, or than the longest path.

        A kernel that needs each segment's keys side by side gets copies of one run's at a time.
        """
        firsts, tokens = [0], max(self.lengths.sum(), np.diff(self.path_edges).max())
        while firsts[-1] < len(self.lengths):
            firsts.append(int(np.searchsorted(self.path_edges, self.path_edges[firsts[-1]] + tokens, "right")) - 1)
        return [slice(*pair) for pair in pairwise(firsts)]

    @cached_property
    def tree(self) -> PrefixTree:
        predecessors = np.where(self.before > 0, self.paths[self.path_edges[:-1] + self.before - 1], -1)
        return PrefixTree.of(self.starts, predecessors, int(self.lengths.sum()))

    @computed_once
    def edges(self) -> torch.Tensor:
        """The flat place where each segment starts, and then the number of tokens: `cu_seq_lens_q`."""
        return _edges_of(self.lengths, self.device)

    @computed_once
    def key_edges(self) -> torch.Tensor:
        """The same for `paths`: `cu_seq_lens_k`."""
        return self.edges if self.prefixes is None else _edges_of(self.before + self.lengths, self.device)

    @computed_once
    def numbers(self) -> torch.Tensor:
        """The number of each token's segment, as [1, tokens]: `seq_idx`."""
        return upload(np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)[None], self.device)

    @computed_once
    def key_places(self) -> torch.Tensor | None:
        """`paths` on the device. None if there are no prefixes."""
        return None if self.prefixes is None else upload(self.paths, self.device)

    @property
    def are_packed(self) -> bool:
        return len(self.lengths) > self.shape[0]

    def real_tokens(self) -> torch.Tensor:
        """An `attention_mask`: 0 in the padding, and 1 elsewhere."""
        return upload(np.repeat(~self.padding, self.lengths).astype(np.int64).reshape(self.shape), self.device)

    @computed_once
    def in_one_group(self) -> "SampleRows":
        return SampleRows(self, [np.flatnonzero(~self.padding)])

    @computed_once
    def grouped_by_length(self) -> "SampleRows":
        return SampleRows(self, group_by_length(np.flatnonzero(~self.padding), self.before + self.lengths))


def group_by_length(numbers: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """These indices of `lengths`, in groups that may share a padded call, the longest first."""
    groups: list[list[int]] = []
    for number in numbers[np.argsort(-lengths[numbers], kind="stable")].tolist():
        if not groups or lengths[number] < _SIMILAR_LENGTH * lengths[groups[-1][0]]:
            groups.append([])
        groups[-1].append(number)
    return list(map(np.array, groups))


def _edges_of(lengths: np.ndarray, device: torch.device) -> torch.Tensor:
    return upload(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32), device)


def _sample_beginnings(inputs: Mapping[str, Any], rows: int, width: int) -> np.ndarray | None:
    """Which tokens begin a sample, as transformers would read the inputs: by a mask, offsets or positions."""
    mask, edges, positions = (inputs.get(name) for name in ("attention_mask", "cu_seq_lens_q", "position_ids"))
    begins = np.zeros((rows, width), bool)
    begins[:, 0] = True
    if mask is not None:
        if not torch.is_tensor(mask) or mask.shape not in ((rows, width), (rows, 1, width, width)):
            return None
        if mask.ndim == 2:
            return begins if on_host(mask).all() else None
        allowed = mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0
        begins[:, 1:] = ~_array(allowed.diagonal(-1, 1, 2))
        numbers = upload(begins.cumsum(1), mask.device)
        return begins if allowed.equal((numbers[:, :, None] == numbers[:, None]).tril_()) else None
    if edges is not None:
        begins.ravel()[_array(edges)[:-1]] = True
    elif positions is not None:
        if positions.ndim == 2 or "text_position_ids" in inputs:
            counted = _array(positions if positions.ndim == 2 else inputs["text_position_ids"])
        elif len(positions) >= 4:
            counted = _array(positions)[0]
        else:
            return begins  # positions in time, height and width do not tell where a sample begins
        begins[:, 1:] = np.diff(counted) != 1
    return begins


class SampleRows:
    """Groups of segments. Each group is a batch with one segment in each row, filled by repeating its last token.

    A segment comes behind a copy of its prefix, so each row is a whole sample. The results for that copy are dropped.
    """

    def __init__(self, whole: Segments, groups: Sequence[np.ndarray]) -> None:
        self.whole, self.groups = whole, []
        taken, real = [], []
        for numbers in groups:
            lengths = (whole.before + whole.lengths)[numbers]
            width = int(lengths.max())
            columns = np.arange(width)
            taken.append(
                whole.paths[whole.path_edges[numbers, None] + np.minimum(columns, lengths[:, None] - 1)].ravel()
            )
            real.append(((whole.before[numbers, None] <= columns) & (columns < lengths[:, None])).ravel())
            sizes, padding = np.stack([lengths, width - lengths], 1).ravel(), np.tile([False, True], len(numbers))
            self.groups.append(Segments((len(numbers), width), sizes[sizes > 0], padding[sizes > 0], whole.device))
        order = np.concatenate(groups)
        self._taken = upload(np.concatenate(taken), whole.device)
        self._real = upload(np.flatnonzero(np.concatenate(real)), whole.device)
        self._places = upload(expand_ranges(whole.starts[order], whole.lengths[order]), whole.device)

    def take(self, tensor: torch.Tensor, dim: int = 0) -> list[torch.Tensor]:
        """Each group's part of a tensor whose rows and columns are the dimensions `dim` and `dim + 1`."""
        taken = tensor.flatten(dim, dim + 1).index_select(dim, moved(self._taken, tensor.device))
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
        """The groups' results in the places of their tokens, with zeros in the padding."""
        joined = torch.cat([part.flatten(0, 1) for part in parts])
        rows, width = self.whole.shape
        real, places = moved(self._real, joined.device), moved(self._places, joined.device)
        whole = joined.new_zeros(rows * width, *joined.shape[1:]).index_copy(0, places, joined.index_select(0, real))
        return whole.unflatten(0, (rows, width))


def flat_parents(prefix_parents: torch.Tensor) -> np.ndarray:
    """The place of each token's predecessor in the flattened rows, or -1 for the first token of a sample."""
    columns = _array(prefix_parents).astype(np.int64)
    return np.where(columns < 0, -1, columns + np.arange(len(columns))[:, None] * columns.shape[1]).ravel()


def segment_beginnings(parents: np.ndarray) -> np.ndarray:
    """Which tokens begin a segment. Within one, each token's predecessor is its left neighbour."""
    return (parents < 0) | (parents != np.arange(len(parents)) - 1)


def prefixes_of(parents: np.ndarray, starts: np.ndarray) -> list[np.ndarray]:
    """For each segment, the places of the tokens that come before it in its samples."""
    prefixes: list[np.ndarray] = []
    for parent in parents[starts].tolist():
        prefixes.append(np.empty(0, np.int64) if parent < 0 else _path_to(parent, starts, prefixes))
    return prefixes


def _path_to(place: int, starts: np.ndarray, prefixes: list[np.ndarray]) -> np.ndarray:
    """The places of a sample's tokens, from its first up to this one."""
    segment = int(np.searchsorted(starts, place, "right")) - 1
    return np.concatenate([prefixes[segment], np.arange(starts[segment], place + 1)])


def unshared(model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any]) -> tuple[dict[str, Any], torch.Tensor]:
    """The same samples, each in full, in one packed row, and that row's `shift_labels`."""
    parents, device = flat_parents(model_inputs["prefix_parents"]), model_inputs["input_ids"].device
    starts = np.flatnonzero(segment_beginnings(parents))
    prefixes = prefixes_of(parents, starts)
    # A micro-batch with no sample keeps one token.
    paths = [_path_to(end, starts, prefixes) for end in _array(loss_inputs["sample_ends"]).tolist() or [0]]
    places = np.concatenate(paths)
    flat = {name: _array(model_inputs[name]).ravel() for name in ("input_ids", "position_ids")}
    inputs = {name: value for name, value in model_inputs.items() if name != "prefix_parents"}
    inputs |= {name: upload(values[places][None], device) for name, values in flat.items()}
    # `target_sample` may be numbered otherwise, but a sample's targets are together and in order.
    counts = _array(loss_inputs["sample_targets"])
    firsts = np.repeat(np.cumsum([0, *map(len, paths)])[: len(counts)], counts)
    labels = np.full(len(places), IGNORE_INDEX, np.int64)
    labels[firsts + flat["position_ids"][_array(loss_inputs["target_places"])]] = _array(loss_inputs["target_ids"])
    return inputs, upload(labels[None], device)
