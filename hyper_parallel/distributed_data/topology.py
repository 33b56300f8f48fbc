"""Finds a process's data-parallel and context-parallel ranks, from a DeviceMesh or from torch.distributed."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch.distributed as dist

from hyper_parallel.data.errors import ConfigError, check_integer
from hyper_parallel.data.logger import logger
from hyper_parallel.distributed_data.slurm import step_task

# For each default process group, the groups that were made in it, by their ranks.
_CONTEXT_GROUPS: WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Topology:
    """A process's place in the job.

    `peers` are the global ranks that read together, and `peer_replicas` their data-parallel ranks. With no peers, the
    loader works alone and needs no process group. `context_ranks` are those that hold the slices of its rows.
    """

    dp_rank: int = 0
    dp_size: int = 1
    cp_rank: int = 0
    cp_size: int = 1
    peers: tuple[int, ...] = ()
    peer_replicas: tuple[int, ...] = ()
    context_ranks: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for kind, rank, size in (("dp", self.dp_rank, self.dp_size), ("cp", self.cp_rank, self.cp_size)):
            check_integer(f"{kind}_size", size)
            check_integer(f"{kind}_rank", rank, least=0)
            if rank >= size:
                raise ConfigError(f"{kind}_rank={rank} must be below {kind}_size={size}.")

    def cp_group(self) -> Any:
        """The process group of the context ranks, or None if there is one. They make it together, at the first call."""
        if self.cp_size == 1:
            return None
        if not self.context_ranks or self.context_ranks != tuple(sorted(self.context_ranks)):
            raise ConfigError(
                "The loader knows the context ranks only from torch.distributed or a mesh, in ascending order. "
                "Give hp.prepare_model your own process group, whose ranks are in the order of cp_rank."
            )
        # Never the default group, in which a data-parallel wrapper reduces gradients in an order of its own.
        groups = _CONTEXT_GROUPS.setdefault(dist.group.WORLD, {})
        if self.context_ranks not in groups:
            groups[self.context_ranks] = dist.new_group(list(self.context_ranks), use_local_synchronization=True)
        return groups[self.context_ranks]


def find_topology(
    *,
    mesh: Any = None,
    dp_rank: int | None = None,
    dp_size: int | None = None,
    cp_rank: int | None = None,
    tp: int = 1,
    cp: int = 1,
    pp: int = 1,
) -> Topology:
    """Use the mesh or the ranks that are given. With neither, lay out torch.distributed's ranks as [pp, dp, cp, tp]."""
    for name, size in (("tp", tp), ("cp", cp), ("pp", pp)):
        check_integer(f"parallel.{name}", size)
    given = (dp_rank, dp_size, cp_rank) != (None, None, None)
    if mesh is not None:
        if given:
            raise ConfigError("Pass either mesh, or dp_rank, dp_size and cp_rank, but not both.")
        return _from_grid(mesh_grid(mesh, {"tp": tp, "cp": cp, "pp": pp}))
    if given:
        if (dp_rank is None) != (dp_size is None) or (dp_rank is None and _world_size() > 1):
            raise ConfigError("Pass both dp_rank and dp_size, or leave every rank to torch.distributed.")
        if cp > 1 and cp_rank is None:
            raise ConfigError(
                f"parallel.cp={cp} needs cp_rank beside dp_rank, or every rank would get the first slice. Pass it, or "
                "leave parallel.cp out if your trainer slices the rows."
            )
        return Topology(dp_rank or 0, 1 if dp_size is None else dp_size, cp_rank or 0, cp)
    world = _world_size()
    if world > 1 and not dist.is_initialized():
        if "WORLD_SIZE" not in os.environ:
            raise ConfigError(
                f"srun started {world} tasks but torch.distributed is not initialised, so all would get the same rows. "
                "Call hyper_parallel.trainer.launch.ranks.join_process_group() before building the loader, or pass "
                "dp_rank and dp_size."
            )
        raise ConfigError(
            f"WORLD_SIZE is {world} but torch.distributed is not initialised, so every rank would get the same rows. "
            "Call init_process_group before building the loader, or pass dp_rank and dp_size."
        )
    if world % (tp * cp * pp):
        raise ConfigError(
            f"parallel.tp={tp} x parallel.cp={cp} x parallel.pp={pp} must divide the {world} ranks. "
            "Lower them, start more ranks with launcher.nproc, or pass dp_rank and dp_size for one rank's view."
        )
    if world == 1:
        return Topology()
    return _from_grid(np.arange(world).reshape(pp, -1, cp, tp).transpose(1, 2, 0, 3).reshape(-1, cp, pp * tp))


def _world_size() -> int:
    initialised = dist.is_available() and dist.is_initialized()
    return dist.get_world_size() if initialised else int(os.environ.get("WORLD_SIZE") or step_task().total)


def _from_grid(grid: np.ndarray) -> Topology:
    """This process's topology in a grid of global ranks, [replica, context slice, copy]."""
    dp_rank, cp_rank, copy = np.argwhere(grid == dist.get_rank())[0].tolist()
    replicas = np.repeat(np.arange(len(grid)), grid[0].size)
    peers = tuple(grid.ravel().tolist()) if grid.size > 1 else ()
    context_ranks = tuple(grid[dp_rank, :, copy].tolist()) if grid.shape[1] > 1 else ()
    return Topology(dp_rank, grid.shape[0], cp_rank, grid.shape[1], peers, tuple(replicas.tolist()), context_ranks)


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
    """Arrange the ranks of a DeviceMesh, or of a slice of one, as [replica, context slice, copy].

    `sizes` are the config's tp, cp and pp, where 1 means that the mesh decides.
    """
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
    """The kind of parallelism that a mesh dimension's name stands for, or None if that is unclear."""
    kinds = [kind for kind, words in _WORDS.items() if words.intersection(name.lower().split("_"))]
    if kinds and set(kinds) <= {"tp", "pp", "sp", "model"}:
        return kinds[0] if len(kinds) == 1 else "model"
    return kinds[0] if len(kinds) == 1 else None


def _spanned(grid: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """For each dimension of the grid, whether `ranks` differ along it."""
    return np.ptp(np.argwhere(np.isin(grid, ranks)), axis=0) > 0


def _whole_mesh(mesh: Any) -> tuple[np.ndarray, list[str]] | None:
    """The ranks and dimension names of the mesh that this one was sliced from, or None if they add nothing."""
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
    """Recover torchtitan's [pp, batch, cp, tp] layout, which only the process groups of its flat root mesh record."""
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
    """Split each dimension that holds several kinds of rank, by the config's sizes and in torchtitan's order."""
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
    """Refuse a mesh that contradicts the config. Its root mesh has `outside` times as many ranks as are known."""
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
