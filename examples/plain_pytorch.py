"""A plain PyTorch loop with torch.distributed.checkpoint. Run it again, on any number of ranks, and it resumes.

torchrun --standalone --nproc-per-node 2 examples/plain_pytorch.py outputs/plain --steps 5
torchrun --standalone --nproc-per-node 3 examples/plain_pytorch.py outputs/plain --steps 10
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

import hyper_parallel as hp
from hyper_parallel.trainer.models import build_tiny_model


def train(folder, steps, overrides=()):
    loader = hp.build_dataloader(hp.compose_config(["dataloader.device=cpu", *overrides]))
    model = DistributedDataParallel(hp.prepare_model(build_tiny_model(dataset=loader.source)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": loader}

    # The .metadata file is written last, so a checkpoint that has one is whole.
    if saved := sorted(Path(folder).glob("step-*/.metadata")):
        loaded = state()
        dcp.load(loaded, checkpoint_id=saved[-1].parent)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])

    while loader.step < steps:
        for step in loader.steps():
            loss = torch.zeros(())
            for number, batch in enumerate(step, 1):
                with nullcontext() if number == len(step) else model.no_sync():
                    share = hp.loss_share(model, *loader.get_batch(batch))
                    (share * loader.dp_size).backward()  # DDP averages over ranks, and the shares must add up
                loss += share.detach()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(loss)
            if dist.get_rank() == 0:
                print(f"step {loader.step}  loss {loss:.4f}")
            if loader.step >= steps:
                dcp.save(state(), checkpoint_id=Path(folder) / f"step-{loader.step:08d}")
                break
    loader.close()
    return model.module


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("overrides", nargs="*", help="such as data.path=corpus/web")
    dist.init_process_group("gloo")
    train(**vars(parser.parse_intermixed_args()))
    dist.destroy_process_group()
