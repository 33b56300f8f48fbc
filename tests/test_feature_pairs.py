"""Any kind of data with any options keeps the first law and works with every task, or is refused."""

import itertools
import json
import random
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.batching.get_batch import target_ids
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.modeling.preference import dpo_share
from hyper_parallel.tasks.cli import run_job
from tests.runs import Bigram
from tests.shards import write_shard
from tests.stored.cases import HERE
from tests.tasks.configs import compose

DATA = {
    "indexed": ["data=indexed", "data.path=pairs"],
    "token file": ["data=indexed", "data.path=tokens.npy", "data.eod_id=1"],
    "gpt": ["data=gpt", "data.path=pairs"],
    "text": ["data=text", "data.path=text.jsonl"],
    "uncached text": ["data=text", "data.path=text.jsonl", "data.cache=false"],
    "stream": ["data=stream", "data.path=text.jsonl"],
    "chat": ["data=chat", "data.path=chat.jsonl"],
    "turns": ["data=chat", "data.path=chat.jsonl", "data.train_on=each_turn"],
    "preference": ["data=preference", "data.path=preference.jsonl"],
    "preference stream": ["data=stream", "data.kind=preference", "data.path=preference.jsonl"],
    "blend": ["data=blend", "+data.sources={a:{type:text,path:text.jsonl},b:{type:chat,path:chat.jsonl}}"],
    "stream blend": ["data=blend", "+data.sources={a:{type:stream,path:text.jsonl},b:{type:chat,path:chat.jsonl}}"],
}
MEDIA = ["data=omni", f"data.path={HERE}/v1_more/inputs/omni.jsonl", f"tokenizer.name={HERE}/v1_more/inputs/processor"]
# These change no target of an epoch.
NEUTRAL = {
    "longer rows": ["phases=[{start:150,seq_len:96}]"],
    "batch ramp": ["phases=[{start:150,global_batch_size:8}]"],
    "max_passes": ["data.max_passes=1"],
    "provenance": ["dataloader.provenance=true"],
    "shared prefixes": ["packing.share_prefixes=true"],
    "context slices": ["parallel.cp=2", "parallel.cp_layout=per_document"],
    "flatten": ["dataloader.get_batch.flatten=true"],
    "pad_multiple": ["packing.pad_multiple=2"],
    "pad=longest": ["packing.pad=longest"],
    "lockstep": ["packing.balance=lockstep"],
    "balance=window": ["packing.balance=window"],
    "fields": ["+fields.score=sample"],
    "in order": ["dataloader.sampler_type=single"],
    "unpacked": ["packing.strategy=none"],
    "greedy": ["packing.strategy=greedy"],
    "micro-batches": ["dataloader.micro_batch_size=2"],
    "small window": ["packing.window=7"],
}
LOSSY = {
    "exclude": ["data.exclude=[{file:FILE,record:3}]"],
    "where": ["data.where='length % 5 > 0'"],
    "repeats": ["data.repeats='length % 3 * 0.75'"],
    "join_by": ["data.join_by=score"],
    "hash split": ["data.split=[3,1]", "data.split_by=hash"],
    "skip_steps": ["train.skip_steps=[2]"],
    "concat": ["packing.strategy=concat"],
    "short rows": ["packing.seq_len=20", "packing.oversized=cut"],
}
OPTIONS = NEUTRAL | LOSSY
TASKS = [["task=plan", "task.report=false"], ["task=inspect", "task.step=1"], ["task=verify"]]
FILES = {"indexed": "pairs.bin", "token file": "tokens.npy", "blend": "text.jsonl", "stream blend": "text.jsonl"}
NAMED = [
    ("preference", ["longer rows", "shared prefixes", "lockstep"]),
    ("preference stream", ["batch ramp", "lockstep", "fields"]),
    ("token file", ["exclude", "provenance"]),
    ("turns", ["context slices", "fields"]),
]


def draw(seed):
    chance = random.Random(seed)
    while True:
        options = chance.sample(sorted(OPTIONS), 3)
        keys = [each.partition("=")[0] for name in options for each in OPTIONS[name]]
        if len(keys) == len(set(keys)):
            return sorted(DATA)[seed % len(DATA)], options


