"""The made-up records that write_folders.py gives to Mosaic's writer, and that the tests expect back."""

import numpy as np

EOD = 1
CODECS = ("zstd", "gz", "bz2", "br", "snappy")
TEXTS = [{"text": f"Note {n}: " + "café au lait " * (n % 5 + 1), "score": n % 4} for n in range(24)]
CHATS = [
    {
        "messages": [{"role": "user", "content": f"Say {n}."}, {"role": "assistant", "content": f"It is {n}."}],
        "chosen": f"Yes {n}.",
        "rejected": "No.",
        "prompt": f"Say {n}.",
    }
    for n in range(4)
]
# Each column's encoding and value. Images are added by the writer.
VALUES = {
    "bytes": b"\x00\xff",
    "str": "naïve",
    "int": -(2**40),
    "json": {"a": [1, None]},
    "str_int": 10**30,
    "str_float": 0.1,
    **{f"uint{bits}": 2**bits - 1 for bits in (8, 16, 32, 64)},
    **{f"int{bits}": -100 for bits in (8, 16, 32, 64)},
    **{f"float{bits}": 1.5 for bits in (16, 32, 64)},
    "ndarray": np.array([[1.5, 2.0]], np.float32),
    "ndarray:uint8": np.arange(256).astype(np.uint8),
    "ndarray:int16:2,2": np.array([[1, -2], [3, 4]], np.int16),
}
PIXELS = np.arange(8 * 6 * 3, dtype=np.uint8).reshape(8, 6, 3)

# Rows of documents end to end, as llm-foundry's ConcatTokensDataset cuts them. Each id but EOD occurs once.
ROWS = np.where(np.isin(np.arange(12 * 16) % 32, (4, 11, 15, 22)), EOD, np.arange(12 * 16) + 2).reshape(12, 16)
LONG_ROW = np.arange(300) + 200
TURNS = [
    [{"input_ids": [10, 11, 12], "labels": [13, 14]}],
    [{"input_ids": [20, 21], "labels": [22, EOD]}, {"input_ids": [23], "labels": [24, 25, EOD]}],
    [{"input_ids": [30, 31], "labels": [32, 33]}],
]
LABELLED = [
    {"input_ids": [10, 11, EOD, 12, EOD], "labels": [-100, -100, -100, 12, EOD]},
    {"input_ids": [20, 21, 22, 23, 24, 25, 26, 27, 28], "labels": [-100, 21, -100, -100, 24, 25, -100, 27, 28]},
]
