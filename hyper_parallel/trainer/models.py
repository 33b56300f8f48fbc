"""The builders behind `model=`. Each gets those of `dataset`, `args`, `seq_len` and `seed` that it names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from hyper_parallel.data.blend.fim_options import largest_marker
from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.errors import ConfigError, check_integer
from hyper_parallel.data.logger import logger
from hyper_parallel.data.vocabulary import Vocabulary
from hyper_parallel.distributed_data.cost import attention_ratio
from hyper_parallel.modeling.lora import Lora

MAX_TINY_VOCABULARY = 2**21
PRETRAINED = f"{__name__}.build_pretrained_model"


def no_model() -> None:
    """`model=none`: the loop only pulls batches."""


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
    """The vocabulary's size from the dataset, else from the tokenizer, else from the ids in a sample of the data."""
    if size := Vocabulary.declared_by(dataset).size:
        return size
    if args is not None and args.tokenizer.name:
        from hyper_parallel.data.text.build_tokenizer import build_tokenizer

        return len(build_tokenizer(args.tokenizer.name, trust_remote_code=args.tokenizer.trust_remote_code))
    if (found := dataset.largest_token_id() if isinstance(dataset, Dataset) else None) is None:
        raise ConfigError("The data does not tell the size of its vocabulary. Set model.vocab_size or tokenizer.name.")
    largest, is_exact = max(found[0], largest_marker(dataset)), found[1]  # the markers of `fim` are in no file
    # A sample of the data may have missed the last few ids, so it gets room above its largest.
    size = (largest // 256 + (1 if is_exact else 2)) * 256
    logger.info(f"The largest token id seen is {largest}, so the model gets {size} ids. model.vocab_size overrides it.")
    return size


def build_tiny_omni_model(
    dataset: Any,
    *,
    vocab_size: int | None = None,
    hidden_size: int = 64,
    layers: int = 2,
    heads: int = 2,
    seed: int = 0,
) -> torch.nn.Module:
    """A Qwen-VL, an Idefics3 or an Audio Flamingo 3 that fits the processor of the dataset's media."""
    import transformers

    processor = dataset.media_layout.processor
    families = dict.fromkeys(("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor"), _qwen_vl)
    families |= {"Idefics3Processor": _idefics3, "AudioFlamingo3Processor": _flamingo}
    name = getattr(processor, "name", "no processor")
    if name not in families:
        raise ConfigError(
            f"model=tiny has a model for {', '.join(families)}, and this data has {name}. "
            "Set model=pretrained model.name=..., or model=none."
        )
    sizes = {
        "hidden_size": hidden_size,
        "intermediate_size": 3 * hidden_size,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }
    text = sizes | dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    text |= {"vocab_size": vocab_size or dataset.vocab_size, "num_key_value_heads": heads}
    model_class, options = families[name](processor, text, sizes)
    kind = getattr(transformers, model_class)
    token_ids = {f"{modality}_token_id": token for modality, token in processor.token_ids.items()}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed % 2**64)
        return kind(kind.config_class(**options, **token_ids))


