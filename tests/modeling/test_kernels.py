"""The GPU's branch, on the CPU: each kernel is replaced by attention written from its documented arguments."""

import inspect

import pytest
import torch
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations import flash_attention

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.modeling import attention_kernels as kernels
from tests.batching.test_step import rollouts
from tests.modeling.families import distance, gradient_of, logprobs_alone, micro_batches, some_rows, tiny_model

ROWS = some_rows()


def by_offsets(query, key, value, edges, key_edges, scale, behind):
    """A sample's queries are aligned with the last of its keys."""
    sides = []
    for states, offsets in ((query, edges), (key, key_edges)):
        samples = torch.bucketize(torch.arange(len(states)), offsets.long(), right=True)
        sides.append((samples, torch.arange(len(states)) - offsets[samples]))
    (asking, asked_at), (giving, given_at) = sides
    gaps = asked_at[:, None] - given_at
    allowed = (asking[:, None] == giving) & (gaps >= 0) & ((gaps <= behind) | (behind < 0))
    states = (each.transpose(0, 1) for each in (query, key, value))
    return scaled_dot_product_attention(*states, allowed, scale=scale, enable_gqa=True).transpose(0, 1)


@pytest.fixture
def calls(monkeypatch):
    made, real = [], varlen.varlen_attn

    def fake_varlen(query, key, value, edges, *args, **options):
        # The meta device runs the real one's checks of arguments and shapes.
        real(
            *(each.to("meta") if torch.is_tensor(each) else each for each in (query, key, value, edges, *args)),
            **options,
        )
        assert edges.dtype == torch.int32 and args[1] == edges.diff().max() and options["window_size"][1] == 0
        made.append(len(query))
        return by_offsets(query, key, value, edges, args[0], options["scale"], options["window_size"][0])

    def fake_flash(query, key, value, mask, **options):
        inspect.signature(real_flash).bind(query, key, value, mask, **options)
        assert (len(query), mask, options["attn_implementation"]) == (1, None, "flash_attention_2")
        made.append(query.shape[1])
        behind = (options["sliding_window"] or 0) - 1
        return by_offsets(
            query[0],
            key[0],
            value[0],
            options["cu_seq_lens_q"],
            options["cu_seq_lens_k"],
            options["softmax_scale"],
            behind,
        )[None]

    real_flash = flash_attention._flash_attention_forward
    monkeypatch.setattr(varlen, "varlen_attn", fake_varlen)
    monkeypatch.setattr(flash_attention, "_flash_attention_forward", fake_flash)
    monkeypatch.setattr(kernels, "DEVICES", {"cpu"})
    kernels.forget_trials()
    yield made
    kernels.forget_trials()


def error_under_autocast(model, attention):
    expected = gradient_of(model, [-logprobs_alone(model, ROWS).mean()])
    model.config._attn_implementation_internal = attention
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    with torch.autocast("cpu", torch.bfloat16):
        losses = [hp.loss_share(model, *batch) for batch in micro_batches(ROWS, 2)]
    return distance(gradient_of(model, losses), expected)


@pytest.mark.parametrize("family", ["llama", "mistral", "lfm2"])
@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2"])
def test_two_rows_go_through_one_call_of_the_kernel(calls, logged, family, attention):
    assert error_under_autocast(tiny_model(family), attention) < 0.1
    assert 80 in calls and not any("slower loop" in message for message in logged)


@pytest.mark.parametrize("fault", [lambda query, key, value, *_, **__: query * key.sum() * value.sum(), None])
def test_a_kernel_that_is_wrong_or_missing_is_not_used(calls, logged, monkeypatch, fault):
    monkeypatch.setattr(varlen, "varlen_attn", fault)
    assert error_under_autocast(tiny_model("llama"), "sdpa") < 0.1
    assert sum("slower loop" in message for message in logged) == 1


def test_flash_attention_in_float32_is_refused():
    model = tiny_model("llama")
    model.config._attn_implementation_internal = "flash_attention_2"
    with pytest.raises(ConfigError, match=r"only 16-bit.*train\.bf16=true"):
        hp.loss_share(model, *micro_batches(ROWS, 2)[0])
    assert model.config._attn_implementation == "flash_attention_2"


@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2"])
def test_shared_prefixes_go_through_the_kernel_as_extra_keys(calls, logged, attention):
    model, samples = (
        tiny_model("mistral"),
        [{name: each[name] for name in ("input_ids", "labels")} for each in rollouts()],
    )
    expected = gradient_of(model, [-logprobs_alone(model, [samples]).mean()])
    model.config._attn_implementation_internal = attention
    ((model_inputs, loss_inputs),) = hp.pack_step(samples, 99, share_prefixes=True).batches(0)
    with torch.autocast("cpu", torch.bfloat16):
        loss = hp.loss_share(model, model_inputs, loss_inputs)
    assert distance(gradient_of(model, [loss]), expected) < 0.1
    assert model_inputs["input_ids"].numel() in calls and not any("slower loop" in message for message in logged)
