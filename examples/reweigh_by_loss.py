"""Sets a blend's weights from each source's loss. The rule is only an example: a higher loss gets a larger share.

torchrun --standalone --nproc-per-node 2 examples/reweigh_by_loss.py --steps 20 --every 5
"""

import argparse

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import hyper_parallel as hp
from hyper_parallel.trainer.models import build_tiny_model


def train(steps, every, overrides=()):
    settings = ["data=blend", "dataloader.provenance=true", "dataloader.device=cpu", *overrides]
    loader = hp.build_dataloader(hp.compose_config(settings))
    model = DistributedDataParallel(hp.prepare_model(build_tiny_model(dataset=loader.source)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    sums = torch.zeros(2, len(loader.source_names))  # each source's loss, and its targets

    while loader.step < steps:
        for step in loader.steps():
            for batch in step:
                model_inputs, loss_inputs = loader.get_batch(batch)
                losses = -hp.target_logprobs(model, model_inputs, loss_inputs)
                (losses.sum() / loss_inputs["num_items_in_batch"] * loader.dp_size).backward()
                sources = loss_inputs["sample_source"][loss_inputs["target_sample"]]
                sums.index_add_(1, sources, torch.stack([losses.detach(), torch.ones_like(losses)]))
            optimizer.step()
            optimizer.zero_grad()

            if loader.step % every == 0:
                dist.all_reduce(sums)  # every rank must set the same weights
                means = sums[0] / sums[1]  # nan for a source that had no target, which then keeps its weight
                factors = (0.5 * (means - means.nanmean())).exp().nan_to_num(1).tolist()
                shares = zip(loader.weights.items(), factors, strict=True)
                loader.set_weights({name: share * factor for (name, share), factor in shares})
                sums.zero_()
                if dist.get_rank() == 0:
                    print(f"step {loader.step}", *(f"  {name} {share:.1%}" for name, share in loader.weights.items()))
            if loader.step >= steps:
                break
    loader.close()
    return loader


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--every", type=int, default=5, help="steps between two changes of the weights")
    parser.add_argument("overrides", nargs="*", help="such as +data.sources.web={type:indexed,path:corpus/web}")
    dist.init_process_group("gloo")
    train(**vars(parser.parse_intermixed_args()))
    dist.destroy_process_group()
