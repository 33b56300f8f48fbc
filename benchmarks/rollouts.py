"""pack_step: the ranks' idle time when they wait at each micro-batch, its own time, and what shared prefixes save.

Idle time is the cost model's. Times are CPU seconds on one thread, for a forward and a backward pass. Sharing is
measured on a group of answers to one prompt, and on an agent's trace with a sample for each turn. Its speed is also
given as a share of the compression, which is the samples' tokens over the tree's. Its memory is set beside that of one
sample with as many tokens and targets as the tree, which has nothing to copy.
"""

import argparse
import json
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from model_step import NAME, best_time

import hyper_parallel as hp
from hyper_parallel.data.groups import member_lengths, members
from hyper_parallel.data.text.build_tokenizer import build_tokenizer
from hyper_parallel.data.text.text_transform import build_text_transform
from hyper_parallel.distributed_data.cost import AttentionCost

SAMPLES, RANKS, SEQ_LEN, DRAWS = 4096, 64, 32_768, 10
# A model keeps the same part of its vocabulary as of its layers and its width, so that its output layer, which shares
# nothing, weighs as much as in the full model.
SIZES = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
MODELS = {
    # SmolLM2-135M: 3 of 30 layers.
    "smollm2": (("llama", 4915, 576, 1536, 9, 3), {"num_hidden_layers": 3}),
    # Qwen3.5-2B: 4 of 24 layers, at a quarter of the width.
    "qwen3.5": (
        ("qwen3_5_text", 10_347, 512, 1536, 2, 1),
        {"num_hidden_layers": 4, "linear_num_key_heads": 4, "linear_num_value_heads": 4},
    ),
    # LFM2-1.2B: 3 of 16 layers, at a quarter of the width.
    "lfm2": (
        ("lfm2", 3072, 512, 3072, 8, 2),
        {"num_hidden_layers": 3, "layer_types": ["conv", "conv", "full_attention"]},
    ),
    # Nemotron-H-8B: 5 of 52 layers, at an eighth of the width.
    "nemotron-h": (
        ("nemotron_h", 1575, 512, 2688, 4, 1),
        {"layers_block_type": ["mamba", "mlp", "mamba", "attention", "mlp"], "mamba_num_heads": 16, "n_groups": 1},
    ),
}


def idle_share(step, lengths):
    rows = [row for rank in step.indices for row in rank]
    costs = AttentionCost()(lengths[np.concatenate(rows).astype(int)], np.cumsum([0, *map(len, rows)])).reshape(
        RANKS, -1
    )
    return 1 - costs.mean(axis=0).sum() / costs.max(axis=0).sum()


