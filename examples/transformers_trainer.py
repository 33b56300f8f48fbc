"""The transformers Trainer. Run it again, on any number of ranks, and it resumes. It needs the accelerate package.

torchrun --standalone --nproc-per-node 2 examples/transformers_trainer.py outputs/trainer --steps 5
python examples/transformers_trainer.py outputs/trainer --steps 10
"""

import argparse
from pathlib import Path

import torch
from transformers import TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import hyper_parallel as hp
from hyper_parallel.trainer.adapters.transformers import PackedTrainer
from hyper_parallel.trainer.models import build_tiny_model


def train(folder, steps, overrides=()):
    # First, because it makes the process group that the loader takes its rank from.
    args = TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=5,
        logging_steps=1,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
    )
    with hp.build_dataloader(hp.compose_config(list(overrides))) as loader:
        trainer = PackedTrainer(hp.prepare_model(build_tiny_model(dataset=loader.source)), args, loader=loader)
        trainer.train(resume_from_checkpoint=get_last_checkpoint(folder) if Path(folder).is_dir() else None)
    return trainer.model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("overrides", nargs="*", help="such as data.path=corpus/web")
    train(**vars(parser.parse_intermixed_args()))
