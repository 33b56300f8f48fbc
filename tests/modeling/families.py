"""Tiny transformers models with weights large enough for a leak to show, and each sample's loss taken alone."""

import copy
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy

from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import GetBatch
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.data.fields import MediaLayout
from hyper_parallel.distributed_data.device import upload

VOCAB, IMAGE = 96, 95
BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DENSE = BASE | {"intermediate_size": 48, "num_key_value_heads": 2}
HEADS = DENSE | {"head_dim": 8}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LOCAL_MOE = {"num_local_experts": 4, "num_experts_per_tok": 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_n_groups": 1, "mamba_chunk_size": 8}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{name}_head_dim": 8 for name in ("key", "value")},
    **{f"linear_num_{name}_heads": 2 for name in ("key", "value")},
}
SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
EYES = SMALL | {"image_size": 8, "patch_size": 4}

TEXT = {
    "llama": DENSE,
    "llama dynamic": DENSE
    | {"max_position_embeddings": 12, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}},
    "mistral": DENSE | {"sliding_window": 5},
    "qwen2": DENSE | {"tie_word_embeddings": True},
    "qwen3": HEADS,
    "gemma2": HEADS | SLIDING | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gemma3_text": HEADS | SLIDING,
    "cohere2": HEADS | SLIDING | {"logit_scale": 0.25},
    "granite": DENSE | {"logits_scaling": 3.0},
    "olmo2": DENSE,
    "smollm3": DENSE | {"no_rope_layer_interval": 2},
    "phi": DENSE,
    "phi3": DENSE | {"original_max_position_embeddings": 12, "rope_parameters": LONG_ROPE},
    "gpt2": BASE,
    "opt": BASE | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "gpt_neox": BASE | {"intermediate_size": 48},
    "gptj": BASE | {"rotary_dim": 4},
    "falcon": BASE,
    "falcon alibi": BASE | {"alibi": True},
    "bloom": BASE,
    "mpt": BASE | {"max_seq_len": 128},
    "mixtral": DENSE | LOCAL_MOE,
    "qwen3_moe": HEADS | MOE,
    "gpt_oss": HEADS | LOCAL_MOE | SLIDING,
    "deepseek_v3": DENSE
    | LATENT
    | {
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    },
    # Its temperature rises only past the proof's rows, and within the test's.
    "llama4_text": HEADS
    | LOCAL_MOE
    | {
        "intermediate_size_mlp": 48,
        "attention_chunk_size": 6,
        "no_rope_layers": [1, 0],
        "floor_scale": 30,
        "attn_scale": 2.0,
    },
    "qwen3_next": HEADS | MOE | DELTA | {"shared_expert_intermediate_size": 16},
    "qwen3_5_text": HEADS | DELTA | {"head_dim": 32, "rope_parameters": MROPE},
    "mamba": BASE | {"state_size": 4},
    "mamba2": BASE | {"num_heads": 8, "head_dim": 8, "state_size": 4, "n_groups": 1, "chunk_size": 8},
    "jamba": DENSE
    | MOE
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4, "use_mamba_kernels": False},
    "bamba": DENSE | MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": HEADS | MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "lfm2": DENSE | {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": DENSE
    | MAMBA
    | LOCAL_MOE
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    "nemotron_h": HEADS
    | {
        "layers_block_type": ["mamba", "attention"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "ssm_state_size": 4,
        "n_groups": 1,
        "chunk_size": 8,
        "use_mamba_kernels": False,
    },
    "rwkv": BASE | {"rescale_every": 0},
    "recurrent_gemma": DENSE | {"block_types": ["recurrent", "attention"], "lru_width": 32, "attention_window_size": 5},
}
VISION = {
    "llava": {
        "text_config": DENSE | {"model_type": "llama"},
        "vision_config": EYES | {"model_type": "clip_vision_model"},
        "vision_feature_layer": -1,
    },
    "idefics3": {
        "text_config": DENSE | {"model_type": "llama"},
        "vision_config": EYES,
        "scale_factor": 1,
        "pad_token_id": 0,
    },
    "gemma3": {"text_config": HEADS | SLIDING, "vision_config": EYES, "mm_tokens_per_image": 4},
    "qwen2_vl": {
        "text_config": DENSE | {"rope_parameters": MROPE},
        "vision_config": {
            "depth": 1,
            "embed_dim": 16,
            "hidden_size": 32,
            "num_heads": 2,
            "patch_size": 2,
            "temporal_patch_size": 1,
            "spatial_merge_size": 1,
        },
    },
    "lfm2_vl": {
        "text_config": TEXT["lfm2"],
        "vision_config": SMALL | {"patch_size": 2, "num_patches": 16},
        "projector_hidden_size": 16,
        "downsample_factor": 2,
    },
}


