"""Further loaders, caches and runs of format version 1, as commit 06165e9 wrote them to `v1_more`.

`python -m tests.stored.more_cases CHECKOUT` wrote that folder, once. It ran in a folder that held only `tests`, with
a checkout of that commit as PYTHONPATH.
"""

import csv
import gzip
import hashlib
import json
import os
import shutil
import sys
import tempfile
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import fsspec
import numpy as np

import hyper_parallel as hp
from hyper_parallel.tasks.cli import run_job
from tests.stored.cases import HERE, SHAPE

MORE = HERE / "v1_more"
# Cache keys hold each file's modification time, which git does not keep.
MODIFIED = datetime(2025, 1, 1, tzinfo=UTC)
USER = "tests.stored.user_code"
TOKENIZER = "tokenizer.name=tokenizer"
OMNI = ["data=omni", "tokenizer.name=processor"]
RECORDS = ["data=text", "data.path=text.jsonl", TOKENIZER]
CLASS = f"+data.data_transform={{_target_:{USER}.WordNumbers,offset:3}}"
FUNCTION = f"+data.data_transform={{_target_:{USER}.word_numbers}}"
BOUND = f"+data.data_transform={{_target_:{USER}.shifted_word_numbers,offset:2}}"
DUMMY = ["data=dummy", "data.num_samples=50", "data.min_length=2", "data.max_length=30", "data.vocab_size=40"]
BLEND = [
    "data=blend",
    "+data.sources={a:{type:indexed,path:prepared,weight:2},b:{type:indexed,path:unmasked,weight:1}}",
]
LONG = ["data=text", "data.path=long.jsonl", TOKENIZER, "packing.oversized=split"]
ONE_RANK, SECOND_OF_TWO = {"dp_rank": 0, "dp_size": 1}, {"dp_rank": 1, "dp_size": 2}


def _file(data, path, *more):
    return [f"data={data}", f"data.path={path}", TOKENIZER, *more]


def _own_dataset(with_lengths):
    return [f"data._target_={USER}.counting", f"+data.with_lengths={with_lengths}"]


# Paths are relative to the folder that `lay_out` fills.
LOADERS = {
    "omni": [*OMNI, "data.path=omni.jsonl"],
    "omni_in_a_store": [*OMNI, "data.path=memory://stored/omni.jsonl"],
    "omni_transform_class": _file("omni", "memory://stored/text.jsonl", CLASS),
    "omni_transform_bound": _file("omni", "memory://stored/text.jsonl", BOUND),
    "chat_cached": _file("chat", "chat.jsonl"),
    "text_cached": RECORDS,
    "text_uncached": [*RECORDS, "data.cache=false"],
    "csv_cached": _file("text", "text.csv"),
    "csv_uncached": _file("text", "text.csv", "data.cache=false"),
    "csv_stream": _file("stream", "text.csv"),
    "parquet_cached": _file("text", "text.parquet"),
    "parquet_uncached": _file("text", "text.parquet", "data.cache=false"),
    "parquet_stream": _file("stream", "text.parquet"),
    "txt_cached": _file("text", "text.txt"),
    "txt_stream": _file("stream", "text.txt"),
    "gzip_stream": _file("stream", "text.jsonl.gz"),
    "transform_class_cached": [*RECORDS, CLASS],
    "transform_class_uncached": [*RECORDS, CLASS, "data.cache=false"],
    "transform_class_stream": _file("stream", "text.jsonl", CLASS),
    "transform_function_uncached": [*RECORDS, FUNCTION, "data.cache=false"],
    "transform_function_stream": _file("stream", "text.jsonl", FUNCTION),
    "transform_bound_uncached": [*RECORDS, BOUND, "data.cache=false"],
    "transform_bound_stream": _file("stream", "text.jsonl", BOUND),
    "dataset_with_lengths": _own_dataset(True),
    "dataset_without_lengths": _own_dataset(False),
    "dummy": DUMMY,
    "blend_first_exhausted": [*BLEND, "data.stopping_strategy=first_exhausted"],
    "blend_all_exhausted": [*BLEND, "data.stopping_strategy=all_exhausted"],
    "blend_without_replacement": [*BLEND, "data.stopping_strategy=all_exhausted_without_replacement"],
    "blend_local_weighted": [*BLEND, "data.blend_strategy=local_weighted"],
    "data_sharding": ["data.path=prepared", "dataloader.data_sharding=true"],
    "long_documents": LONG,
    "long_documents_concat": [*LONG, "packing=concat"],
}
RANKS = {"blend_local_weighted": SECOND_OF_TWO, "data_sharding": SECOND_OF_TWO}
# The loaders whose cache entries are kept whole.
CACHED = ["text_cached", "text_uncached", "csv_uncached", "parquet_uncached", "omni_in_a_store"]
RUNS = {
    "indexed": ["data.path=prepared"],
    "gpt": ["data=gpt", "data.path=unmasked"],
    "text": RECORDS,
    "chat": LOADERS["chat_cached"],
    "stream": LOADERS["csv_stream"],
    "blend": BLEND,
    "dummy": DUMMY,
    "omni": LOADERS["omni"],
}
# Of this run the whole folder is kept, and of the others only the config.
WHOLE_RUN = "indexed"
INSPECTED_STEP = 3


