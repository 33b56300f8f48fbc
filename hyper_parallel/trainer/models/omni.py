"""What `model=tiny` is for data with media: a small random model of the family that its processor belongs to."""

from typing import Any

import torch

from hyper_parallel.data.errors import ConfigError


def build_tiny_omni_model(
    dataset: Any,
    *,
    vocab_size: int | None = None,
    hidden_size: int = 64,
    layers: int = 2,
    heads: int = 2,
    seed: int = 0,
) -> torch.nn.Module:
    """A Qwen2-VL, an Idefics3 or an Audio Flamingo 3 that fits the processor of the dataset's media."""
    import transformers

    processor = dataset.media_layout.processor
    families = {"Qwen2VLProcessor": _qwen2_vl, "Idefics3Processor": _idefics3, "AudioFlamingo3Processor": _flamingo}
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


def _qwen2_vl(processor: Any, text: dict[str, Any], sizes: dict[str, int]) -> tuple[str, dict[str, Any]]:
    hidden_size, heads, images = sizes["hidden_size"], sizes["num_attention_heads"], processor.images
    if hidden_size % (4 * heads):
        raise ConfigError(f"model.hidden_size={hidden_size} must be a multiple of four times model.heads={heads}.")
    pairs = hidden_size // heads // 2
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [pairs - 2 * (pairs // 3), *[pairs // 3] * 2]}
    vision = {
        "depth": 1,
        "mlp_ratio": 2,
        "embed_dim": hidden_size,
        "hidden_size": hidden_size,
        "num_heads": heads,
        "patch_size": images.patch_size,
        "temporal_patch_size": images.temporal_patch_size,
        "spatial_merge_size": images.merge_size,
    }
    return "Qwen2VLForConditionalGeneration", {"text_config": text | {"rope_parameters": rope}, "vision_config": vision}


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
