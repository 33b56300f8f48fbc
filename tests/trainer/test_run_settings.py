import shutil

import pytest
import yaml
from omegaconf import OmegaConf

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.trainer.run_settings import resumed_config
from tests.runs import BIGRAM, SMALL, read_metrics, train
from tests.stored.cases import HERE


def job(folder, *overrides, **options):
    return run_job(hp.compose_config(overrides, **options), folder)


def saved(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def test_the_folder_alone_resumes_as_the_unbroken_run_and_each_change_is_logged(tmp_path, logged):
    options = [*BIGRAM, "train.lr=1e-6", "train.skip_steps=[4]"]
    train(tmp_path / "unbroken", *options, "train.max_steps=6")
    train(tmp_path / "run", *options, "train.max_steps=2")
    resume = [f"train.resume={tmp_path}/run", "train.max_steps=6"]
    with pytest.raises(ConfigError, match=r"model\._target_=tests\.runs\.Bigram.* train\.trust_run=true"):
        job(tmp_path / "resumed", *resume)
    job(tmp_path / "resumed", *resume, "train.trust_run=true")
    for name in ("step", "loss", "lr", "row_hash"):
        assert read_metrics(tmp_path / "resumed", name) == read_metrics(tmp_path / "unbroken", name)[2:]
    said = "\n".join(logged)
    assert "train.lr=1e-06" in said and "changes train.max_steps from 2 to 6" in said
    # The trust is not passed on, and a default that is typed overrides.
    with pytest.raises(ConfigError, match="trust_run"):
        job(tmp_path / "resumed")
    job(tmp_path / "resumed", *BIGRAM, "train.max_steps=7", "train.lr=3e-3")
    assert read_metrics(tmp_path / "resumed", "lr")[-1] == 3e-3


def test_an_edited_config_file_counts_except_where_a_command_overrode_it(tmp_path):
    def run(names, *overrides, **train):
        sources = {name: {"type": "dummy", "num_samples": 20, "seed": ord(name)} for name in names}
        recipe = {"defaults": [{"override /data": "blend"}], "data": {"sources": sources}, "train": train}
        (tmp_path / "experiment/mix.yaml").write_text("# @package _global_\n" + yaml.safe_dump(recipe))
        job(tmp_path / "run", "+experiment=mix", "model=none", *overrides, config_dir=tmp_path)
        config = saved(tmp_path / "run")
        return "".join(config["data"]["sources"]), config["train"]["lr"], config["train"]["max_steps"]

    (tmp_path / "experiment").mkdir()
    assert run("ab", "train.lr=0.5", "+data.sources.c={type:dummy}", lr=0.1, max_steps=1) == ("abc", 0.5, 1)
    assert run("a", lr=0.1, max_steps=2) == ("ac", 0.5, 2)
    assert run("a", "+data.sources.c=null", lr=0.1, max_steps=3) == ("a", 0.5, 3)


@pytest.mark.parametrize("run", ["v1_more/runs/indexed", "v2_full/runs/recipe", "v2_full/runs/blend_order_1"])
def test_a_run_of_an_earlier_release_resumes_from_its_folder_alone_with_its_old_defaults(run, tmp_path, monkeypatch):
    release = HERE / run.partition("/")[0]
    monkeypatch.chdir(shutil.copytree(release / "inputs", tmp_path / "inputs"))
    shutil.copytree(HERE / "v1/prepared", "prepared", dirs_exist_ok=True)
    step = read_metrics(HERE / run, "step")[-1] + 1
    job(tmp_path / "run", f"train.resume={HERE / run}", f"train.max_steps={step}", "cache_dir=cache")
    before, after = saved(HERE / run), saved(tmp_path / "run")
    assert read_metrics(tmp_path / "run", "step") == [step] and after["train"]["bf16"] is False
    assert all(before[name].items() <= after[name].items() for name in ("data", "model"))
    assert (after["packing"]["seq_len"], after["packing"]["oversized"]) == (before["packing"]["seq_len"], "cut")


def test_naming_the_model_again_brings_back_none_of_its_defaults_and_another_name_is_refused(tmp_path):
    train(tmp_path, *BIGRAM, "train.max_steps=1")
    first = hp.compose_config([*SMALL, "model=pretrained", "model.name=base", "tokenizer.name=own", "train.lr=1e-6"])
    OmegaConf.save(first, tmp_path / "config.yaml", resolve=True)
    cfg = resumed_config(hp.compose_config(["model=pretrained", "model.name=base"]), tmp_path)
    assert (cfg.train.lr, cfg.tokenizer.name, cfg.data.model_assets.tokenizer.name) == (1e-6, "own", "own")
    cfg = resumed_config(hp.compose_config(["tokenizer.name=moved"]), tmp_path)
    assert (cfg.model.name, cfg.data.model_assets.tokenizer.name) == ("base", "moved")
    for other in (["model=pretrained", "model.name=other"], ["model=none"]):
        with pytest.raises(StateError, match="another model's"):
            job(tmp_path, *other)
