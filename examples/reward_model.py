"""A reward model on packed pairs: a decoder's state at each answer's last target, and a linear head.

python examples/reward_model.py --steps 20
python examples/reward_model.py data.path=pairs.jsonl tokenizer.name=NAME +fields.margin=sample
"""

import argparse
import itertools

import torch
from torch.nn.functional import logsigmoid

import hyper_parallel as hp
from hyper_parallel.trainer.models import build_tiny_model


def places_of(targets, model_inputs, loss_inputs):
    """Where the tokens of the targets with these numbers stand in the flattened rows."""
    if "prefix_parents" not in model_inputs:
        return loss_inputs["loss_mask"].flatten().nonzero()[targets, 0] + 1  # one after the token that predicts it
    # Where samples share a beginning, a token may have several successors, and the target is the one with its id.
    ids, parents = model_inputs["input_ids"], model_inputs["prefix_parents"]
    before = loss_inputs["target_places"][targets]
    rows, columns = before // ids.shape[1], before % ids.shape[1]
    is_target = (parents[rows] == columns[..., None]) & (ids[rows] == loss_inputs["target_ids"][targets, None])
    return rows * ids.shape[1] + is_target.byte().argmax(-1)


def pair_losses(decoder, head, model_inputs, loss_inputs):
    states = decoder(**model_inputs).last_hidden_state.flatten(0, 1)
    # A sample's targets are together, so these are the numbers of each answer's last one.
    lasts = torch.searchsorted(loss_inputs["target_sample"], loss_inputs["pairs"], right=True) - 1
    chosen, rejected = head(states[places_of(lasts, model_inputs, loss_inputs)])[..., 0].T
    margin = loss_inputs["margin"][lasts[:, 0]] if "margin" in loss_inputs else 0
    return -logsigmoid(chosen - rejected - margin)


def train(steps, overrides=()):
    cfg = hp.compose_config(["data=preference", "packing.share_prefixes=true", "dataloader.device=cpu", *overrides])
    with hp.build_dataloader(cfg) as loader:
        decoder = hp.prepare_model(build_tiny_model(dataset=loader.source).model)
        head = torch.nn.Linear(decoder.config.hidden_size, 1, bias=False)
        optimizer, losses = torch.optim.AdamW([*decoder.parameters(), *head.parameters()], lr=1e-3), []
        for step in itertools.islice(loader.steps(), steps):
            losses.append(0.0)
            for model_inputs, loss_inputs in map(loader.get_batch, step):
                share = pair_losses(decoder, head, model_inputs, loss_inputs).sum() / loss_inputs["num_pairs_in_batch"]
                share.backward()
                losses[-1] += share.item()
            optimizer.step()
            optimizer.zero_grad()
            print(f"step {loader.step}  loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("overrides", nargs="*", help="such as data.path=pairs.jsonl")
    train(**vars(parser.parse_intermixed_args()))
