"""Imported by the server that ranks are forked from, so that each does not import and load the same code again."""

import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.fsdp  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import hyper_parallel as hp
from tests.runs import SMALL

# No thread may be left for a fork to cut off.
with hp.build_dataloader(
    hp.compose_config([*SMALL, "dataloader.use_background_prefetcher=false"]), dp_rank=0, dp_size=2
) as loader:
    list(loader)
