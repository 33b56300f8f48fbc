"""With no option set, chats and pairs are trained whole and for enough steps, or refused."""

import json
from collections import Counter

import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import OversizedError
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.distributed_data.planner import Planner
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.trainer.build import build_loop_loader
from tests.data.text.corpora import write_lines
from tests.runs import read_metrics
from tests.tasks.configs import compose

ROUTES = [["data=chat"], ["data=chat", "data.cache=false"], ["data=stream"]]


def chats(lengths, first=1):
    """Records in which no id repeats. The first two tokens of each are its prompt."""
    records = []
    for length in lengths:
        ids, first = list(range(first, first + length)), first + length
        records.append({"input_ids": ids, "labels": [-100, -100, *ids[2:]]})
    return records


def pairs(prompt, answer, count=1):
    ids = [*[3] * prompt, *[4] * answer, *[3] * prompt, *[5] * answer]
    labels = [-100 if each == 3 else each for each in ids]
    return [{"input_ids": ids, "labels": labels, "group_lengths": [prompt + answer] * 2, "is_pair": True}] * count


class Pairs(list):
    has_groups = has_pairs = True


def build_pairs(prompt, answer):
    return Pairs(pairs(prompt, answer, 3))


def targets(batches):
    return Counter(label for batch in batches for label in batch["labels"].flatten().tolist() if label != -100)


def targets_of(records):
    return Counter(label for record in records for label in record["labels"] if label != -100)


@pytest.fixture
def data(tmp_path):
    def options(records):
        return [f"data.path={write_lines(tmp_path / 'a.jsonl', records)}", f"cache_dir={tmp_path}/cache"]

    return options


@pytest.fixture
def model_of_64(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "max_position_embeddings": 64}))
    return ["model=pretrained", f"model.name={folder}", "tokenizer.name=null"]


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_a_long_chat_is_whole_and_widens_only_its_own_row(data, route):
    records = chats([100] * 50 + [3000] + [100] * 50)
    with hp.build_dataloader(compose([*route, *data(records), "dataloader.global_batch_size=2"])) as loader:
        batches = list(loader)
    assert targets(batches) == targets_of(records) and loader.stats.dropped_targets == 0
    widths = Counter(batch["input_ids"].shape[1] for batch in batches)
    assert widths == {3000: 1, loader.seq_len: len(batches) - 1}


def test_plain_text_beside_chats_is_still_split():
    samples = [*chats([600]), {"input_ids": [7] * 1100}]
    with PackingDataLoader(samples, global_batch_size=1) as loader:
        assert sorted(len(sample["input_ids"]) for (row,) in loader for sample in row) == [76, 512, 512, 600]


@pytest.mark.parametrize("given", ["packing.seq_len=64", "phases=[{start:1e9,seq_len:64}]"])
def test_chats_over_a_given_length_are_counted_and_refused_before_the_first_step(data, given):
    options = ["data=chat", *data(chats([10] * 60 + [70, 90])), "sampler=single", "packing.window=4", given]
    with hp.build_dataloader(compose(options)) as loader, pytest.raises(OversizedError) as refusal:
        next(iter(loader))
    assert "packing.seq_len=64 is shorter than record 62 of" in str(refusal.value)
    assert "(90 tokens), and too short for 2 of 62 samples" in str(refusal.value)


def test_a_planner_with_a_length_refuses_a_longer_chat():
    with PackingDataLoader(chats([5, 20]), planner=Planner(seq_len=16)) as loader, pytest.raises(OversizedError):
        list(loader)


def test_an_excluded_chat_is_not_refused(data, tmp_path):
    options = ["data=chat", *data(chats([10, 90])), "packing.seq_len=64", "data.exclude=[{file:a.jsonl,record:2}]"]
    with hp.build_dataloader(compose(options)) as loader:
        assert targets(loader).total() == 8


def test_a_long_chat_in_the_valid_split_is_refused_before_the_first_step(data, tmp_path):
    options = ["data=chat", *data(chats([10] * 9 + [90])), "data.split=[9,1]", "data.split_by=position"]
    with pytest.raises(OversizedError, match="1 of 1 samples"):
        run_job(compose([*options, "packing.seq_len=64", "model.vocab_size=200"]), tmp_path / "run")
    assert not read_metrics(tmp_path / "run")


@pytest.mark.parametrize(
    ("policy", "lost", "truncated"), [("cut", 26, 26), ("truncate", 26, 26), ("drop", 88, 0), ("single", 0, 0)]
)
def test_a_policy_applies_past_the_models_context_and_its_targets_are_counted(
    data, model_of_64, policy, lost, truncated
):
    options = ["data=chat", *data(chats([10, 60, 90])), *model_of_64, "packing.default_seq_len=32"]
    with hp.build_dataloader(compose([*options, f"packing.oversized={policy}"])) as loader:
        assert targets(loader).total() == 154 - lost
    assert (loader.stats.dropped_targets, loader.stats.truncated_targets) == (lost, truncated)


