"""The loader's steps under Accelerate, and under DeepSpeed through it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from packaging.version import Version

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.modeling.loss import loss_share
from hyper_parallel.trainer.feed import check_even_steps, check_ranks


def configure_deepspeed(accelerator: Any, loader: Any) -> None:
    """Give DeepSpeed the loader's batch sizes, and refuse settings under which it would be wrong.

    Call it before `accelerator.prepare`. Without DeepSpeed it does nothing.
    """
    if (plugin := accelerator.state.deepspeed_plugin) is None:
        return
    import deepspeed

    check_ranks(loader, accelerator.num_processes)
    check_even_steps(loader, "DeepSpeed")
    config, count = plugin.deepspeed_config, loader.micro_batches_per_step
    zero = config.get("zero_optimization", {})
    offloads = zero.get("cpu_offload") or (zero.get("offload_optimizer") or {}).get("device", "none") != "none"
    if offloads and Version(deepspeed.__version__).release < (0, 19):
        raise ConfigError(
            f"DeepSpeed {deepspeed.__version__} can lose the gradients of a step's earlier micro-batches when it "
            "offloads the optimizer. Upgrade it to 0.19, or remove offload_optimizer."
        )
    if config.get("tensor_parallel", {}).get("autotp_size", 1) > 1 or config.get("sequence_parallel_size", 1) > 1:
        raise ConfigError(
            "The loader gives each rank its own rows, and DeepSpeed's tensor_parallel and sequence_parallel_size need "
            "ranks with the same ones. Remove them."
        )
    if (given := config.get("gradient_accumulation_steps", 1)) not in ("auto", 1, count):
        raise ConfigError(
            f"DeepSpeed's gradient_accumulation_steps is {given}, but a step of the loader has {count} micro-batches. "
            'Set it to "auto", and set dataloader.global_batch_size.'
        )
    config["train_micro_batch_size_per_gpu"] = loader.micro_batch_size
    config["gradient_accumulation_steps"] = accelerator.gradient_accumulation_steps = count
    config["train_batch_size"] = loader.global_batch_size


def accumulate_gradients(
    accelerator: Any, model: Any, loader: Any, step: Any, share: Callable[..., torch.Tensor] = loss_share
) -> torch.Tensor:
    """Run forward and backward on a step from `loader.steps()`, and return this rank's share of its loss.

    `share` is called as `hp.loss_share` is. The ranks exchange their gradients after the last micro-batch. That is also
    when DeepSpeed updates the weights, so the `optimizer.step()` that must follow does nothing there.
    """
    # The ranks' gradients are averaged and divided by the accumulation steps, and the shares must add up.
    scale = loader.dp_size * loader.cp_size * accelerator.gradient_accumulation_steps
    total = torch.zeros((), device=accelerator.device)
    for number, batch in enumerate(step, 1):
        accelerator.sync_gradients = number == len(step)
        waits = not accelerator.sync_gradients and accelerator.state.deepspeed_plugin is None
        with accelerator.no_sync(model) if waits else nullcontext():
            loss = share(model, *loader.get_batch(batch))
            accelerator.backward(loss * scale)
        total += loss.detach()
    return total
