"""A TRL script with LoRA, moved to packed batches. It needs the trl and peft packages.

python examples/trl_lora.py HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl outputs/lora
"""

import argparse

import torch
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig

import hyper_parallel as hp
from hyper_parallel.trainer.adapters.transformers import PackedTrainer


def train(name, data, output, **options):
    args = SFTConfig(output, **{"learning_rate": 2e-4, "bf16": torch.cuda.is_available(), **options})
    dataset = load_dataset("json", data_files=data, split="train")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    lora = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")

    # These stand for:
    # trainer = SFTTrainer(model, args, train_dataset=dataset, processing_class=tokenizer, peft_config=lora)
    # SFTTrainer learns every token of a conversation by default. Without train_on=all, only answers are learnt.
    cfg = hp.compose_config(["data=chat", "data.train_on=all", "dataloader.global_batch_size=8"])
    loader = hp.build_dataloader(cfg, dataset=dataset, tokenizer=tokenizer)
    trainer = PackedTrainer(get_peft_model(model, lora), args, loader=loader, processing_class=tokenizer)

    trainer.train()
    trainer.save_model()
    loader.close()
    return trainer.model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", help="a hub name or a folder")
    parser.add_argument("data", help="a JSON Lines file of conversations")
    parser.add_argument("output")
    train(**vars(parser.parse_args()))
