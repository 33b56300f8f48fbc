import csv
import io
import json
import shlex

import pytest
from rich.console import Console

import hyper_parallel as hp
from hyper_parallel.distributed_data.stats import Stats
from hyper_parallel.tasks import sweep
from hyper_parallel.tasks.report import percent
from hyper_parallel.tasks.sweep import Job, Ranking
from tests.runs import SMALL
from tests.tasks.test_cli import cli as cli

FOLDER = "hydra.sweep.dir=sweep"
PLAN = ["task=plan", "task.report=false"]


@pytest.fixture
def no_chart(monkeypatch):
    monkeypatch.setattr(sweep, "can_draw", lambda: False)


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def job(number, *overrides, time=1000, more=None, **counts):
    stats = Stats(steps=12_345, tokens=900, samples_read=100, tokens_read=1000, predicted_time=time, **counts)
    return Job(number, overrides, 4096, f"sweep/{number}", stats.to_dict() | (more or {}))


def printed(jobs, width=80):
    console = Console(file=io.StringIO(), width=width)
    sweep.print_ranking(console, Ranking(jobs))
    return console.file.getvalue()


@pytest.mark.slow
def test_the_packing_experiment_ends_with_one_ranking_a_csv_and_a_chart(cli, tmp_path):
    data = ["data=dummy", "data.num_samples=2000", "data.max_length=1800"]
    code, output = cli("+experiment=compare_packing", "task.report=false", *data, FOLDER)
    rows = read_csv(tmp_path / "sweep" / "sweep.csv")
    assert code == 0 and output.count("Setting") == 1
    assert [(row["seq_len"], row["place"]) for row in rows] == [
        (n, str(p)) for n in ("2048", "8192") for p in range(1, 6)
    ]
    for group in rows[:5], rows[5:]:
        scores = [float(row["score"]) for row in group]
        assert scores == sorted(scores, reverse=True) and group[-1]["packing"] == "none"
    for row in rows:
        assert (
            float(row["score"]) == json.loads((tmp_path / "sweep" / row["job"] / "summary.json").read_text())["score"]
        )
        assert (float(row["cut_share"]) > 0) == (row["packing"] == "concat")
    assert hp.compose_config(shlex.split(rows[0]["overrides"].lstrip("'"))).task._target_.endswith("train.run")
    assert (tmp_path / "sweep" / "sweep.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_best_overrides_paste_into_a_shell_and_train(cli, no_chart):
    awkward = ["cache_dir='my cache/a=b $HOME'", "train.skip_steps=[1,2]"]
    code, output = cli("-m", *SMALL, *PLAN, "task.dp_size=2", *awkward, "packing=none,tight", FOLDER)
    lines = output.splitlines()
    cfg = hp.compose_config(shlex.split(lines[next(n for n, line in enumerate(lines) if line.startswith("Best")) + 1]))
    assert (cfg.packing.strategy, cfg.cache_dir, cfg.train.skip_steps) == ("tight", "my cache/a=b $HOME", [1, 2])
    assert cfg.task._target_.endswith("train.run")
    assert code == 0 and "hyper-parallel[report]" in output


def test_a_training_sweep_keeps_its_table_when_a_job_fails_and_ignores_an_old_summary(cli, tmp_path, no_chart):
    (tmp_path / "sweep" / "1").mkdir(parents=True)
    (tmp_path / "sweep" / "1" / "summary.json").write_text(json.dumps(job(1).summary))
    code, output = cli("-m", *SMALL, "model=none", "train.epochs=1", "packing.balance=none,wrong,step", FOLDER)
    rows = read_csv(tmp_path / "sweep" / "sweep.csv")
    assert [(row["job"], row["status"]) for row in rows] == [("0", "ok"), ("2", "ok"), ("1", "failed")]
    assert code == 1 and "Tokens/s" in output and "Best at seq_len 32: job 0" in output


def test_only_rank_zero_of_a_sweep_makes_the_table(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "global_rank", lambda: 1)
    code, output = cli("-m", *SMALL, *PLAN, FOLDER)
    assert code == 0 and "Best" not in output and not (tmp_path / "sweep" / "sweep.csv").exists()


def test_no_job_wins_by_dropping_and_after_a_winner_that_cuts_comes_the_best_that_does_not():
    jobs = [job(0, "a=0", time=2000), job(1, "a=1", dropped_tokens=100), job(2, "a=2", time=1100, split_samples=50)]
    assert printed([*jobs, job(3, "a=3", time=1250)]).splitlines()[-4:] == [
        "Best at seq_len 4,096: job 2, which cuts 50.0% of samples",
        "  a=2",
        "Gentler, scoring 12.0% less: job 3",
        "  a=3",
    ]
    assert "job 1, which drops 10.0% of tokens" in printed([jobs[1], job(2, "a=2", time=500, dropped_tokens=200)])
    assert "which cuts 50.0% of samples" in printed(jobs[2:]) and "Gentler" not in printed(jobs[2:])


def test_scores_from_different_cost_models_carry_a_warning():
    assert "not in the same unit" in printed([job(n, f"packing.attention_ratio={n}") for n in (1, 2)])


@pytest.mark.parametrize("more", [{}, {"loss": 10.1234, "tokens_per_second": 12_345_678.9}])
def test_the_table_loses_nothing_at_80_columns(more):
    settings = [("packing=best_fit", "packing.balance=window"), ("packing=[red]\x1b", "packing.balance=none")]
    output = printed([job(n, *each, more=more, split_samples=33, padding=500) for n, each in enumerate(settings)])
    assert "…" not in output and "\x1b" not in output and max(map(len, output.splitlines())) <= 80
    table = output.partition("Score:")[0]
    assert all(word in table for word in ("packing=best_fit", "balance=window", "[red]", "33.0%", "35.7%"))


def test_no_cell_of_the_csv_is_a_formula(tmp_path):
    values = ["=1+1", "@A1", "-2+3", "\t=1"]
    Ranking([job(n, f"+name={value}") for n, value in enumerate(values)]).write_csv(tmp_path / "sweep.csv")
    rows = read_csv(tmp_path / "sweep.csv")
    assert [row["'+name"] for row in rows] == [f"'{value}" for value in values]
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for row in rows for cell in row.values())


def test_a_small_share_never_shows_as_none():
    assert list(map(percent, (0, 1e-9, 0.0012, 0.123, 1))) == ["0%", "<0.01%", "0.12%", "12.3%", "100%"]
