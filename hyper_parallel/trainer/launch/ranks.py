"""Connects the ranks that torchrun or Slurm started, and provides small collectives between them."""

import functools
import os
import time
import uuid
from typing import TYPE_CHECKING, Any, NamedTuple

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.distributed_data.slurm import has_own_gpus, step_task, torchrun_variables

# torch is imported inside functions, as `--help` and tasks in one process need none of it.
if TYPE_CHECKING:
    import torch
    from torch.distributed import Store


class Stores(NamedTuple):
    """Key-value stores that all ranks reach. `launch` outlives a restart by torchrun, and `attempt` starts empty."""

    launch: "Store"
    attempt: "Store"


def launched_ranks() -> int | None:
    """The number of ranks that a launcher started, or None. Under `srun` this also sets torchrun's variables."""
    os.environ.update(torchrun_variables())
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


@functools.cache
def connect() -> Stores | None:
    """Connect to the other ranks, once per process. None if the environment has no rendezvous address."""
    if launched_ranks() is None or "MASTER_ADDR" not in os.environ:
        return None
    import torch.distributed as dist

    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore("hyper_parallel", store)
    return Stores(store, dist.PrefixStore(_name_attempt(store, rank, size), store))


def _name_attempt(store: "Store", rank: int, size: int) -> str:
    """Agree on a name that these ranks share and that no earlier attempt used.

    torchrun keeps its store over a restart, with the dead ranks' addresses in it, and counts restarts by node.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"hello/{rank}", token)
        name = store.get(f"reply/{token}").decode()
        store.set(f"{name}/joined/{rank}", "")
        return name
    waiting = list(range(1, size))
    while waiting := [peer for peer in waiting if not store.check([f"{token}/joined/{peer}"])]:
        for peer in waiting:
            store.set(f"reply/{store.get(f'hello/{peer}').decode()}", token)
        time.sleep(0.01)
    return token


def share_text(key: str, text: str) -> str:
    """Return the `text` that rank 0 passed for `key` in this launch's first attempt. It uses no collective."""
    stores = connect()
    if stores is None:
        return text
    if os.environ["RANK"] == "0":
        stores.launch.compare_set(key, "", text)
    text = stores.launch.get(key).decode()
    # With no agent to hold the store it ends with rank 0, which therefore stays until all have read.
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        stores.attempt.set(f"{key}/read/{os.environ['RANK']}", "")
        if os.environ["RANK"] == "0":
            stores.attempt.wait([f"{key}/read/{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))])
    return text


def join_process_group() -> "torch.device":
    """Make the process group if there are other ranks and none exists, and return this rank's device.

    It is never destroyed, because making it again for each job of a sweep fails now and then.
    """
    import torch
    import torch.distributed as dist

    device, size = torch.device("cpu"), launched_ranks() or 1
    if torch.cuda.is_available():
        # Under `srun torchrun` a task has several ranks, which share its GPUs out.
        has_own = step_task().total == size and has_own_gpus()
        device = torch.device("cuda", 0 if has_own else int(os.environ.get("LOCAL_RANK", "0")))
        if device.index >= torch.cuda.device_count():
            raise ConfigError(
                f"This node has more ranks than its {torch.cuda.device_count()} GPUs. Lower launcher.nproc "
                "(or torchrun's --nproc-per-node), or set CUDA_VISIBLE_DEVICES= to train on the CPU."
            )
        torch.cuda.set_device(device)
    if size > 1 and not dist.is_initialized():
        stores = connect()
        if stores is None:
            raise ConfigError(f"WORLD_SIZE is {size}, but MASTER_ADDR is not set. Start the ranks with torchrun.")
        # Gloo beside NCCL carries the loop's counters and objects, which live on the CPU.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=stores.attempt, rank=int(os.environ["RANK"]), world_size=size)
    return device


def world_size() -> int:
    import torch.distributed as dist

    return dist.get_world_size() if dist.is_initialized() else 1


def add_up(*values: float) -> list[float]:
    """Sum each value over all ranks. Without values, it is a barrier."""
    import torch
    import torch.distributed as dist

    sums = torch.tensor([*values, 0], dtype=torch.float64)
    if dist.is_initialized():
        # Another trainer's process group may have NCCL alone.
        sums = sums.to(dist.distributed_c10d._get_object_coll_device())
        dist.all_reduce(sums)
    return sums.tolist()[:-1]


def from_rank_zero(value: Any) -> Any:
    """Return rank 0's value on every rank."""
    import torch.distributed as dist

    values = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(values)
    return values[0]


def training_dp_size(args: Any, ranks: int | None = None) -> int:
    """The data-parallel size that task=train would have on `ranks` processes, by default this command's."""
    ranks = ranks or launched_ranks() or args.launcher.nproc
    replica = args.parallel.tp * args.parallel.cp * args.parallel.pp
    if ranks > 1 and ranks % replica:
        raise ConfigError(
            f"parallel.tp x parallel.cp x parallel.pp = {replica} does not divide {ranks} ranks. Set task.dp_size."
        )
    return max(ranks // replica, 1)