@contextmanager
def lay_out(folder):
    """All inputs in one folder, and the omni records also in a store, whose path is the same on every machine."""
    for name in ("tokenizer", "prepared", "unmasked"):
        shutil.copytree(HERE / "v1" / name, folder / name)
    for name in ("text.jsonl", "chat.jsonl"):
        shutil.copy(HERE / "v1" / name, folder)
    shutil.copytree(MORE / "inputs", folder, dirs_exist_ok=True)
    for path in folder.rglob("*"):
        os.utime(path, (MODIFIED.timestamp(),) * 2)
    store = fsspec.filesystem("memory")
    for path in (folder / "omni.jsonl", folder / "text.jsonl", *folder.glob("*.png")):
        store.pipe(f"/stored/{path.name}", path.read_bytes())
        file = store.store[f"/stored/{path.name}"]
        file.created = file.modified = MODIFIED
    try:
        yield folder
    finally:
        store.rm("/stored", recursive=True)


def open_case(name, cache_dir, *overrides):
    cfg = hp.compose_config([*LOADERS[name], *SHAPE, *overrides, f"cache_dir={cache_dir}"])
    return hp.build_dataloader(cfg, **RANKS.get(name, ONE_RANK))


def digest(batch):
    """Of each field's name, type, shape and values. Floats are rounded, since their last bits vary by processor."""
    fields = {
        name: [
            str(tensor.dtype),
            (tensor.double().round(decimals=2) if tensor.is_floating_point() else tensor).tolist(),
        ]
        for name, tensor in batch.items()
    }
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:12]


def next_digests(loader, count):
    digests = []
    while len(digests) < count:
        for batch in loader:
            digests.append(digest(batch))
            if len(digests) == count:
                break
    return digests


def epoch_digests(loader, epochs=2):
    """A list for the rest of this epoch, and one for each that follows."""
    return [[digest(batch) for batch in loader] for _ in range(epochs)]


def cache_entries(cache_dir):
    return sorted(path.relative_to(cache_dir).as_posix() for path in Path(cache_dir).glob("*/[!.]*"))


def inspect_run(run, folder, step=INSPECTED_STEP):
    overrides = ["task=inspect", f"task.run={run}", f"task.step={step}", f"cache_dir={folder}/cache"]
    summary = run_job(hp.compose_config(overrides), folder)
    return relative({key: summary[key] for key in ("epoch", "tokens", "targets", "rows")})


def relative(value):
    return json.loads(json.dumps(value).replace(f"{Path.cwd()}/", ""))


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, separators=(",", ":")) + "\n")


