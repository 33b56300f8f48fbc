"""Other tools' token files, spelled out apart from their readers. Each writer returns the options that it needs."""

import csv
import gzip

import numpy as np

EOD = 50_256


def documents(count=40, seed=0):
    random = np.random.default_rng(seed)
    return [[*random.integers(0, EOD, random.integers(1, 60)).tolist(), EOD] for _ in range(count)]


def _flat(documents, dtype):
    return np.concatenate(documents).astype(dtype), np.cumsum([len(each) for each in documents])


def datatrove(stem, documents, dtype="uint16"):
    tokens, ends = _flat(documents, dtype)
    tokens.tofile(f"{stem}.ds")
    ends.astype("<u8").tofile(f"{stem}.ds.index")
    with open(f"{stem}.ds.metadata", "w") as file:
        file.write(f"gpt2|{tokens.itemsize}\n{len(tokens)}\n1 kT")
    return {}


def dolma(stem, documents, dtype="uint32"):
    tokens, ends = _flat(documents, dtype)
    tokens.tofile(f"{stem}.npy")
    with gzip.open(f"{stem}.csv.gz", "wt", newline="") as file:
        rows = enumerate(zip([0, *ends], ends, strict=False))
        csv.writer(file).writerows((start, end, f'a,\n"{number}', "a.jsonl", number) for number, (start, end) in rows)
    return {}


def llmc(stem, documents, dtype="uint16"):
    tokens, header = _flat(documents, dtype)[0], np.zeros(256, "<i4")
    header[:3] = *{2: (20240520, 1), 4: (20240801, 7)}[tokens.itemsize], len(tokens)
    with open(f"{stem}.bin", "wb") as file:
        file.writelines([header.data, tokens.data])
    return {"eod_id": EOD}


def nanogpt(stem, documents, dtype="uint16"):
    _flat(documents, dtype)[0].tofile(f"{stem}.bin")
    return {"eod_id": EOD, "token_dtype": dtype}


def numpy(stem, documents, dtype="int64"):
    np.save(f"{stem}.npy", _flat(documents, dtype)[0])
    return {"eod_id": EOD}


WRITERS = [datatrove, dolma, llmc, nanogpt, numpy]
