"""A padded batch as one packed row, and the model's outputs back in the padded shape."""

import re
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.distributed_data.device import on_host, upload
from hyper_parallel.distributed_data.packing.prefixes import PrefixOrder, common_length, lay_out_tree, sort_by_prefix
from hyper_parallel.modeling.repack_images import RowImages
from hyper_parallel.modeling.segments import moved

# Inputs and outputs that hold media, which a model finds by the order of their placeholders, and not by their row.
MEDIA = re.compile(r"(pixel|image|video|audio|vision|spatial|input_features|feature_attention|second_per_grid)")
# A token behind a prefix costs attention more than one in a plain sample, so a row shares at least this much of itself.
_LEAST_SHARED = 1 / 16


def kind_of_padding(real: np.ndarray) -> str:
    """`right` if no token follows padding, `holes` if padding lies between tokens, and otherwise `left`."""
    resumes = (real[:, 1:] & ~real[:, :-1]).sum(1)
    return "holes" if (resumes + real[:, 0] > 1).any() else "left" if resumes.any() else "right"


def token_dim(name: str, value: torch.Tensor, shape: tuple[int, ...]) -> int | None:
    """The dimension of an input's rows, which the columns follow. None unless it has a value for each token."""
    if name == "position_ids" and value.ndim == 3:
        return 1 if value.shape[1:] == shape else None
    is_per_token = value.shape == shape or (name in ("inputs_embeds", "per_layer_inputs") and value.shape[:2] == shape)
    return 0 if is_per_token else None


class PackedRow:
    """The real tokens of a padded batch in one row, in which `inputs` gives them to a prepared model.

    real: [rows, width], true at the tokens that are no padding.
    inputs: of the padded call, with `position_ids` for every row.
    shares: whether rows that begin with the same ids at the same positions hold those tokens once.
    images: the media among `inputs`, if rows with media share.
    """

    def __init__(
        self, real: np.ndarray, inputs: Mapping[str, Any], shares: bool, images: RowImages | None = None
    ) -> None:
        self._real, self._device = real, inputs["position_ids"].device
        lengths = real.sum(1)[real.any(1)]
        order = self._by_prefix(inputs, images) if shares else PrefixOrder(np.arange(len(lengths)), lengths * 0)
        paths, parents = lay_out_tree(order, lengths.tolist())
        self._places, self.width = np.concatenate(paths), len(parents)
        sources = np.empty(self.width, np.int64)
        sources[self._places] = np.flatnonzero(real)
        self.inputs = self._take(inputs, upload(sources, self._device)) | self._boundaries(parents)
        if images is not None:
            rows = (
                row for row, shared in zip(*order, strict=True) if images.placeholders[row, real[row]][shared:].any()
            )
            self.inputs |= images.of_rows(list(rows))

    def _by_prefix(self, inputs: Mapping[str, Any], images: RowImages | None) -> PrefixOrder:
        """An order of the rows that have tokens, and how many each shares with the one before it."""
        tokens, positions = (on_host(inputs[name]).numpy() for name in ("input_ids", "position_ids"))
        padded = (tokens if images is None else images.mark(tokens), *positions.reshape(-1, *tokens.shape))
        ids, *axes = ([row[real] for row, real in zip(each, self._real, strict=True) if real.any()] for each in padded)
        order, common = sort_by_prefix(ids)
        for number, (before, row) in enumerate(pairwise(order), 1):
            shared = min(common[number], *(common_length(axis[before], axis[row]) for axis in axes))
            if (is_image := ids[row] < 0)[shared:].any():  # a row shares all of its images, or none
                shared = min(shared, is_image.argmax())
            common[number] = shared if shared >= _LEAST_SHARED * len(ids[row]) else 0
        return PrefixOrder(order, common)

    def _take(self, inputs: Mapping[str, Any], sources: torch.Tensor) -> dict[str, Any]:
        taken: dict[str, Any] = {**inputs, "attention_mask": None, "use_cache": False}
        for name, value in taken.items():
            is_tokens = torch.is_tensor(value) and not MEDIA.match(name)
            if is_tokens and (dim := token_dim(name, value, self._real.shape)) is not None:
                taken[name] = value.flatten(dim, dim + 1).index_select(dim, moved(sources, value.device)).unsqueeze(dim)
        return taken

    def _boundaries(self, parents: np.ndarray) -> dict[str, torch.Tensor]:
        """Where the samples begin. The positions cannot tell, since they need not count from 0 or by one."""
        begins = np.flatnonzero(parents != np.arange(self.width) - 1)
        if not len(begins):
            return {"attention_mask": upload(np.ones((1, self.width), np.int64), self._device)}
        if (parents[begins] >= 0).any():
            return {"prefix_parents": upload(parents[None], self._device)}
        return {"cu_seq_lens_q": upload(np.array([0, *begins, self.width], np.int32), self._device)}

    def put_back(self, output: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of a model's output, with each token's values in its padded place, and zeros in the padding."""
        real = self._real
        # Under left padding, labels often make a row's first token the target of the padding before it.
        unread = ~real & ~np.pad(real[:, 1:], ((0, 0), (0, 1)))
        places = (self._places, np.stack(np.nonzero(real)), np.flatnonzero(unread))
        spread = partial(self._spread, *(upload(each, self._device) for each in places))
        return {
            name: value if MEDIA.match(name) else tree_map_only(torch.Tensor, spread, value)
            for name, value in output.items()
        }

    def _spread(self, places: torch.Tensor, real: torch.Tensor, unread: torch.Tensor, value: Any) -> torch.Tensor:
        if value.ndim == 2 and len(value) == self.width:  # a router's logits
            return self._spread(places, real, unread, value[None]).flatten(0, 1)
        if value.ndim == 4 and value.shape[1:3] == (1, self.width):  # several streams of hidden states
            return torch.stack([self._spread(places, real, unread, each) for each in value])
        if value.shape[:2] != (1, self.width):
            return value
        padded = value.new_zeros(*self._real.shape, *value.shape[2:])
        padded.index_put_(tuple(moved(real, value.device)), value[0].index_select(0, moved(places, value.device)))
        if padded.requires_grad and len(unread):
            padded.register_hook(partial(_refuse_gradient_at, moved(unread, value.device)))
        return padded


def _refuse_gradient_at(padding: torch.Tensor, gradient: torch.Tensor | None) -> None:
    # A NaN does not count, since a loss scale that is too large puts one anywhere.
    if gradient is not None and (gradient.flatten(0, 1).index_select(0, padding).abs() > 0).any():
        raise ConfigError(
            "The loss depends on places where the attention_mask is 0, and repack=True does not compute those. "
            "Leave them out of the loss, as labels of -100 do, or prepare the model without repack."
        )
