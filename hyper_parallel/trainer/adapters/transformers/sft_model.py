"""The model and the tokenizer that `SFTTrainer` would make of its arguments."""

import copy
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, TrainingArguments

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.vocabulary import is_processor
from hyper_parallel.modeling.lora import has_adapter
from hyper_parallel.trainer.adapters.transformers.options import SftOptions
from hyper_parallel.trainer.models import load_pretrained


def open_model(model: Any, options: SftOptions, quantization_config: Any) -> Any:
    """The model, loaded if it is a name or a folder."""
    loading = dict(options.model_init_kwargs or {})
    loading |= {} if quantization_config is None else {"quantization_config": quantization_config}
    if isinstance(model, str | Path):
        return load_pretrained(str(model), **{"trust_remote_code": options.trust_remote_code, **loading})
    if loading:
        raise ConfigError(
            f"model_init_kwargs and quantization_config ({', '.join(loading)}) say how a model is loaded, and this one "
            "is loaded already. Pass its name, or leave them out."
        )
    return model


def load_processing_class(model: Any, options: SftOptions) -> Any:
    """The tokenizer that is stored beside the model, or the processor if the model reads images."""
    if not (name := getattr(getattr(model, "config", None), "name_or_path", None)):
        raise ConfigError(
            "The model was not loaded from a name or a folder, so pass its tokenizer as processing_class."
        )
    revision = (options.model_init_kwargs or {}).get("revision")
    tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=options.trust_remote_code)
    if "vision_config" not in model.config.sub_configs:
        return tokenizer
    from hyper_parallel.data.omni.loading import load_processor

    return load_processor(tokenizer)


def configure_tokenizer(model: Any, processing_class: Any, options: SftOptions) -> list[int]:
    """Set the end-of-text token, the pad token and the chat template. Returns the ids of any tokens that were added.

    When training begins, the Trainer copies the two tokens to the model's configs.
    """
    tokenizer, added = processing_class.tokenizer if is_processor(processing_class) else processing_class, list[int]()
    for name in ("eos_token", "pad_token"):
        if (token := getattr(options, name)) is not None:
            if token not in tokenizer.get_vocab():
                raise ConfigError(f"{name}={token!r} is not in the tokenizer's vocabulary. Name a token that is.")
            setattr(tokenizer, name, token)
    if (path := options.chat_template_path) is not None and path.endswith((".jinja", ".j2")):
        processing_class.chat_template = Path(path).read_text(encoding="utf-8")
    elif path is not None:
        from trl import clone_chat_template

        *_, added = clone_chat_template(model, processing_class, path)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return added


def add_adapter(model: Any, peft_config: Any, args: TrainingArguments, added_tokens: list[int]) -> Any:
    """The PEFT model. Tokens that were added to the vocabulary are trained beside its adapter."""
    from peft import get_peft_model

    if model is None or has_adapter(model):
        raise ConfigError(
            "peft_config needs a model that has no adapter yet, and no model_init. Leave one of them out."
        )
    if added_tokens:
        peft_config = copy.deepcopy(peft_config)
        indices = peft_config.trainable_token_indices or {}
        indices = indices if isinstance(indices, dict) else {"embed_tokens": indices}
        peft_config.trainable_token_indices = indices | {"embed_tokens": indices.get("embed_tokens", []) + added_tokens}
        # PEFT trains the tokens of a tied output layer by itself.
        if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
            peft_config.modules_to_save = list(dict.fromkeys([*(peft_config.modules_to_save or ()), "lm_head"]))
    # ZeRO-3 gathers weights of one dtype, so the adapter keeps the model's.
    is_zero_3 = args.deepspeed_plugin is not None and args.deepspeed_plugin.zero_stage == 3
    return get_peft_model(
        model, peft_config, autocast_adapter_dtype=not is_zero_3 or getattr(model, "is_quantized", False)
    )
