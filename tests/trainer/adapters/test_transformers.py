"""What the Trainer's and TRL's options do under PackedTrainer."""

import itertools
import os
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

import hyper_parallel as hp
from hyper_parallel.data.demo import demo_tokenizer
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.trainer.launch.ranks import add_up
from hyper_parallel.trainer.models import build_tiny_model
from tests.examples.training import samples_of, weights
from tests.runs import SMALL
from tests.trainer.test_objective import PAIRS

pytestmark = pytest.mark.slow
SGD = {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant", "max_grad_norm": 0, "use_cpu": True}


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


def packed_trainer(folder, *overrides, options=None, **arguments):
    from transformers import TrainingArguments

    from hyper_parallel.trainer.adapters.transformers import PackedTrainer

    cfg = hp.compose_config([*SMALL, "data.split=[1,1,0]", "dataloader.micro_batch_size=3", *overrides])
    loaders = {"loader": hp.build_dataloader(cfg), "valid_loader": hp.build_dataloader(cfg, "valid")}
    model = build_tiny_model(vocab_size=64, layers=1)
    return PackedTrainer(model, TrainingArguments(folder, **SGD | arguments), **loaders, **options or {})


def test_it_saves_evaluates_and_logs_at_the_end_of_each_of_the_loaders_epochs(tmp_path):
    by_epoch = dict.fromkeys(("save_strategy", "eval_strategy", "logging_strategy"), "epoch")
    trainer, ends = packed_trainer(tmp_path, **by_epoch, max_steps=9), []
    while trainer.loader.step < 9:
        list(trainer.loader)
        ends.append(min(trainer.loader.step, 9))
    assert len(ends) > 2
    trainer = packed_trainer(tmp_path, **by_epoch, max_steps=9)
    trainer.train()
    assert sorted(int(path.name.partition("-")[2]) for path in tmp_path.glob("checkpoint-*")) == ends
    for name in ("loss", "eval_loss"):
        assert [line["step"] for line in trainer.state.log_history if name in line] == ends
    assert [line["epoch"] for line in trainer.state.log_history if "loss" in line][:2] == [1, 2]

    for start in (ends[0], 9):
        again = packed_trainer(tmp_path / "again", **by_epoch, max_steps=9)
        again.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{start}"))
        np.testing.assert_allclose(weights(again.model), weights(trainer.model), atol=1e-6)


def test_weights_that_a_callback_sets_hold_from_the_next_step_and_are_in_the_checkpoint(tmp_path):
    from transformers import TrainerCallback, TrainingArguments

    from hyper_parallel.trainer.adapters.transformers import PackedTrainer

    def train(folder, checkpoint=None):
        class Reweigh(TrainerCallback):
            def on_step_end(self, args, state, control, **others):
                seen[state.global_step] = loader.tokens_seen
                if state.global_step == 2:
                    loader.set_weights({"a": 0})

        sources = "+data.sources={a:{type:dummy,weight:1},b:{type:dummy,weight:1}}"
        cfg = hp.compose_config(["data=blend", sources, "packing.seq_len=32", "dataloader.global_batch_size=4"])
        loader, seen = hp.build_dataloader(cfg), {}
        model, arguments = build_tiny_model(dataset=loader.source, layers=1), SGD | {"max_steps": 4, "save_steps": 2}
        PackedTrainer(model, TrainingArguments(folder, **arguments), loader=loader, callbacks=[Reweigh()]).train(
            resume_from_checkpoint=checkpoint
        )
        return seen

    seen = train(tmp_path)
    assert 0 < seen[1]["a"] < seen[2]["a"] == seen[4]["a"] and seen[2]["b"] < seen[4]["b"]
    assert train(tmp_path / "again", str(tmp_path / "checkpoint-2")) == {step: seen[step] for step in (3, 4)}


def smoothed(outputs, labels, num_items_in_batch):
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return cross_entropy(logits, targets, reduction="sum", label_smoothing=0.3) / num_items_in_batch


@pytest.mark.parametrize("choice", [{"label_smoothing_factor": 0.3}, {"options": {"compute_loss_func": smoothed}}])
def test_another_loss_gives_the_step_that_it_gives_on_each_sample_alone(tmp_path, choice):
    trainer = packed_trainer(tmp_path, max_steps=1, save_strategy="no", **choice)
    trainer.train()
    model = build_tiny_model(vocab_size=64, layers=1)

    def loss_of(batches):
        samples = [ids[None] for batch in batches for ids in samples_of(batch)]
        count = sum(ids.numel() - 1 for ids in samples)
        return sum(smoothed(model(ids), ids, count) for ids in samples)

    loss_of(itertools.islice(packed_trainer(tmp_path).loader, 2)).backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    np.testing.assert_allclose(weights(trainer.model), weights(model), atol=1e-6)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss_of(trainer.eval_dataset.loader).item(), rel=1e-5)


def test_ligers_layers_take_the_same_steps(device, tmp_path):
    pytest.importorskip("liger_kernel")
    from transformers.models.llama import modeling_llama

    # Liger's layers run only on a GPU. Its loss, which would replace the prepared `forward`, is asked for on both.
    layers = dict.fromkeys(("rope", "rms_norm", "swiglu"), device.type == "cuda")
    options = {"max_steps": 2, "save_strategy": "no", "use_cpu": device.type == "cpu"}
    plain = packed_trainer(tmp_path, **options)
    plain.train()
    trainer = packed_trainer(tmp_path, **options, use_liger_kernel=True, liger_kernel_config=layers)
    with mock.patch.dict(vars(modeling_llama)):  # Liger changes it for the whole process
        trainer.train()
    np.testing.assert_allclose(weights(trainer.model.cpu()), weights(plain.model.cpu()), atol=1e-3)


