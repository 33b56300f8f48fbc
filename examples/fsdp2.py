"""FSDP2 with torch.distributed.checkpoint. Run it again, on any number of ranks, and it resumes.

torchrun --standalone --nproc-per-node 2 examples/fsdp2.py outputs/fsdp2 --steps 5
torchrun --standalone --nproc-per-node 3 examples/fsdp2.py outputs/fsdp2 --steps 10
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import hyper_parallel as hp
from hyper_parallel.trainer.models import build_tiny_model


def train(folder, steps, overrides=()):
    # For HSDP, give the mesh the dimensions dp_replicate and dp_shard.
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(kind, (dist.get_world_size(),), mesh_dim_names=("dp_shard",))
    loader = hp.build_dataloader(hp.compose_config(list(overrides)), mesh=mesh)
    model = hp.prepare_model(build_tiny_model(dataset=loader.source))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True), loader=loader)

    # The .metadata file is written last, so a checkpoint that has one is whole.
    if whole := list(Path(folder).glob("step-*/.metadata")):
        dcp.load(found := state(), checkpoint_id=max(whole).parent)
        set_state_dict(model, optimizer, model_state_dict=found["model"], optim_state_dict=found["optimizer"])

    while loader.step < steps:
        for step in loader.steps():
            for batch in step:
                # FSDP averages over ranks, and the shares must add up.
                (hp.loss_share(model, *loader.get_batch(batch)) * loader.dp_size).backward()
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                print(f"step {loader.step}")
            if loader.step % 5 == 0 or loader.step >= steps:
                dcp.save(state(), checkpoint_id=Path(folder) / f"step-{loader.step:08d}")
            if loader.step >= steps:
                break
    loader.close()
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("overrides", nargs="*", help="such as data.path=corpus/web")
    dist.init_process_group()
    train(**vars(parser.parse_intermixed_args()))
    dist.destroy_process_group()
