"""TRL's DPO, reward and GRPO trainers with and without `hp.prepare_model(model, repack=True)`.

Times are CPU seconds on one thread, of the trainer's own `training_step`, with its default gradient checkpointing. The
model has six layers of SmolLM2-135M's shape and a vocabulary of 8,192, so its head has about the full model's share.
DPO, whose reference is a deep copy, and the reward model train on dpo_en_demo.json, four pairs a batch. GRPO's update
is on a group of 8 answers of 112 to 144 tokens to a prompt of 768; sampling them is not timed.

On a CPU, TRL runs its head at every place of the padded batch, and on a GPU at the targets only. --head-at-targets has
both sides do the latter.
"""

import argparse
import copy
import json
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers
import trl
from preference import as_messages

import hyper_parallel as hp
from hyper_parallel.data.demo import demo_tokenizer
from hyper_parallel.data.storage import default_cache_dir
from hyper_parallel.modeling.repack import Repack

VOCAB, PAIRS, PROMPT, ANSWERS = 8192, 4, 768, 8
SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
SETTINGS = {"output_dir": tempfile.gettempdir(), "report_to": [], "use_cpu": True, "bf16": False}


def build_model(kind, tokenizer, layers, repack):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB, num_hidden_layers=layers, num_labels=1, pad_token_id=tokenizer.pad_token_id, **SHAPE
    )
    model = (transformers.LlamaForSequenceClassification if kind == "Reward" else transformers.LlamaForCausalLM)(config)
    return hp.prepare_model(model, repack=True) if repack else model


def on_pairs(kind, model, tokenizer, records):
    config = getattr(trl, f"{kind}Config")(per_device_train_batch_size=PAIRS, **SETTINGS)
    parts = {"ref_model": copy.deepcopy(model)} if kind == "DPO" else {}
    table = datasets.Dataset.from_list(records)
    trainer = getattr(trl, f"{kind}Trainer")(
        model, args=config, train_dataset=table, processing_class=tokenizer, **parts
    )
    return trainer, list(trainer.get_train_dataloader())


def on_rollouts(model, tokenizer):
    def roll_out(prompts, _):
        random = np.random.default_rng(0)
        prompt = random.integers(1000, VOCAB, PROMPT).tolist()
        answers = [random.integers(1000, VOCAB, random.integers(112, 145)).tolist() for _ in prompts]
        return {"prompt_ids": [prompt] * len(prompts), "completion_ids": answers, "logprobs": None}

    def reward(completion_ids, **_):
        return [float(len(ids)) for ids in completion_ids]

    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    config = trl.GRPOConfig(per_device_train_batch_size=ANSWERS, num_generations=ANSWERS, **SETTINGS)
    table = datasets.Dataset.from_list([{"prompt": "Go on."}])
    trainer = trl.GRPOTrainer(model, reward, config, table, processing_class=tokenizer, rollout_func=roll_out)
    return trainer, list(trainer.get_train_dataloader())


def measure(trainer, batch, totals):
    """Add one step's seconds, the tokens that the model computed, and the seconds spent on packing its batch."""
    pack = Repack._pack

    def timed_pack(*given):
        start = time.process_time()
        row = pack(*given)
        totals["packing"] += time.process_time() - start
        return row

    Repack._pack, start = timed_pack, time.process_time()
    with trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: totals.update(tokens=ids[0].numel())
    ):
        trainer.training_step(trainer.model, copy.copy(batch), None)
    Repack._pack = pack
    totals["seconds"] += time.process_time() - start


def compare(kind, tokenizer, records, layers):
    sides = []
    for repack in (False, True):
        model = build_model(kind, tokenizer, layers, repack)
        trainer, batches = (
            on_rollouts(model, tokenizer) if kind == "GRPO" else on_pairs(kind, model, tokenizer, records)
        )
        trainer.current_gradient_accumulation_steps = 1
        model.train().gradient_checkpointing_enable({"use_reentrant": False})  # as train() would
        # Each layer tries its kernel at its first call.
        ids = torch.tensor([[5, 6, 7], [5, 6, 8]])
        for each in filter(None, (model, getattr(trainer, "ref_model", None))):
            each(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        sides.append((trainer, batches, Counter()))
    for number in range(len(batches)):  # they take turns, so that a busy moment does not fall on one alone
        for trainer, batches, totals in sides:
            measure(trainer, batches[number], totals)
    (_, _, stock), (_, _, ours) = sides
    expected, found = (torch.cat([each.grad.flatten() for each in side[0].model.parameters()]) for side in sides)
    print(
        f"{kind:<8}{stock['tokens']:>8,}{ours['tokens']:>10,}{stock['seconds']:>8.1f}{ours['seconds']:>10.1f}"
        f"{stock['seconds'] / ours['seconds']:>8.2f}x{ours['packing'] / ours['seconds']:>9.3%}"
        f"{(found - expected).norm() / expected.norm():>11.0e}"
    )


def main(options):
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    if options.head_at_targets:
        trl.trainer.utils._use_triton = lambda _: True  # its kernels ask again, and stay on the CPU's
    records = json.loads((options.data / "chat/dpo_en_demo.json").read_text())
    records = [as_messages(each) for each in records if each["chosen"] != each["rejected"]]
    texts = (turn["content"] for record in records for turns in record.values() for turn in turns)
    tokenizer = transformers.AutoTokenizer.from_pretrained(demo_tokenizer(default_cache_dir()))
    tokenizer = tokenizer.train_new_from_iterator(texts, VOCAB, show_progress=False)
    count = min(PAIRS * options.batches, len(records))
    print(f"{count} pairs, evenly spread over the file; {options.layers} layers")
    print(
        f"{'':<8}{'tokens':>8}{'repacked':>10}{'CPU s':>8}{'repacked':>10}{'speed':>9}{'packing':>9}{'gradients':>11}"
    )
    for kind in options.only:
        compare(kind, tokenizer, records[:: len(records) // count][:count], options.layers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared" / "data")
    parser.add_argument("--batches", type=int, default=4, help="of four pairs each")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--only", nargs="+", choices=["DPO", "Reward", "GRPO"], default=["DPO", "Reward", "GRPO"])
    parser.add_argument("--head-at-targets", action="store_true")
    parser.add_argument("--quick", action="store_true", help="one batch of pairs")
    given = parser.parse_args()
    given.batches = 1 if given.quick else given.batches
    if (given.data / "chat/dpo_en_demo.json").exists():
        main(given)
    else:
        print(f"Skipped: {given.data}/chat/dpo_en_demo.json is absent. --data names its folder.")
