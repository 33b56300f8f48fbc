"""Tensors in one safetensors file a rank, which load on any number of ranks.

Each file has its rank's rows of a sharded tensor. Rank 0's also has the tensors that are not sharded. So one file of
whole tensors is such a set too. torch.distributed.checkpoint is not used, because its index is a pickle.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor

from hyper_parallel.data.atomic import sync


def save_shard(tensors: Mapping[str, torch.Tensor], path: Path, rank: int) -> None:
    own = {
        names[0]: (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().contiguous()
        for tensor, names in _names_of(tensors).items()
        if isinstance(tensor, DTensor) or rank == 0
    }
    save_file(own, path)
    sync(path)


@torch.no_grad()
def load_shards(model: torch.nn.Module, paths: Sequence[Path]) -> None:
    """`paths` are in the order of their ranks. Raises RuntimeError, as `load_state_dict` does, for another model's."""
    wanted = model.state_dict(keep_vars=True)
    with _open(paths) as stored:
        if unexpected := stored.keys() - wanted.keys():
            raise RuntimeError(f"this one has no {min(unexpected)}.")
        for tensor, names in _names_of(wanted).items():
            parts = next((stored[name] for name in names if name in stored), None)
            if parts is None or _shape(parts) != tensor.shape:
                raise RuntimeError(f"they have no {names[0]} of shape {tuple(tensor.shape)}.")
            tensor.copy_(_read(parts, tensor))


def read_moments(model: torch.nn.Module, paths: Sequence[Path]) -> dict[str, torch.Tensor]:
    """By PARAMETER/PART, each sharded as its parameter is."""
    parameters = dict(model.named_parameters())
    with _open(paths) as stored:
        return {key: _read(parts, parameters.get(key.rpartition("/")[0])) for key, parts in stored.items()}


def _names_of(tensors: Mapping[str, torch.Tensor]) -> dict[torch.Tensor, list[str]]:
    """A tied tensor has several."""
    names: dict[torch.Tensor, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(tensor, []).append(name)
    return names


@contextmanager
def _open(paths: Sequence[Path]) -> Iterator[dict[str, list[Any]]]:
    """Each tensor's parts, unread."""
    stored: dict[str, list[Any]] = {}
    with ExitStack() as files:
        for path in paths:
            file = files.enter_context(safe_open(path, "pt"))
            for name in file.offset_keys():
                stored.setdefault(name, []).append(file.get_slice(name))
        yield stored


def _shape(parts: list[Any]) -> tuple[int, ...]:
    shapes = [part.get_shape() for part in parts]
    return (sum(shape[0] for shape in shapes), *shapes[0][1:]) if shapes[0] else ()


def _read(parts: list[Any], like: torch.Tensor | None) -> torch.Tensor:
    """Sharded as `like` is, if it has that shape. Only this rank's rows are then read."""
    if not isinstance(like, DTensor) or _shape(parts) != like.shape:
        filled = [part[...] for part in parts if part.get_shape()[:1] != [0]] or [parts[0][...]]
        return torch.cat(filled) if len(filled) > 1 else filled[0]
    found: Any = torch.empty_like(like, requires_grad=False)
    local, mesh = found.to_local(), like.device_mesh
    first = -(-len(like) // mesh.size()) * mesh.get_local_rank()  # as torch.chunk cuts
    for part in parts:
        start, stop = max(first, 0), min(first + len(local), part.get_shape()[0])
        if start < stop:
            local[start - first : stop - first] = part[start:stop]
        first -= part.get_shape()[0]
    return found
