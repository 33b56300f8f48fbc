"""A recipe through the tasks: its plan, its run, its metrics, and the way back from a bad step."""

import json
import signal

import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.tasks.cli import run_job
from tests.corpus import Measured
from tests.runs import BIGRAM, SMALL, command, read_metrics, wait_until
from tests.shards import write_shards
from tests.stored.cases import HERE, TRAINING
from tests.tasks.configs import compose

PHASES = "phases=[{start:150,global_batch_size:8},{start:500,seq_len:48,weights:{b:3}}]"


def dummies(a=3, b=1, more=""):
    common = "type:dummy,min_length:3,max_length:40,vocab_size:64"
    return [
        "data=blend",
        f"+data.sources.a={{{common},num_samples:400,weight:{a}}}",
        f"+data.sources.b={{{common},num_samples:30,seed:1,weight:{b}{more}}}",
        "packing.seq_len=16",
        "dataloader.global_batch_size=4",
    ]


def job(folder, *overrides):
    return run_job(compose(list(overrides)), folder)


def test_a_run_ends_at_its_budget_as_planned_and_logs_each_source(tmp_path, logged):
    recipe = [*dummies(), PHASES, "train.max_tokens=3e3", "data.split=[9,1]"]
    plan = job(tmp_path / "plan", *recipe, "task=plan")["run"]
    summary = job(tmp_path / "run", *recipe, *BIGRAM)
    metrics = read_metrics(tmp_path / "run")
    assert summary["tokens_seen"] == {name: source["tokens"] for name, source in plan["sources"].items()}
    assert summary["step"] == plan["steps"] and metrics[-2]["tokens_seen"] < 3000 <= metrics[-1]["tokens_seen"]
    assert [phase["step"] for phase in plan["phases"]] == [1, 4, 7]
    assert sum(line["tokens/b"] for line in metrics) == summary["tokens_seen"]["b"]
    for prefix, line in [*(("loss", line) for line in metrics), ("valid_loss", metrics[-1])]:
        own = [value for name, value in line.items() if name.startswith(f"{prefix}/")]
        assert min(own) - 1e-5 <= line[prefix] <= max(own) + 1e-5
    assert summary["valid_loss/a"] != summary["valid_loss/b"]
    said = next(message for message in logged if "will be repeated" in message)
    assert said.startswith("Source b") and float(said.split()[-2]) == pytest.approx(
        plan["sources"]["b"]["passes"], rel=0.1
    )
    assert "The whole run" in (tmp_path / "plan/plan.html").read_text()


@pytest.mark.slow
def test_the_sources_losses_make_up_a_transformers_models_loss(tmp_path):
    one_target = [f"+data.sources.{name}={{type:dummy,min_length:2,max_length:2,vocab_size:64}}" for name in "ab"]
    job(tmp_path, "data=blend", *one_target, "packing.seq_len=16", "model.layers=1", "train.max_steps=2")
    for line in read_metrics(tmp_path):
        total = sum(line[f"loss/{name}"] * line[f"tokens/{name}"] for name in "ab")
        assert total / line["tokens"] == pytest.approx(line["loss"], rel=1e-5)


def test_a_recipe_that_cannot_be_met_is_refused_with_its_figure(tmp_path):
    recipe = [*SMALL, "data.max_passes=2", "train.max_tokens=1e4"]
    plan = job(tmp_path / "plan", *recipe, "task=plan", "task.report=false")
    total = job(tmp_path / "all", *SMALL, "model=none", "train.epochs=2")["tokens"]
    assert plan["exit_code"] == 1 and plan["run"]["tokens"] == total
    with pytest.raises(ConfigError, match=f"max_tokens=10,000 cannot be met.*after {total:,} tokens"):
        job(tmp_path / "run", *recipe, "model=none")
    assert job(tmp_path / "capped", *SMALL, "model=none", "data.max_passes=2", "train.epochs=5")["tokens"] == total


def test_a_released_state_has_no_tokens_to_hold_a_budget_against(tmp_path, monkeypatch):
    monkeypatch.chdir(HERE / "v1")
    with pytest.raises(StateError, match="no count of its tokens"):
        job(tmp_path, *TRAINING, "train.resume=checkpoint", "train.max_tokens=1e3")


def test_validation_does_not_depend_on_the_weights_and_may_have_a_source_of_its_own():
    def rows(*weights):
        loader = hp.build_dataloader(compose([*dummies(*weights), "data.split=[1,1]"]), "valid")
        return [batch["input_ids"].tolist() for batch in loader], loader.tokens_seen

    assert rows(3, 1) == rows(1, 50) == rows(1, 0) and rows(1, 0)[1]["b"]


def without(exclude=(0,)):
    return Measured([length for length in range(4) if length not in exclude])


def test_a_builders_own_option_named_exclude_stays_its_own():
    lone = hp.build_dataloader(compose([f"data._target_={__name__}.without", "data.exclude=[1,2]"])).source
    blend = hp.build_dataloader(compose(["data=blend", f"+data.sources.a={{_target_:{__name__}.without,exclude:[3]}}"]))
    assert (lone.lengths.tolist(), blend.source.opened["a"].lengths.tolist()) == ([0, 3], [0, 1, 2])
    assert len(hp.build_dataloader(compose([f"data._target_={__name__}.without"])).source) == 3


@pytest.mark.parametrize("task", [["task=inspect"], ["task=locate", "task.record=1"]])
def test_looking_at_a_run_from_its_own_folder_is_refused_and_leaves_its_config(tmp_path, task):
    (tmp_path / "config.yaml").write_text("seed: 7")
    with pytest.raises(ConfigError, match="not written by a run"):
        job(tmp_path, *task, f"task.run={tmp_path}")
    assert (tmp_path / "config.yaml").read_text() == "seed: 7"


