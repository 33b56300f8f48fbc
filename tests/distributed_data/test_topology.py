"""Meshes as trainers make them, on torch's fake process group."""

import math
from contextlib import contextmanager

import numpy as np
import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.distributed_data.topology import find_topology


@contextmanager
def as_rank(rank, size):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def place(mesh, **sizes):
    found = find_topology(mesh=mesh, **sizes)
    return found.dp_rank, found.dp_size, found.cp_rank, found.cp_size


@pytest.mark.parametrize("rank", [0, 5, 22, 43, 63])
def test_every_way_to_name_a_layout_of_64_ranks_gives_the_same_place(rank):
    _, replica, context, _ = np.unravel_index(rank, (2, 8, 2, 2))
    sliced, whole = (replica, 8, context, 2), (replica, 8, 0, 1)
    with as_rank(rank, 64):
        assert place(None, tp=2, cp=2, pp=2) == sliced
        full = mesh_of(pp=2, dp_replicate=2, dp_shard=4, cp=2, tp=2)
        assert place(full) == place(full, tp=2, cp=2, pp=2) == place(full["dp_shard", "cp"]) == sliced
        flattened = [full[names]._flatten() for names in [("dp_shard", "cp"), ("dp_replicate", "dp_shard")]]
        for part in (full["dp_shard"], full["dp_replicate"], full["tp"], *flattened):
            assert (place(part), place(part, cp=2)) == (whole, sliced)
        folded = mesh_of(pp=2, dp_replicate=2, fsdp=8, tp=2)
        assert place(folded, cp=2) == place(folded["fsdp"], cp=2) == sliced
        assert place(mesh_of(pp=2, dp_replicate=2, efsdp=4, ep=4), cp=2, tp=2) == sliced
        ulysses = mesh_of(pp=2, dp=8, sp=2, tp=2)
        assert (place(ulysses), place(ulysses, cp=2)) == (whole, sliced)


def test_the_peers_of_a_slice_are_every_replica_and_no_other_stage():
    with as_rank(5, 8):
        found = find_topology(mesh=mesh_of(pp=2, dp_replicate=2, dp_shard=2)["dp_shard"])
        assert (found.peers, found.peer_replicas) == ((4, 5, 6, 7), (0, 1, 2, 3))
        assert place(DeviceMesh("cpu", [7, 5])) == (1, 2, 0, 1)
        assert place(mesh_of(dp=4, mine=2)["dp"]) == (2, 4, 0, 1)
        assert place(mesh_of(rows=4, columns=2)._flatten("dp")) == (5, 8, 0, 1)
        assert place(mesh_of(dp=2, model=4), tp=2, pp=2) == (1, 2, 0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["partial_dtensor", "spmd_types"])
@pytest.mark.parametrize("degrees", [(1, 4, 2, 1, 1), (2, 4, 2, 2, 2), (2, 4, 1, 1, 1), (1, 1, 4, 1, 1)])
def test_each_of_torchtitans_meshes_gives_its_own_batch_and_context_ranks(monkeypatch, backend, degrees):
    pytest.importorskip("torchtitan", reason="`make test-oldest` does not install torchtitan")
    from torchtitan.distributed import parallel_dims

    monkeypatch.setattr(parallel_dims, "device_type", "cpu")
    size, cp = math.prod(degrees), degrees[2]
    for rank in (1, size - 2):
        with as_rank(rank, size):
            dims = parallel_dims.ParallelDims(*degrees, ep=2, world_size=size, spmd_backend=backend)
            world, meshes = dims.build_mesh(), dims._single_axis_meshes
            replica = meshes["batch"].get_local_rank(), meshes["batch"].size()
            for mesh in (world, *meshes.values(), *dims._global_meshes.values()):
                assert place(mesh, cp=cp) == (*replica, meshes["cp"].get_local_rank(), cp), mesh
                assert place(mesh)[:2] == replica
            assert place(meshes["batch"])[2:] == (0, 1)


@pytest.mark.parametrize(
    ("mesh", "sizes", "message"),
    [
        (lambda: mesh_of(dp=2, cp=4), {"cp": 2}, "parallel.cp=2, but the mesh .* has 4"),
        (lambda: mesh_of(dp=8), {"cp": 2}, "parallel.cp=2, but the mesh .* has 1"),
        (lambda: mesh_of(dp=8), {"tp": 2}, "parallel.tp=2, but"),
        (lambda: mesh_of(dp=2, pp=4)["dp"], {"pp": 2}, "parallel.pp=2, but"),
        (lambda: mesh_of(fsdp=8), {"cp": 3}, "parallel.cp=3 must divide the 8 ranks"),
        (lambda: mesh_of(dp_cp=8), {}, "Set parallel.cp"),
        (lambda: mesh_of(dp=4, ep=2), {}, "unclear whether the mesh dimension 'ep'"),
        (lambda: mesh_of(nodes=2, dp_shard=4)["dp_shard"], {}, "unclear whether the mesh dimension 'nodes'"),
        (lambda: mesh_of(all=8)._unflatten(0, (2, 4), ("dp_replicate", "dp_shard"))["dp_shard"], {}, "one of 2 slices"),
        (lambda: DeviceMesh("cpu", [0, 1]), {}, "Rank 3 is not in the mesh"),
    ],
)
def test_a_mesh_that_is_unclear_or_disagrees_with_the_config_is_refused(mesh, sizes, message):
    with as_rank(3, 8), pytest.raises(ConfigError, match=message):
        place(mesh(), **sizes)


def test_context_parallelism_with_given_ranks_needs_the_context_rank():
    with pytest.raises(ConfigError, match="needs cp_rank"):
        find_topology(dp_rank=1, dp_size=2, cp=2)
    assert find_topology(dp_rank=1, dp_size=2, cp_rank=1, cp=2).cp_rank == 1
