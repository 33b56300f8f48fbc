"""Writes `v1_readings`: states of commit 06165e9 on records that later releases read in another way.

It is run twice, as `write_cases.py` is. `python -m tests.stored.write_readings states CHECKOUT`, with 06165e9, writes
the inputs and the states. `... truth CHECKOUT`, with c18fafd, writes their truth, which goes by record: one of which
any token had been delivered is done, and every other is to come as it is read now.
"""

import json
import sys
import tempfile
from collections import Counter
from contextlib import chdir
from itertools import chain, count, islice, repeat
from pathlib import Path

import numpy as np

import hyper_parallel as hp
from tests.stored import cases, runs
from tests.stored.cases import HERE, open_ranks, samples_in, write_tokens

FOLDER = HERE / "v1_readings"
# The tokenizer's own words come first. Each other id is in one record only.
FIRST_WORD = 4
SHAPE = ["packing.seq_len=32", "packing.window=16", "dataloader.global_batch_size=2", runs.TOKENIZER]
DPO, KTO = (["data=chat", f"data.path={name}.jsonl"] for name in ("dpo", "kto"))
KTO_STREAM = ["data=stream", "data.kind=chat", "data.path=kto.jsonl"]
BLEND = [*runs.blend(dpo="type:chat,path:dpo.jsonl", kto="type:chat,path:kto.jsonl"), runs.ONCE]
# Each with the micro-batches after which it is saved. A step has two.
RUNS = {
    "dpo": (DPO, 2),
    "dpo_with_a_split": ([*DPO, "data.split=[3,1]"], 2),
    "dpo_uncached": ([*DPO, "data.cache=false"], 2),
    "kto": (KTO, 4),
    "kto_inside_a_step": (KTO, 7),
    "kto_stream": (KTO_STREAM, 6),
    "kto_stream_at_a_windows_edge": (KTO_STREAM, 4),
    "packed_rows": (["data=text", "data.path=packed.jsonl"], 4),
    "blend": (BLEND, 6),
}


def write_inputs(folder):
    random, numbers = np.random.default_rng(0), count()

    def text():
        return " ".join(f"w{number}" for number in islice(numbers, random.integers(1, 3)))

    def dpo(number):
        """The old reading had no `chosen`, so only a history with an answer in it gave a sample."""
        history = [{"from": role, "value": text()} for role in ["human", "gpt"] * (number % 2) + ["human"]]
        answers = {side: {"from": "gpt", "value": text()} for side in ("chosen", "rejected")}
        return {"conversations": history, **answers}

    def kto(number):
        """The old reading had no `label`, so it trained on the bad answers too."""
        turns = [{"role": role, "content": text()} for role in ("user", "assistant")]
        return {"messages": turns, "label": number % 2 == 0}

    def packed(number):
        """The old reading had no `seq_lengths`, so a row was one sample."""
        lengths = random.integers(2, 5, 1 + number % 3).tolist()
        return {"input_ids": [FIRST_WORD + each for each in islice(numbers, sum(lengths))], "seq_lengths": lengths}

    # The tokenizer has too few words for all three, and only the first two share a run.
    for make, records in ((dpo, 40), (kto, 40), (packed, 30)):
        numbers = count() if make is packed else numbers
        lines = (json.dumps(make(number)) + "\n" for number in range(records))
        (folder / f"{make.__name__}.jsonl").write_text("".join(lines))


def write_state(overrides, micro_batches):
    with hp.build_dataloader(hp.compose_config([*SHAPE, *overrides, "cache_dir=cache"])) as loader:
        batches = islice(chain.from_iterable(repeat(loader)), micro_batches)
        ids = {token for batch in batches for token in batch["input_ids"].flatten().tolist() if token >= FIRST_WORD}
        return {"state": loader.state_dict(), "delivered_ids": sorted(ids)}


def write_truth(name, overrides):
    place = f"{FOLDER.name}/loaders/{name}.json"
    state, ids = cases.read_stored(f"{place}#state"), set(cases.read_stored(f"{place}#delivered_ids"))
    assert state["epoch"] == 0, name
    with open_ranks([*SHAPE, *overrides], 1, "cache") as (loader,):
        whole = Counter(token for batch in loader for sample in samples_in(loader, batch) for token in sample)
    done = {token.record for token in whole if token.id in ids}
    passes = []
    for source in loader.source_names:
        own = Counter({token: number for token, number in whole.items() if token.source == source})
        delivered = Counter({token: number for token, number in own.items() if token.record in done})
        passes.append(
            {"source": source, "delivered": write_tokens(delivered), "to_come": write_tokens(own - delivered)}
        )
    truth = {"overrides": [*SHAPE, *overrides], "ranks": 1, "split": "train", "state": f"{place}#state"}
    counts = {"step": state["step"], "epoch": 0, "tokens_seen": None}
    return truth | counts | {"by_epoch": True, "may_lose": 0, "passes": passes}


def main(what, checkout):
    assert Path(hp.__file__).resolve().is_relative_to(Path(checkout).resolve()), hp.__file__
    if not FOLDER.exists():
        (FOLDER / "inputs").mkdir(parents=True)
        (FOLDER / ".gitattributes").write_text("* -text\n")
        write_inputs(FOLDER / "inputs")
    target = FOLDER / "loaders" if what == "states" else HERE / "truth" / FOLDER.name
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, cases.lay_out(Path(scratch)) as root, chdir(root / FOLDER.name):
        for name, (overrides, micro_batches) in RUNS.items():
            if not (path := target / f"{name}.json").exists():
                value = write_state(overrides, micro_batches) if what == "states" else write_truth(name, overrides)
                path.write_text(json.dumps(value, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