def test_skip_steps_takes_ranges(tmp_path):
    job(tmp_path, *SMALL, "model=none", "train.max_steps=9", "train.skip_steps=[2-4,6,8-9]")
    assert read_metrics(tmp_path, "step") == [1, 5, 7]
    for wrong in ("4-2", "1-99999999", "a"):
        with pytest.raises(ConfigError, match="skip_steps"):
            job(tmp_path, *SMALL, "model=none", f"train.skip_steps=[{wrong}]")


@pytest.mark.parametrize(
    ("source", "seq_len"), [("type:chat", 2048), ("type:stream,kind:chat", 2048), ("type:dummy", 512)]
)
def test_a_blend_has_the_rows_that_its_sources_would_have_alone(source, seq_len):
    assert compose(["data=blend", f"+data.sources.a={{{source}}}"]).packing.default_seq_len == seq_len


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "ending"), [("type:indexed", ""), ("type:stream,kind:identity", ".jsonl")])
def test_what_inspect_shows_can_be_located_and_pasted_into_an_exclude_file(tmp_path, capsys, kind, ending):
    write_shards(tmp_path)

    def recipe(shards, more=""):
        path = ",".join(f"{tmp_path}/a{shard}{ending}" for shard in shards)
        sources = f"+data.sources={{a:{{{kind},path:[{path}]{more}}},b:{{type:indexed,path:{tmp_path}/b0,weight:0.2}}}}"
        return ["data=blend", sources, "packing.seq_len=16", "dataloader.global_batch_size=4"]

    run, state = tmp_path / "run", f"task.state={tmp_path}/run"
    job(run, *recipe(range(4)), "model=none", "train.max_steps=4")
    spike = job(tmp_path / "look", "task=inspect", f"task.run={run}", "task.step=3")["rows"]
    shown = [line for line in capsys.readouterr().out.splitlines() if "(source a)" in line]
    (tmp_path / "bad.txt").write_text("\n".join(shown))
    asked = ["task=locate", f"task.run={run}", f"task.documents={tmp_path}/bad.txt", "task.last_step=40"]
    before = job(tmp_path / "look", *asked)["pieces"]
    assert {piece["status"] for piece in before if piece["step"] == 3} == {"trained"} and before[-1][
        "status"
    ] == "to come"

    changed = recipe(range(4), f",exclude:{tmp_path}/bad.txt")
    job(run, *changed, "model=none", "train.max_steps=8")
    assert job(tmp_path / "look", *asked)["pieces"] == [piece for piece in before if piece["step"] <= 4]

    fewer = recipe([0, 1, 2], f",on_unmatched:skip,exclude:{tmp_path}/bad.txt")
    job(run, *fewer, "model=none", "train.max_steps=12")
    assert job(tmp_path / "look", "task=inspect", *changed, state, "task.step=3")["rows"] == spike
    assert (
        job(tmp_path / "look", "task=inspect", *fewer, state, "task.step=10")["tokens"]
        == read_metrics(run, "tokens")[9]
    )
    with pytest.raises(StateError, match="had shards that it lacks now"):
        job(tmp_path / "look", "task=inspect", *fewer, state, "task.step=3")
    with pytest.raises(ConfigError, match=r"Add task\.file"):
        job(tmp_path / "look", "task=locate", *fewer, "task.record=1")
    with pytest.raises(ConfigError, match="has no record 99 of"):
        job(tmp_path / "look", "task=locate", *fewer, "task.file=b0.bin", "task.record=99")


@pytest.mark.slow
def test_metrics_reach_tensorboard_and_wandb(tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    wandb = pytest.importorskip("wandb")
    offline = {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true", "X_DISABLE_META": "true"}
    offline |= {name: str(tmp_path) for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR")}
    for name, value in {**offline, "BASE_URL": "http://127.0.0.1:9", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    try:
        job(tmp_path, *dummies(), *BIGRAM, "train.max_steps=3", "train.loggers=[tensorboard,wandb]")
    finally:
        wandb.teardown()
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss/a")
    assert [each.value for each in scalars] == pytest.approx(read_metrics(tmp_path, "loss/a"))
    written = next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert all(json.dumps(loss).encode() in written for loss in read_metrics(tmp_path, "loss/a"))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_shipped_recipe_is_killed_resumes_on_other_ranks_without_a_shard_and_agrees_with_its_plan(
    tmp_path, cache_dir
):
    recipe = ["+experiment=pretrain_recipe", f"cache_dir={cache_dir}"]
    run, fewer = tmp_path / "run", "data.sources.web.shards=[0,1,3]"

    def plan(*more):
        return run_job(
            hp.compose_config([*recipe, "task=plan", "task.report=false", "task.max_steps=1", *more]), tmp_path
        )["run"]

    first_plan = plan()
    with command(tmp_path, *recipe, *BIGRAM, f"hydra.run.dir={run}", torchrun=["--nproc-per-node=2"]) as process:
        wait_until(lambda: len(read_metrics(run)) > 12, process)
        for member in [*process.children(recursive=True), process]:
            member.send_signal(signal.SIGKILL)
    second_plan = plan(fewer, f"train.resume={run}")
    summary = run_job(hp.compose_config([*recipe, *BIGRAM, fewer]), run)

    assert read_metrics(run, "step") == list(range(1, second_plan["steps"] + 1))
    assert read_metrics(run, "dp_size")[:: summary["step"] - 1] == [2, 1]
    assert summary["tokens_seen"] == {name: source["tokens"] for name, source in second_plan["sources"].items()}
    assert summary["step"] == pytest.approx(first_plan["steps"], abs=1)
    for name, source in first_plan["sources"].items():
        assert summary["tokens_seen"][name] == pytest.approx(source["tokens"], abs=0.03 * first_plan["tokens"])
