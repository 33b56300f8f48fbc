"""Which replica, and which context slice, a process trains."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.distributed as dist

from hyper_parallel.data.errors import ConfigError, check_integer
from hyper_parallel.distributed_data.mesh import mesh_grid
from hyper_parallel.distributed_data.slurm import step_task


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
            "Start more with launcher.nproc, or pass dp_rank and dp_size for one rank's view."
        )
    if world == 1:
        return Topology()
    return _from_grid(np.arange(world).reshape(pp, -1, cp, tp).transpose(1, 2, 0, 3).reshape(-1, cp, pp * tp))


def _world_size() -> int:
    initialised = dist.is_available() and dist.is_initialized()
    return dist.get_world_size() if initialised else int(os.environ.get("WORLD_SIZE") or step_task().total)


def _from_grid(grid: np.ndarray) -> Topology:
    """From global ranks as [replica, context slice, copy]."""
    dp_rank, cp_rank, _ = np.argwhere(grid == dist.get_rank())[0].tolist()
    replicas = np.repeat(np.arange(len(grid)), grid[0].size)
    peers = tuple(grid.ravel().tolist()) if grid.size > 1 else ()
    return Topology(dp_rank, grid.shape[0], cp_rank, grid.shape[1], peers, tuple(replicas.tolist()))
