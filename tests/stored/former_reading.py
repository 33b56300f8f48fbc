"""Runs over records that the last release read differently. Run there, it wrote v2_former_reading.json, once."""

import json
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import hyper_parallel as hp

TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
RUNS = {
    "chat": "data=chat data.path={chats}",
    "uncached": "data=chat data.path={chats} data.cache=false",
    "stream": "data=stream data.kind=chat data.path={chats}",
    "each_turn": "data=chat data.path={chats} data.train_on=each_turn",
    "split": "data=chat data.path={chats} data.split=[3,1]",
    "hash_split": "data=text data.path={texts} data.split=[3,1] data.split_by=hash",
    "blend": "data=blend +data.sources.a.type=chat +data.sources.a.path={chats} "
    "+data.sources.b.type=text +data.sources.b.path={texts} data.stopping_strategy=all_exhausted_without_replacement",
}


def chat(number):
    prompt = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n" if number % 4 == 0 else "q"
    answer = {"role": "assistant", "content": f"{number}" + "<|im_end|>." * (number % 4 == 1)}
    calls = {"tool_calls": [{"name": "f"}]} if number % 4 == 2 else {}
    return {"messages": [{"role": "user", "content": prompt}, answer | calls], "label": int(number % 4 != 3)}


def build(name, folder, tokenizer):
    paths = {"chats": folder / "chats.jsonl", "texts": folder / "texts.jsonl"}
    for path, record in zip(paths.values(), (chat, lambda number: {"text": f"{number}</s>" + "x" * 30}), strict=True):
        path.write_text("".join(json.dumps(record(number)) + "\n" for number in range(16)))
    (folder / "template.jinja").write_text(TEMPLATE)
    shared = f"cache_dir={folder}/cache data.model_assets.chat_template={folder}/template.jinja packing.seq_len=64"
    sizes = "dataloader.global_batch_size=1 dataloader.micro_batch_size=1"
    config = hp.compose_config(f"{RUNS[name].format(**paths)} {shared} {sizes}".split())
    return hp.build_dataloader(config, tokenizer=tokenizer)


def samples_in(batch):
    ids, edges = batch["input_ids"].flatten().tolist(), batch["cu_seq_lens"].tolist()
    return [ids[start:stop] for start, stop in pairwise(edges) if len(set(ids[start:stop])) > 1]


if __name__ == "__main__":
    from tests.data.text.tokenizers_offline import byte_tokenizer

    cases = {}
    for name in RUNS:
        with tempfile.TemporaryDirectory() as folder, build(name, Path(folder), byte_tokenizer()) as loader:
            batches = iter(loader)
            next(batches), next(batches)
            state = loader.state_dict()
            cases[name] = {"state": state, "rest": sorted(each for batch in batches for each in samples_in(batch))}
    Path(sys.argv[1]).write_text(json.dumps(cases, separators=(",", ":")) + "\n")
