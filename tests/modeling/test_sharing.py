"""Shared prefixes give each sample's own gradient on any architecture, for the work and memory of the tree."""

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.modeling.prepare import describe_kernels, form_of
from tests.modeling.families import TEXT, distance, gradient_of, logprobs_alone, tiny_model
from tests.versions import is_older

CARRIED, UNFOLDED = "with the state carried", "padded rows of one sample each, with its prefix"
CARRY = {"qwen3_next", "qwen3_5_text", "lfm2", "nemotron_h", "mamba2", "bamba", "falcon_h1", "granitemoehybrid"}
UNFOLD = {"mamba", "jamba", "rwkv", "recurrent_gemma", "llama4_text"}
CANNOT_SHARE = {"llama dynamic", "phi3", "bloom", "mpt", "falcon alibi"}
CANNOT_SHARE |= {"gptj", "falcon"} if is_older("transformers", "5.27") else set()
QUICK = ("qwen3_5_text", "nemotron_h", "recurrent_gemma")


def turns(count=4, length=5, seed=0):
    """A sample for each turn of a conversation, whose last answer begins otherwise than it does in the history."""
    random, history, samples = np.random.default_rng(seed), [], []
    for _ in range(count):
        history += random.integers(3, 90, random.integers(1, 2 * length)).tolist()
        answer = random.integers(3, 90, random.integers(1, length)).tolist()
        ids = np.array([*history, random.choice([2, 91]), *answer])
        samples.append({"input_ids": ids, "labels": np.where(np.arange(len(ids)) < len(history), -100, ids)})
        history += answer
    return samples


SAMPLES = [*turns(), *turns(3, seed=1), *turns(1, seed=2)]


def shared_error(model, samples=SAMPLES):
    expected = gradient_of(model, [-logprobs_alone(model, [samples]).mean()])
    batches = hp.pack_step(samples, 128, share_prefixes=True).batches(0)
    return distance(gradient_of(model, (hp.loss_share(model, *batch) for batch in batches)), expected)


def runs(model, way):
    return any(way in line.partition(" (its own")[0] for line in describe_kernels(model))


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK else pytest.mark.exhaustive) for name in TEXT]
)
def test_the_shared_gradient_is_that_of_the_samples_alone(family):
    model = tiny_model(family).train(family in CARRY)
    assert shared_error(model) < 1e-4
    assert form_of(model).shares == (family not in CANNOT_SHARE)
    assert (runs(model, CARRIED), runs(model, UNFOLDED)) == (family in CARRY, family in UNFOLD), describe_kernels(model)
