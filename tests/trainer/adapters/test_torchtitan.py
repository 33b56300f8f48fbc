"""torchtitan's own Trainer, with stand-ins for what needs a GPU."""

import itertools
import os
import shlex
import sys
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.experimental._context_parallel import _attention as context_parallel
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.tasks.inspect.past import read_state
from hyper_parallel.trainer.feed import over_epochs
from tests.examples.training import Killed, as_under_torchrun, samples_of, weights
from tests.ranks import run_ranks
from tests.runs import ROOT, SMALL

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("torchtitan"), reason="`make test-oldest` does not install torchtitan"),
]

STOP, END = 5, 9
DATA = [*SMALL, "data.split=[9,1,0]", "data.vocab_size=40"]
# With so large an epsilon, a wrong scale of the loss shows.
ADAM = {"lr": 0.05, "betas": (0.9, 0.95), "eps": 1.0, "weight_decay": 0.0}


def mask_without_blocks(mask_mod, rows, heads, queries, keys, **_):
    blocks = torch.empty(rows or 1, 1)
    return mock.NonCallableMock(BlockMask, mask_mod=mask_mod, kv_num_blocks=blocks, seq_lengths=(queries, keys))


def dense_attention(query, key, value, *, block_mask, scale, enable_gqa, **_):
    rows, places = torch.arange(len(query)).view(-1, 1, 1, 1), torch.arange(query.shape[2])
    mask = block_mask.mask_mod(rows, None, places[:, None], torch.arange(key.shape[2]))
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=enable_gqa), None


