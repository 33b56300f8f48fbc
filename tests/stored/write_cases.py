"""Writes `v2_full`, and the truth of every case, with the code of commit c18fafd. It never changes a file that exists.

`python -m tests.stored.write_cases CHECKOUT` runs in a folder that holds only `tests`, with that commit installed.

Beside a case's settings, its truth has the `step`, `epoch` and `tokens_seen` of its state, `tokens_in_step` of a step
that was begun, and the `rows` that follow under data=gpt. Any other case has `passes`: one for each source, or for each
rank's shard of it under local_weighted.

    delivered, to_come   the tokens of the current pass, on all ranks. Where several passes were open at once, `to_come`
                         has a token as often as it takes to end them all.
    whole                the tokens of a pass, where they are not those two together. Empty for a very long pass.
    further              how many passes max_passes allows after this one; below 0 if it cuts this one short.
    total                the tokens that were still to come up to max_passes.
    unfinished           the pass does not end within a test.

`by_epoch` says that an epoch is one pass of each source, and `may_lose` how many of its tokens drop_last or skip_steps
may take. `mixes_passes` marks all_exhausted, which may pack short passes together.
"""

import json
import math
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import chdir
from itertools import count, islice, takewhile
from pathlib import Path

import numpy as np

import hyper_parallel as hp
from hyper_parallel.data.indexed import IndexedWriter
from hyper_parallel.tasks.cli import run_job
from tests.stored import cases, runs
from tests.stored.cases import HERE, compose, deliveries, open_ranks, rows_in, samples_in, tokens_in, write_tokens
from tests.stored.wholeness import times

FULL = HERE / "v2_full"
WORDS = 500
FOLLOWING_ROWS = 14
# A pass with more tokens is stored without what it had delivered, and the pass after it is not judged.
LONG_PASS = 100_000


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, separators=(",", ":")) + "\n")


def write_records(path, records):
    path.write_text("".join((each if isinstance(each, str) else json.dumps(each)) + "\n" for each in records))


