"""Imported by the server that warm processes are forked from, so that each does not load the same code again."""

import gc

import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.run  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import hyper_parallel as hp
import hyper_parallel.tasks.train
from tests import hydra_cache
from tests.runs import SMALL

hydra_cache.install()

# This loads the compiled kernels. No thread may be left for a fork to cut off.
with hp.build_dataloader(
    hp.compose_config([*SMALL, "dataloader.use_background_prefetcher=false"]), dp_rank=0, dp_size=2
) as loader:
    list(loader)

# A full collection in a forked process would copy every page of these objects.
gc.freeze()
