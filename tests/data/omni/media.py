"""Media and records for the omni tests."""

import io
import json
import shutil

import numpy as np
from PIL import Image

from hyper_parallel.data.omni.demo import demo_processor


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def chat(*turns, **columns):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": turn} for i, turn in enumerate(turns)], **columns}


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def write_album(folder, count):
    """Records with none to two images, each with its own files and its own answer."""
    records = []
    for number in range(count):
        names = [f"{number}-{place}.png" for place in range((1, 2, 0, 1)[number % 4])]
        for place, name in enumerate(names):
            noise(56 + 28 * (number % 3), 56 + 28 * place, 2 * number + place).save(folder / name)
        records.append(chat("<image>" * len(names) + "Which?", f"Number {number}.", images=names))
    return write_records(folder / "album.jsonl", records)


def qwen_folder(folder, cache_dir, kind, video=None, tokens_per_second=2):
    """The demo's tokenizer with the processor of Qwen2.5-VL or Qwen3-VL. `video` is its video processor's settings."""
    shutil.copytree(demo_processor(cache_dir), folder)
    settings = json.loads((folder / "preprocessor_config.json").read_text()) | {"processor_class": kind}
    files = {"preprocessor_config.json": settings | {"patch_size": 16 if kind == "Qwen3VLProcessor" else 14}}
    if video is not None:
        files["video_preprocessor_config.json"] = video
    if kind == "Qwen2_5_VLProcessor" and tokens_per_second:
        files["config.json"] = {"model_type": "qwen2_5_vl", "vision_config": {"tokens_per_second": tokens_per_second}}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)
