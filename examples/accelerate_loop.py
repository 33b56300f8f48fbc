"""An Accelerate loop. Run it again, on any number of ranks, and it resumes. It needs the accelerate package.

torchrun --standalone --nproc-per-node 2 examples/accelerate_loop.py outputs/accelerate --steps 5
python examples/accelerate_loop.py outputs/accelerate --steps 10
accelerate launch --use_deepspeed --zero_stage 2 examples/accelerate_loop.py outputs/deepspeed
"""

import argparse
import os
from pathlib import Path

import torch
from accelerate import Accelerator

import hyper_parallel as hp
from hyper_parallel.trainer.adapters.accelerate import accumulate_gradients, configure_deepspeed
from hyper_parallel.trainer.models import build_tiny_model


def train(folder, steps, overrides=()):
    # First, because it makes the process group that the loader takes its rank from.
    accelerator = Accelerator(
        cpu=not (torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true")
    )
    loader = hp.build_dataloader(hp.compose_config(list(overrides)))
    model = hp.prepare_model(build_tiny_model(dataset=loader.source))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    configure_deepspeed(accelerator, loader)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if saved := sorted(Path(folder).glob("step-*")):
        accelerator.load_state(saved[-1])

    while loader.step < steps:
        for step in loader.steps():
            accumulate_gradients(accelerator, model, loader, step)
            optimizer.step()
            optimizer.zero_grad()
            accelerator.print(f"step {loader.step}")
            if loader.step % 5 == 0 or loader.step >= steps:
                # Named when it is whole, so that a kill leaves no half of a checkpoint to resume from.
                partial = Path(accelerator.save_state(Path(folder) / "partial"))
                accelerator.wait_for_everyone()
                if accelerator.is_main_process:
                    partial.rename(partial.with_name(f"step-{loader.step:08d}"))
                accelerator.wait_for_everyone()
            if loader.step >= steps:
                break
    loader.close()
    return accelerator.unwrap_model(model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("overrides", nargs="*", help="such as data.path=corpus/web")
    train(**vars(parser.parse_intermixed_args()))
