"""Forward and backward on packed rows: a prepared model against the stock one and TRL's packed SFTTrainer step.

The model has SmolLM2-135M's shape at six layers, and every side trains on the same samples of gsm8k_test.jsonl, in rows
of 4,096. Each runs in a process of its own, for its peak memory. On the CPU times are CPU seconds on one thread; on a
GPU they are seconds in bfloat16. --costs instead times rows of different mixes against the cost model.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers
from gpu_step import fit_ratio

import hyper_parallel as hp
from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import GetBatch
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.trainer.models import config_attention_ratio

NAME, SEQ_LEN, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4096, 6
MIXES = [[64] * 64, [256] * 16, [1024] * 4, [2048, *[128] * 16], [2048] * 2, [3072, 512, 512], [4096]]


def build_model(options, layers=LAYERS):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(NAME, num_hidden_layers=layers)
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=options.attention)
    return model.to(options.device).train()


def clock(options):
    if options.device == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def as_inputs(samples, options):
    batch = RowCollator()([FieldPacker()(samples, SEQ_LEN)])
    batch["num_items_in_batch"] = (batch["labels"] != -100).sum()
    return GetBatch()({name: value.to(options.device) for name, value in batch.items()})


def read_rows(options):
    overrides = ["data=chat", f"data.path={options.data}/chat/gsm8k_test.jsonl", f"tokenizer.name={NAME}"]
    overrides += [f"packing.seq_len={SEQ_LEN}", "packing.oversized=cut"]
    overrides += ["dataloader.pack_fn=null", "dataloader.collate_fn=null"]
    with hp.build_dataloader(hp.compose_config(overrides)) as loader:
        return [row for (row,), _ in zip(loader, range(options.rows), strict=False)]


def ours(model, rows, options):
    hp.prepare_model(model)
    return [lambda row=row: hp.loss_share(model, *as_inputs(row, options)).backward() for row in rows]


def stock(model, rows, options):
    def step(model_inputs, loss_inputs):
        del loss_inputs["loss_mask"]
        model(**model_inputs, **loss_inputs).loss.backward()

    return [lambda row=row: step(*as_inputs(row, options)) for row in rows]


def trl(model, rows, options, **settings):
    import datasets
    from trl import SFTConfig, SFTTrainer

    def step(row):
        records = [
            {"input_ids": each["input_ids"].tolist(), "completion_mask": (each["labels"] != -100).astype(int).tolist()}
            for each in row
        ]
        on_cpu = options.device == "cpu"
        config = SFTConfig(
            tempfile.gettempdir(), packing=True, max_length=SEQ_LEN, completion_only_loss=True, report_to=[],
            use_cpu=on_cpu, bf16=not on_cpu, per_device_train_batch_size=1, **settings,
        )  # fmt: skip
        trainer = SFTTrainer(
            model, config, train_dataset=datasets.Dataset.from_list(records), processing_class=tokenizer
        )
        if config.gradient_checkpointing:  # train() would
            model.gradient_checkpointing_enable(config.gradient_checkpointing_kwargs)
        trainer.current_gradient_accumulation_steps = 1
        (batch,) = trainer.get_train_dataloader()
        assert batch["input_ids"].numel() == sum(len(each["input_ids"]) for each in row)
        return lambda: trainer.training_step(model, dict(batch), (batch["labels"] != -100).sum())

    datasets.disable_progress_bars()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    return list(map(step, rows))


SIDES = {
    "hyper_parallel": (ours, {}),
    "stock model": (stock, {}),
    "TRL, its defaults": (trl, {}),
    "TRL, no checkpointing": (trl, {"gradient_checkpointing": False}),
}


def best_time(step, options):
    times = []
    for _ in range(options.repeats):
        start = clock(options)
        step()
        times.append(clock(options) - start)
    return min(times)


def measure(name, rows, options):
    """Seconds for all rows, and the peak memory in bytes."""
    side, settings = SIDES[name]
    seconds = sum(best_time(step, options) for step in side(build_model(options), rows, options, **settings))
    on_cpu = options.device == "cpu"
    return seconds, resource.getrusage(0).ru_maxrss << 10 if on_cpu else torch.cuda.max_memory_allocated()


def compare(options):
    rows, results = read_rows(options), {}
    samples = [sample for row in rows for sample in row]
    tokens, targets = (
        sum(len(each["labels"]) for each in samples),
        sum((each["labels"] != -100).sum() for each in samples),
    )
    print(f"{len(samples)} samples, {tokens:,} tokens, {targets:,} targets")
    print(f"{'':<24}{'tokens/s':>9}{'ours is':>9}{'peak MB':>9}{'ours is':>9}")
    for name in SIDES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak = results[name] = pool.submit(measure, name, rows, options).result()
        own = results["hyper_parallel"]
        print(f"{name:<24}{tokens / seconds:>9,.0f}{seconds / own[0]:>8.2f}x{peak / 1e6:>9,.0f}{own[1] / peak:>8.2f}x")


def costs(options):
    model, points = hp.prepare_model(build_model(options)), []
    for lengths in MIXES:
        inputs = as_inputs([{"input_ids": np.random.default_rng(0).integers(1000, size=n)} for n in lengths], options)
        seconds = best_time(lambda inputs=inputs: hp.loss_share(model, *inputs).backward(), options)
        points.append((sum(length**2 for length in lengths), seconds))
    ratio = config_attention_ratio(model.config)
    predicted = np.array([SEQ_LEN + squares / ratio for squares, _ in points])
    predicted *= sum(seconds for _, seconds in points) / predicted.sum()
    print(f"{'samples':>8}{'longest':>9}{'seconds':>9}{f'predicted by attention_ratio={ratio}':>38}")
    for lengths, (_, seconds), expected in zip(MIXES, points, predicted, strict=True):
        print(f"{len(lengths):>8}{max(lengths):>9}{seconds:>9.2f}{expected:>38.2f}")
    fit = fit_ratio(points, SEQ_LEN)
    print(
        "No ratio fits." if fit is None else f"Fitted packing.attention_ratio={fit[0]:.0f}; median error {fit[1]:.1%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared" / "data")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--attention", default="sdpa", help="or a flash implementation, on a GPU")
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=2, help="the best run of each row counts")
    parser.add_argument("--costs", action="store_true")
    parser.add_argument("--quick", action="store_true", help="one row, once")
    given = parser.parse_args()
    if given.quick:
        given.rows = given.repeats = 1
    if not given.costs and not (given.data / "chat/gsm8k_test.jsonl").exists():
        print(f"Skipped: {given.data}/chat/gsm8k_test.jsonl is absent. --data names its folder.")
    else:
        (costs if given.costs else compare)(given)
