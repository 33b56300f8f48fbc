"""GRPO on a toy task: answer with even ids. Ranks sample, pool their rollouts, and train on them packed.

torchrun --standalone --nproc-per-node 2 examples/grpo.py --steps 10
"""

import argparse
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import hyper_parallel as hp
from hyper_parallel.trainer.models import build_tiny_model

VOCAB, PROMPTS, ANSWERS, CLIP = 32, 2, 8, 0.2


@torch.no_grad()
def roll_out(model):
    """Several answers to each of this rank's prompts. An inference server would do this in a real run."""
    samples = []
    for _ in range(PROMPTS):
        prompt = torch.randint(VOCAB, (1, int(torch.randint(8, 40, ()))))
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": 8, "num_return_sequences": ANSWERS}
        output = model.generate(prompt, return_dict_in_generate=True, output_logits=True, **options)
        answers = output.sequences[:, prompt.shape[1] :]
        logprobs = torch.stack(output.logits, 1).log_softmax(2).gather(2, answers[..., None])[..., 0]
        rewards = (answers % 2 == 0).float().mean(1)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        for ids, answer, old, reward, advantage in zip(
            output.sequences, answers, logprobs, rewards, advantages, strict=True
        ):
            labels = [-100] * prompt.shape[1] + answer.tolist()
            values = {"old_logprobs": old.tolist(), "advantage": advantage.item(), "reward": reward.item()}
            samples.append({"input_ids": ids.tolist(), "labels": labels, **values})
    return samples


def train(steps):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    policy = hp.prepare_model(build_tiny_model(vocab_size=VOCAB))
    model, optimizer = DistributedDataParallel(policy), torch.optim.AdamW(policy.parameters(), lr=3e-3)
    torch.manual_seed(rank)
    rewards = []
    for number in range(1, steps + 1):
        by_rank = [None] * ranks
        dist.all_gather_object(by_rank, roll_out(policy))
        samples = [sample for own in by_rank for sample in own]
        fields = {"advantage": "sample", "old_logprobs": "token"}
        step = hp.pack_step(samples, seq_len=128, dp_size=ranks, share_prefixes=True, fields=fields)
        for count, (model_inputs, loss_inputs) in enumerate(step.batches(rank), 1):
            with nullcontext() if count == len(step.indices[rank]) else model.no_sync():
                ratio = (hp.target_logprobs(model, model_inputs, loss_inputs) - loss_inputs["old_logprobs"]).exp()
                advantage = loss_inputs["advantage"]
                gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
                (-gain.sum() / loss_inputs["num_items_in_batch"] * ranks).backward()  # DDP averages over ranks
        optimizer.step()
        optimizer.zero_grad()
        rewards.append(sum(sample["reward"] for sample in samples) / len(samples))
        if rank == 0:
            print(f"step {number}  reward {rewards[-1]:.3f}")
    return rewards


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    dist.init_process_group("gloo")
    train(**vars(parser.parse_args()))
    dist.destroy_process_group()
