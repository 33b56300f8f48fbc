"""Slurm's variables, as its manual gives them. Scripts stand in for srun and scontrol."""

import json
import os
import socket
import subprocess
import sys
from unittest import mock

import psutil
import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.distributed_data.slurm import torchrun_variables
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.trainer.launch.ranks import join_process_group, launched_ranks
from tests.runs import ROOT, SMALL, read_metrics, train, wait_until
from tests.word_records import numbered_texts, write_records

BATCH_SCRIPT = {"JOB_ID": 77, "PROCID": 0, "LOCALID": 0, "NTASKS": 11}
TASK = BATCH_SCRIPT | {"STEP_ID": 0, "PROCID": 9, "LOCALID": 1, "NODEID": 2, "STEP_TASKS_PER_NODE": "4(x2),3"}
SRUN = """#!/bin/bash
shift 3
for task in $(seq 0 $((SLURM_NTASKS - 1))); do
    SLURM_STEP_ID=0 SLURM_PROCID=$task SLURM_LOCALID=$task SLURM_STEP_NODELIST=localhost SLURM_STEP_NUM_NODES=1 \\
        "$PYTHON" "$PYTHONPATH/train.py" "$@" &
    tasks+=($!)
done
for task in "${tasks[@]}"; do wait "$task" || status=$?; done
exit "${status:-0}"
"""


def slurm(variables, **others):
    return mock.patch.dict(os.environ, {f"SLURM_{name}": str(value) for name, value in variables.items()} | others)


@pytest.mark.parametrize("more", [{}, {"STEP_ID": 4294967290}, {"STEP_ID": 0, "PTY_PORT": 1}])
def test_a_batch_script_or_a_shell_is_one_process(more):
    with slurm(BATCH_SCRIPT | more), hp.build_dataloader(hp.compose_config(SMALL)) as loader:
        assert launched_ranks() is None and loader.dp_size == 1


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[07-08,12],big3", "gpu07"), ("a,b[1-2]", "a"), ("r[1,3]n[4-5]", "r1n4")]
)
def test_a_task_of_a_step_gets_its_rank_and_a_meeting_place(nodes, first):
    with slurm(TASK | {"STEP_NODELIST": nodes}):
        found = torchrun_variables()
    port = found.pop("MASTER_PORT")
    assert found == {"RANK": "9", "WORLD_SIZE": "11", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "3", "MASTER_ADDR": first}
    with slurm(TASK | {"STEP_NODELIST": nodes, "JOB_ID": 78}, MASTER_ADDR="mine"):
        assert torchrun_variables()["MASTER_ADDR"] == "mine" and torchrun_variables()["MASTER_PORT"] != port
    with slurm(TASK, RANK="3", WORLD_SIZE="88"):
        assert launched_ranks() == 88 and os.environ["RANK"] == "3"


def test_tasks_with_no_process_group_do_not_each_take_all_rows():
    with slurm(TASK), pytest.raises(ConfigError, match="srun started 11 tasks"):
        hp.build_dataloader(hp.compose_config(SMALL))


def test_tasks_and_arrays_prepare_the_corpus_of_one_process(tmp_path):
    texts = numbered_texts(200)
    for number in range(4):
        write_records(tmp_path / "raw" / f"{number}.jsonl", texts[number::4])

    def prepare(name, variables, *more):
        overrides = ["task=prepare", "data=text", f"data.path={tmp_path}/raw", f"task.output={tmp_path}/{name}"]
        overrides += ["+data.data_transform._target_=tests.word_records.Words", f"cache_dir={tmp_path}/cache"]
        with slurm(variables):
            cfg = hp.compose_config([*overrides, "task.shard_bytes=2000", "task.workers=1", *more])
            return run_job(cfg, tmp_path / "run")["finished"]

    def files(name):
        return {path.name: path.read_bytes() for path in (tmp_path / name).iterdir() if path.is_file()}

    array = {"ARRAY_TASK_COUNT": 2, "ARRAY_TASK_MIN": 1, "ARRAY_TASK_MAX": 3, "ARRAY_TASK_STEP": 2}
    tasks = [{"STEP_ID": 0, "NTASKS": 2, "PROCID": task} for task in (1, 0)]
    jobs = [array | {"ARRAY_TASK_ID": job} for job in (3, 1)]
    assert prepare("one", BATCH_SCRIPT) and prepare("own", jobs[0], "task.array=false")
    for name, parts in {"tasks": tasks, "jobs": jobs, "both": [job | task for job in jobs for task in tasks]}.items():
        assert [prepare(name, part) for part in parts] == [False] * (len(parts) - 1) + [True]
        assert files(name) == files("one")
    with pytest.raises(ConfigError, match="--array=0-2"):
        prepare("uneven", jobs[0] | {"ARRAY_TASK_COUNT": 3, "ARRAY_TASK_MAX": 9})


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_sbatch_example_saves_on_the_signal_and_resumes_on_fewer_tasks(tmp_path):
    for name, script in {"srun": SRUN, "scontrol": '#!/bin/bash\necho "$@" > asked\n'}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": sys.executable, "PYTHONPATH": str(ROOT)}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "MASTER_PORT": port}
    folder, arguments = tmp_path / "outputs" / "77", [*SMALL, "model=none", "train.max_steps=1000000"]
    with slurm(BATCH_SCRIPT | {"NTASKS": 2}, **environment):
        script = ["bash", ROOT / "examples/slurm.sbatch", *arguments]
        job = psutil.Popen(script, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        wait_until(lambda: len(read_metrics(folder)) > 2, job)
        for task in job.children()[0].children():
            task.terminate()
        printed = job.communicate(timeout=240)[0]
    finally:
        for process in job.children(recursive=True) if job.poll() is None else ():
            process.kill()
    assert (job.returncode, (tmp_path / "asked").read_text()) == (143, "requeue 77\n"), printed
    stopped = json.loads((folder / "summary.json").read_text())
    assert stopped["ranks"] == 2 and list((tmp_path / "outputs").iterdir()) == [folder]

    end = ["model=none", f"train.max_steps={stopped['step'] + 3}"]
    assert train(folder, *end)["steps"] == 3
    train(tmp_path / "whole", *end)
    assert read_metrics(folder, "row_hash") == read_metrics(tmp_path / "whole", "row_hash")


@pytest.mark.parametrize(
    ("binding", "visible", "index"),
    [
        ({}, 4, 1),
        ({"GPUS_PER_TASK": 2}, 2, 0),
        ({"NTASKS_PER_GPU": 1}, 1, 0),
        ({"TRES_BIND": "gres/gpu:single:1"}, 1, 0),
        ({"NTASKS_PER_GPU": 2, "GPU_BIND": "single:2"}, 1, None),
        ({}, 1, None),
    ],
)
def test_a_task_takes_a_gpu_that_no_other_has(binding, visible, index):
    cuda = {"is_available": lambda: True, "device_count": lambda: visible, "set_device": mock.Mock()}
    with (
        slurm(TASK | binding),
        mock.patch.multiple("torch.cuda", **cuda),
        mock.patch("torch.distributed.is_initialized", lambda: True),
    ):
        if index is None:
            with pytest.raises(ConfigError, match="more ranks than its 1 GPUs"):
                join_process_group()
        else:
            assert join_process_group().index == index
