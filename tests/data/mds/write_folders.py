"""Writes `folders/` with Mosaic's own writer. They were written by mosaicml-streaming 0.13.0.

That package pins old libraries, so run this in an environment of its own: `python write_folders.py`.
"""

import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np
from PIL import Image
from records import CHATS, CODECS, LABELLED, LONG_ROW, PIXELS, ROWS, TEXTS, TURNS, VALUES
from streaming.base.format.mds.writer import MDSWriter
from streaming.base.util import merge_index

ROOT = Path(__file__).resolve().parent / "folders"


def write(name, columns, records, **options):
    with MDSWriter(out=str(ROOT / name), columns=columns, **options) as writer:
        for record in records:
            writer.write(record)


def converted(records, convert):
    return [{name: convert(value) for name, value in record.items()} for record in records]


def int32(ids):
    return np.array(ids, np.int32)


def int64_bytes(ids):
    return np.array(ids, np.int64).tobytes()


shutil.rmtree(ROOT, ignore_errors=True)
write("text", {"text": "str", "score": "int"}, TEXTS, size_limit=800)
for codec in CODECS:
    write(f"text_{codec}", {"text": "str", "score": "int"}, TEXTS, compression=codec)
write("chat", {"messages": "json"}, CHATS)
write("pairs", dict.fromkeys(("prompt", "chosen", "rejected"), "str"), CHATS)
write("pickled", {"text": "str", "extra": "pkl"}, [{"text": "a", "extra": {1}}])

image = Image.fromarray(PIXELS)
values = VALUES | {"str_decimal": Decimal("1.10")} | dict.fromkeys(("pil", "png", "jpeg"), image)
values |= {"list[pil]": [image], "list[png]": [image, image], "list[jpeg]": [], "jpeg_array": [b"ab", b"c"]}
write("values", {name: name for name in values}, [values], compression="zstd")
pictures = [{"image": image, "messages": chat["messages"]} for chat in CHATS[:2]]
write("pictures", {"image": "pil", "messages": "json"}, pictures)

rows = [{"tokens": row} for row in ROWS]
write("tokens", {"tokens": "ndarray:int32"}, converted(rows, int32), size_limit=520)
write("tokens_bytes", {"tokens": "bytes"}, converted(rows, int64_bytes))
write("tokens_uint16", {"tokens": "bytes"}, [{"tokens": LONG_ROW.astype(np.uint16).tobytes()}])
write("tokens_wide", {"tokens": "ndarray", "url": "str"}, [{"tokens": LONG_ROW.astype(np.uint16), "url": "a"}] * 2)
for part in (0, 1):
    half = converted(rows[6 * part : 6 * part + 6], int32)
    write(f"merged/{part}", {"tokens": "ndarray:int32"}, half, compression="zstd:7")
merge_index([str(ROOT / f"merged/{part}/index.json") for part in (0, 1)], str(ROOT / "merged"))

names, first_turns = ("input_ids", "labels"), [turns[0] for turns in TURNS]
write("turns", {"turns": "json"}, [{"turns": turns} for turns in TURNS])
write("turn_bytes", dict.fromkeys(names, "bytes"), converted(first_turns, int64_bytes))
write("turn_arrays", dict.fromkeys(names, "ndarray:int32"), converted(first_turns, int32))
write("labelled", dict.fromkeys(names, "ndarray:int32"), converted(LABELLED, int32))
write("shifted", dict.fromkeys(names, "json"), [{"input_ids": [5, 6, 7, 8], "labels": [6, 7, 8, 9]}])
write("tagged", dict.fromkeys(names, "json"), [{"input_ids": [5, 6], "labels": [0, 2]}] * 4)
write("first_masked", dict.fromkeys(names, "json"), [{"input_ids": [5, 1, 7, 8], "labels": [-100, 1, -100, 8]}])
write("packed", dict.fromkeys(("input_ids", "position_ids"), "json"), [{"input_ids": [5, 6], "position_ids": [0, 0]}])
padded = {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "labels": [7, 8]}
write("padded_prompt", dict.fromkeys(padded, "json"), [padded])