def _qwen_vl(processor: Any, text: dict[str, Any], sizes: dict[str, int]) -> tuple[str, dict[str, Any]]:
    hidden_size, heads, images = sizes["hidden_size"], sizes["num_attention_heads"], processor.images
    if hidden_size % (4 * heads):
        raise ConfigError(f"model.hidden_size={hidden_size} must be a multiple of four times model.heads={heads}.")
    pairs = hidden_size // heads // 2
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [pairs - 2 * (pairs // 3), *[pairs // 3] * 2]}
    vision = {
        "depth": 1,
        "hidden_size": hidden_size,
        "num_heads": heads,
        "patch_size": images.patch_size,
        "temporal_patch_size": images.temporal_patch_size,
        "spatial_merge_size": images.merge_size,
    }
    if processor.name == "Qwen2VLProcessor":
        vision |= {"mlp_ratio": 2, "embed_dim": hidden_size}
    else:
        vision |= {"intermediate_size": 2 * hidden_size, "out_hidden_size": hidden_size}
    if processor.name == "Qwen2_5_VLProcessor":
        vision |= {"tokens_per_second": processor.grids.tokens_per_second or 2, "fullatt_block_indexes": []}
    if processor.name == "Qwen3VLProcessor":
        vision |= {"num_position_embeddings": 64, "deepstack_visual_indexes": [0]}
        text = text | {"head_dim": 2 * pairs}
    name = processor.name.replace("Processor", "ForConditionalGeneration")
    return name, {"text_config": text | {"rope_parameters": rope}, "vision_config": vision}


def _idefics3(processor: Any, text: dict[str, Any], sizes: dict[str, int]) -> tuple[str, dict[str, Any]]:
    # One patch for each placeholder of a tile.
    tile = processor.images.max_image_size["longest_edge"]
    vision = sizes | {"image_size": tile, "patch_size": tile // round(processor.processor.image_seq_len**0.5)}
    options = {"text_config": text | {"model_type": "llama"}, "vision_config": vision}
    return "Idefics3ForConditionalGeneration", options | {"scale_factor": 1, "pad_token_id": None}


def _flamingo(processor: Any, text: dict[str, Any], sizes: dict[str, int]) -> tuple[str, dict[str, Any]]:
    sounds = processor.sounds
    audio = sizes | {"num_mel_bins": sounds.feature_size, "max_source_positions": sounds.nb_max_frames // 2}
    return "AudioFlamingo3ForConditionalGeneration", {"text_config": text, "audio_config": audio}


def build_pretrained_model(
    *,
    name: str | None = None,
    attn_implementation: str | None = None,
    trust_remote_code: bool = False,
    form: str | None = None,
    lora: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> torch.nn.Module:
    """A causal language model, or one that also reads images or audio, with float32 weights. It is prepared.

    With `lora`, which is the `model.lora` section, it is a PEFT model whose adapter follows from `seed`.
    """
    if not name:
        raise ConfigError("model=pretrained needs model.name: a hub name or a folder.")
    from hyper_parallel.modeling.prepare import prepare_model

    adapter = Lora.read(lora)
    torch.manual_seed(seed % 2**64)
    model = load_pretrained(name, trust_remote_code=trust_remote_code, attn_implementation=attn_implementation)
    if adapter is not None:
        # Only a text model has a task type. For any other, PEFT notes the model's class beside the adapter.
        model = adapter.wrap(model, "CAUSAL_LM" if type(model).__name__.endswith(("CausalLM", "LMHeadModel")) else None)
    return prepare_model(model, form)


def load_pretrained(name: str, **options: Any) -> Any:
    """The model, from safetensors files and in float32 unless the `options` of `from_pretrained` say otherwise."""
    from transformers import AutoConfig

    finding = ("trust_remote_code", "revision", "subfolder", "token", "cache_dir", "local_files_only")
    defaults = {"use_safetensors": True} | ({} if "torch_dtype" in options else {"dtype": torch.float32})
    with _loading(name):
        config = AutoConfig.from_pretrained(name, **{key: options[key] for key in finding if key in options})
        return _auto_class(config).from_pretrained(name, **defaults | options)


def build_empty_model(name: str, trust_remote_code: bool = False) -> torch.nn.Module:
    """The model of `model.name` on the meta device, which has its shapes and no weights."""
    config = load_model_config(name, trust_remote_code)
    with _loading(name), torch.device("meta"):
        return _auto_class(config).from_config(config, trust_remote_code=trust_remote_code)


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
    # transformers lists the decoders that read audio among the encoder-decoders.
    if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING and "audio_config" in config.sub_configs:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def model_context(cfg: Any) -> int | None:
    """The longest sample that `model.name` was made for, if its config file tells. No weights are read."""
    model = cfg.get("model") or {}
    if not model.get("name") or model.get("_target_", PRETRAINED) != PRETRAINED:
        return None
    return config_context(load_model_config(model["name"], model.get("trust_remote_code", False)))


def config_context(config: Any) -> int | None:
    """The context of a transformers config, as YaRN has extended it."""
    config = config.get_text_config()
    context, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None) or {}
    if not isinstance(context, int) or context < 1:
        return None
    return max(context, int((rope.get("original_max_position_embeddings") or 0) * (rope.get("factor") or 1)))


def model_attention_ratio(cfg: Any) -> int:
    """The value of `packing.attention_ratio=auto`. It reads the model's config file, and no weights."""
    name = cfg.get("model", {}).get("name")
    if name is None:
        raise ConfigError(
            "packing.attention_ratio=auto needs model=pretrained and model.name. Otherwise give a number."
        )
    return config_attention_ratio(load_model_config(name, cfg.model.get("trust_remote_code", False)))


def config_attention_ratio(config: Any) -> int:
    """The cost model's attention ratio for a transformers config."""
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