def test_options_that_a_loader_decides_are_refused_unless_they_agree_with_it(tmp_path, logged):
    from trl import SFTConfig

    from hyper_parallel.trainer.adapters.transformers import PackedTrainer

    trainer = packed_trainer(tmp_path, per_device_train_batch_size=5)
    assert [line.split()[0] for line in logged if "no effect" in line] == ["per_device_train_batch_size"]
    with pytest.raises(ConfigError, match="does not take train_dataset"):
        PackedTrainer(trainer.model, SFTConfig(tmp_path, use_cpu=True), loader=trainer.loader, train_dataset=[])
    for name, value in {"per_device_train_batch_size": 5, "max_length": 77, "assistant_only_loss": True}.items():
        with pytest.raises(ConfigError, match=f"does not take {name}"):
            PackedTrainer(trainer.model, SFTConfig(tmp_path, use_cpu=True, **{name: value}), loader=trainer.loader)
    agreeing = {"max_length": 32, "packing": True, "per_device_train_batch_size": 3}
    PackedTrainer(trainer.model, SFTConfig(tmp_path, use_cpu=True, **agreeing), loader=trainer.loader)


def test_evaluation_puts_a_schedule_free_optimizer_in_its_evaluation_mode(tmp_path):
    class ScheduleFree(torch.optim.SGD):
        modes = ()

        def train(self):
            ScheduleFree.modes += ("train",)

        def eval(self):
            ScheduleFree.modes += ("eval",)

    options = {"optimizer_cls_and_kwargs": (ScheduleFree, {"lr": 0.1})}
    packed_trainer(tmp_path, max_steps=2, eval_strategy="steps", eval_steps=1, options=options).train()
    assert [mode for mode, _ in itertools.groupby(ScheduleFree.modes)] == ["train", "eval"] * 2


@pytest.mark.parametrize("kind", ["pairs", "labelled"])
def test_bad_answers_are_refused_unless_a_subclass_has_a_loss_for_them(tmp_path, kind):
    from transformers import TrainingArguments

    from hyper_parallel.trainer.adapters.transformers import PackedTrainer

    class Own(PackedTrainer):
        def compute_loss(self, model, inputs, **_):
            return torch.tensor(2.0 if {"pairs", "label"} & inputs.loss_inputs.keys() else 0.0)

    class Delegating(PackedTrainer):
        def compute_loss(self, *arguments, **options):
            return super().compute_loss(*arguments, **options)

    labelled = [{"input_ids": [3, 4, 5], "label": number % 2 == 0} for number in range(8)]
    overrides = PAIRS if kind == "pairs" else ["data=text", "+fields.label=sample"]
    with hp.build_dataloader(hp.compose_config(overrides), dataset=None if kind == "pairs" else labelled) as loader:
        model = build_tiny_model(vocab_size=1000, hidden_size=8, layers=1)
        args = TrainingArguments(tmp_path, **SGD, max_steps=1, label_smoothing_factor=0.1 * (kind == "labelled"))
        with pytest.raises(ConfigError, match="cross-entropy would teach"):
            PackedTrainer(model, args, loader=loader)
        assert Own(model, args, loader=loader).evaluate(loader)["eval_loss"] >= 2
        with pytest.raises(ConfigError, match="cross-entropy would teach"):
            Delegating(model, args, loader=loader).train()


@pytest.mark.parametrize("has_adapter", [False, True])
def test_the_saved_model_has_the_template_that_it_trained_on_and_stops_at_its_end(tmp_path, cache_dir, has_adapter):
    import peft
    from transformers import AutoTokenizer, GenerationConfig, TrainingArguments

    from hyper_parallel.trainer.adapters.transformers import PackedTrainer

    cfg = hp.compose_config(["data=chat", "data.model_assets.chat_template=chatml", f"cache_dir={cache_dir}"])
    tokenizer = AutoTokenizer.from_pretrained(demo_tokenizer(cache_dir))
    model, options = build_tiny_model(vocab_size=len(tokenizer), hidden_size=8, layers=1, seq_len=2048), {}
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
        options = {"processing_class": tokenizer}
    with hp.build_dataloader(cfg) as loader:
        PackedTrainer(model, TrainingArguments(tmp_path, **SGD, max_steps=1), loader=loader, **options).save_model()
    assert "<tool_call>" in AutoTokenizer.from_pretrained(tmp_path).chat_template
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == [tokenizer.convert_tokens_to_ids("<|im_end|>")]


def test_sums_over_ranks_are_taken_where_the_process_group_can(monkeypatch):
    """No GPU is at hand, so `meta` stands for the only device of a group that has no CPU backend."""
    devices = []

    def all_reduce(tensor):
        devices.append(tensor.device.type)
        raise InterruptedError

    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    dist.init_process_group("meta:fake", store=dist.HashStore(), rank=0, world_size=2)
    try:
        with pytest.raises(InterruptedError):
            add_up(1.0)
    finally:
        dist.destroy_process_group()
    assert devices == ["meta"]
