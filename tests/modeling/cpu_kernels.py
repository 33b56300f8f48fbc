"""Stand-ins that let the GPU's code run on the CPU. Each has the real kernel's signature, checks and conventions."""

import inspect
import sys
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import torch
from torch.nn.attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from hyper_parallel.modeling import attention_kernels, kernel_choice

aten = torch.ops.aten
_UNFUSED_FLEX = attention_kernels.compiled(attention_kernels._flex, backend="aot_eager", fullgraph=True)


def allowed_pairs(edges, key_edges, behind):
    """Flash attention's causal mask: a sample's queries are aligned with the last of its keys."""
    sides = []
    for offsets in (edges, key_edges):
        places = torch.arange(offsets[-1])
        samples = torch.bucketize(places, offsets.long(), right=True)
        sides.append((samples, places - offsets[samples]))
    (query_samples, query_places), (key_samples, key_places) = sides
    gaps = query_places[:, None] - key_places
    return (query_samples[:, None] == key_samples) & (gaps >= 0) & (behind is None or behind < 0 or gaps <= behind)


class Flash:
    """`aten._flash_attention_forward` and its backward operator, on torch's flash kernel for the CPU.

    That kernel has no dropout, so with dropout the same steps are written out.
    tokens: the number of queries in each forward call.
    change: given the forward call's arguments by name, it alters them, to make a faulty kernel.
    """

    def __init__(self):
        self.tokens, self.change = [], lambda arguments: None

    def register(self, library):
        for name, kernel in (
            ("_flash_attention_forward", self._forward),
            ("_flash_attention_backward", self._backward),
        ):
            names = [argument.name for argument in getattr(aten, name).default._schema.arguments]
            library.impl(name, partial(self._call, kernel, names), "CPU")

    def _call(self, kernel, names, *args, **kwargs):
        arguments = dict(zip(names, args, strict=False)) | kwargs
        self.change(arguments)
        query, key, value, edges, key_edges = (
            arguments[name] for name in ("query", "key", "value", "cum_seq_q", "cum_seq_k")
        )
        assert query.dtype == key.dtype == value.dtype and query.dtype in (torch.float16, torch.bfloat16)
        assert query.shape[2] == key.shape[2] == value.shape[2] <= 256 and query.shape[2] % 8 == 0
        assert edges.dtype == key_edges.dtype == torch.int32
        assert arguments["max_q"] >= edges.diff().max() and arguments["max_k"] >= key_edges.diff().max()
        assert arguments["is_causal"] or arguments["window_size_right"] == 0
        bias = torch.where(allowed_pairs(edges, key_edges, arguments.get("window_size_left")), 0, -torch.inf)
        groups = query.shape[1] // key.shape[1]
        states = [
            _by_head(each) for each in (query, key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1))
        ]
        with torch.autocast("cpu", enabled=False):
            return kernel(states, bias, arguments["scale"], arguments["dropout_p"], arguments)

    def _forward(self, states, bias, scale, dropout, arguments):
        self.tokens.append(len(bias))
        output, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(*states, attn_mask=bias, scale=scale)
        random_state = torch.randint(1 << 31, (2,)) if dropout else torch.zeros(2, dtype=torch.int64)
        if dropout:
            probabilities, kept = _dropped(states, bias, scale, logsumexp, dropout, random_state)
            output = ((probabilities * kept) @ states[2].float()).to(output.dtype)
        return _by_token(output), logsumexp[0], random_state.to(torch.uint64), torch.empty(0), torch.empty(0)

    def _backward(self, states, bias, scale, dropout, arguments):
        gradient, output = _by_head(arguments["grad_out"]), _by_head(arguments["out"])
        logsumexp = arguments["logsumexp"][None]
        if dropout:
            probabilities, kept = _dropped(states, bias, scale, logsumexp, dropout, arguments["rng_state"])
            query, key, value, gradient = (each.float() for each in (*states, gradient))
            of_scores = scale * probabilities * (gradient @ value.mT * kept - (gradient * output).sum(-1, keepdim=True))
            gradients = of_scores @ key, of_scores.mT @ query, (probabilities * kept).mT @ gradient
        else:
            gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                gradient, *states, output, logsumexp, 0.0, False, attn_mask=bias, scale=scale
            )
        likes = (arguments[name] for name in ("query", "key", "value"))
        return tuple(
            _by_token(each).unflatten(1, (like.shape[1], -1)).sum(2).to(like.dtype)
            for each, like in zip(gradients, likes, strict=True)
        )


def _by_head(states):
    return states.transpose(0, 1)[None]


def _by_token(states):
    return states[0].transpose(0, 1)


def _dropped(states, bias, scale, logsumexp, dropout, random_state):
    probabilities = (states[0].float() @ states[1].float().mT * scale + bias - logsumexp[..., None]).exp()
    draws = torch.rand(probabilities.shape, generator=torch.Generator().manual_seed(random_state.tolist()[0]))
    return probabilities, (draws >= dropout) / (1 - dropout)


def flash_package(query, key, value, mask, **options):
    """In place of transformers' call of the flash-attn package, whose second version has no sinks and ignores them."""
    assert (len(query), mask, options["attn_implementation"]) == (1, None, "flash_attention_2")
    behind = (options["sliding_window"] or 0) - 1
    allowed = allowed_pairs(options["cu_seq_lens_q"], options["cu_seq_lens_k"], behind)
    states = (each.transpose(1, 2) for each in (query, key, value))
    return scaled_dot_product_attention(*states, allowed, scale=options["softmax_scale"], enable_gqa=True).transpose(
        1, 2
    )