def write_files(folder):
    chance = random.Random(0)

    def text():
        return " ".join(f"w{chance.randrange(36)}" for _ in range(chance.randint(1, 5)))

    def turns(*roles):
        return [{"role": role, "content": text()} for role in roles]

    kinds = {
        "text": lambda: {"text": " ".join(text() for _ in range(chance.randint(1, 9)))},
        "chat": lambda: {"messages": turns("user", "assistant") + turns("user", "assistant")},
        "preference": lambda: {"prompt": turns("user"), "chosen": turns("assistant"), "rejected": turns("assistant")},
    }
    for name, make in kinds.items():
        records = [make() | {"score": number} for number in range(48)]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    documents = [[chance.randrange(4, 40) for _ in range(chance.randint(1, 40))] + [1] for _ in range(48)]
    write_shard(folder / "pairs", documents)
    np.save(folder / "tokens.npy", np.concatenate(documents).astype("uint16"))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("features"))


def file_of(data):
    return FILES.get(data) or next(each for each in DATA[data] if "path=" in each).partition("=")[2]


def configure(data, options):
    base = [f"tokenizer.name={HERE}/v1/tokenizer", "cache_dir=cache", "packing.seq_len=64"]
    own = [each.replace("FILE", file_of(data)) for name in options for each in OPTIONS[name]]
    return compose([*DATA[data], *base, "dataloader.global_batch_size=4", *own])


def take_steps(cfg, dp_size, state=None, most=None):
    """Each step's targets over all ranks, with the token before each, and the state after them."""
    steps = []
    with ExitStack() as stack:
        places = itertools.product(range(dp_size), range(cfg.parallel.cp))
        loaders = [
            stack.enter_context(hp.build_dataloader(cfg, dp_rank=rank, dp_size=dp_size, cp_rank=context))
            for rank, context in places
        ]
        for loader in loaders if state else ():
            loader.load_state_dict(json.loads(json.dumps(state)))
        for parts in itertools.islice(zip(*(loader.steps() for loader in loaders), strict=True), most):
            steps.append(Counter())
            assert len(set(map(len, parts))) == 1
            preferences = 0
            for model_inputs, loss_inputs in (
                loader.get_batch(batch) for loader, part in zip(loaders, parts, strict=True) for batch in part
            ):
                before, targets = model_inputs["input_ids"].flatten(), target_ids(loss_inputs).flatten()
                before = before[loss_inputs["target_places"]] if "target_places" in loss_inputs else before
                pairs = [pair for pair in zip(before.tolist(), targets.tolist(), strict=True) if pair[1] >= 0]
                steps[-1].update(pairs)
                assert all(len(loss_inputs[name]) == len(pairs) for name in cfg.fields)
                preferences += len(loss_inputs.get("pairs", ()))
            assert preferences == loss_inputs.get("num_pairs_in_batch", 0) * cfg.parallel.cp
            assert loss_inputs["num_items_in_batch"] == max(steps[-1].total(), 1)
        return steps, loaders[0].state_dict()


