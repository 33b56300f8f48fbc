"""`packing.attention_ratio=auto`: the ratio from the size of the configured model."""

from typing import Any

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.distributed_data.cost import attention_ratio
from hyper_parallel.trainer.models import load_model_config


def model_attention_ratio(cfg: Any) -> int:
    """Reads the model's config file, and no weights."""
    name = cfg.get("model", {}).get("name")
    if name is None:
        raise ConfigError(
            "packing.attention_ratio=auto needs model=pretrained and model.name. Otherwise give a number."
        )
    return config_attention_ratio(load_model_config(name, cfg.model.get("trust_remote_code", False)))


def config_attention_ratio(config: Any) -> int:
    """From a transformers config."""
    config = config.get_text_config()
    width = getattr(config, "intermediate_size", None)
    # A mixture of experts spends its time on the experts that a token is sent to.
    if active := getattr(config, "num_experts_per_tok", None):
        width = (getattr(config, "moe_intermediate_size", None) or width or 0) * active
    return attention_ratio(
        config.hidden_size,
        width or 4 * config.hidden_size,
        num_attention_heads=config.num_attention_heads,
        num_key_value_heads=getattr(config, "num_key_value_heads", None),
        head_dim=getattr(config, "head_dim", None),
        gated=getattr(config, "hidden_act", None) == "silu" or hasattr(config, "num_key_value_heads"),
        vocab_size=config.vocab_size,
        num_hidden_layers=config.num_hidden_layers,
    )
