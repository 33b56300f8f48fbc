"""`model.lora` in the built-in loop, beside PEFT's own training and loading."""

import itertools
import math
import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.modeling.prepare import compile_layers
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.trainer.models import build_pretrained_model, build_tiny_model
from tests.examples.training import samples_of
from tests.ranks import run_ranks
from tests.runs import SMALL, command, read_metrics
from tests.trainer.test_objective import PAIRS

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.slow
LORA = ["model=pretrained", "model.lora.r=4", "train.lr=1e-2", "train.warmup_steps=0"]
TEXT = [*SMALL, "data.split=[8,2,0]", "dataloader.micro_batch_size=3"]
PREFERENCES = [*PAIRS[:3], "dataloader.micro_batch_size=6"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    build_tiny_model(vocab_size=1000, hidden_size=16, layers=1).save_pretrained(folder)
    return folder


def train(base, folder, steps, *overrides):
    options = [*LORA, f"model.name={base}", "tokenizer.name=null", f"train.max_steps={steps}", *overrides]
    return run_job(hp.compose_config(options), folder)


def assert_same_run(found, expected):
    for key in ("loss", "grad_norm"):
        assert read_metrics(found, key) == pytest.approx(read_metrics(expected, key), abs=1e-4)
    for file in ("adapter/adapter_model.safetensors", "model/model.safetensors"):
        torch.testing.assert_close(load_file(found / file), load_file(expected / file), atol=2e-4, rtol=0)


def test_a_resumed_run_learns_what_peft_does_from_each_sample_and_leaves_both_folders(base, tmp_path):
    train(base, tmp_path, 1, *TEXT)
    summary = train(base, tmp_path, 3, *TEXT, "train.gradient_checkpointing=true")
    assert summary["adapter"] == str(tmp_path / "adapter") and summary["valid_loss"] > 0
    assert all("lora_" in name for name in load_file(tmp_path / "checkpoints/step-00000003/model.safetensors"))

    torch.manual_seed(1234)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.9, 0.95))
    with hp.build_dataloader(hp.compose_config([*TEXT, "dataloader.micro_batch_size=6"])) as loader:
        for batch in itertools.islice(loader, 3):
            samples = [ids[None] for ids in samples_of(batch)]
            count = sum(ids.numel() - 1 for ids in samples)
            sum(model(ids, labels=ids, num_items_in_batch=count).loss for ids in samples).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    ids = torch.arange(20)[None]
    with model.disable_adapter():
        untrained = model(ids).logits
    assert (model(ids).logits - untrained).abs().max() > 0.01
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    for loaded in (adapted, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")):
        torch.testing.assert_close(loaded(ids).logits, model(ids).logits, atol=1e-4, rtol=0)


def test_dpo_takes_its_reference_from_the_model_with_its_adapter_off(base, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("hyper_parallel.trainer.objective.has_adapter", lambda model: False)
        train(base, tmp_path / "copied", 3, *PREFERENCES)
    monkeypatch.setattr("hyper_parallel.trainer.objective.copy", None)
    train(base, tmp_path / "off", 2, *PREFERENCES)
    summary = train(base, tmp_path / "off", 3, *PREFERENCES)
    assert (
        summary["valid_loss"]
        < summary["loss"]
        < read_metrics(tmp_path / "off", "loss")[0]
        == pytest.approx(math.log(2))
    )
    assert_same_run(tmp_path / "off", tmp_path / "copied")


@pytest.mark.exhaustive
def test_compiled_layers_follow_the_adapter_as_it_is_turned_off_and_on(base, tmp_path, monkeypatch):
    monkeypatch.setattr("hyper_parallel.trainer.loop.compile_layers", partial(compile_layers, backend="aot_eager"))
    for name in ("false", "true"):
        train(base, tmp_path / name, 3, *PREFERENCES, f"train.compile={name}", "train.eval_steps=0")
    assert_same_run(tmp_path / "true", tmp_path / "false")


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (16, "must be a section"),
        ({"alpha": 8}, "only model.lora.r turns LoRA on"),
        ({"r": 0}, "model.lora.r=0"),
        ({"r": 2, "dropout": 1}, "model.lora.dropout=1"),
        ({"r": 2, "rank": 2}, "rank is not one of"),
        ({"r": 2, "targets": ["q_proj", "v_prj"]}, "names v_prj"),
        ({"r": 2, "targets": "lm_head"}, "could not be merged"),
        ({"r": 2, "targets": ["mlp"]}, "does not fit LlamaForCausalLM"),
    ],
)
def test_settings_that_would_train_or_save_something_else_are_refused(base, lora, message):
    with pytest.raises(ConfigError, match=message):
        build_pretrained_model(name=str(base), lora=lora)


def test_a_users_own_adapter_folder_is_not_replaced(base, tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/notes.txt").write_text("mine")
    with pytest.raises(ConfigError, match=r"notes\.txt was not written by a run"):
        train(base, tmp_path, 1, *TEXT)


@pytest.mark.exhaustive
def test_a_resume_keeps_the_adapters_settings_and_refuses_others(base, tmp_path):
    def run(*options):
        with command(tmp_path, *options) as process:
            return process.communicate()[0]

    options = [*LORA, *TEXT, f"model.name={base}", "tokenizer.name=null", "model.lora.dropout=0.2"]
    run(*options, "train.max_steps=2", "hydra.run.dir=first")
    assert "model.lora.alpha=None, and this command 2" in run(
        "train.resume=first", "model=pretrained", "model.lora.alpha=2"
    )
    assert "Adapter" in run("train.resume=first", "train.max_steps=4", "hydra.run.dir=first")
    run(*options, "train.max_steps=4", "hydra.run.dir=whole")
    assert_same_run(tmp_path / "first", tmp_path / "whole")
    bare = shutil.copytree(tmp_path / "first/checkpoints/step-00000004", tmp_path / "bare")
    with pytest.raises(StateError, match="another model's"):
        train(base, tmp_path / "full", 5, *TEXT, f"train.resume={bare}", "model.lora.r=null")


def on_ranks(base, folder, overrides):
    for fsdp in ("false", "true"):
        for steps in (2, 3):
            train(base, folder / fsdp, steps, *overrides, f"train.fsdp={fsdp}", "train.gradient_checkpointing=true")


@pytest.mark.exhaustive
@pytest.mark.parametrize("data", ["text", "pairs", "images"])
def test_two_ranks_with_or_without_fsdp_leave_what_one_does(base, tmp_path, cache_dir, data):
    overrides = {"text": TEXT, "pairs": PREFERENCES}.get(data)
    if data == "images":
        overrides = ["data=omni", f"cache_dir={cache_dir}", "dataloader.global_batch_size=2", "packing=none"]
        with hp.build_dataloader(hp.compose_config(overrides)) as loader:
            build_tiny_model(dataset=loader.source).save_pretrained(base := tmp_path / "base")
            overrides += [f"tokenizer.name={loader.source.tokenizer_name}", "packing.pad=longest"]
    train(base, tmp_path / "one", 3, *overrides)
    run_ranks(2, on_ranks, base, tmp_path, overrides, timeout=600)
    for fsdp in ("false", "true"):
        assert_same_run(tmp_path / fsdp, tmp_path / "one")
    train(base, tmp_path / "true", 4, *overrides)
    if data == "images":
        merged = peft.AutoPeftModel.from_pretrained(tmp_path / "one/adapter").merge_and_unload()
        loaded = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "one/model")
        torch.testing.assert_close(merged.state_dict(), loaded.state_dict())
