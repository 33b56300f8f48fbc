"""The built-in loop on a device. Each test runs on the CPU with Gloo, and under `make test-gpu` on GPUs with NCCL."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

import hyper_parallel as hp
from hyper_parallel.data.errors import UserError
from hyper_parallel.trainer.config.schema import TrainConfig
from hyper_parallel.trainer.loop import Loop, uses_bf16
from hyper_parallel.trainer.models import build_tiny_model
from hyper_parallel.trainer.sharding import shard_model, whole
from tests.modeling.families import distance, gradient_of, logprobs_alone, micro_batches, some_rows, tiny_model
from tests.ranks import run_ranks
from tests.runs import BIGRAM, SMALL, Bigram, command, read_metrics, train


@pytest.fixture
def only_device(device, monkeypatch):
    """The device, with the GPUs hidden from runs if it is the CPU."""
    if device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return device


def assert_same_steps(found, expected, tolerance):
    assert read_metrics(found, "row_hash") == read_metrics(expected, "row_hash")
    for name in ("loss", "grad_norm"):
        assert read_metrics(found, name) == pytest.approx(read_metrics(expected, name), rel=tolerance, abs=0)


@pytest.mark.parametrize("has_bf16", [False, True])
def test_bf16_is_the_default_on_a_gpu_that_has_it(monkeypatch, has_bf16):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16 or including_emulation)
    gpu, cpu = torch.device("cuda"), torch.device("cpu")
    assert uses_bf16(TrainConfig(), gpu) == has_bf16 and not uses_bf16(TrainConfig(), cpu)
    assert uses_bf16(TrainConfig(bf16=True), cpu) and not uses_bf16(TrainConfig(bf16=False), gpu)


def test_the_start_names_the_precision_and_each_kind_of_layers_kernel(only_device, tmp_path, logged):
    train(tmp_path, "train.max_steps=2")
    is_bf16 = uses_bf16(TrainConfig(), only_device)
    assert logged.count(f"Training on {only_device.type} in {'bfloat16' if is_bf16 else 'the dtype of the weights'}.")
    (line,) = (line for line in logged if line.startswith("LlamaAttention (2 layers): "))
    assert ("loop" in line) == (only_device.type == "cpu")


def test_a_resumed_run_repeats_the_unbroken_one(only_device, tmp_path):
    for name, steps in (("unbroken", 4), ("resumed", 2), ("resumed", 4)):
        train(tmp_path / name, f"train.max_steps={steps}")
    # A GPU's attention adds up its gradients in any order.
    tolerance = 1e-3 if only_device.type == "cuda" else 0
    assert_same_steps(tmp_path / "resumed", tmp_path / "unbroken", tolerance)
    found, expected = (
        torch.cat([*map(torch.flatten, load_file(run / "checkpoints/step-00000004/model.safetensors").values())])
        for run in (tmp_path / "resumed", tmp_path / "unbroken")
    )
    assert distance(found, expected) <= 10 * tolerance


@pytest.mark.slow
def test_compiled_layers_take_the_same_steps(only_device, tmp_path, monkeypatch):
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    if only_device.type == "cpu":
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    train(tmp_path / "plain", "train.max_steps=2")
    before = counters["stats"]["unique_graphs"]
    train(tmp_path / "compiled", "train.max_steps=2", "train.compile=true")
    assert counters["stats"]["unique_graphs"] > before
    assert_same_steps(tmp_path / "compiled", tmp_path / "plain", 0.02 if only_device.type == "cuda" else 1e-5)


@pytest.mark.parametrize("data", ["dummy", "preference"])
def test_a_step_waits_for_the_device_only_after_its_last_micro_batch(device, data, cache_dir, monkeypatch):
    def forbid_waiting(mode):
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode(mode)

    def clip(*arguments):
        norm = original(*arguments)
        forbid_waiting("default")
        return norm

    original = torch.nn.utils.clip_grad_norm_
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", clip)
    settings = [f"data={data}", f"cache_dir={cache_dir}", f"dataloader.device={device}"]
    with hp.build_dataloader(hp.compose_config([*settings, "dataloader.global_batch_size=2"])) as loader:
        steps = Loop(loader, build_tiny_model(dataset=loader.source, layers=1), TrainConfig(), device, 0).steps()
        list(itertools.islice(steps, 2))  # they try the kernels and compile
        try:
            forbid_waiting("error")
            assert next(steps)["step"] == 3
        finally:
            forbid_waiting("default")
            steps.close()


def _run_out(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ((torch.Tensor, "backward"), r"batch does not fit.*micro_batch_size.*seq_len.*train\.fsdp=true.*2\.00 GiB"),
        ((torch.optim.AdamW, "step"), r"moments do not fit the memory of \S+ To need less, divide.*train\.fsdp=true"),
        ((Bigram, "to"), r"moments do not fit"),
    ],
)
def test_a_lack_of_memory_names_the_options_that_would_help(tmp_path, monkeypatch, place, message):
    monkeypatch.setattr(*place, _run_out)
    with pytest.raises(UserError, match=message):
        train(tmp_path, *BIGRAM, "train.max_steps=1")


def _gradient_errors(device_type):
    """Of a replicated and of a sharded model in bfloat16, against the samples alone in float32."""
    rank, size = dist.get_rank(), dist.get_world_size()
    device = torch.device("cpu") if device_type == "cpu" else torch.device("cuda", rank)
    if device_type == "cuda":
        torch.cuda.set_device(device)
    group = init_device_mesh(device_type, (size,)).get_group()
    assert ("nccl" in dist.get_backend(group)) or device_type == "cpu"
    rows, alone, errors = some_rows(), tiny_model("llama"), []
    expected = gradient_of(alone, [-logprobs_alone(alone, rows).mean()])
    for wrap in (partial(DistributedDataParallel, process_group=group), partial(shard_model, device=device)):
        model = wrap(hp.prepare_model(tiny_model("llama").to(device)))
        for batch in tree_map_only(torch.Tensor, lambda each: each.to(device), micro_batches(rows, 1)[rank::size]):
            with torch.autocast(device_type, torch.bfloat16):
                share = hp.loss_share(model, *batch)
            (size * share).backward()
        errors.append(distance(torch.cat([whole(each.grad).flatten() for each in model.parameters()]).cpu(), expected))
    return errors


@pytest.mark.slow
def test_ddp_and_fsdp2_give_the_gradient_of_the_samples_alone(only_device):
    """With one GPU there is one rank, which still goes through NCCL."""
    ranks = 2 if only_device.type == "cpu" else min(torch.cuda.device_count(), 2)
    for errors in run_ranks(ranks, _gradient_errors, only_device.type):
        assert len(errors) == 2 and max(errors) < 0.1


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_run_goes_on_from_two_replicas_to_two_shards_to_one_process(only_device, tmp_path):
    is_gpu = only_device.type == "cuda"
    if is_gpu and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    for options in (["train.max_steps=2"], ["train.max_steps=4", "train.fsdp=true"]):
        options = [*SMALL, *options, "hydra.run.dir=moved"]
        with command(tmp_path, *options, torchrun=["--nproc-per-node=2"], fresh=is_gpu) as process:
            printed = process.communicate()[0]
            assert process.returncode == 0, printed
    for name in ("moved", "alone"):
        train(tmp_path / name, "train.max_steps=5")
    assert read_metrics(tmp_path / "moved", "dp_size") == [2, 2, 2, 2, 1]
    assert_same_steps(tmp_path / "moved", tmp_path / "alone", 0.02 if is_gpu else 1e-4)
