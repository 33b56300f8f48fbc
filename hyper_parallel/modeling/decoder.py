"""The transformers model inside a model, and the configs that its decoder reads."""

from typing import Any

import torch

from hyper_parallel.modeling.patch import is_pretrained


def language_model(model: torch.nn.Module) -> Any:
    """The outermost transformers model in it, if any."""
    return next(filter(is_pretrained, model.modules()), None)


def text_configs(model: Any) -> list[Any]:
    """The config objects that the decoder's layers and masks read."""
    if model is None:
        return []
    text = model.config.get_text_config()
    held = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in (text, *held) if type(config) is type(text)}.values())