def planning(options):
    print(
        f"{SAMPLES:,} log-normal(7.5, 1) lengths, {RANKS} ranks, rows of {SEQ_LEN:,}; median and worst of {DRAWS} draws"
    )
    for cap in (SEQ_LEN // 2, SEQ_LEN):
        idle, seconds = [], []
        for seed in range(DRAWS):
            lengths = np.random.default_rng(seed).lognormal(7.5, 1, SAMPLES).clip(1, cap).astype(np.int64)
            samples = [{"input_ids": np.zeros(length, np.int32)} for length in lengths]
            idle.append(idle_share(hp.pack_step(samples, SEQ_LEN, RANKS), lengths))
            seconds.append(best_time(lambda samples=samples: hp.pack_step(samples, SEQ_LEN, RANKS), options))
        times = f"{np.median(seconds) * 1e3:.0f} and {max(seconds) * 1e3:.0f} ms"
        print(f"capped at {cap:>6,}: idle {np.median(idle):.2%} and {max(idle):.2%}; planned in {times}")


def group(options):
    """8 answers of about 128 tokens to a prompt of 768."""
    random = np.random.default_rng(0)
    prompt = random.integers(1000, size=768)
    answers = [random.integers(1000, size=random.integers(112, 145)) for _ in range(8)]
    return [(np.r_[prompt, answer], np.r_[prompt * 0 - 100, answer]) for answer in answers]


def trace(options):
    """The turns of one conversation under Qwen3's template, which renders a last turn otherwise than an earlier one."""
    template = (Path(find_spec("trl").origin).parent / "chat_templates" / "qwen3.jinja").read_text()
    transform = build_text_transform(
        "chat", tokenizer=build_tokenizer(NAME), chat_template=template, train_on="each_turn"
    )
    with open(options.data / "chat" / "retail_tool_calls.jsonl") as lines:
        ((turns,),) = transform.batch([json.loads(next(islice(lines, options.trace, None)))])
    return list(zip(*(members(turns[name], member_lengths(turns)) for name in ("input_ids", "labels")), strict=True))


def build_model(name, options):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes, others = MODELS[name]
    config = transformers.AutoConfig.for_model(**dict(zip(SIZES, sizes, strict=True)), **others)
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    return hp.prepare_model(
        transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(options.device).train()
    )


def steps_of(model, samples, seq_len, share, options):
    """A function for each micro-batch, and their number of tokens."""
    size = model.config.vocab_size
    samples = [{"input_ids": ids % size, "labels": np.where(own < 0, own, own % size)} for ids, own in samples]
    batches = list(hp.pack_step(samples, seq_len, share_prefixes=share).batches(0, options.device))
    steps = [lambda batch=batch: hp.target_logprobs(model, *batch).sum().backward() for batch in batches]
    return steps, sum(model_inputs["input_ids"].numel() for model_inputs, _ in batches)


def peak_memory(step):
    """The most bytes that the step's tensors take at one time."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()


def sharing(name, work, options):
    model, samples = build_model(name, options), work(options)
    ends = [(ids[-9:], ids[-9:]) for ids, _ in samples[:2]]
    for share in (True, False):  # the layers choose their kernels
        steps_of(model, [(np.r_[1, ids], np.r_[1, own]) for ids, own in ends], 64, share, options)[0][0]()
    (shared,), tree = steps_of(model, samples, SEQ_LEN, True, options)
    apart, tokens = steps_of(model, samples, tree, False, options)
    # The sides take turns, so that a busy moment hurts both alike.
    once = SimpleNamespace(device=options.device, repeats=1)
    best = np.min([[best_time(step, once) for step in (shared, *apart)] for _ in range(options.repeats)], axis=0)
    seconds = best[0], best[1:].sum()
    speed, targets = seconds[1] / seconds[0], sum((own >= 0).sum() for _, own in samples)
    ids = np.arange(tree)
    (plain,), _ = steps_of(model, [(ids, np.where(ids < tree - targets, -100, ids))], tree, False, options)
    memory = peak_memory(shared), peak_memory(plain)
    print(
        f"{name:10} {work.__name__}: {tokens:,} tokens as {tree:,} ({tokens / tree:.2f}x); "
        f"{seconds[1]:.1f} s as {seconds[0]:.1f} s ({speed:.2f}x, {speed * tree / tokens:.0%}); "
        f"peak memory {memory[0] / 2**20:,.0f} MiB, {memory[0] / memory[1]:.2f} of one sample's"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="one run of each")
    parser.add_argument("--repeats", type=int, default=2, help="the best of so many runs counts")
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared" / "data")
    parser.add_argument(
        "--groups", nargs="*", choices=MODELS, default=list(MODELS), help="the models to run a group on"
    )
    parser.add_argument("--traces", nargs="*", choices=MODELS, default=["smollm2", "qwen3.5"], help="and a trace")
    parser.add_argument("--trace", type=int, default=0, help="its line in the file, from 0")
    parser.add_argument("--no-planning", action="store_true")
    given = parser.parse_args()
    given.repeats = 1 if given.quick else given.repeats
    if not given.no_planning:
        planning(SimpleNamespace(device="cpu", repeats=2))
    for work, names in ((group, given.groups), (trace, given.traces)):
        for name in names:
            sharing(name, work, given)
