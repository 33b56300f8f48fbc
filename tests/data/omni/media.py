"""Media and records for the omni tests."""

import io
import json

import numpy as np
from PIL import Image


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
