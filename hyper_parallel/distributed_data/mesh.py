"""A DeviceMesh, or a slice of one, as a grid of ranks: [replica, context slice, copy]."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch.distributed as dist

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.logger import logger

_WORDS = {
    "dp": {"dp", "ddp", "fsdp", "data", "batch", "replicate", "shard"},
    "cp": {"cp", "context"},
    "sp": {"sp", "sequence", "ulysses"},
    "tp": {"tp", "tensor"},
    "pp": {"pp", "pipeline"},
    "model": {"model"},
}
# Names of a dimension that holds every replica. Any other may be a part of HSDP's two.
_ALL_REPLICAS = {"dp", "ddp", "data", "batch"}
# Dimensions that hold the context ranks too, innermost.
_WITH_CONTEXT = ("fsdp", "dp_cp", "dp_shard_cp", "loss", "loss_mesh")
_TORCHTITAN = ("pp", "batch", "cp", "tp")


def mesh_grid(mesh: Any, sizes: Mapping[str, int]) -> np.ndarray:
    """`sizes` are the config's tp, cp and pp, where 1 says nothing."""
    if dist.get_rank() not in (own := mesh.mesh.numpy(force=True)):
        raise ConfigError(f"Rank {dist.get_rank()} is not in the mesh that was passed.")
    given = list(mesh.mesh_dim_names or (["dp"] if mesh.ndim == 1 else [""] * mesh.ndim))
    grid, names = _whole_mesh(mesh) or (own, given)
    outside = mesh._get_root_mesh().size() // grid.size
    grid, names = _unfold(grid, names, sizes)
    spanned = _spanned(grid, own)
    has_all_replicas = bool(_ALL_REPLICAS.intersection(given))
    kinds = [_kind(name) for name in names]
    for name, kind, size, is_spanned in zip(names, kinds, grid.shape, spanned, strict=True):
        if kind is None and size > 1 and (is_spanned or not has_all_replicas):
            raise ConfigError(
                f"It is unclear whether the mesh dimension {name!r} divides the data. Name each dimension dp (or "
                "dp_replicate, dp_shard, fsdp), cp, tp or pp, or pass dp_rank and dp_size instead."
            )
    found = {
        kind: math.prod(size for size, each in zip(grid.shape, kinds, strict=True) if each == kind) for kind in _WORDS
    }
    _check_sizes(given, found, sizes, outside, has_all_replicas)

    # A trainer that slices rows itself wants them whole, so ranks take slices only where the caller says so.
    sliced = {"cp"} if sizes["cp"] > 1 or "cp" in map(_kind, given) else set()
    if sizes["cp"] > found["cp"]:
        sliced.add("sp")
    if (whole := math.prod(found[kind] for kind in {"cp", "sp"} - sliced)) > 1:
        logger.info("Each of %d context ranks gets whole rows. Set parallel.cp to have them sliced.", whole)
    roles = [0 if kind == "dp" else 1 if kind in sliced else 2 for kind in kinds]
    # Copies outside the slice that was passed may build no loader, so they are no peers.
    place = np.argwhere(grid == dist.get_rank())[0]
    kept = zip(place, roles, spanned, strict=True)
    grid = grid[tuple(slice(None) if role < 2 or is_spanned else slice(at, at + 1) for at, role, is_spanned in kept)]
    shape = [math.prod(size for size, each in zip(grid.shape, roles, strict=True) if each == role) for role in range(3)]
    return grid.transpose(np.argsort(roles, kind="stable")).reshape(shape)


def _kind(name: str) -> str | None:
    kinds = [kind for kind, words in _WORDS.items() if words.intersection(name.lower().split("_"))]
    if kinds and set(kinds) <= {"tp", "pp", "sp", "model"}:
        return kinds[0] if len(kinds) == 1 else "model"
    return kinds[0] if len(kinds) == 1 else None


