"""Runs over traces that the last release misread. Run there, it wrote v2_former_traces.json, once."""

import json
import sys
import tempfile
from pathlib import Path

import hyper_parallel as hp
from tests.stored.former_reading import samples_in

# It holds one call a turn, and prints arguments that are text as they are.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% for c in (m.tool_calls or [])[:1] %}{{ c.function.name }}"
    "{{ c.function.arguments if c.function.arguments is string else c.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}"
)
RUNS = {
    "chat": "data=chat data.path={chats}",
    "stream": "data=stream data.kind=chat data.path={chats}",
    "each_turn": "data=chat data.path={chats} data.train_on=each_turn",
    "text": "data=text data.path={texts}",
}


def trace(number):
    asked, answer = {"role": "user", "content": f"{number}"}, {"role": "assistant", "content": "a"}
    calls = [{"id": name, "name": name, "arguments": '{"x":"\\u00f8"}'} for name in "fg"]
    results = [{"role": "tool", "content": name, "tool_call_id": name} for name in "gf"]
    return [
        {"messages": [asked, {"role": "assistant", "tool_calls": calls}, *results, answer]},
        {"messages": [asked, answer | {"content": "<think>r</think>a"}]},
        {"messages": [asked, answer | {"channel": "analysis"}, answer | {"channel": "final"}]},
        {"messages": [asked, answer | {"do_train": False}]},
        {"instructions": "s", "input": [asked], "output": [{"type": "web_search_call"}, answer]},
        {"messages": [asked | {"content": f"<image>{number}"}, answer], "images": ["a.png"]},
        {"messages": [asked, {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{cut"}]}]},
    ][number % 7]


def build(name, folder, tokenizer, *more):
    paths = {"chats": folder / "chats.jsonl", "texts": folder / "texts.jsonl"}
    for path, record in zip(paths.values(), (trace, lambda number: {"text": f"{number:040}</s>\n"}), strict=True):
        path.write_text("".join(json.dumps(record(number)) + "\n" for number in range(14)))
    (folder / "template.jinja").write_text(TEMPLATE)
    shared = f"cache_dir={folder}/cache data.model_assets.chat_template={folder}/template.jinja packing.seq_len=128"
    sizes = "dataloader.global_batch_size=1 dataloader.micro_batch_size=1"
    config = hp.compose_config([*f"{RUNS[name].format(**paths)} {shared} {sizes}".split(), *more])
    return hp.build_dataloader(config, tokenizer=tokenizer)


if __name__ == "__main__":
    from tests.data.text.tokenizers_offline import byte_tokenizer

    cases = {}
    for name in RUNS:
        with tempfile.TemporaryDirectory() as folder, build(name, Path(folder), byte_tokenizer()) as loader:
            batches = iter(loader)
            next(batches)
            state = loader.state_dict()
            cases[name] = {"state": state, "rest": sorted(each for batch in batches for each in samples_in(batch))}
    Path(sys.argv[1]).write_text(json.dumps(cases, separators=(",", ":")) + "\n")
