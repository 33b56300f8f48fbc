"""Two Gloo processes whose rows hold different numbers of samples, or none."""

import pytest
import torch

from tests.ranks import run_ranks


def _errors(cases):
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel

    import hyper_parallel as hp
    from hyper_parallel.modeling import attention, kernel_choice
    from hyper_parallel.modeling.prepare import compile_layers
    from tests.modeling.families import distance, gradient_of, logprobs_alone, micro_batches, some_rows, tiny_model

    if any("fsdp, compiled" in names for names in cases.values()):
        # As on a GPU, so that the first call is rehearsed. No kernel passes its trial here.
        kernel_choice.DEVICES, attention.candidates = {"cpu"}, lambda *_: []
    mesh, errors = init_device_mesh("cpu", (2,)), {}

    def sharded(model, kinds):
        for module in reversed(list(model.modules())[1:]):
            is_tied = module is model.lm_head and module.weight is model.get_input_embeddings().weight
            if type(module).__name__.endswith(kinds) and not is_tied:
                fully_shard(module, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    wrappers = {
        "ddp": lambda model: DistributedDataParallel(hp.prepare_model(model), find_unused_parameters=True),
        "fsdp": lambda model: sharded(hp.prepare_model(model), ("Layer", "Block")),
        "fsdp, compiled": lambda model: compile_layers(wrappers["fsdp"](model), backend="aot_eager"),
        "fsdp on every matrix": lambda model: sharded(model, ("Linear",)),
    }
    if dist.get_rank() == 0:
        hp.prepare_model(tiny_model("gpt2"))  # waits for nobody
    for family, names in cases.items():
        rows, alone = some_rows(family), tiny_model(family)
        expected = gradient_of(alone, [-logprobs_alone(alone, rows).mean()])
        for name in names:
            model = tiny_model(family).train()
            model.gradient_checkpointing_enable({"use_reentrant": False})
            model = wrappers[name](model)
            first, second = micro_batches(rows, 1)[dist.get_rank() :: 2]
            (2 * hp.loss_share(model, *first)).backward()
            (-2 * hp.target_logprobs(model, *second).sum() / second[1]["num_items_in_batch"]).backward()
            grads = [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]
            found = torch.cat([(each if name == "ddp" else each.full_tensor()).flatten() for each in grads])
            errors[family, name] = distance(found, expected)
    return errors


EVERY_WRAPPER = ("ddp", "fsdp", "fsdp on every matrix")
CASES = {"llama": EVERY_WRAPPER, "lfm2": EVERY_WRAPPER, "bloom": EVERY_WRAPPER, "llava": ["ddp"]}
COMPILED = {"llama": ["fsdp, compiled"], "lfm2": ["fsdp, compiled"]}


@pytest.mark.slow
@pytest.mark.parametrize("cases", [CASES, pytest.param(COMPILED, marks=pytest.mark.exhaustive)])
def test_replicated_and_sharded_models_get_the_gradient_of_the_samples_alone(cases):
    for errors in run_ranks(2, _errors, cases):
        assert len(errors) == sum(map(len, cases.values())) and max(errors.values()) < 1e-4, errors
