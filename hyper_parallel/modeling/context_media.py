"""Encodes each image, video and sound on one context rank, and sends its features to the ranks that hold its tokens."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map

from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.distributed_data.device import on_host, upload
from hyper_parallel.modeling.context import ContextSlice
from hyper_parallel.modeling.patch import gathers_weights, is_fully_sharded

# In the order of their `mm_token_type_ids`, from 1.
_MODALITIES = ("image", "video", "audio")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class _Form(NamedTuple):
    """What an encoder gave, in numbers, for the ranks that had nothing to encode.

    levels: 1, and one more for each decoder layer that gets features of its own.
    ndim, level_ndim: the dimensions of the first level and of the others, or 0 for a list with a tensor for each item.
    """

    tokens: int = 0
    width: int = 0
    levels: int = 0
    ndim: int = 0
    level_ndim: int = 0
    dtype: int = 0
    trains: int = 0


@contextmanager
def encoding_once(model: Any, context: ContextSlice) -> Iterator[None]:
    """Meanwhile a transformers model's `get_image_features` and the like give the features of this slice's tokens."""
    encoding = _Encoding(model, context)
    tokens = {modality: getattr(model.config, f"{modality}_token_id", None) for modality in _MODALITIES}
    with ExitStack() as patches:
        for (modality, token), module in product(tokens.items(), {model, model.base_model}):
            if token is not None and hasattr(module, name := f"get_{modality}_features"):
                own = vars(module)
                patches.callback(partial(own.update, {name: own[name]}) if name in own else partial(own.pop, name))
                own[name] = partial(encoding.run, token, getattr(module, name))
        yield
    kinds, ids = context.fields.get("mm_token_type_ids"), on_host(context.fields["input_ids"])
    for kind, (modality, token) in enumerate(tokens.items(), 1):
        placed = ids[:0] if kinds is None else ids[on_host(kinds) == kind]
        if token not in encoding.delivered and len(placed) and token in (None, int(placed[0])):
            raise ConfigError(
                f"{type(model).__name__} does not use get_{modality}_features and {modality}_token_id, so its "
                f"{modality} features cannot be divided among context ranks. Unset parallel.cp."
            )


class _Encoding:
    def __init__(self, model: Any, context: ContextSlice) -> None:
        self._model, self._context, self._is_running = model, context, False
        self.delivered: set[int] = set()

    def run(self, token: int, encoder: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_running:  # one such method may call another
            return encoder(*args, **kwargs)
        group, call = self._context.group, inspect.signature(encoder).bind(*args, **kwargs)
        media = {name: value for name, value in call.arguments.items() if torch.is_tensor(value)}
        own, is_idle = _share_of(media, group.rank, group.size)
        rows, form = None, _Form()
        if not is_idle or _expects_every_rank(self._model):
            shares = {id(media[name]): share for name, share in own.items()}
            args, kwargs = tree_map(lambda value: shares.get(id(value), value), (args, kwargs))
            self._is_running = True
            rows, form = _as_rows(encoder(*args, **kwargs))
            self._is_running = False
            rows, form = (rows[:0], _Form()) if is_idle else (rows, form)
        self.delivered.add(token)
        return _deliver(self._context, token, rows, form, next(iter(media.values())).device)


def _expects_every_rank(model: Any) -> bool:
    """Whether the other ranks would wait for one that leaves out the encoder, to gather weights or reduce gradients."""
    replica = DistributedDataParallel._get_active_ddp_module()
    return gathers_weights(model) or is_fully_sharded(model) or not (replica is None or replica.find_unused_parameters)


def _deliver(context: ContextSlice, token: int, rows: Tensor | None, form: _Form, device: torch.device) -> Any:
    """Send this rank's features to the ranks of their tokens, and return its own as an encoder's output."""
    from transformers.utils import ModelOutput

    group = context.group
    # Only the encoder knows how many tokens an item makes.
    table = np.zeros((group.size, len(form)), np.int64)
    table[group.rank] = form
    forms = [_Form(*each) for each in group.add_up(upload(table, device)).tolist()]
    form, sources = max(forms), np.repeat(np.arange(group.size), [each.tokens for each in forms])
    owners = context.owners[on_host(context.fields["input_ids"]).numpy().ravel() == token]
    if len(owners) != len(sources):
        raise DataError(
            f"A micro-batch has {len(owners)} tokens with the media id {token}, and its media give {len(sources)} "
            "features. Use the model's own processor."
        )
    if rows is None:
        rows = torch.empty(0, form.width * form.levels, dtype=_DTYPES[form.dtype], device=device)
        rows.requires_grad_(bool(form.trains))
    receivers, senders = owners[sources == group.rank], sources[owners == group.rank]
    order = np.argsort(receivers, kind="stable")[np.count_nonzero(receivers < 0) :]  # a dummy's may go nowhere
    sent, received = (np.bincount(each, minlength=group.size).tolist() for each in (receivers[order], senders))
    by_rank = rows.index_select(0, upload(order, rows.device))
    first, *others = group.all_to_all(by_rank, sent, received).split(form.width, 1)
    deeper = [_shaped(each, form.level_ndim) for each in others]
    return ModelOutput(pooler_output=_shaped(first, form.ndim), deepstack_features=deeper)


def _share_of(media: dict[str, Tensor], rank: int, ranks: int) -> tuple[dict[str, Tensor], bool]:
    """This rank's consecutive items, of about an even share of the patches. If it has none: the smallest, and True."""
    grid = next((value for name, value in media.items() if name.endswith("grid_thw")), None)
    sizes = np.ones(len(next(iter(media.values()))), np.int64) if grid is None else on_host(grid).numpy().prod(1)
    edges = np.append(0, np.cumsum(sizes))
    if any(len(value) not in (len(sizes), edges[-1]) for value in media.values()):
        return media, rank > 0  # it is unknown where one item ends
    first, stop = np.searchsorted((edges[:-1] + edges[1:]) * ranks // (2 * edges[-1]), [rank, rank + 1])
    if is_idle := first == stop:
        first, stop = sizes.argmin(), sizes.argmin() + 1
    by_length = {edges[-1]: slice(edges[first], edges[stop]), len(sizes): slice(first, stop)}
    return {name: value[by_length[len(value)]] for name, value in media.items()}, is_idle


def _as_rows(output: Any) -> tuple[Tensor, _Form]:
    """An encoder's features as [tokens, levels · width]."""
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    flat = [torch.cat([part.flatten(0, -2) for part in ([each] if torch.is_tensor(each) else each)]) for each in levels]
    rows = torch.cat(flat, 1)
    ndim, level_ndim = (getattr(each, "ndim", 0) for each in (levels[0], levels[-1]))
    return rows, _Form(
        len(rows), flat[0].shape[1], len(levels), ndim, level_ndim, _DTYPES.index(rows.dtype), rows.requires_grad
    )


def _shaped(rows: Tensor, ndim: int) -> Tensor | list[Tensor]:
    """Features in the form that the encoder gave. In a list they are one item, and in a tensor one item each."""
    return rows.reshape(len(rows), *[1] * (ndim - 2), rows.shape[1]) if ndim else [rows]
