import json

import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.tasks import plan as plan_task
from hyper_parallel.tasks.cli import run_job
from tests.markup import Parsed
from tests.runs import SMALL, train

QUIET = "task.report=false"


def plan(folder, *overrides, base=SMALL):
    return run_job(hp.compose_config([*base, "task=plan", *overrides]), folder)


def test_a_plan_prints_and_saves_the_counts_that_training_then_reports(tmp_path, capsys):
    summary = plan(tmp_path / "plan", QUIET, "packing.seq_len=24")
    assert f"{summary['tokens']:,}" in capsys.readouterr().out
    assert json.loads((tmp_path / "plan" / "summary.json").read_text()) == summary
    trained = train(tmp_path / "train", "model=none", "train.epochs=1", "packing.seq_len=24")
    shared = summary.keys() & trained.keys()
    assert {"steps", "padding", "split_tokens", "predicted_time", "idle_share", "lockstep_idle_share"} <= shared
    assert {name: summary[name] for name in shared} == {name: trained[name] for name in shared}


def test_the_rows_that_fill_the_last_step_are_counted_and_explained(tmp_path):
    summary = plan(tmp_path, "packing=none", "dataloader.global_batch_size=50")
    assert (summary["steps"], summary["empty_rows"]) == (2, 30)
    assert summary["notes"][0] in Parsed((tmp_path / "plan.html").read_text(encoding="utf-8")).text
    assert "30 of them" in summary["notes"][0]


def test_the_ranks_are_by_default_those_that_the_command_would_train_on(tmp_path):
    assert plan(tmp_path, QUIET, "launcher.nproc=6", "parallel.tp=2")["dp_size"] == 3


def test_one_row_a_rank_is_explained_and_grouping_by_window_helps_it(tmp_path):
    layout = [QUIET, "task.dp_size=6", "data.num_samples=2000", "packing.window=2000", "packing.attention_ratio=8"]
    step, window = (plan(tmp_path, *layout, f"packing.balance={mode}") for mode in ("step", "window"))
    assert step["idle_share"] == step["unbalanced_idle_share"] == window["unbalanced_idle_share"]
    assert window["idle_share"] < step["idle_share"] / 4
    assert "packing.balance=window" in step["notes"][0]


def test_idle_time_in_lockstep_is_shown_and_the_mode_that_lowers_it_is_named(tmp_path, capsys):
    layout = [QUIET, "task.dp_size=3", "data.num_samples=400", "packing.attention_ratio=8"]
    step, lockstep = (plan(tmp_path, *layout, f"packing.balance={mode}") for mode in ("step", "lockstep"))
    assert step["idle_share"] < step["lockstep_idle_share"] > lockstep["lockstep_idle_share"]
    assert "packing.balance=lockstep" in step["notes"][-1] and "Idle in lockstep" in capsys.readouterr().out
    assert "whole rows" in plan(tmp_path, *layout, "packing.balance=lockstep", "packing=none")["notes"][-1]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("task.dp_size=0", "task.dp_size=0 must be an integer"),
        ("task.dp_size=4", "Sizes that fit: 4, 8, 12"),
        ("task.max_steps=1.5", "task.max_steps=1.5 must be an integer"),
    ],
)
def test_a_wrong_option_is_named(tmp_path, override, words):
    with pytest.raises(ConfigError, match=words):
        plan(tmp_path, override)


def test_a_blend_shows_each_sources_share_and_repeats_with_its_name_as_text(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    name = "<i>[red]$x"
    cfg = hp.compose_config(["task=plan", "task.dp_size=2", "data=blend", "data.stopping_strategy=all_exhausted"])
    source = {"type": "dummy", "min_length": 100, "max_length": 100}
    cfg.data = {
        **cfg.data,
        "sources": {"big": source | {"num_samples": 900, "weight": 3}, name: source | {"num_samples": 100}},
    }
    sources = run_job(cfg, tmp_path)["sources"]
    assert sources[name]["share"] == pytest.approx(0.25, abs=0.01)
    assert (sources["big"]["passes"], sources[name]["passes"]) == pytest.approx((1, 3), abs=0.02)

    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith(name))
    assert line.split()[-2:] == ["25.0%", f"{sources[name]['passes']:.2f}"]
    page = Parsed((tmp_path / "plan.html").read_text(encoding="utf-8"))
    assert name in page.text and "i" not in dict(page.tags)
    assert [each["src"][:18] for tag, each in page.tags if "src" in each or "href" in each] == [
        "data:image/svg+xml"
    ] * 2
    assert sum(each.get("class") == "row" for _, each in page.tags) == 16


def test_a_stream_is_read_up_to_a_limit_and_the_plan_says_so(tmp_path, monkeypatch):
    path = tmp_path / "ids.jsonl"
    path.write_text("".join(json.dumps({"input_ids": [1] * (2 + row % 20)}) + "\n" for row in range(400)))
    monkeypatch.setattr(plan_task, "SAMPLES_TO_READ", 100)
    stream = ["data=stream", "data.kind=identity", f"data.path={path}", "packing.seq_len=32", "packing.window=50"]
    part = plan(tmp_path, QUIET, "dataloader.global_batch_size=4", base=stream)
    assert (part["samples_read"], part["whole_epoch"]) == (100, False)
    assert "was read" in part["notes"][0] and "task.max_steps" in part["notes"][1]
    whole = plan(tmp_path, QUIET, "task.max_steps=1000", base=stream)
    assert (whole["samples_read"], whole["whole_epoch"]) == (400, True)


def test_without_matplotlib_the_table_comes_with_a_hint(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(plan_task, "can_draw", lambda: False)
    plan(tmp_path)
    output = capsys.readouterr().out
    assert "Steps in the epoch" in output and "hyper-parallel[report]" in output
    assert not (tmp_path / "plan.html").exists()


def test_the_long_context_experiment_shows_what_balancing_gains(tmp_path):
    data = ["data=dummy", "data.num_samples=3000", "data.max_length=32768"]
    summary = run_job(hp.compose_config(["+experiment=long_context", QUIET, *data]), tmp_path)
    assert (summary["dp_size"], summary["seq_len"]) == (8, 32768)
    assert summary["idle_share"] < summary["unbalanced_idle_share"] / 2
