"""The builders behind `model=`. Each gets those of `dataset`, `args`, `seq_len` and `seed` that it names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.errors import ConfigError, check_integer
from hyper_parallel.data.logger import logger
from hyper_parallel.data.vocabulary import Vocabulary

MAX_TINY_VOCABULARY = 2**21


def no_model() -> None:
    """Only pull batches."""


def build_tiny_model(
    *,
    dataset: Any = None,
    args: Any = None,
    seq_len: int = 512,
    seed: int = 0,
    vocab_size: int | None = None,
    hidden_size: int = 64,
    layers: int = 2,
    heads: int = 2,
) -> torch.nn.Module:
    """A small Llama whose random weights follow from `seed`. For data with media, a model with encoders too."""
    for name, value in (("hidden_size", hidden_size), ("layers", layers), ("heads", heads)):
        check_integer(f"model.{name}", value)
    if hidden_size % (2 * heads):
        raise ConfigError(f"model.hidden_size={hidden_size} must be a multiple of twice model.heads={heads}.")
    if vocab_size is None:
        vocab_size = find_vocab_size(dataset, args)
    check_integer("model.vocab_size", vocab_size, most=MAX_TINY_VOCABULARY)
    if getattr(dataset, "media_layout", None) is not None:
        from hyper_parallel.trainer.models.omni import build_tiny_omni_model

        sizes = {"vocab_size": vocab_size, "hidden_size": hidden_size, "layers": layers, "heads": heads}
        return build_tiny_omni_model(dataset, seed=seed, **sizes)
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=3 * hidden_size,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=seq_len,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=None,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed % 2**64)
        return LlamaForCausalLM(config)


def find_vocab_size(dataset: Any, args: Any = None) -> int:
    """From the dataset, else from the tokenizer, else from the ids in a bounded sample of the data."""
    if size := Vocabulary.declared_by(dataset).size:
        return size
    if args is not None and args.tokenizer.name:
        from hyper_parallel.data.text.build_tokenizer import build_tokenizer

        return len(build_tokenizer(args.tokenizer.name, trust_remote_code=args.tokenizer.trust_remote_code))
    if (found := dataset.largest_token_id() if isinstance(dataset, Dataset) else None) is None:
        raise ConfigError("The data does not tell the size of its vocabulary. Set model.vocab_size or tokenizer.name.")
    largest, is_exact = found
    # With room above a sample's largest, as it may have missed the last few ids.
    size = (largest // 256 + (1 if is_exact else 2)) * 256
    logger.info(f"The largest token id seen is {largest}, so the model gets {size} ids. model.vocab_size overrides it.")
    return size


def build_pretrained_model(
    *,
    name: str | None = None,
    attn_implementation: str | None = None,
    trust_remote_code: bool = False,
    form: str | None = None,
    seed: int = 0,
) -> torch.nn.Module:
    """A causal language model, or one that also reads images or audio, with float32 weights. It is prepared."""
    if not name:
        raise ConfigError("model=pretrained needs model.name: a hub name or a folder.")
    from hyper_parallel.modeling.prepare import prepare_model

    config = load_model_config(name, trust_remote_code)
    torch.manual_seed(seed % 2**64)
    with _loading(name):
        model = _auto_class(config).from_pretrained(
            name,
            dtype=torch.float32,
            attn_implementation=attn_implementation,
            trust_remote_code=trust_remote_code,
            use_safetensors=True,
        )
    return prepare_model(model, form)


def load_model_config(name: str, trust_remote_code: bool = False) -> Any:
    """The config file of `model.name`. No weights are read."""
    from transformers import AutoConfig

    with _loading(name):
        return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0][:400]
        raise ConfigError(f"model.name={name} cannot be loaded: {cause}") from error


def _auto_class(config: Any) -> Any:
    import transformers

    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    # Decoders that listen are filed with the encoder-decoders.
    if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING and "audio_config" in config.sub_configs:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM
