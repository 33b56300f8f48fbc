"""torchtitan's own Trainer, with stand-ins for what needs a GPU."""

import itertools
import os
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
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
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


def mask_without_blocks(mask_mod, *_, **__):
    return mock.NonCallableMock(BlockMask, mask_mod=mask_mod)


def dense_attention(query, key, value, *, block_mask, scale, enable_gqa, **_):
    rows, places = torch.arange(len(query)).view(-1, 1, 1, 1), torch.arange(query.shape[2])
    mask = block_mask.mask_mod(rows, None, places[:, None], places)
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
        (attention.FlexAttention, "_compiled_flex_attn", dense_attention),
    ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        yield


def small_config(folder):
    """The example's, through torchtitan's command line."""
    from torchtitan.components.optimizer import default_adamw
    from torchtitan.config.manager import ConfigManager

    flags = f"""--module examples.torchtitan_config --config packed_llama --dump_folder {folder}
        --hf_assets_path {ROOT}/tests/stored/v1/tokenizer --checkpoint.interval {STOP} --debug.seed 0
        --training.seq_len 32 --training.local_batch_size 1 --training.global_batch_size 6 --training.steps {END}
        --training.disable_cuda_graphs --training.mixed_precision_param float32 --training.max_norm 1e9
        --lr_scheduler.warmup_steps 0 --lr_scheduler.min_lr_factor 1 --dataloader.global_batch_size 6"""
    config = ConfigManager().parse_args([*flags.split(), "--dataloader.overrides", *DATA])
    del config.model_spec.model.layers[1:]
    config.optimizer, config.activation_checkpoint, config.loss.num_chunks = default_adamw(**ADAM), None, 1
    config.validator.enable, config.validator.freq, config.validator.steps = True, END, -1
    config.validator.dataloader.overrides = [each for each in DATA if "global_batch_size" not in each]
    return config


def build_and_break_off(folder):
    as_under_torchrun()
    with on_the_cpu():
        trainer = small_config(folder).build()
        for module in trainer.model_parts[0].modules():
            if isinstance(module, FSDPModule):  # Gloo has only plain sums
                module.set_force_sum_reduction_for_comms(True)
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
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with on_the_cpu(), mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            trainer = small_config(tmp_path).build()
            trainer.metrics_processor.log_validation = validated = mock.Mock()
            trainer.train()
            found = weights(trainer.model_parts[0])
            assert (trainer.dataloader.loader.step, trainer.dataloader.loader.epoch) == (END, 1)
            trainer.close()
    finally:
        dist.destroy_process_group()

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


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (["parallel.cp=2"], {}, "Leave parallel.cp=2 out"),
        ([], {"seq_len": 64}, "Leave packing.seq_len=32 out"),
        ([], {"snapshot_every_n_steps": 10}, "inside a step"),
        ([], {"tokenizer": SimpleNamespace(get_vocab_size=lambda: 10)}, "vocabulary has 64"),
        (["phases=[{start:99,global_batch_size:12}]"], {}, "keeps one batch size"),
        (["dataloader.get_batch.flatten=true"], {}, "also has cu_seq_lens_k"),
        (["packing=none", "packing.pad=longest"], {}, "needs rows of"),
    ],
)
def test_what_torchtitan_would_misread_is_refused(overrides, options, message):
    from hyper_parallel.trainer.adapters.torchtitan import PackedDataLoader

    config = PackedDataLoader.Config(overrides=[*SMALL, *overrides], global_batch_size=6)
    with pytest.raises(ConfigError, match=message):
        next(iter(config.build(**{"dp_world_size": 2, "dp_rank": 1, "seq_len": 32, "local_batch_size": 1, **options})))
