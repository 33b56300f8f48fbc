import shutil

import pytest
import yaml

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.trainer.checkpoint import list_checkpoints
from hyper_parallel.trainer.models import build_tiny_model
from tests.runs import SMALL, train


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["config.yaml", "summary.json", "metrics.jsonl", ".hydra/config.yaml"])
def test_a_users_file_is_never_replaced(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine: 1")
    with pytest.raises(ConfigError, match="was not written by a run"):
        train(tmp_path, "model=none")
    assert contents(tmp_path) == {tmp_path / name: b"mine: 1"}


def test_other_tasks_write_beside_a_training_runs_files_and_a_users_file_keeps_its_checkpoint(tmp_path):
    run = tmp_path / "run"
    train(run, "model=none", "train.max_steps=1")
    (list_checkpoints(run)[0] / "notes.txt").write_text("the good one")
    before = contents(run)
    for task, *more in (["plan", "task.report=false"], ["verify"], ["cache"], ["inspect", f"task.run={run}"]):
        run_job(hp.compose_config([*SMALL, f"task={task}", f"cache_dir={tmp_path}/cache", *more]), run)
        assert (run / task / "summary.json").exists()
    assert before.items() <= contents(run).items()
    train(run, "train.max_steps=3", "train.save_every=1", "train.keep_checkpoints=1")
    assert [path.name[-1] for path in list_checkpoints(run)] == ["1", "3"]


@pytest.mark.slow
def test_only_a_model_that_a_run_exported_is_replaced(tmp_path, monkeypatch):
    def fine_tune(steps, name="${oc.env:BASE}"):
        train(run, "model=pretrained", f"model.name={name}", f"train.max_steps={steps}")

    run, base = tmp_path / "run", tmp_path / "base"
    monkeypatch.setenv("BASE", str(base))
    build_tiny_model(vocab_size=64, hidden_size=8, layers=1).save_pretrained(base)
    shutil.copytree(base, run / "model")
    before = contents(run / "model")
    for name, words in ((run / "model", "The run reads"), (base, "was not written by a run")):
        with pytest.raises(ConfigError, match=words):
            fine_tune(1, name)
    assert contents(run / "model") == before
    (run / "model").rename(tmp_path / "other")

    fine_tune(1)
    with monkeypatch.context() as patch, pytest.raises(StateError, match="another model's"):
        patch.setenv("BASE", str(tmp_path / "other"))
        fine_tune(2)
    (run / "model/README.md").write_text("mine")
    with pytest.raises(ConfigError, match=r"README\.md was not written"):
        fine_tune(2)

    # As the last release left it.
    for name in ("model/README.md", "model/.exported.json", ".run.json"):
        (run / name).unlink()
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["dataloader"]["order_version"] = 2
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    before = contents(run / "model")
    fine_tune(2)
    assert contents(run / "model")[run / "model/model.safetensors"] != before[run / "model/model.safetensors"]
