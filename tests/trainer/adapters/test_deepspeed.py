"""DeepSpeed on two CPU ranks, beside the same run in one process without it."""

import os
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.data.demo import demo_tokenizer
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.trainer.models import build_tiny_model
from tests.examples.test_trainers import END, STOP, simple_loop
from tests.examples.training import as_under_torchrun, weights
from tests.modeling.families import tiny_model
from tests.ranks import run_ranks
from tests.runs import SMALL

pytestmark = [pytest.mark.slow, pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs deepspeed")]
SETTINGS = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "max_steps": 8, "logging_steps": 1}
AUTO = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
AUTO["gradient_clipping"] = "auto"


def start_deepspeed():
    as_under_torchrun()
    os.environ.update(DS_ACCELERATOR="cpu", ACCELERATE_USE_DEEPSPEED="true")
    from accelerate.state import AcceleratorState, PartialState

    # Its collectives over shared memory take minutes to compile, and Gloo's give the same sums.
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    AcceleratorState._reset_state()  # which takes one DeepSpeed config in a process
    PartialState(backend="gloo")  # Accelerate chooses no backend for DeepSpeed on the CPU


def whole_weights(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return weights(model)


def train(folder, zero=None, targets=None, resume=None):
    """The weights, the losses, and the engine's accumulation. An epoch's last step leaves some ranks no target."""
    from peft import LoraConfig
    from transformers import TrainingArguments

    from hyper_parallel.trainer.adapters.transformers import PackedTrainer

    model = build_tiny_model(vocab_size=64, hidden_size=16, layers=1)
    config = AUTO | {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
    config |= {"zero_force_ds_cpu_optimizer": False}
    engine = {"deepspeed": config, "accelerator_config": {"use_configured_state": True}} if zero else {"use_cpu": True}
    args = TrainingArguments(folder, **SETTINGS, save_steps=5, **engine)
    cfg = hp.compose_config([*SMALL, "data.split=[9,1,0]"])
    lora = targets and LoraConfig(r=2, target_modules=targets)
    # Small chunks give the ranks different numbers of them.
    with mock.patch("hyper_parallel.modeling.head.chunk_size", lambda *_: 4):
        loaders = {"loader": hp.build_dataloader(cfg), "valid_loader": hp.build_dataloader(cfg, "valid")}
        trainer = PackedTrainer(model, args, peft_config=lora, **loaders)
        trainer.train(resume and f"{folder}/{resume}")
        losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
        losses.append(trainer.evaluate()["eval_loss"])
    if not zero:
        return weights(trainer.model), losses
    return whole_weights(trainer.model), losses, trainer.model_wrapped.gradient_accumulation_steps()


def train_on_a_rank(*arguments):
    runs = []
    for resume in (None, "checkpoint-5"):
        start_deepspeed()
        runs.append(train(*arguments, resume))
    return runs


ZERO_3 = {"stage": 3, "stage3_param_persistence_threshold": 0}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("zero", "targets"),
    [
        ({"stage": 1}, None),
        ({"stage": 2, "offload_optimizer": {"device": "cpu"}}, None),
        (ZERO_3, None),
        (ZERO_3, ["q_proj", "lm_head"]),
    ],
)
def test_the_trainer_takes_the_steps_of_one_process_and_resumes(tmp_path, zero, targets):
    with mock.patch.dict(os.environ):
        expected, expected_losses = train(tmp_path / "one", None, targets)
    for runs in run_ranks(2, train_on_a_rank, tmp_path / "two", zero, targets, timeout=400):
        for found, losses, accumulation in runs:
            assert losses == pytest.approx(expected_losses, rel=1e-4)
            np.testing.assert_allclose(found, expected, atol=1e-4)
            assert accumulation == 3


def fine_tune(folder, cache_dir, zero):
    """The second rank's last micro-batches are empty. Under ZeRO-3, the model is sharded as it is loaded."""
    from peft import LoraConfig
    from trl import SFTConfig

    from hyper_parallel.trainer.adapters.transformers import PackedTrainer

    os.environ["HYPER_PARALLEL_CACHE"] = str(cache_dir)
    engine = {"use_cpu": True, "gradient_accumulation_steps": 4}
    if zero:
        start_deepspeed()
        engine = {
            "deepspeed": AUTO | {"zero_optimization": zero},
            "accelerator_config": {"use_configured_state": True},
        }
        engine["gradient_accumulation_steps"] = 2
    args = SFTConfig(
        str(folder / "out"), **SETTINGS | {"max_steps": 3}, bf16=False, per_device_train_batch_size=1, **engine
    )
    lora = LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    texts = ["one two " * size for size in (1, 30, 2, 9, 17)]
    with mock.patch("hyper_parallel.modeling.head.chunk_size", lambda *_: 4):
        trainer = PackedTrainer(folder, args, train_dataset=texts, peft_config=lora)
        trainer.train()
    return [line[name] for line in trainer.state.log_history if "loss" in line for name in ("loss", "entropy")]


@pytest.mark.exhaustive
def test_an_sft_config_trains_a_copy_of_the_output_layer_under_zero_3(tmp_path, cache_dir):
    from transformers import AutoTokenizer

    (tokenizer := AutoTokenizer.from_pretrained(demo_tokenizer(cache_dir))).save_pretrained(tmp_path)
    tiny_model("llama", vocab_size=len(tokenizer), tie_word_embeddings=False).save_pretrained(tmp_path)
    with mock.patch.dict(os.environ):
        expected = fine_tune(tmp_path, cache_dir, None)
    for found in run_ranks(2, fine_tune, tmp_path, cache_dir, ZERO_3, timeout=400):
        assert found == pytest.approx(expected, rel=1e-4)


def run_example(folder, stage):
    start_deepspeed()
    options = {"ZERO_STAGE": str(stage), "GRADIENT_CLIPPING": "0", "ZERO3_INIT": "false"}
    os.environ.update({f"ACCELERATE_DEEPSPEED_{name}": value for name, value in options.items()})
    os.environ.update(ACCELERATE_GRADIENT_CLIPPING="0")
    from examples.accelerate_loop import train

    train(folder, STOP, SMALL)
    start_deepspeed()
    return whole_weights(train(folder, END, SMALL))


@pytest.mark.exhaustive
@pytest.mark.parametrize("stage", [2, 3])
def test_the_accelerate_example_takes_one_optimizer_step_for_each_of_the_loaders(tmp_path, stage):
    for found in run_ranks(2, run_example, tmp_path, stage, timeout=400):
        np.testing.assert_allclose(found, simple_loop(0.9), atol=1e-5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}, r"Upgrade it to 0\.19"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel"),
        ({"gradient_accumulation_steps": 4}, "has 6 micro-batches"),
    ],
)
def test_settings_that_cannot_be_right_are_refused(config, message):
    from hyper_parallel.trainer.adapters.accelerate import configure_deepspeed

    plugin = SimpleNamespace(deepspeed_config=config)
    accelerator = SimpleNamespace(num_processes=1, state=SimpleNamespace(deepspeed_plugin=plugin))
    older = mock.patch.dict("sys.modules", deepspeed=SimpleNamespace(__version__="0.18.9"))
    with hp.build_dataloader(hp.compose_config(SMALL)) as loader, older, pytest.raises(ConfigError, match=message):
        configure_deepspeed(accelerator, loader)
