"""Shared prefixes give each sample's own gradient on any architecture, for the work and memory of the tree."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.modeling.attention_kernels import CPU_FLASH
from hyper_parallel.modeling.prepare import describe_kernels, form_of
from tests.modeling.families import TEXT, distance, gradient_of, logprobs_alone, tiny_model
from tests.modeling.trees import saved_by_attention, turns
from tests.ranks import run_ranks
from tests.versions import is_older

CARRIED, UNFOLDED = "with the state carried", "padded rows of one sample each, with its prefix"
CARRY = {"qwen3_next", "qwen3_5_text", "lfm2", "nemotron_h", "mamba2", "bamba", "falcon_h1", "granitemoehybrid"}
UNFOLD = {"mamba", "jamba", "rwkv", "recurrent_gemma", "llama4_text"}
CANNOT_SHARE = {"llama dynamic", "phi3", "bloom", "mpt", "falcon alibi"}
CANNOT_SHARE |= {"gptj", "falcon"} if is_older("transformers", "5.27") else set()
QUICK = ("qwen3_5_text", "nemotron_h", "recurrent_gemma")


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


@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("bamba", marks=pytest.mark.exhaustive)])
def test_trees_in_any_order_and_in_several_rows_give_each_path_what_it_gives_alone(family):
    model, random, shape = hp.prepare_model(tiny_model(family).model), np.random.default_rng(0), (2, 40)
    for _ in range(3):
        parents = np.where(random.random(shape) < 0.2, random.random(shape) * np.arange(1, 41), np.arange(40))
        ids, parents, paths = torch.tensor(random.integers(3, 90, shape)), parents.astype(int) - 1, [[], []]
        for (row, column), parent in np.ndenumerate(parents):
            paths[row].append([*(paths[row][parent] if parent >= 0 else []), column])
        positions = torch.tensor([[len(path) - 1 for path in row] for row in paths])
        found = model(input_ids=ids, position_ids=positions, prefix_parents=torch.tensor(parents)).last_hidden_state
        for row in range(2):
            for leaf in set(range(40)) - set(parents[row]):
                alone = model(ids[row, paths[row][leaf]][None], use_cache=False).last_hidden_state[0]
                torch.testing.assert_close(found[row, paths[row][leaf]], alone, atol=1e-4, rtol=1e-4)
    assert runs(model, CARRIED) and runs(model, CPU_FLASH)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hybrids_layers_compute_each_token_once_also_under_a_checkpoint(reentrant):
    model, tokens = tiny_model("lfm2").train(), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert shared_error(model) < 1e-4
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, given: tokens.append(given[0].shape[:-1].numel()))
    (batch,) = hp.pack_step(SAMPLES, 128, share_prefixes=True).batches(0)
    hp.loss_share(model, *batch).backward()
    assert set(tokens) == {batch[0]["input_ids"].numel()}


@pytest.mark.parametrize(("family", "kernel"), [("llama", CPU_FLASH), ("mistral", "a loop over samples")])
def test_attention_keeps_only_the_trees_own_keys_for_the_backward_pass(family, kernel):
    model = tiny_model(family, num_hidden_layers=1)
    assert saved_by_attention(model) < 1.05 and runs(model, kernel)


def test_the_loops_backward_pass_drops_the_scores_that_its_forward_pass_dropped():
    model = hp.prepare_model(tiny_model("llama", attention_dropout=0.5).double().train())
    (model_inputs, _), weight = (
        next(hp.pack_step(SAMPLES, 128, share_prefixes=True).batches(0)),
        model.model.layers[0].self_attn.v_proj.weight,
    )

    def output():
        torch.manual_seed(0)
        return model(**model_inputs).logits.square().mean()

    (gradient,) = torch.autograd.grad(before := output(), weight)
    weight.data += 1e-3 * gradient / gradient.norm()
    assert (output() - before).item() == pytest.approx(1e-3 * gradient.norm().item(), rel=0.02)


class Smear(torch.nn.Module):
    """Adds its left neighbour to each token but a sample's first. That is right in packed rows, and not at a branch."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden, position_ids, **options):
        return self.inner(
            hidden + hidden.roll(1, 1) * (position_ids > 0)[..., None], position_ids=position_ids, **options
        )


def test_a_model_that_is_right_on_packed_rows_and_wrong_on_a_tree_gets_its_samples_whole():
    model = tiny_model("lfm2")
    model.model.layers[1] = Smear(model.model.layers[1])
    assert shared_error(model) < 1e-4
    assert form_of(model).kind == "samples" and not form_of(model).shares


class RunningSum(torch.nn.Module):
    def forward(self, hidden):
        return hidden.cumsum(1)


def test_a_recurrent_layer_that_also_mixes_tokens_outside_its_kernels_unfolds_the_tree():
    model = tiny_model("lfm2")
    convolution = model.model.layers[0].conv
    convolution.in_proj = torch.nn.Sequential(RunningSum(), convolution.in_proj)
    assert shared_error(model) < 1e-4 and form_of(model).shares and runs(model, UNFOLDED)


def test_an_adapters_dropout_does_not_fail_the_trial():
    model = tiny_model("lfm2")
    convolution = model.model.layers[0].conv
    convolution.in_proj = torch.nn.Sequential(torch.nn.Dropout(0.5), convolution.in_proj)
    hp.loss_share(model.train(), *next(hp.pack_step(SAMPLES, 128, share_prefixes=True).batches(0)))
    assert runs(model, CARRIED)


def test_another_thread_gets_the_plain_kernels_and_they_are_given_back():
    def call_the_other(*_):
        with ThreadPoolExecutor() as pool:
            found.append(pool.submit(other, ids).result().logits)

    model, other, ids, found = tiny_model("lfm2"), tiny_model("lfm2"), torch.arange(9)[None], []
    kernel = sys.modules[type(model).__module__].causal_conv1d_fn
    hp.prepare_model(model).model.layers[0].conv.in_proj.register_forward_hook(call_the_other)
    hp.loss_share(model, *next(hp.pack_step(SAMPLES, 128, share_prefixes=True).batches(0)))
    assert runs(model, CARRIED) and found[-1].equal(other(ids).logits)
    assert sys.modules[type(model).__module__].causal_conv1d_fn is kernel


def _sharded_errors():
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    errors, rows = [], [turns(), turns(1, seed=2)]
    targets = sum((sample["labels"][1:] != -100).sum() for row in rows for sample in row)
    for family in ("qwen3_5_text", "jamba"):
        alone, model = tiny_model(family), hp.prepare_model(tiny_model(family)).train()
        expected = gradient_of(alone, [-logprobs_alone(alone, rows).mean()])
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for name, module in model.named_modules():
            if name.endswith("out_proj"):
                fully_shard(module)
        for module in (*model.model.layers, model):
            fully_shard(module)
        (batch,) = hp.pack_step(rows[dist.get_rank()], 128, share_prefixes=True).batches(0)
        (-2 * hp.target_logprobs(model, *batch).sum() / targets).backward()
        errors.append(distance(torch.cat([each.grad.full_tensor().flatten() for each in model.parameters()]), expected))
    return errors


@pytest.mark.exhaustive
def test_sharded_hybrids_are_right_where_only_one_rank_has_a_tree():
    assert np.max(run_ranks(2, _sharded_errors)) < 1e-4
