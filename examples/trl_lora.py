"""A TRL script with LoRA, in which only the trainer's class is changed. It needs the trl and peft packages.

python examples/trl_lora.py HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl outputs/lora
"""

import argparse

import torch
from datasets import load_dataset
from peft import LoraConfig
from trl import SFTConfig

from hyper_parallel.trainer.adapters.transformers import PackedTrainer


def train(name, data, output, **options):
    args = SFTConfig(output, **{"learning_rate": 2e-4, "bf16": torch.cuda.is_available(), **options})
    dataset = load_dataset("json", data_files=data, split="train")
    lora = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = PackedTrainer(name, args, train_dataset=dataset, peft_config=lora)  # in place of SFTTrainer
    trainer.train()
    trainer.save_model()
    return trainer.model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", help="a hub name or a folder")
    parser.add_argument("data", help="a JSON Lines file of conversations")
    parser.add_argument("output")
    train(**vars(parser.parse_args()))
