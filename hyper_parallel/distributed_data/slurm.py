"""Reads this process's place in a Slurm job from its environment variables."""

import os
import re
import zlib
from typing import NamedTuple

from hyper_parallel.data.errors import ConfigError

# The batch script and salloc's shell are steps too, with numbers from here up.
_SPECIAL_STEPS = 0xFFFFFFF0
# Below the ports that Linux gives to outgoing connections.
_PORTS = range(20000, 32000)


class TaskIndex(NamedTuple):
    number: int = 0
    total: int = 1


def step_task() -> TaskIndex:
    """This process's index among the tasks of one `srun`. A batch script is one task, whatever SLURM_NTASKS says."""
    step = _number("SLURM_STEP_ID", "SLURM_STEPID")
    # `srun --pty` gives a shell, and what is typed there runs once.
    if step is None or not 0 <= step < _SPECIAL_STEPS or "SLURM_PTY_PORT" in os.environ:
        return TaskIndex()
    return TaskIndex(_number("SLURM_PROCID") or 0, _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1)


def array_task() -> TaskIndex:
    """This job's index in its job array."""
    count, number = _number("SLURM_ARRAY_TASK_COUNT") or 1, _number("SLURM_ARRAY_TASK_ID")
    if count == 1 or number is None:
        return TaskIndex()
    first, stride = _number("SLURM_ARRAY_TASK_MIN") or 0, _number("SLURM_ARRAY_TASK_STEP") or 1
    numbers = range(first, first + count * stride, stride)
    if number not in numbers or _number("SLURM_ARRAY_TASK_MAX") not in (None, numbers[-1]):
        raise ConfigError(
            f"The {count} jobs of this array are not evenly numbered, so they cannot divide the work. "
            f"Submit --array=0-{count - 1}: what is finished is not done again."
        )
    return TaskIndex(numbers.index(number), count)


def torchrun_variables() -> dict[str, str]:
    """The variables that torchrun would set for this task. Empty under torchrun, and where `srun` started one task."""
    rank, size = step_task()
    if size == 1 or {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return {}
    variables = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": _number("SLURM_LOCALID") or 0}
    # As in 4(x2),3
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    if (node := _number("SLURM_NODEID") or 0) < len(by_node):
        variables["LOCAL_WORLD_SIZE"] = by_node[node]
    # Jobs that share a node must not meet each other.
    step = f"{os.environ.get('SLURM_JOB_ID')}.{_number('SLURM_STEP_ID', 'SLURM_STEPID')}"
    meeting = {"MASTER_PORT": str(_PORTS[zlib.crc32(step.encode()) % len(_PORTS)])}
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        meeting["MASTER_ADDR"] = "127.0.0.1" if _number("SLURM_STEP_NUM_NODES") == 1 else _first_host(nodes)
    return {name: str(value) for name, value in variables.items()} | {
        name: os.environ.get(name, value) for name, value in meeting.items()
    }


def has_own_gpus() -> bool:
    """Whether `srun` shows this task GPUs that no other task has, so that its first is numbered 0."""
    bindings = " ".join(os.environ.get(name, "") for name in ("SLURM_GPU_BIND", "SLURM_TRES_BIND"))
    is_bound = re.search(r"\b(single:1\b|per_task:)", bindings) is not None
    return is_bound or "SLURM_GPUS_PER_TASK" in os.environ or _number("SLURM_NTASKS_PER_GPU") == 1


def _first_host(nodes: str) -> str:
    """The first name in a Slurm node list: gpu07 for gpu[07-09,12],big3."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]


def _number(*names: str) -> int | None:
    for name in names:
        if text := os.environ.get(name):
            try:
                return int(text)
            except ValueError:
                raise ConfigError(f"{name}={text} is not a number. Leave Slurm's variables as it sets them.") from None
    return None