def write_files(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    random = np.random.default_rng(1)

    def text(least, most):
        return " ".join(f"w{number}" for number in random.integers(0, 36, random.integers(least, most)))

    texts = [text(3, 20) for _ in range(60)]
    with open(folder / "text.csv", "w", encoding="utf-8-sig", newline="") as file:
        marks = (" ", "\n", "\r\n", ' "é", ', "\n\n")
        rows = [(each.replace(" ", marks[number % 5], 1), number) for number, each in enumerate(texts)]
        csv.writer(file).writerows([("text", "number"), *rows])
    pq.write_table(pa.table({"text": texts}), folder / "text.parquet", row_group_size=25)
    (folder / "text.txt").write_text("".join(f"{each}\n" for each in texts))
    lines = "".join(json.dumps({"text": each}) + "\n" for each in texts)
    (folder / "text.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))
    documents = [text(30, 110) if number % 3 == 0 else text(2, 12) for number in range(40)]
    (folder / "long.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in documents))


def write_media(folder):
    from PIL import Image
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(HERE / "v1/tokenizer")
    tokenizer.add_tokens(["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }} {% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
        "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    tokenizer.save_pretrained(folder / "processor")
    processor = {
        "processor_class": "Qwen2VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 2,
        "size": {"shortest_edge": 16, "longest_edge": 256},
    }
    write_json(folder / "processor/preprocessor_config.json", processor)
    random = np.random.default_rng(2)
    for number, shape in enumerate([(4, 4), (4, 8), (8, 8), (12, 4)]):
        Image.fromarray(random.integers(0, 256, (*shape, 3), np.uint8)).save(folder / f"{number}.png")
    with open(folder / "omni.jsonl", "w") as file:
        for number in range(36):
            images = [f"{(number + each) % 4}.png" for each in range(number % 3)]
            question, answer = "<image>" * len(images) + f"w{number}", " ".join([f"w{35 - number}"] * (1 + number % 4))
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            file.write(json.dumps({"messages": messages, "images": images}) + "\n")


def keep(source, target):
    """A copy without locks and without this machine's paths."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.lock"))
    for path in target.rglob("*"):
        if path.suffix in (".json", ".jsonl", ".yaml"):
            path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


def write_loaders():
    for name in LOADERS:
        cache_dir = Path("caches", name)
        with open_case(name, cache_dir) as loader:
            past_the_middle = sum(1 for _ in loader) // 2 + 1
        with open_case(name, cache_dir) as loader:
            stored = {"fingerprints": loader.fingerprints(), "before": next_digests(loader, past_the_middle)}
            stored |= {"state": loader.state_dict(), "epochs": epoch_digests(loader)}
        assert stored["state"]["epoch"] == 0 and stored["epochs"][0], name
        write_json(MORE / f"loaders/{name}.json", stored | {"cache": cache_entries(cache_dir)})
        if name in CACHED:
            keep(cache_dir, MORE / cache_dir)


def write_runs():
    for name, overrides in RUNS.items():
        run = Path("runs", name)
        training = ["model=none", "train.max_steps=5", "train.save_every=2", "train.hash_rows=true", "cache_dir=cache"]
        run_job(hp.compose_config([*overrides, *SHAPE, *training]), run)
        if name == WHOLE_RUN:
            keep(run, MORE / run)
        else:
            (MORE / run).mkdir(parents=True)
            shutil.copy(run / "config.yaml", MORE / run)
        with hp.build_dataloader(hp.compose_config([*overrides, *SHAPE, "cache_dir=cache"])) as loader:
            batches = next_digests(loader, 6)
        write_json(MORE / f"runs/{name}.json", {"batches": batches, "inspect": inspect_run(MORE / run, "inspected")})


if __name__ == "__main__":
    assert Path(hp.__file__).resolve().is_relative_to(Path(sys.argv[1]).resolve()), hp.__file__
    MORE.mkdir()
    (MORE / ".gitattributes").write_text("* -text\n")
    (MORE / "inputs").mkdir()
    write_files(MORE / "inputs")
    write_media(MORE / "inputs")
    with tempfile.TemporaryDirectory() as scratch, lay_out(Path(scratch)):
        os.chdir(scratch)
        write_loaders()
        write_runs()