def _edges(seq_idx):
    assert seq_idx.dtype == torch.int32 and len(seq_idx) == 1
    return [0, *seq_idx[0].unique_consecutive(return_counts=True)[1].cumsum(0).tolist()]


def causal_conv1d_fn(plain, x, weight, bias=None, seq_idx=None, activation=None):
    if seq_idx is None:
        return plain(x, weight, bias, activation=activation)
    assert x.stride(1) == 1, "seq_idx is only supported for channel last layout"
    parts = [
        plain(x[..., start:stop], weight, bias, activation=activation) for start, stop in pairwise(_edges(seq_idx))
    ]
    return torch.cat(parts, 2)


def chunk_gated_delta_rule(
    plain, q, k, v, g, beta, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False,
    cu_seqlens=None, cu_seqlens_cpu=None,
):  # fmt: skip
    if cu_seqlens is None:
        assert initial_state is None or (initial_state.dtype, len(initial_state)) == (torch.float32, len(q))
        options = {"initial_state": initial_state, "output_final_state": output_final_state}
        output, state = plain(q, k, v, g, beta, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, **options)
        return output, state if state is None else state.float()
    assert len(q) == 1 and cu_seqlens_cpu.equal(cu_seqlens)
    parts = [
        plain(*(each[:, start:stop] for each in (q, k, v, g, beta)), use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)[0]
        for start, stop in pairwise(cu_seqlens.tolist())
    ]
    return torch.cat(parts, 1), None


def mamba_chunk_scan_combined(
    plain, x, dt, A, B, C, chunk_size, D=None, dt_bias=None, initial_states=None, seq_idx=None, dt_softplus=False,
    dt_limit=(0.0, torch.inf), return_final_states=False,
):  # fmt: skip
    options = {"chunk_size": chunk_size, "D": D, "dt_bias": dt_bias, "dt_softplus": dt_softplus, "dt_limit": dt_limit}
    if seq_idx is None:
        assert initial_states is None or initial_states.shape == (len(x), *x.shape[2:], B.shape[3])
        return plain(x, dt, A, B, C, initial_states=initial_states, return_final_states=return_final_states, **options)
    parts = [
        plain(x[:, start:stop], dt[:, start:stop], A, B[:, start:stop], C[:, start:stop], **options)
        for start, stop in pairwise(_edges(seq_idx))
    ]
    return torch.cat(parts, 1)


# By the name that each has in a model's file. The last one returns None without its package, and the model goes on.
SEQUENCE_KERNELS = {
    "causal_conv1d_fn": causal_conv1d_fn,
    "torch_chunk_gated_delta_rule": chunk_gated_delta_rule,
    "mamba2_chunk_scan": mamba_chunk_scan_combined,
    "mamba2_split_conv1d_scan_combined": lambda plain, *args: None,
}


def install_sequence_kernels(monkeypatch, model, ignoring=()):
    """As in transformers, a kernel gets only the arguments that it names. Those in `ignoring` get no offsets."""
    file = sys.modules[type(model).__module__]

    def call(name, plain, *args, **kwargs):
        taken = set(inspect.signature(SEQUENCE_KERNELS[name]).parameters)
        taken -= {"seq_idx", "cu_seqlens"} if name in ignoring else set()
        return SEQUENCE_KERNELS[name](plain, *args, **{key: kwargs[key] for key in kwargs.keys() & taken})

    for name in SEQUENCE_KERNELS.keys() & vars(file).keys():
        monkeypatch.setattr(file, name, partial(call, name, inspect.unwrap(getattr(file, name))))


def dense_flex_attention(query, key, value, score_mod, block_mask, scale, enable_gqa, return_aux, kernel_options):
    """It applies the two functions to the whole matrix of scores, and compiles nothing."""
    assert enable_gqa == (query.shape[1] != key.shape[1]) and query.shape[3] >= 16
    assert block_mask.seq_lengths == (query.shape[2], key.shape[2])
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1).float() for each in (key, value))
    places = None, None, torch.arange(query.shape[2])[:, None], torch.arange(key.shape[2])
    with torch.autocast("cpu", enabled=False):
        scores = query.float() @ key.mT * scale
        scores = scores if score_mod is None else score_mod(scores, *places)
        scores = scores.masked_fill(~block_mask.mask_mod(*places), -torch.inf)
        output = (scores.softmax(3) @ value).to(query.dtype)
    return output, flex_attention.AuxOutput(lse=scores.logsumexp(3) if return_aux.lse else None)


def use_torchs_flex_attention(monkeypatch):
    """Its unfused version has a backward pass on the CPU, which only a check of the device forbids."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *states: None)
    monkeypatch.setattr(attention_kernels, "flex_attention", flex_attention.flex_attention)
    monkeypatch.setattr(attention_kernels, "_compiled_flex", lambda: _UNFUSED_FLEX)


@contextmanager
def kernels_on_the_cpu(monkeypatch):
    monkeypatch.setattr(kernel_choice, "DEVICES", {"cpu"})
    monkeypatch.setattr(attention_kernels, "flex_attention", dense_flex_attention)
    monkeypatch.setattr(attention_kernels, "_compiled_flex", lambda: attention_kernels._flex)
    with torch.library._scoped_library("aten", "IMPL") as library:
        flash = Flash()
        flash.register(library)
        yield flash