def _spanned(grid: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Along which of the grid's dimensions the ranks lie."""
    return np.ptp(np.argwhere(np.isin(grid, ranks)), axis=0) > 0


def _whole_mesh(mesh: Any) -> tuple[np.ndarray, list[str]] | None:
    """What the mesh was cut from, where that tells more."""
    root, given = mesh._get_root_mesh(), set(mesh.mesh_dim_names or ())
    grid, names = root.mesh.numpy(force=True), list(root.mesh_dim_names or ())
    if root.ndim == 1:
        return _torchtitan_mesh(root, grid)
    if root is mesh or not given <= {*names, *root._flatten_mapping}:
        return None
    spanned = _spanned(grid, mesh.mesh.numpy(force=True))
    unclear = any(is_spanned and _kind(name) is None for name, is_spanned in zip(names, spanned, strict=True))
    return None if unclear and given <= _ALL_REPLICAS else (grid, names)


def _torchtitan_mesh(root: Any, ranks: np.ndarray) -> tuple[np.ndarray, list[str]] | None:
    """Its meshes are views of one flat mesh, where only the process groups remember the view for data."""
    groups = {group.group_desc.removeprefix("mesh_"): group for group in root._pg_registry.values()}
    # A dimension that spans all ranks has no group of its own.
    shape = [groups[name].size() if name in groups else ranks.size for name in _TORCHTITAN]
    if math.prod(shape) != ranks.size or len(groups.keys() & set(_TORCHTITAN)) < 3:
        return None
    grid = ranks.reshape(shape)
    for axis, name in enumerate(_TORCHTITAN):
        if (
            name in groups
            and np.delete(_spanned(grid, np.array(dist.get_process_group_ranks(groups[name]))), axis).any()
        ):
            return None
    return grid, list(_TORCHTITAN)


def _unfold(grid: np.ndarray, names: list[str], sizes: Mapping[str, int]) -> tuple[np.ndarray, list[str]]:
    """Part the dimensions that hold several kinds of rank, by the config's sizes and in torchtitan's order."""
    if "efsdp" in names:
        first = names.index("efsdp")
        stop = next((at for at in range(first + 1, len(names)) if names[at] not in ("ep", "etp")), len(names))
        inner = [kind for kind in ("cp", "tp") if kind not in map(_kind, names)]
    elif "cp" not in map(_kind, names) and (folded := [name for name in names if name in _WITH_CONTEXT]):
        first, inner = names.index(folded[-1]), ["cp"]
        stop = first + 1
        if sizes["cp"] == 1 and names[first] != "fsdp" and grid.shape[first] > 1:
            raise ConfigError(
                f"The mesh dimension {names[first]!r} holds data and context ranks. Set parallel.cp to the number of "
                "context ranks, or pass the mesh with both dimensions."
            )
    else:
        return grid, names
    size, parts = math.prod(grid.shape[first:stop]), [sizes[kind] for kind in inner]
    if size % math.prod(parts):
        wanted = " x ".join(f"parallel.{kind}={sizes[kind]}" for kind in inner)
        raise ConfigError(f"{wanted} must divide the {size} ranks of the mesh's {' x '.join(names[first:stop])}.")
    shape = (*grid.shape[:first], -1, *parts, *grid.shape[stop:])
    return grid.reshape(shape), [*names[:first], "dp_shard", *inner, *names[stop:]]


def _check_sizes(
    given: list[str], found: Mapping[str, int], sizes: Mapping[str, int], outside: int, has_all_replicas: bool
) -> None:
    """`outside` is how many times more ranks the mesh was cut from, along dimensions that are unknown."""
    if sizes["cp"] not in (1, found["cp"], found["cp"] * found["sp"]):
        raise ConfigError(
            f"parallel.cp={sizes['cp']}, but the mesh {tuple(given)} has {found['cp'] * found['sp']} context ranks. "
            "Pass a mesh with a dimension cp of that size, or leave parallel.cp out."
        )
    unseen = 1
    for kind in ("tp", "pp"):
        if found[kind] == 1 and (outside * found["model"]) % (unseen * sizes[kind]) == 0:
            unseen *= sizes[kind]
        elif sizes[kind] not in (1, found[kind]):
            raise ConfigError(
                f"parallel.{kind}={sizes[kind]}, but the mesh {tuple(given)} has {found[kind]} such ranks. "
                f"Pass a mesh with a dimension {kind} of that size, or leave parallel.{kind} out."
            )
    if unseen % outside and not has_all_replicas:
        raise ConfigError(
            f"The mesh {tuple(given)} is one of {outside} slices of a larger one, and each would get the same rows. "
            "Pass a mesh with every data dimension, or set parallel.tp and parallel.pp if the slices are of those."
        )