def check(data, options):
    cfg = configure(data, options)
    steps, _ = take_steps(cfg, 1)
    head, state = take_steps(cfg, 4 // cfg.dataloader.micro_batch_size, most=1)
    assert head + take_steps(cfg, 2, state)[0] == steps
    if data != "gpt" and "blend" not in data and NEUTRAL.keys() >= set(options):
        assert sum(steps, Counter()) == sum(take_steps(configure(data, []), 1)[0], Counter())
    for task in TASKS:
        cfg.task = compose(task).task
        run_job(cfg, "run")
    if data != "gpt":
        cfg.task = compose(["task=locate", f"task.file={file_of(data)}"]).task
        records = {piece["record"] for piece in run_job(cfg, "run")["pieces"]}
        if "blend" not in data and not {"hash split", "short rows", "where", "repeats"} & set(options):
            assert records == set(range(1, 49)) - ({3} if "exclude" in options else set())


@pytest.mark.parametrize(("data", "options"), NAMED, ids=str)
def test_features_work_together(folder, monkeypatch, data, options):
    monkeypatch.chdir(folder)
    check(data, options)


@pytest.mark.parametrize(("data", "options"), list(map(draw, range(len(DATA)))), ids=str)
@pytest.mark.sweep(every=3)
def test_any_features_work_together_or_are_refused_at_the_start(folder, monkeypatch, data, options):
    monkeypatch.chdir(folder)
    try:
        hp.build_dataloader(configure(data, options), dp_rank=0, dp_size=1, cp_rank=0).close()
    except ConfigError as error:
        keys = [each.strip("+").partition("=")[0].split(".")[-1] for name in options for each in OPTIONS[name]]
        assert any(key.replace("strategy", "packing=") in str(error) for key in keys)
    else:
        check(data, options)


def samples_in(loader, batch):
    """Each sample's origin and targets, and each image's pixels."""
    model_inputs, loss_inputs = loader.get_batch(batch)
    targets = target_ids(loss_inputs)[target_ids(loss_inputs) >= 0]
    origins = enumerate(loader.origins(batch))
    found = [(*origin, *targets[loss_inputs["target_sample"] == number].tolist()) for number, origin in origins]
    if "pixel_values" in model_inputs:
        patches = model_inputs["image_grid_thw"].prod(1).tolist()
        assert (model_inputs["mm_token_type_ids"] == 1).sum() * 4 == sum(patches)
        found += [image.numpy().tobytes() for image in model_inputs["pixel_values"].split(patches)]
    return Counter(found)


@pytest.mark.parametrize(
    "data",
    [MEDIA, DATA["stream"], DATA["preference"], [*DATA["turns"], *NEUTRAL["shared prefixes"]]],
    ids=["media", "stream", "pairs", "shared prefixes"],
)
def test_lockstep_moves_samples_only_within_their_step_also_after_a_resume_on_other_ranks(folder, monkeypatch, data):
    monkeypatch.chdir(folder)

    def run(balance, dp_size, state=None):
        """Each step's micro-batches, and the state after the first step."""
        options = ["dataloader.global_batch_size=6", "packing.attention_ratio=1", f"packing.balance={balance}"]
        base = [f"tokenizer.name={HERE}/v1/tokenizer", "cache_dir=cache", "packing.seq_len=40", "packing.oversized=cut"]
        cfg, steps, states = compose([*base, *data, *options, *NEUTRAL["provenance"]]), {}, []
        for rank in range(dp_size):
            with hp.build_dataloader(cfg, dp_rank=rank, dp_size=dp_size) as loader:
                if state:
                    loader.load_state_dict(state)
                for number, step in enumerate(loader.steps()):
                    steps.setdefault(number, []).extend(samples_in(loader, batch) for batch in step)
                    states.append(loader.state_dict())
        return list(steps.values()), states[0]

    (plain, _), (levelled, state) = run("step", 3), run("lockstep", 3)
    resumed, _ = run("lockstep", 2, state)
    assert levelled != plain and resumed
    totals = [[sum(step, Counter()) for step in steps] for steps in (plain, levelled, resumed)]
    assert totals[0] == totals[1] and totals[0][1:] == totals[2]


def test_media_are_refused_with_shared_prefixes(folder):
    cfg = compose([*MEDIA, f"cache_dir={folder}/cache", "packing.seq_len=64", *NEUTRAL["shared prefixes"]])
    with pytest.raises(ConfigError, match=r"packing\.share_prefixes"), hp.build_dataloader(cfg) as loader:
        list(loader)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("turns", ["shared prefixes", "context slices"], r"share_prefixes=true does not go with parallel\.cp"),
        ("preference", ["context slices"], r"DPO needs each answer whole.*parallel\.cp"),
    ],
)
def test_what_needs_whole_samples_is_refused_on_context_slices(folder, monkeypatch, data, options, message):
    monkeypatch.chdir(folder)
    place = {"dp_rank": 0, "dp_size": 1, "cp_rank": 0}
    with pytest.raises(ConfigError, match=message), hp.build_dataloader(configure(data, options), **place) as loader:
        model = hp.prepare_model(Bigram(loader.source, seed=0), form="given")
        dpo_share(model, model, *loader.get_batch(next(iter(loader))))
