"""`where` and `repeats` in a recipe, and under the tasks that look at a run."""

import json
from collections import Counter

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.map_style import as_dataset
from hyper_parallel.distributed_data.run_estimate import Budget, RunEstimator
from hyper_parallel.tasks.cli import run_job
from tests.corpus import Measured, make_loader, take_steps
from tests.data.mixture.test_selection import RULES, counted, scores, wanted, write_corpus
from tests.shards import documents
from tests.tasks.configs import compose

SHAPE = ["packing.seq_len=16", "dataloader.global_batch_size=4", "dataloader.micro_batch_size=1"]
KINDS = {
    "indexed": ["data=indexed", "data.path=a0", "data.attributes=scores/a0.jsonl"],
    "stream": ["data=stream", "data.path=a0.jsonl"],
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("scored"))


@pytest.fixture(autouse=True)
def _in_corpus(corpus, monkeypatch):
    monkeypatch.chdir(corpus)


def rule(name):
    return [f"data.{option}='{sql}'" for option, sql in zip(("where", "repeats"), RULES[name], strict=False) if sql]


def open_loader(*overrides, **options):
    return hp.build_dataloader(compose([*SHAPE, *overrides]), **options)


@pytest.mark.parametrize("kind", ["indexed", pytest.param("stream", marks=pytest.mark.exhaustive)])
def test_past_steps_are_replayed_through_changes_and_every_copy_names_its_record(kind, tmp_path):
    steps, state = [], None
    for name, most in (("high", 1), ("graded", 2), ("peak", None)):
        with open_loader(*KINDS[kind], *rule(name)) as loader:
            if state:
                loader.load_state_dict(state)
            steps, state = steps + take_steps(loader, most), loader.state_dict()
    (tmp_path / "state.json").write_text(json.dumps(state))

    def task(*overrides):
        options = [*SHAPE, *KINDS[kind], *rule("peak"), f"task.state={tmp_path}/state.json"]
        return run_job(compose([*overrides, *options]), tmp_path / "job")

    def ids(pieces):
        return [
            token for each in pieces for token in documents("a", 0)[each["record"] - 1][each["start"] : each["stop"]]
        ]

    for step in (1, 3, 4):
        rows = task("task=inspect", f"task.step={step}")["rows"]
        assert [tuple(ids(row["samples"])) for row in rows] == steps[step - 1]
    pieces = task("task=locate", f"task.file=a0.{'bin' if kind == 'indexed' else 'jsonl'}")["pieces"]
    assert Counter(ids(pieces)) == counted(steps)


@pytest.mark.parametrize("kind", KINDS)
def test_origins_and_exclude_reach_every_copy(kind):
    record = int(np.argmax(scores("a", 0)))
    options = [*KINDS[kind], "data.repeats=3", "packing=none", "packing.seq_len=96", "dataloader.provenance=true"]
    entry = f"data.exclude=[{{file:a0.{'bin' if kind == 'indexed' else 'jsonl'},record:{record + 1}}}]"
    with open_loader(*options, entry) as loader:
        records = Counter(origin.record for batch in loader for origin in loader.origins(batch))
    assert records == {number + 1: 3 for number in range(12) if number != record}


def test_sources_with_different_wheres_share_a_corpus_and_its_split():
    def blend(first, second, split="train"):
        shared = "type:text,path:[a0.jsonl,a1.jsonl,a2.jsonl,a3.jsonl],split:[3,1]"
        sources = f"+data.sources={{a:{{{shared},where:'{first}'}},b:{{{shared},where:'{second}'}}}}"
        with open_loader("data=blend", sources, split=split) as loader:
            return counted(take_steps(loader))

    held_out = blend("score >= 0", "score < 0", "valid")
    assert held_out and held_out + blend("score >= 5", "score < 5") == wanted("all")
    with pytest.raises(ConfigError, match="would be repeated"):
        blend("score >= 5", "score >= 5")


def test_fill_in_the_middle_loses_nothing_at_a_change():
    options = [*KINDS["indexed"], "data.fim={rate:0.7,tokens:[9001,9002,9003]}"]
    with open_loader(*options, *rule("graded")) as loader:
        head, state = take_steps(loader, 3), loader.state_dict()
    with open_loader(*options, *rule("peak")) as loader:
        loader.load_state_dict(state)
        tail = Counter({token: count for token, count in counted(take_steps(loader)).items() if token < 9000})
    assert tail == wanted("peak", [0]) - counted(head)


def test_gpt_refuses_a_where_by_name():
    with pytest.raises(ConfigError, match="data=gpt"):
        open_loader("data=gpt", "data.path=a0", "data.where='length > 3'")


@pytest.mark.parametrize("kind", KINDS)
def test_an_estimate_counts_what_each_phase_chooses(kind):
    phases = "phases=[{start:300,where:'length > 16',repeats:2}]"
    with open_loader(*KINDS[kind], *rule("graded")) as loader:
        assert RunEstimator(loader, Budget(epochs=2)).estimate().total == pytest.approx(
            2 * wanted("graded", [0]).total()
        )
    with open_loader(*KINDS[kind], phases) as loader:
        run = RunEstimator(loader, Budget(tokens=30_000)).estimate()
    assert run.passes[0] == pytest.approx(30_000 / wanted("long", [0]).total(), rel=0.02)


def test_chats_that_are_too_long_are_refused_only_if_they_are_chosen():
    def steps(where):
        dataset = as_dataset(Measured([4, 40, 6], masked=True))
        dataset.source_limits = dataset.source_limits._replace(where=where)
        return take_steps(make_loader(dataset, oversized="error"))

    assert counted(steps("length <= 16")).total() == 10
    with pytest.raises(DataError, match="1 of 2 samples"):
        steps("length > 4")
