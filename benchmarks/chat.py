"""The chat transform against bare rendering and tokenising, on one core.

Chat must cost at most twice as much as rendering and tokenising each conversation once. That is measured against
`apply_chat_template`, and against the fastest way that `tokenizers` has: its text alone, then `encode_batch_fast`.
The transform is timed with and without fastokens.
"""

import argparse
import logging
import os
import random
import time
from importlib.util import find_spec
from pathlib import Path

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

from hyper_parallel.data.logger import logger
from hyper_parallel.data.prepare.fastokens_switch import switched_off
from hyper_parallel.data.text import build_text_transform, build_tokenizer

_WORDS = """
the of and to in is that for it as with was on be by at this have from or one had not but what all were when we
there can an your which their said if do will each about how up out them then she many some so these would other
order refund weather temperature delivery recipe function gradient 2024 17 $4.50 (see above), naïve. Thanks!
"""
WORDS = _WORDS.split()
SCHEMA = {"type": "object", "properties": {"query": {"type": "string", "description": "What to look for."}}}
TOOLS = [{"type": "function", "function": {"name": "search", "description": "Search.", "parameters": SCHEMA}}]


def make_records(turns, words, count, with_calls):
    rng = random.Random(0)

    def say():
        return " ".join(rng.choices(WORDS, k=rng.randint(words // 2, words * 3 // 2)))

    def exchange(number):
        yield {"role": "user", "content": say()}
        if with_calls:
            function = {"name": "search", "arguments": {"query": rng.choice(WORDS)}}
            call = {"id": f"call{number:05}", "type": "function", "function": function}
            yield {"role": "assistant", "content": "", "tool_calls": [call]}
            yield {"role": "tool", "content": say(), "tool_call_id": call["id"]}
        yield {"role": "assistant", "content": say()}

    exchanges = range(turns // (4 if with_calls else 2))
    return [
        {"messages": [message for number in exchanges for message in exchange(number)]}
        | ({"tools": TOOLS} if with_calls else {})
        for _ in range(count)
    ]


def best_seconds(jobs, repeats):
    """The least CPU time of each job. They take turns, so that a busy moment hurts all alike."""
    times = [[] for _ in jobs]
    for _ in range(repeats):
        for job, taken in zip(jobs, times, strict=True):
            start = time.process_time()
            job()
            taken.append(time.process_time() - start)
    return [min(taken) for taken in times]


def compare_chat(tokenizer, source, records, repeats):
    # SmolLM2's own template leaves the calls out, which is refused by default.
    options = {"chat_template": source, "template_date": "today", "on_unrendered": "warn"}
    transform = build_text_transform("chat", tokenizer=tokenizer, **options)

    def apply(**options):
        return [
            tokenizer.apply_chat_template(record["messages"], record.get("tools"), chat_template=source, **options)
            for record in records
        ]

    def fastest():
        encodings = tokenizer.backend_tokenizer.encode_batch_fast(apply(tokenize=False), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def without():
        with switched_off():
            transform.batch(records)

    if [sample["input_ids"].tolist() for (sample,) in transform.batch(records)] != fastest():
        raise SystemExit("The transform's ids are not the tokenizer's own.")
    # Past the first records, all of which are compared with the tokenizer's own ids.
    transform.batch(make_records(2, 400, 40, False))
    ours, plain, usual, least = best_seconds([lambda: transform.batch(records), without, apply, fastest], repeats)
    return ours, ours / usual, ours / least, plain / least


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--templates", nargs="*", default=["qwen3", "llama3_1", "gptoss"], help="names in trl")
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    messages, repeats = (400, 2) if args.quick else (1600, 3)
    logger.setLevel(logging.ERROR)
    tokenizer = build_tokenizer(args.tokenizer)
    tokenizer.model_max_length = 10**9
    sources = {"own": None} if tokenizer.chat_template else {}
    if trl := find_spec("trl"):
        folder = Path(trl.origin).parent / "chat_templates"
        sources |= {name: (folder / f"{name}.jinja").read_text() for name in args.templates}

    print("template   turns words calls  ms each  x usual x fastest  without  target")
    for name, source in sources.items():
        for turns, words, with_calls in [(2, 60, False), (20, 60, True), (200, 60, False), (200, 8, False)]:
            records = make_records(turns, words, messages // turns, with_calls)
            seconds, usual, least, plain = compare_chat(tokenizer, source, records, repeats)
            shape = f"{name:10} {turns:5} {words:5} {'yes' if with_calls else 'no':>5}"
            print(f"{shape} {1e3 * seconds / len(records):8.2f} {usual:8.2f} {least:9.2f} {plain:8.2f}  <= 2")


if __name__ == "__main__":
    main()