@contextmanager
def on_the_cpu():
    # Kernels for experts, which import triton.
    sys.modules.setdefault("torchtitan.distributed.minimal_async_ep.kernels", mock.Mock())
    # What it compiles at import is replaced below, and the compiler takes seconds to load.
    with mock.patch.object(torch, "compile", lambda function=None, **_: function or (lambda decorated: decorated)):
        from torchtitan import trainer
    from torchtitan.components import metrics
    from torchtitan.distributed import parallel_dims
    from torchtitan.distributed import utils as dist_utils
    from torchtitan.models.common import attention
    from torchtitan.tools import utils

    device = mock.Mock(memory_stats=lambda _: {}, device_count=lambda: 1, get_device_name=lambda _: "cpu")
    device.get_device_properties = lambda _: SimpleNamespace(total_memory=1)
    changes = [(module, "device_type", "cpu") for module in (utils, metrics, parallel_dims, dist_utils)]
    changes += [
        *((module, "device_module", device) for module in (utils, metrics, dist_utils)),
        (utils, "get_local_device", lambda: torch.device("cpu")),
        (utils, "GarbageCollection", mock.Mock()),
        (dist_utils, "set_pg_timeouts", mock.Mock()),
        (trainer, "time", mock.Mock(perf_counter=lambda: 0)),
        (attention, "_compiled_create_block_mask", mask_without_blocks),
        (context_parallel, "_compiled_create_block_mask", mask_without_blocks),
        (attention.FlexAttention, "_compiled_flex_attn", dense_attention),
    ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        yield


def small_config(folder, *more, data=DATA):
    """The example's, through torchtitan's command line."""
    from torchtitan.components.optimizer import default_adamw
    from torchtitan.config.manager import ConfigManager

    flags = f"""--module examples.torchtitan_config --config packed_llama --dump_folder {folder}
        --hf_assets_path {ROOT}/tests/stored/v1/tokenizer --checkpoint.interval {STOP} --debug.seed 0
        --training.seq_len 32 --training.local_batch_size 1 --training.global_batch_size 6 --training.steps {END}
        --training.disable_cuda_graphs --training.mixed_precision_param float32 --training.max_norm 1e9
        --lr_scheduler.warmup_steps 0 --lr_scheduler.min_lr_factor 1"""
    config = ConfigManager().parse_args([*flags.split(), "--dataloader.overrides", *data, *more])
    del config.model_spec.model.layers[1:]
    config.optimizer, config.activation_checkpoint, config.loss.num_chunks = default_adamw(**ADAM), None, 1
    config.validator.enable, config.validator.freq, config.validator.steps = True, END, -1
    config.validator.dataloader.overrides = [each for each in data if "global_batch_size" not in each]
    return config


@contextmanager
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with on_the_cpu(), mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            yield
    finally:
        dist.destroy_process_group()


def build(config):
    trainer = config.build()
    for module in trainer.model_parts[0].modules():
        if isinstance(module, FSDPModule):  # Gloo has only plain sums
            module.set_force_sum_reduction_for_comms(True)
    return trainer


def build_and_break_off(folder):
    as_under_torchrun()
    with on_the_cpu():
        trainer = build(small_config(folder))
        first, step = weights(trainer.model_parts[0]), trainer.train_step

        def dying(batches):
            if trainer.step == STOP + 2:
                next(batches)
                raise Killed
            step(batches)

        trainer.train_step = dying
        with pytest.raises(Killed):
            trainer.train()
    return first, trainer.dataloader.loader.topology.peers


def loss_alone(model, ids):
    positions = torch.arange(len(ids))[None]
    logits = model(ids[None], positions=positions, attention_masks=model.get_attention_masks(positions))
    return cross_entropy(logits[0, :-1], ids[1:], reduction="sum")


def mean_loss(model, batches):
    samples = [ids for batch in batches for ids in samples_of(batch)]
    return sum(loss_alone(model, ids) for ids in samples) / sum(len(ids) - 1 for ids in samples)


def test_it_resumes_from_two_ranks_on_one_and_learns_what_each_sample_gives_alone(tmp_path):
    (first, peers), _ = run_ranks(2, build_and_break_off, tmp_path, timeout=400)
    assert peers == (0, 1)
    with one_rank():
        trainer = small_config(tmp_path).build()
        trainer.metrics_processor.log_validation = validated = mock.Mock()
        trainer.train()
        found = weights(trainer.model_parts[0])
        assert (trainer.dataloader.loader.step, trainer.dataloader.loader.epoch) == (END, 1)
        trainer.close()

    cfg = hp.compose_config([*DATA, "dataloader.micro_batch_size=6"])
    with on_the_cpu(), hp.build_dataloader(cfg) as loader, hp.build_dataloader(cfg, "valid") as valid:
        model = small_config(tmp_path).model_spec.model.build()
        model.init_weights()
        torch.nn.utils.vector_to_parameters(torch.tensor(first), model.parameters())
        optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
        for batch in itertools.islice(over_epochs(loader), END):
            mean_loss(model, [batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert np.abs(found - first).max() > 1e-2
        np.testing.assert_allclose(found, weights(model), atol=1e-5)
        validated.assert_called_once_with(loss=pytest.approx(mean_loss(model, valid).item(), rel=1e-4), step=END)


def train(config):
    """The rows and the loss of each step, by its number."""
    trainer, rows = build(config), {}
    take = trainer.post_dataloading_process

    def recording(inputs, labels):
        rows.setdefault(trainer.step, []).extend(inputs["input"].tolist())
        return take(inputs, labels)

    trainer.post_dataloading_process, trainer.metrics_processor.log = recording, mock.Mock()
    trainer.metrics_processor.should_log, trainer.metrics_processor.log_validation = lambda _: True, mock.Mock()
    try:
        trainer.train()
    finally:
        trainer.close()
    return rows, {call.args[0]: call.args[1] for call in trainer.metrics_processor.log.call_args_list}


RECIPE = "phases=[{start:150,global_batch_size:2},{start:250,seq_len:48,global_batch_size:3}]"


@pytest.mark.parametrize(
    ("data", "flags"),
    [
        ([], []),
        pytest.param(["train.skip_steps=[2,3]"], [], marks=pytest.mark.exhaustive),
        pytest.param(
            [], ["--checkpoint.async_mode", "async", "--checkpoint.interval", "3"], marks=pytest.mark.exhaustive
        ),
    ],
)
def test_it_follows_a_batch_size_and_stops_at_a_length_with_the_command_that_goes_on(tmp_path, logged, data, flags):
    data, flags = [*DATA, RECIPE, *data], ["--training.steps", "4" if data else "5", "--validator.freq", "4", *flags]
    with one_rank():
        before, _ = train(small_config(tmp_path, *flags, data=data))
        (advice,) = (line.partition("same command with: ")[2] for line in logged if "same command" in line)
        assert read_state(tmp_path, "task.state")["step"] == max(before)
        with pytest.raises(ConfigError, match=advice):
            train(small_config(tmp_path, *flags, data=data))
        after, _ = train(small_config(tmp_path, *flags, *shlex.split(advice), data=data))
    with hp.build_dataloader(hp.compose_config(data)) as loader:
        steps = itertools.islice(loader.steps(), int(flags[1]))
        unbroken = [[loader.get_batch(batch)[0]["input_ids"][0].tolist() for batch in step] for step in steps]
    assert [*before.items(), *after.items()] == list(enumerate(unbroken, 1))
    assert {(len(rows), len(rows[0])) for rows in after.values()} == {(3, 48)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataloader.global_batch_size 3", "a step of torchtitan has 6 rows"),
        pytest.param("--checkpoint.no-enable", "must stop with a checkpoint", marks=pytest.mark.exhaustive),
        pytest.param("--checkpoint.load_only", "must stop with a checkpoint", marks=pytest.mark.exhaustive),
    ],
)
def test_a_recipe_that_torchtitan_could_not_finish_is_refused_before_the_first_step(tmp_path, flags, message):
    with one_rank(), pytest.raises(ConfigError, match=message):
        small_config(tmp_path, *flags.split(), data=[*DATA, RECIPE]).build()


def losses_under(folder, *flags):
    """From the weights of the checkpoint of step 0. A context rank needs 128 tokens of a row."""
    as_under_torchrun()
    data = [*DATA, "packing.seq_len=256", "data.max_length=200", "dataloader.global_batch_size=2"]
    sizes = ["--training.seq_len", "256", "--training.global_batch_size", "2", "--training.steps", "4"]
    with on_the_cpu():
        if not flags:
            trainer = build(small_config(folder, *sizes, data=data))
            trainer.checkpointer.save(0, last_step=True)
            trainer.close()
        return train(small_config(folder, *sizes, "--checkpoint.load_only", *flags, data=data))[1]


@pytest.mark.exhaustive
def test_tensor_and_context_parallelism_give_the_losses_of_one_rank(tmp_path):
    (expected,) = run_ranks(1, losses_under, tmp_path, timeout=400)
    assert list(expected) == [1, 2, 3, 4]
    tensor, context = (f"--parallelism.{kind}_parallel_degree=2" for kind in ("tensor", "context"))
    for ranks, flags in [(2, [tensor]), (2, [context]), (4, [context]), (4, [tensor, context])]:
        for found in run_ranks(ranks, losses_under, tmp_path, *flags, timeout=400):
            assert found == pytest.approx(expected, rel=1e-5), flags


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (["parallel.cp=2"], {}, "Leave parallel.cp=2 out"),
        ([], {"seq_len": 64}, "Leave packing.seq_len=32 out"),
        ([], {"snapshot_every_n_steps": 10}, "inside a step"),
        ([], {"tokenizer": SimpleNamespace(get_vocab_size=lambda: 10)}, "vocabulary has 64"),
        (["phases=[{start:99,global_batch_size:12}]"], {}, "keeps one batch size"),
        (["phases=[{start:99,seq_len:64}]"], {}, "Only torchtitan's Trainer"),
        (["dataloader.get_batch.flatten=true"], {}, "also has cu_seq_lens_k"),
        (["packing=none", "packing.pad=longest"], {}, "needs rows of"),
    ],
)
def test_what_torchtitan_would_misread_is_refused(overrides, options, message):
    from hyper_parallel.trainer.adapters.torchtitan import PackedDataLoader

    config = PackedDataLoader.Config(overrides=[*SMALL, *overrides], global_batch_size=6)
    with pytest.raises(ConfigError, match=message):
        next(iter(config.build(**{"dp_world_size": 2, "dp_rank": 1, "seq_len": 32, "local_batch_size": 1, **options})))
