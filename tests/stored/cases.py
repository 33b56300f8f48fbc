"""The runs whose states are kept. `python -m tests.stored.cases vN` writes a new version's folder, once."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import hyper_parallel as hp
from hyper_parallel.tasks.cli import run_job

HERE = Path(__file__).resolve().parent
SHAPE = ["packing.seq_len=24", "packing.window=16", "dataloader.global_batch_size=4", "dataloader.micro_batch_size=2"]
SOURCES = "{a:{type:indexed,path:prepared,weight:2},b:{type:stream,path:text.jsonl,weight:[[0,1],[900,3]]}}"
# Each with the micro-batches after which it is saved. Paths are relative to the version's folder.
STATES = {
    "indexed": (["data.path=prepared"], 4),
    "inside_a_step": (["data.path=prepared", "packing=best_fit", "packing.balance=window"], 3),
    "gpt": (["data=gpt", "data.path=unmasked"], 4),
    "cached_text": (["data=text", "data.path=text.jsonl", "tokenizer.name=tokenizer", "packing=concat"], 4),
    "chat": (["data=chat", "data.path=chat.jsonl", "tokenizer.name=tokenizer", "data.cache=false"], 4),
    "stream": (["data=stream", "data.path=text.jsonl", "tokenizer.name=tokenizer", "data.split=[9,1]"], 6),
    "blend": (["data=blend", f"+data.sources={SOURCES}", "tokenizer.name=tokenizer"], 6),
    "strata": (["data=dummy", "data.num_samples=10000000000", "data.min_length=2", "data.max_length=40"], 4),
}
PHASES = "phases=[{start:100,seq_len:10},{start:230,global_batch_size:2,weights:{a:9}}]"


def _parts(kind, *numbers, more=()):
    path = ",".join(f"part{number}.jsonl" for number in numbers)
    return [f"data={kind}", f"data.path=[{path}]", "tokenizer.name=tokenizer", *more]


# The settings of each start of a run. The state is saved before the last, and is resumed under that.
RESUMED = {
    "phases": [[*STATES["blend"][0], PHASES] for _ in range(2)],
    "hash_split": [
        _parts("text", *numbers, more=["data.split=[3,1]", "data.split_by=hash"]) for numbers in ((0, 1), (1, 2))
    ],
    "becomes_a_source": [STATES["indexed"][0], STATES["blend"][0]],
    "excluded": [_parts("text", 0, 1, 2, more=more) for more in ([], ["data.exclude=[{file:part1.jsonl}]"])],
    **{
        f"{kind}_shards": [_parts(kind, 0, 1), _parts(kind, 0, 1, 2), _parts(kind, 1, 2)] for kind in ("text", "stream")
    },
}
TRAINING = ["data.path=prepared", *SHAPE, "model.hidden_size=8", "model.layers=1", "train.hash_rows=true"]
FOLLOWING = 8


def open_loader(overrides, cache_dir):
    return hp.build_dataloader(hp.compose_config([*overrides, *SHAPE, f"cache_dir={cache_dir}"]))


def next_batches(loader, count):
    batches = []
    while len(batches) < count:
        for batch in loader:
            batches.append({name: tensor.tolist() for name, tensor in batch.items()})
            if len(batches) == count:
                break
    return batches


def write_inputs():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<unk>", "<end>", "user", "assistant", *(f"w{number}" for number in range(36))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", unk_token="<unk>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    tokenizer.save_pretrained("tokenizer")
    random = np.random.default_rng(0)

    def text(most):
        return " ".join(random.choice(words[4:], random.integers(1, most)))

    def chat():
        return {"messages": [{"role": role, "content": text(10)} for role in ("user", "assistant")]}

    Path("text.jsonl").write_text("".join(json.dumps({"text": text(30)}) + "\n" for _ in range(40)))
    Path("chat.jsonl").write_text("".join(json.dumps(chat()) + "\n" for _ in range(40)))


def write_version(scratch):
    write_inputs()
    for output, case in (("prepared", "chat"), ("unmasked", "cached_text")):
        prepare = ["task=prepare", f"task.output={output}", f"cache_dir={scratch}", *STATES[case][0][:3]]
        run_job(hp.compose_config(prepare), scratch / output)
        shutil.rmtree(f"{output}/.receipts")
        manifest = Path(f"{output}/manifest.json")
        manifest.write_text(manifest.read_text().replace(f"{Path.cwd()}/", ""))
    lines = Path("text.jsonl").read_text().splitlines(keepends=True)
    for part in range(3):
        Path(f"part{part}.jsonl").write_text("".join(lines[part::3]))
    Path("states").mkdir()
    for name, (overrides, count) in STATES.items():
        with open_loader(overrides, scratch) as loader:
            next_batches(loader, count)
            stored = {"overrides": overrides, "state": loader.state_dict(), "batches": next_batches(loader, FOLLOWING)}
        Path(f"states/{name}.json").write_text(json.dumps(stored, separators=(",", ":")) + "\n")
    for name, starts in RESUMED.items():
        stored = {"state": None}
        for overrides in starts:
            with open_loader(overrides, scratch) as loader:
                if stored["state"]:
                    loader.load_state_dict(stored["state"])
                stored["overrides"] = overrides
                if overrides is not starts[-1]:
                    next_batches(loader, 4)
                    stored["state"] = loader.state_dict()
                else:
                    stored["batches"] = next_batches(loader, FOLLOWING)
        Path(f"states/{name}.json").write_text(json.dumps(stored, separators=(",", ":")) + "\n")
    run_job(hp.compose_config([*TRAINING, "train.max_steps=5", "train.save_every=2"]), scratch / "train")
    shutil.copytree(scratch / "train/checkpoints/step-00000002", "checkpoint")
    metrics = map(json.loads, (scratch / "train/metrics.jsonl").read_text().splitlines()[2:])
    Path("steps.json").write_text(json.dumps([[step["row_hash"], step["loss"]] for step in metrics]) + "\n")


if __name__ == "__main__":
    (HERE / sys.argv[1]).mkdir()
    os.chdir(HERE / sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        write_version(Path(folder))
