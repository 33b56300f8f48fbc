"""Runs over rankings and media that the last release misread. Run there, it wrote v2_former_media.json, once."""

import json
import shutil
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from PIL import Image

import hyper_parallel as hp
from hyper_parallel.data.omni.demo import write_video

PROCESSOR = Path(__file__).parent / "v1_more" / "inputs" / "processor"


def exchange(question, number):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": f"w{number}"}]


def several_rejected(number):
    return {"question": "w30", "chosen": f"w{number}", "rejected": ["w31", "w32"]}


def image_column(number):
    return {"question": "w30", "chosen": f"w{number}", "rejected": "w31", "images": ["a.png"]}


def media(number):
    return [
        {"messages": exchange([{"type": "video", "video": "a.mp4", "video_start": 2, "crop": 1}], number)},
        {"messages": exchange([{"type": "video", "video": ["a.png"] * 2}], number)},
        {"messages": exchange([{"type": "image", "image": "a.png", "max_pixels": 16}], number)},
        {"messages": exchange("<image> <bbox>", number), "images": ["a.png"], "objects": {"bbox": [[1, 1, 2, 2]]}},
    ][number % 4]


RUNS = {
    "several rejected": (several_rejected, "data=preference"),
    "several rejected, uncached": (several_rejected, "data=preference data.cache=false"),
    "chats with a column of images": (image_column, "data=chat"),
    "pairs with a column of images": (image_column, "data=preference"),
    "options, frames and boxes": (media, "data=omni data.on_error=skip"),
    "Qwen3-VL, which skipped videos": (media, "data=omni data.on_error=skip"),
}


def build(name, folder):
    record, settings = RUNS[name]
    (folder / "a.jsonl").write_text("".join(json.dumps(record(number)) + "\n" for number in range(16)))
    Image.new("RGB", (8, 8), "red").save(folder / "a.png")
    if not (folder / "model").exists():
        write_video(folder / "a.mp4", [Image.new("RGB", (8, 8), "red")] * 8, 2)
        config = shutil.copytree(PROCESSOR, folder / "model") / "preprocessor_config.json"
        if name.startswith("Qwen3"):
            config.write_text(config.read_text().replace("Qwen2VLProcessor", "Qwen3VLProcessor"))
    settings += f" data.path={folder}/a.jsonl tokenizer.name={folder}/model cache_dir={folder}/cache packing.seq_len=32"
    return hp.build_dataloader(hp.compose_config(f"{settings} dataloader.global_batch_size=1".split()))


def samples_in(batch):
    ids, edges = batch["input_ids"].flatten().tolist(), batch["cu_seq_lens"].tolist()
    return [ids[start:stop] for start, stop in pairwise(edges) if len(set(ids[start:stop])) > 1]


if __name__ == "__main__":
    cases = {}
    for name in RUNS:
        with tempfile.TemporaryDirectory() as folder, build(name, Path(folder)) as loader:
            batches = iter(loader)
            next(batches)
            state = loader.state_dict()
            cases[name] = {"state": state, "rest": sorted(each for batch in batches for each in samples_in(batch))}
    Path(sys.argv[1]).write_text(json.dumps(cases, separators=(",", ":")) + "\n")
