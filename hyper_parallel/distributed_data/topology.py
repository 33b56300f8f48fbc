"""Which replica, and which context slice, a process trains."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.distributed as dist

from hyper_parallel.data.errors import ConfigError, check_integer

_DATA_DIMS = ("dp", "ddp", "fsdp", "data", "batch", "replicate", "shard")
_CONTEXT_DIMS = ("cp", "context")
_MODEL_DIMS = ("tp", "pp", "tensor", "pipeline", "model")


@dataclass(frozen=True)
class Topology:
    """`peers` are the global ranks that read together, and `peer_replicas` their data-parallel ranks.

    With no peers this is one rank's view, which needs no process group.
    """

    dp_rank: int = 0
    dp_size: int = 1
    cp_rank: int = 0
    cp_size: int = 1
    peers: tuple[int, ...] = ()
    peer_replicas: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for kind, rank, size in (("dp", self.dp_rank, self.dp_size), ("cp", self.cp_rank, self.cp_size)):
            check_integer(f"{kind}_size", size)
            check_integer(f"{kind}_rank", rank, least=0)
            if rank >= size:
                raise ConfigError(f"{kind}_rank={rank} must be below {kind}_size={size}.")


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
    """From a DeviceMesh; or as given; or from torch.distributed, with ranks laid out as [pp, dp, cp, tp]."""
    for name, size in (("tp", tp), ("cp", cp), ("pp", pp)):
        check_integer(f"parallel.{name}", size)
    given = (dp_rank, dp_size, cp_rank) != (None, None, None)
    if mesh is not None:
        if given:
            raise ConfigError("Pass either mesh, or dp_rank, dp_size and cp_rank, but not both.")
        return _from_grid(mesh.mesh.numpy(force=True), _mesh_kinds(mesh))
    if given:
        if (dp_rank is None) != (dp_size is None) or (dp_rank is None and _world_size() > 1):
            raise ConfigError("Pass both dp_rank and dp_size, or leave every rank to torch.distributed.")
        return Topology(dp_rank or 0, 1 if dp_size is None else dp_size, cp_rank or 0, cp)
    world = _world_size()
    if world > 1 and not dist.is_initialized():
        raise ConfigError(
            f"WORLD_SIZE is {world} but torch.distributed is not initialised, so every rank would get the same rows. "
            "Call init_process_group before building the loader, or pass dp_rank and dp_size."
        )
    if world % (tp * cp * pp):
        raise ConfigError(
            f"parallel.tp={tp} x parallel.cp={cp} x parallel.pp={pp} must divide the {world} ranks. "
            "Start more with launcher.nproc, or pass dp_rank and dp_size for one rank's view."
        )
    if world == 1:
        return Topology()
    return _from_grid(np.arange(world).reshape(pp, -1, cp, tp), ["model", "data", "context", "model"])


def _world_size() -> int:
    initialised = dist.is_available() and dist.is_initialized()
    return dist.get_world_size() if initialised else int(os.environ.get("WORLD_SIZE", "1"))


def _mesh_kinds(mesh: Any) -> list[str]:
    if mesh.mesh_dim_names is None and mesh.ndim == 1:
        return ["data"]
    kinds = []
    for name, size in zip(mesh.mesh_dim_names or [""] * mesh.ndim, mesh.shape, strict=True):
        words = set(name.lower().split("_"))
        found = [
            kind
            for kind, known in (("data", _DATA_DIMS), ("context", _CONTEXT_DIMS), ("model", _MODEL_DIMS))
            if words.intersection(known)
        ]
        if len(found) != 1 and size > 1:
            raise ConfigError(
                f"It is unclear whether the mesh dimension {name!r} divides the data. Name each dimension dp (or "
                "dp_replicate, dp_shard, fsdp), cp, tp or pp, or pass dp_rank and dp_size instead."
            )
        kinds.append(found[0] if found else "model")
    return kinds


def _from_grid(grid: np.ndarray, kinds: list[str]) -> Topology:
    axes = {kind: [axis for axis, each in enumerate(kinds) if each == kind] for kind in ("data", "context", "model")}
    shape = [int(np.prod([grid.shape[axis] for axis in group])) for group in axes.values()]
    grid = grid.transpose([axis for group in axes.values() for axis in group]).reshape(shape)
    places = np.argwhere(grid == dist.get_rank())
    if not len(places):
        raise ConfigError(f"Rank {dist.get_rank()} is not in the mesh that was passed.")
    replicas = np.repeat(np.arange(shape[0]), shape[1] * shape[2])
    peers = tuple(grid.ravel().tolist()) if grid.size > 1 else ()
    return Topology(int(places[0, 0]), shape[0], int(places[0, 1]), shape[1], peers, tuple(replicas.tolist()))