def test_plan_inspect_and_verify_refuse_what_is_past_the_models_context(data, model_of_64, tmp_path):
    options = ["data=chat", *data(chats([10, 60, 90])), *model_of_64]
    for task in ("train", "plan", "inspect"):
        with pytest.raises(OversizedError, match=r"context of 64 tokens .* 1 of 3 samples"):
            run_job(compose([f"task={task}", *options]), tmp_path / task)
    summary = run_job(compose(["task=verify", *options]), tmp_path / "verify")
    assert [(each["kind"], each["severity"], each["count"]) for each in summary["findings"]] == [
        ("too_long", "error", 1)
    ]


def test_the_context_must_cover_only_each_side_of_a_pair():
    def tokens(answer):
        planner = Planner().with_max_length(64)
        constructor = hp.build_dataloader(compose(["data=dummy", "packing.share_prefixes=true"])).reader.constructor
        with PackingDataLoader(Pairs(pairs(30, answer)), planner=planner, constructor=constructor) as loader:
            list(loader)
        return loader.stats.tokens

    assert tokens(34) == 128
    with pytest.raises(OversizedError, match="65 tokens"):
        tokens(35)


@pytest.mark.parametrize("policy", ["cut", "truncate", "drop", "single", "split"])
def test_a_blend_whose_stream_meets_a_long_chat_resumes_whole_under_a_policy(tmp_path, policy):
    records = chats([10] * 60 + [40] + [10] * 20)
    text = [{"input_ids": list(range(start, start + 70))} for start in range(1000, 2400, 70)]
    talk, web = write_lines(tmp_path / "talk.jsonl", records), write_lines(tmp_path / "web.jsonl", text)
    options = ["data=blend", f"+data.sources.talk={{type:stream,path:{talk}}}", f"cache_dir={tmp_path}/cache"]
    options += [f"+data.sources.web={{type:text,path:{web}}}", "packing.seq_len=32", "packing.window=16"]
    options += ["dataloader.global_batch_size=2", "sampler=single"]
    batches = []
    with hp.build_dataloader(compose(options)) as loader, pytest.raises(OversizedError):
        batches.extend(loader)
    assert batches
    with hp.build_dataloader(compose([*options, f"packing.oversized={policy}"])) as resumed:
        resumed.load_state_dict(loader.state_dict())
        batches.append(next(iter(resumed)))
    # The state now holds the policy, so the first command goes on from it too.
    with hp.build_dataloader(compose(options)) as again:
        again.load_state_dict(resumed.state_dict())
        batches.extend(again)
    seen = Counter(token for batch in batches for token in batch["input_ids"][0, : batch["packing_length"]].tolist())
    lost = records[60]["input_ids"][{"drop": 0, "cut": 32, "truncate": 32}.get(policy, 40) :]
    assert seen + Counter(lost) == Counter(token for record in records + text for token in record["input_ids"])


def test_the_loop_saves_where_a_stream_meets_a_long_chat(data, tmp_path):
    options = ["data=stream", *data(chats([10] * 60 + [40] + [10] * 20)), "model=none", "sampler=single"]
    options += ["packing.seq_len=32", "packing.window=16", "dataloader.global_batch_size=2"]
    with pytest.raises(OversizedError):
        run_job(compose(options), tmp_path / "run")
    steps = len(read_metrics(tmp_path / "run"))
    summary = run_job(compose([*options, "packing.oversized=drop"]), tmp_path / "run")
    assert steps and summary["step"] - summary["steps"] == steps
    assert sum(read_metrics(tmp_path / "run", "tokens")) == 800 and summary["dropped_targets"] == 38


@pytest.mark.parametrize(
    ("options", "shares"), [([], True), (["packing.share_prefixes=false"], False), (["parallel.cp=2"], False)]
)
def test_pairs_share_their_prompt_in_the_loop_only(options, shares):
    source = ["data=dummy", "packing.seq_len=64", *options]
    cfg = compose(source)
    cfg.data = {"_target_": f"{__name__}.build_pairs", "prompt": 10, "answer": 5}
    ranks = {"dp_rank": 0, "dp_size": 1, "cp_rank": 0}
    with build_loop_loader(cfg, **ranks) as ours, hp.build_dataloader(cfg, **ranks) as theirs:
        assert ("prefix_parents" in next(iter(ours)), "prefix_parents" in next(iter(theirs))) == (shares, False)


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_a_small_fine_tune_trains_at_its_full_rate_and_says_its_steps(data, route, tmp_path, logged):
    records = [{"input_ids": [5] * 200, "labels": [-100] * 100 + [5] * 100}] * 96
    options = [*route, *data(records), "dataloader.global_batch_size=8"]
    summary = run_job(
        compose([*options, "model.vocab_size=8", "model.layers=1", "model.hidden_size=8"]), tmp_path / "a"
    )
    assert read_metrics(tmp_path / "a", "lr") == [3e-3] * 12
    assert sum("The run has" in each and "with 1 of warm-up" in each for each in logged) == 1
    plan = run_job(compose(["task=plan", "task.report=false", *options]), tmp_path / "plan")
    assert (plan["steps"], plan["tokens"]) == (summary["steps"], summary["tokens"]) == (12, 19200)