def tiny_model(family, attention=None, noise=0.2, **changes):
    kind = family.split()[0]
    if family in VISION:
        options, auto = VISION[family] | {"image_token_id": IMAGE}, transformers.AutoModelForImageTextToText
    else:
        options, auto = TEXT[family], transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(options | changes))
    model = auto.from_config(config, attn_implementation=attention or ("eager" if kind == "gemma2" else None))
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * noise
    return model.eval()


def _picture(family, ids, random):
    """The fields of a sample whose tokens 1 to 4 are an image."""
    ids[1:5] = -200

    def pixels(*shape):
        return random.standard_normal(shape, np.float32)

    if family == "qwen2_vl":
        after = np.arange(len(ids) - 5) + 3
        positions = np.array([[0, *(1 + np.array(axis)), *after] for axis in ([0] * 4, [0, 0, 1, 1], [0, 1, 0, 1])])
        return {"pixel_values": pixels(4, 12), "image_grid_thw": np.array([[1, 2, 2]]), "position_ids": positions}
    if family == "lfm2_vl":
        return {
            "pixel_values": pixels(1, 16, 12),
            "spatial_shapes": np.array([[4, 4]]),
            "pixel_attention_mask": np.ones((1, 16), np.int64),
        }
    if family == "gemma3":
        return {"pixel_values": pixels(1, 3, 8, 8), "token_type_ids": (ids < 0).astype(np.int64)}
    return {"pixel_values": pixels(1, 1, 3, 8, 8) if family == "idefics3" else pixels(1, 3, 8, 8)}


def some_rows(family="llama", lengths=((14, 7, 9, 10), (6, 19), (11, 2, 8, 1, 7), ())):
    """Rows of samples. Of each longer one the first two tokens are no targets; a vision model's have an image."""
    random, rows = np.random.default_rng(0), []
    for row in lengths:
        rows.append([])
        for length in row:
            ids = random.integers(3, IMAGE - 1, length)
            media = _picture(family, ids, random) if family in VISION and length in (7, 10, 19) else {}
            labels = np.where((ids < 0) | ((np.arange(length) < 2) & (length > 2)), -100, ids)
            rows[-1].append({"input_ids": ids, "labels": labels, **media})
    return rows


def micro_batches(rows, size, seq_len=40, **options):
    """`(model_inputs, loss_inputs)` as a loader gives them for one step of these rows."""
    samples = [sample for row in rows for sample in row]
    count = torch.tensor(sum(int((sample["labels"][1:] != -100).sum()) for sample in samples))
    dims = {"spatial_shapes": 0, "pixel_attention_mask": 0, "token_type_ids": -1}
    axes = 3 if any("position_ids" in sample for sample in samples) else 1
    dataset = SimpleNamespace(media_layout=MediaLayout(position_axes=axes, field_dims=dims))
    has_media = any("pixel_values" in sample for sample in samples)
    get_batch = GetBatch(dataset=dataset, media_token_ids={-200: IMAGE} if has_media else None, **options)
    packed = [FieldPacker(dataset=dataset)(row, seq_len) for row in rows]
    batches = (RowCollator(dataset=dataset)(packed[first : first + size]) for first in range(0, len(rows), size))
    return [get_batch(batch | {"num_items_in_batch": count}) for batch in batches]


def on_device(batches, device):
    """The same micro-batches as a loader delivers them to the device."""

    def moved(inputs):
        return {name: upload(value, device) if torch.is_tensor(value) else value for name, value in inputs.items()}

    return [(moved(model_inputs), moved(loss_inputs)) for model_inputs, loss_inputs in batches]


def logprobs_alone(model, rows):
    """Every target's, from a call of the model on its sample and nothing else."""
    found, device = [], next(model.parameters()).device
    for sample in (sample for row in rows for sample in row if len(sample["input_ids"]) > 1):
        ids = torch.tensor(sample["input_ids"], device=device)[None]
        targets = torch.tensor(sample["labels"][1:], device=device)
        media = {
            name: torch.tensor(value, device=device)
            for name, value in sample.items()
            if name not in ("input_ids", "labels", "position_ids")
        }
        if "token_type_ids" in media:
            media["token_type_ids"] = media["token_type_ids"][None]
        if "image_grid_thw" in media:
            media["mm_token_type_ids"] = (ids < 0).long()
        for module in model.modules():  # neither may remember the sample before
            if getattr(module, "rope_type", None) == "dynamic":
                module(torch.zeros(1), torch.zeros(1, 1).long())
            if hasattr(module, "rope_deltas"):
                module.rope_deltas = None
        logits = model(input_ids=ids.masked_fill(ids < 0, IMAGE), use_cache=False, **media).logits[
            0, -ids.shape[1] : -1
        ]
        found.append(-cross_entropy(logits.float(), targets, reduction="none")[targets != -100])
    return torch.cat(found)


def gradient_of(model, losses):
    """Of their sum, as one vector."""
    model.zero_grad()
    for loss in losses:
        loss.backward()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for each in trained])


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())
