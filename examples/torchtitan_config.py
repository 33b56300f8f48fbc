"""A torchtitan 0.3 config that reads packed rows. Run it again, on any number of ranks, and it resumes.

PYTHONPATH=examples torchrun --nproc-per-node 8 -m torchtitan.train --module torchtitan_config --config packed_llama \
    --hf_assets_path my/tokenizer --dataloader.overrides data=indexed data.path=corpus/web
"""

from torchtitan.models.llama3.config_registry import llama3_debugmodel

from hyper_parallel.trainer.adapters.torchtitan import PackedDataLoader


def packed_llama():
    config = llama3_debugmodel()
    # Fixed, so that a step has the same rows on any number of ranks.
    config.training.global_batch_size = 64
    config.dataloader = PackedDataLoader.Config()
    config.validator.dataloader = PackedDataLoader.Config(split="valid")
    config.checkpoint.enable = True
    # FSDP of torch 2.13 does not take the parameters of the default backend.
    config.parallelism.spmd_backend = "partial_dtensor"
    return config
