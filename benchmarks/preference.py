"""DPO steps on dpo_en_demo.json against TRL's DPOTrainer, and the rows that agent traces take when they share.

Every side trains on the same pairs, uncut, in one step, with a frozen reference model: forward and
backward, in CPU seconds on one thread. The model is a two-layer Llama whose head has about SmolLM2-135M's share of
the weights, with the tokenizer of the demo data.
"""

import argparse
import copy
import json
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from peer import best_seconds

import hyper_parallel as hp
from hyper_parallel.data.demo import demo_tokenizer
from hyper_parallel.data.storage import default_cache_dir
from hyper_parallel.modeling.preference import dpo_share

SEQ_LEN, WIDTH, LAYERS = 4096, 256, 2
ROLES = {"human": "user", "gpt": "assistant", "system": "system"}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def build_models(tokenizer):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_hidden_layers": LAYERS}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_attention_heads=4, max_position_embeddings=SEQ_LEN, **sizes
    )
    model, reference = (transformers.AutoModelForCausalLM.from_config(config) for _ in range(2))
    return model.train(), reference.eval()


def as_messages(record):
    turns = {"prompt": record["conversations"], "chosen": [record["chosen"]], "rejected": [record["rejected"]]}
    return {
        name: [{"role": ROLES[each["from"]], "content": each["value"]} for each in own] for name, own in turns.items()
    }


def ours(records, tokenizer, share):
    """The step, which gives its loss; and the positions that it computes."""
    model, reference = map(hp.prepare_model, build_models(tokenizer))
    overrides = ["data=preference", "data.cache=false", f"packing.seq_len={SEQ_LEN}", "packing.pad=longest"]
    overrides += ["packing.oversized=single"]
    overrides += [f"packing.share_prefixes={share}", f"dataloader.global_batch_size={len(records)}"]
    with hp.build_dataloader(hp.compose_config(overrides), dataset=records, tokenizer=tokenizer) as loader:
        batches = [loader.get_batch(batch) for batch in loader if len(batch["pairs"])]
        assert loader.stats.steps == 1 and not loader.stats.dropped_tokens

    def step():
        loss = 0.0
        for inputs in batches:
            own, _ = dpo_share(model, reference, *inputs)
            own.backward()
            loss += own.item()
        return loss

    return step, sum(inputs["input_ids"].numel() for inputs, _ in batches)


def trl(records, tokenizer, size, checkpointing=False):
    """`size` pairs a micro-batch."""
    import datasets
    from trl import DPOConfig, DPOTrainer

    datasets.disable_progress_bars()
    model, reference = build_models(tokenizer)
    config = DPOConfig(
        tempfile.gettempdir(), max_length=None, report_to=[], use_cpu=True, bf16=False,
        per_device_train_batch_size=size, gradient_checkpointing=checkpointing,
    )  # fmt: skip
    table = datasets.Dataset.from_list(list(map(as_messages, records)))
    trainer = DPOTrainer(model, reference, config, train_dataset=table, processing_class=copy.copy(tokenizer))
    if checkpointing:  # train() would
        model.gradient_checkpointing_enable(config.gradient_checkpointing_kwargs)
    batches = list(trainer.get_train_dataloader())
    trainer.current_gradient_accumulation_steps = len(batches)

    def step():
        return sum(trainer.training_step(model, dict(batch)).item() for batch in batches)

    return step, sum(batch["input_ids"].numel() for batch in batches)


SIDES = {
    "hyper_parallel, shared": lambda *given: ours(*given, True),
    "hyper_parallel, packed": lambda *given: ours(*given, False),
    "TRL, 1 pair a micro-batch": lambda *given: trl(*given, 1),
    "TRL, 2 pairs": lambda *given: trl(*given, 2),
}
DEFAULTS = {"TRL, its defaults: 8, checkpointing": lambda *given: trl(*given, 8, True)}


def compare(options):
    torch.set_num_threads(1)
    records = json.loads((options.data / "chat/dpo_en_demo.json").read_text())
    records = [each for each in records if each["chosen"] != each["rejected"]]
    records = records[:: len(records) // options.pairs][: options.pairs]
    tokenizer = transformers.AutoTokenizer.from_pretrained(demo_tokenizer(default_cache_dir()))
    sides = SIDES | (DEFAULTS if options.defaults else {})
    steps, positions = zip(*(side(records, tokenizer) for side in sides.values()), strict=True)
    losses = {}
    actions = [lambda step=step: losses.update({step: step()}) for step in steps]
    seconds = best_seconds(actions, options.repeats, time.process_time)
    print(f"{len(records)} pairs, evenly spread over the file")
    print(f"{'':<36}{'positions':>10}{'CPU s':>8}{'shared is':>11}{'loss':>10}")
    for name, step, count, own in zip(sides, steps, positions, seconds, strict=True):
        print(f"{name:<36}{count:>10,}{own:>8.2f}{own / seconds[0]:>10.2f}x{losses[step]:>10.5f}")


def rows(options):
    template = Path(find_spec("trl").origin).parent / "chat_templates" / "qwen2_5.jinja"
    overrides = ["data=chat", f"data.path={options.data}/chat/retail_tool_calls.jsonl", f"tokenizer.name={TOKENIZER}"]
    overrides += [
        f"data.model_assets.chat_template={template}",
        "packing.seq_len=32768",
        "packing.oversized=cut",
        "dataloader.global_batch_size=1",
    ]
    for train_on in ("assistant", "each_turn"):
        for share in (False, True):
            cfg = hp.compose_config([*overrides, f"data.train_on={train_on}", f"packing.share_prefixes={share}"])
            with hp.build_dataloader(cfg) as loader:
                count, stats = sum(1 for _ in loader), loader.stats
            print(
                f"train_on={train_on}, share_prefixes={share}: {count} rows for {stats.tokens:,} tokens, "
                f"{stats.shared_tokens:,} of them shared; {stats.dropped_tokens:,} more are cut off"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared" / "data")
    parser.add_argument("--pairs", type=int, default=16, help="in the step: a multiple of TRL's micro-batch")
    parser.add_argument("--repeats", type=int, default=1, help="the best run of each side counts")
    parser.add_argument("--defaults", action="store_true", help="also TRL's defaults, which double the time")
    parser.add_argument("--only", choices=["step", "rows"])
    parser.add_argument("--quick", action="store_true", help="8 pairs")
    given = parser.parse_args()
    if given.quick:
        given.pairs = 8
    if not (given.data / "chat/dpo_en_demo.json").exists():
        print(f"Skipped: {given.data}/chat/dpo_en_demo.json is absent. --data names its folder.")
    else:
        for name, part in (("step", compare), ("rows", rows)):
            if given.only in (None, name):
                part(given)
