"""Conversations of equal text with 0 to 8 images: idle share on 16 ranks, and throughput beside a bare loop."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.omni.demo import demo_processor
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.distributed_data.balance import idle_share
from hyper_parallel.distributed_data.planner import Planner
from hyper_parallel.distributed_data.schedule import Schedule
from hyper_parallel.trainer.build import build_data

RANKS, ROWS_A_RANK = 16, 4
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def write_records(folder: Path, count: int, side: int) -> Path:
    random = np.random.RandomState(0)
    for number in range(32):
        coarse = Image.fromarray(random.randint(0, 256, (side // 8, side // 8, 3), dtype=np.uint8))
        coarse.resize((side, side)).save(folder / f"{side}-{number}.jpg", quality=90)
    path = folder / f"{side}-{count}.jsonl"
    with open(path, "w") as file:
        for images in random.randint(0, 9, count):
            parts = [{"type": "image", "path": f"{side}-{number}.jpg"} for number in random.randint(0, 32, images)]
            turns = {"user": [*parts, {"type": "text", "text": "Describe what you see. " * 8}]}
            turns["assistant"] = [{"type": "text", "text": "It is a field of coloured noise. " * 12}]
            file.write(json.dumps({"messages": [{"role": role, "content": turns[role]} for role in turns]}) + "\n")
    return path


def idle(dataset: Any, seq_len: int, balance: str) -> float:
    sizes = {"global_batch_size": RANKS * ROWS_A_RANK, "micro_batch_size": 1, "dp_size": RANKS}
    planner = Planner(seq_len=seq_len, balance=balance)
    schedule = Schedule(dataset, Sampler(sampler_type="cyclic"), planner, drop_last=True, **sizes)
    blocks = schedule.blocks(schedule.order.start(), dataset)
    costs = [block.bins.costs[schedule.deal(block, np.arange(block.steps))].sum(axis=2) for block in blocks]
    return idle_share(np.concatenate(costs))


def bare_loop(path: Path, processor: Any) -> int:
    tokens = 0
    for line in path.read_text().splitlines():
        messages = json.loads(line)["messages"]
        images = [Image.open(path.parent / part["path"]).convert("RGB") for part in messages[0]["content"][:-1]]
        inputs = processor(text=[processor.apply_chat_template(messages)], images=images or None, return_tensors="pt")
        tokens += inputs["input_ids"].numel()
    return tokens


def epoch(loader: Any) -> int:
    tokens = 0
    for batch in loader:
        loader.get_batch(batch)
        tokens += int(batch["packing_length"].sum())
    return tokens


def best_times(loops: list[Callable[[], int]], rounds: int) -> np.ndarray:
    """[loop, (wall, CPU)] seconds. The loops take turns, so that a busy moment does not fall on one alone."""
    best = np.full((len(loops), 2), np.inf)
    for _ in range(rounds):
        tokens = set()
        for number, loop in enumerate(loops):
            start = np.array([time.perf_counter(), time.process_time()])
            tokens.add(loop())
            best[number] = np.minimum(best[number], [time.perf_counter(), time.process_time()] - start)
        assert len(tokens) == 1, f"the loops gave different token counts: {tokens}"
    return best


def run(folder: Path, quick: bool) -> None:
    def config(path: Path, *overrides: str) -> Any:
        return hp.compose_config(["data=omni", f"data.path='{path}'", f"cache_dir='{folder}/cache'", *overrides])

    qwen = [f"tokenizer.name='{demo_processor(folder / 'cache')}'", "+data.processor_options.max_pixels=1003520"]
    count = 2000 if quick else 8000
    print(f"Idle share: {count:,} samples, {RANKS} ranks, {ROWS_A_RANK} rows a rank, Qwen2-VL's processor")
    print(f"{'image':>9}{'seq_len':>9}{'none':>9}{'step':>9}  target")
    for side, lengths in (224, (1024, 2048)), (448, (4096, 8192)):
        dataset = build_data(config(write_records(folder, count, side), *qwen))
        for seq_len in lengths:
            none, step = (idle(dataset, seq_len, balance) for balance in ("none", "step"))
            verdict = "met" if step <= 0.03 else "MISSED"
            print(f"{f'{side}x{side}':>9}{seq_len:>9}{none:>9.2%}{step:>9.2%}  step <= 3% {verdict}")

    print(f"\nSamples a second, in one process\n{'processor':<10}{'image':>9}{'bare':>9}{'loader':>9}", end="")
    print(f"{'ratio':>8}{'by CPU':>8}  target")
    smolvlm = [f"tokenizer.name={SMOLVLM}", "+data.processor_options.size.longest_edge=1024"]
    for name, overrides, side, count in (
        ("Qwen2-VL", qwen, 224, 200),
        ("Qwen2-VL", qwen, 448, 64),
        ("SmolVLM", smolvlm, 448, 10),
    ):
        count = count // 2 if quick else count
        path = write_records(folder, count, side)
        try:
            loader = hp.build_dataloader(
                config(path, *overrides, "packing.seq_len=4096", "dataloader.global_batch_size=1")
            )
        except ConfigError as error:
            print(f"{name:<10} left out: {error}")
            continue
        processor = loader.source.media_layout.processor.processor
        bare, ours = best_times([partial(bare_loop, path, processor), partial(epoch, loader)], 2 if quick else 3)
        loader.close()
        wall, cpu = bare / ours
        print(
            f"{name:<10}{f'{side}x{side}':>9}{count / bare[0]:>9.1f}{count / ours[0]:>9.1f}{wall:>8.2f}{cpu:>8.2f}"
            f"  >= 0.85 {'met' if wall >= 0.85 else 'MISSED'}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer samples and rounds")
    parser.add_argument("--folder", type=Path, help="keep the generated inputs here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.folder or Path(temporary)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        run(folder, options.quick)


if __name__ == "__main__":
    main()