def write_tokenised(folder):
    """No id is in two places."""
    random, ids = np.random.default_rng(0), count(4)

    def documents(number, most=14, long_every=0, longest=0):
        lengths = random.integers(2, most + 1, number)
        if long_every:
            lengths[::long_every] = random.integers(17, longest + 1, len(lengths[::long_every]))
        return [list(islice(ids, length)) for length in lengths]

    corpora = {"a": (32, 14, 11, 30), "b": (28,), "tiny": (3, 8), "books": (24, 12, 2, 70)}
    for name, shape in corpora.items():
        with IndexedWriter(folder / name, "uint16") as writer:
            for document in documents(*shape):
                writer.add_document(document)
    files = {"part0": (20,), "part1": (20,), "part2": (20,), "books": (24, 12, 2, 70)}
    for name, shape in files.items():
        write_records(folder / f"{name}.jsonl", [{"input_ids": each} for each in documents(*shape)])
    write_records(folder / "several.jsonl", [{"samples": documents((number + 1) % 4, 10)} for number in range(32)])
    bad = ['{"input_ids": [1,' if n % 7 == 5 else {"input_ids": each} for n, each in enumerate(documents(40))]
    write_records(folder / "bad.jsonl", bad)
    # The second half of each is its targets, so some long ones have none left once they are truncated.
    masked = [(each, len(each) // 2) for each in documents(36, 14, 4, 40)]
    write_records(
        folder / "masked.jsonl", [{"input_ids": each, "labels": [-100] * half + each[half:]} for each, half in masked]
    )
    write_json(folder / "order.json", random.permutation(32).tolist())
    plain = [list(range(number, number + 2 + number % 9)) for number in range(60)]
    write_records(folder / "a.jsonl", [{"input_ids": each, "labels": each} for each in plain])


def write_conversations(folder):
    """No word is twice in a file."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    words = ["<unk>", "<end>", "user", "assistant", *(f"w{number}" for number in range(WORDS))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", unk_token="<unk>")
    tokenizer.chat_template = (HERE / "v1/tokenizer/chat_template.jinja").read_text()
    tokenizer.save_pretrained(folder / "tokenizer")
    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    tokenizer.add_tokens(["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"], special_tokens=True)
    tokenizer.chat_template = (HERE / "v1_more/inputs/processor/chat_template.jinja").read_text()
    tokenizer.save_pretrained(folder / "processor")
    shutil.copy(HERE / "v1_more/inputs/processor/preprocessor_config.json", folder / "processor")
    for image in (HERE / "v1_more/inputs").glob("*.png"):
        shutil.copy(image, folder)
    random = np.random.default_rng(1)

    def turns(*roles, images=0):
        texts = [" ".join(islice(unused, random.integers(1, 4))) for _ in roles]
        texts[0] = "<image>" * images + texts[0]
        return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]

    kinds = {
        "pairs": lambda n: {"prompt": turns("user"), "chosen": turns("assistant"), "rejected": turns("assistant")},
        "turns": lambda n: {"messages": turns("user", "assistant", "user", "assistant")},
        "omni": lambda n: {
            "messages": turns("user", "assistant", images=n % 3),
            "images": [f"{(n + each) % 4}.png" for each in range(n % 3)],
        },
    }
    for name, make in kinds.items():
        unused = iter(words[4:])
        write_records(folder / f"{name}.jsonl", map(make, range(36 if name == "omni" else 24)))


def write_run_folder(name, overrides):
    """Kept without locks and without this machine's paths."""
    training = ["train.max_steps=3", "train.save_every=2", "cache_dir=cache"]
    training += ["train.keep_checkpoints=1"] * ("model=none" not in overrides)
    run_job(hp.compose_config([*runs.SMALL, *overrides, *training]), Path("runs", name))
    kept = shutil.copytree(Path("runs", name), FULL / "runs" / name, ignore=shutil.ignore_patterns("*.lock"))
    for path in kept.rglob("*"):
        if path.suffix in (".json", ".jsonl", ".yaml"):
            path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


def run_to_state(run):
    """The state, the pieces delivered since the sources last began anew, and the tokens of a step that was begun."""
    state, pieces, in_step = None, [], 0
    for start in run.starts:
        with open_ranks(start.overrides, run.ranks, "cache", run.split, state) as loaders:
            coming, state = deliveries(loaders), loaders[-1].state_dict()
            keeps_places = (
                state["version"] == 2 and "data=blend" in start.overrides and runs.ONCE not in start.overrides
            )
            while not start.stop(state):
                delivery = next(coming)
                assert delivery.epoch < 4, "The run has passed its stop."
                state, own = loaders[-1].state_dict(), []
                for loader, batch in zip(loaders, delivery.batches, strict=True):
                    own += [] if "data=gpt" in start.overrides else samples_in(loader, batch)
                pieces = pieces + own if keeps_places or state["epoch"] == delivery.epoch else []
                in_step = in_step + sum(map(len, own)) if state["micro_batch"] else 0
            if start.set_epoch is not None:
                loaders[-1].set_epoch(start.set_epoch)
                state, pieces = loaders[-1].state_dict(), pieces if keeps_places else []
    return state, pieces, in_step


def of_source(tokens, source):
    return Counter({token: number for token, number in tokens.items() if token.source == source})


def describe_pass(source, delivered, to_come, whole, **more):
    described = {"source": source, "delivered": write_tokens(delivered), "to_come": write_tokens(to_come), **more}
    return described if whole == delivered + to_come else {**described, "whole": write_tokens(whole)}


def passes_by_epoch(run, overrides, state, pieces):
    """What is to come is what the release itself gives, with nothing dropped or skipped."""
    whole_steps = ["dataloader.drop_last=false", "train.skip_steps=[]"]
    epochs = [Counter(), Counter()]
    with open_ranks([*overrides, *whole_steps], run.ranks, "cache", run.split, state) as loaders:
        for delivery in takewhile(lambda each: each.epoch < state["epoch"] + 2, deliveries(loaders)):
            epochs[delivery.epoch - state["epoch"]].update(tokens_in(loaders, delivery))
        names = loaders[0].source_names
    delivered = Counter(token for piece in pieces for token in piece)
    if epochs[1].total() > LONG_PASS:
        delivered = epochs[1] = Counter()
    return [describe_pass(name, *(of_source(each, name) for each in (delivered, *epochs))) for name in names]


def whole_passes(run, overrides, cfg, seq_len):
    """Each source's tokens, and under local_weighted each rank's, from a new run that gives every sample once."""
    once = ["phases=[]", f"packing.seq_len={seq_len}", "data.max_passes=null"]
    for name in cfg.data.get("sources", ()):
        once += [runs.ONCE, f"data.sources.{name}.weight=1", f"data.sources.{name}.max_passes=null"]
    ranks = run.ranks if cfg.data.get("blend_strategy") == "local_weighted" else 1
    passes = {}
    with open_ranks([*overrides, *once], ranks, "cache") as loaders:
        for rank, loader in enumerate(loaders):
            for token in (token for batch in loader for sample in samples_in(loader, batch) for token in sample):
                passes.setdefault((token.source, rank), Counter())[token] += 1
    return sorted(passes.items())


def passes_by_count(run, overrides, cfg, state, pieces):
    """A source is in the pass of the token that it has delivered most often."""
    with open_ranks(overrides, run.ranks, "cache", state=state) as loaders:
        seq_len, names, given = loaders[0].seq_len, loaders[0].source_names, Counter()
        caps = {name: cfg.data.get("sources", {}).get(name, cfg.data).get("max_passes") for name in names}
        for delivery in islice(deliveries(loaders), 600 if any(caps.values()) else 0):
            given.update(tokens_in(loaders, delivery))
    passes = []
    for (name, _), whole in whole_passes(run, overrides, cfg, seq_len):
        seen, more = Counter(), {"unfinished": True} if name in run.unfinished else {}
        for piece in pieces:
            # A source may have been renamed since, and a sample may be excluded or truncated further by now.
            seen += Counter(token if token.source in names else token._replace(source=name) for token in piece) & whole
        begun = max(1, *(math.ceil(seen[token] / number) for token, number in whole.items()))
        if caps[name]:
            earlier = 0 if "sources" in cfg.data else state["epoch"]
            more |= {"further": caps[name] - earlier - begun, "total": of_source(given, name).total()}
        to_come = times(whole, begun) - seen
        if not to_come and not caps[name]:
            to_come = whole
        if more.get("further") == -1:
            to_come, more["further"] = Counter(), 0
        passes.append(describe_pass(name, whole - to_come, to_come, whole, **more))
    return passes


def write_case(folder, name, run):
    state, pieces, in_step = run_to_state(run)
    place = run.state or f"{folder}/loaders/{name}.json#state"
    if run.state:
        stored = cases.read_stored(run.state)
        assert all(stored[key] == state[key] for key in ("version", "epoch", "step", "bins", "checksum")), name
        state = stored
    elif not (path := HERE / place.split("#")[0]).exists():
        write_json(path, {"state": state})
    overrides = [each for each in run.resumed or run.starts[-1].overrides if each != runs.FIRST_ORDER]
    truth = {"overrides": overrides, "ranks": run.ranks, "split": run.split, "state": place}
    with open_ranks(overrides, run.ranks, "cache", run.split, state) as loaders:
        first = loaders[0]
        truth |= {"step": first.step, "epoch": first.epoch, "tokens_seen": first.tokens_seen, "tokens_in_step": in_step}
        step_tokens = first.global_batch_size * first.seq_len
        if "data=gpt" in overrides:
            return truth | {"rows": [rows_in(each) for each in islice(deliveries(loaders), FOLLOWING_ROWS)]}
    cfg = compose(overrides)
    strategy = cfg.data.get("stopping_strategy", "all_exhausted_without_replacement")
    if run.unfinished == ("data",):
        delivered = write_tokens(Counter(token for piece in pieces for token in piece))
        return truth | {"endless": True, "passes": [{"source": "data", "delivered": delivered}]}
    if run.split != "train" or (strategy == "all_exhausted_without_replacement" and not cfg.data.max_passes):
        may_lose = step_tokens if cfg.dataloader.drop_last or cfg.train.skip_steps else 0
        return truth | {
            "by_epoch": True,
            "may_lose": may_lose,
            "passes": passes_by_epoch(run, overrides, state, pieces),
        }
    passes = passes_by_count(run, overrides, cfg, state, pieces)
    return truth | {"mixes_passes": strategy == "all_exhausted", "passes": passes}


def main(checkout):
    assert Path(hp.__file__).resolve().is_relative_to(Path(checkout).resolve()), hp.__file__
    if not FULL.exists():
        (FULL / "inputs").mkdir(parents=True)
        (FULL / ".gitattributes").write_text("* -text\n")
        write_tokenised(FULL / "inputs")
        write_conversations(FULL / "inputs")
    with tempfile.TemporaryDirectory() as scratch, cases.lay_out(Path(scratch)) as root:
        for name, overrides in runs.FOLDERS.items():
            if not (FULL / "runs" / name).exists():
                with chdir(root / "v2_full"):
                    write_run_folder(name, overrides)
        new = {("v2_full", name): run for name, run in runs.new_runs().items()}
        for (folder, name), run in {**new, **runs.older_runs(HERE)}.items():
            if not (path := HERE / f"truth/{folder}/{name}.json").exists():
                with chdir(root / folder):
                    write_json(path, write_case(folder, name, run))


if __name__ == "__main__":
    main(sys.argv[1])
