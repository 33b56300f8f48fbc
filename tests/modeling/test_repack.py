"""`repack=True`: a padded call gives what it gave before, from fewer tokens."""

import copy
import pickle
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.logger import warn_once
from hyper_parallel.modeling.prepare import compile_layers, form_of
from tests.modeling.families import (
    DENSE,
    IMAGE,
    TEXT,
    VISION,
    distance,
    gradient_of,
    logprobs_alone,
    micro_batches,
    some_rows,
    tiny_model,
)
from tests.ranks import run_ranks

# Answers to two prompts. Two are equal, and one is the beginning of another.
PROMPT = [11, 12, 13, 14, 15, 16]
SAMPLES = [[*PROMPT, 20, 21, 22, 23], [30, 31, 32, 33], [*PROMPT, 20, 24], [30, 31, 32, 33], [*PROMPT, 20]]
TOKENS, TREE, PADDED = 33, 15, 50


def padded(samples=SAMPLES, side="right"):
    """With `holes`, the padding lies before each sample's last token."""
    width = max(map(len, samples))
    cuts = [{"right": len(sample), "left": 0, "holes": len(sample) - 1}[side] for sample in samples]
    ids = torch.tensor(
        [[*each[:cut], *[0] * (width - len(each)), *each[cut:]] for each, cut in zip(samples, cuts, strict=True)]
    )
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def with_and_without(model):
    return hp.prepare_model(copy.deepcopy(model), repack=True), model


@cache
def _prepared(family):
    return with_and_without(tiny_model(family))


def both(family, trains=False):
    """Copies of a model that repacks and of one that does not, which spares each test the proof."""
    return [copy.deepcopy(model).train(trains) for model in _prepared(family)]


def wider(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@contextmanager
def counting(model):
    """The number of tokens that each call embeds."""
    counts, layer = [], model.get_input_embeddings()

    def count(module, args):
        if module is layer:
            counts.append(args[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield counts


def loss_of(model, inputs):
    """Each real token's logits have weights of their own, so that no two rows can be mistaken for each other."""
    mask = inputs["attention_mask"] != 0
    logits = model(**inputs).logits
    logits = logits[:, -mask.shape[1] :][mask] if logits.ndim == 3 else logits
    return (logits.float() * torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))).sum()


def assert_same(ours, stock, inputs, tokens, tolerance=1e-4):
    with counting(ours) as counts:
        found = loss_of(ours, inputs)
    expected = loss_of(stock, inputs)
    assert tokens is None or counts[-1:] == [tokens]
    assert found.item() == pytest.approx(expected.item(), rel=10 * tolerance, abs=10 * tolerance)
    assert distance(gradient_of(ours, [found]), gradient_of(stock, [expected])) < tolerance


@pytest.fixture(scope="module")
def llamas():
    return both("llama")


@pytest.mark.parametrize(
    ("family", "tokens"),
    [
        ("llama", {"right": TREE, "left": TREE, "holes": PADDED}),
        # Its positions are the columns, so rows with unequal left padding do not begin alike.
        ("gpt2", {"right": TREE, "left": 29}),
        # Its positions skip the padding, and its head calls the decoder directly.
        wider("opt", {"right": TREE, "left": TREE}),
    ],
)
def test_any_padding_gives_the_same_logits_and_gradients_from_fewer_tokens(family, tokens):
    ours, stock = both(family)
    for side, count in tokens.items():
        assert_same(ours, stock, padded(side=side), count)


@pytest.mark.parametrize("family", [wider(each) for each in TEXT])
def test_every_family_gives_what_it_gave(family):
    ours, stock = with_and_without(tiny_model(family, use_cache=False))
    for side in ("right", "left"):
        assert_same(ours, stock, padded(side=side), None, tolerance=5e-4)
    with counting(ours) as counts:
        ours(**padded())
    # RWKV's head gives its backbone no mask.
    assert counts[0] <= TOKENS or form_of(ours).kind != "samples" or family == "rwkv"


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(5, 6), max_size=4)), min_size=1, max_size=4))
def test_padding_on_both_sides_and_empty_rows_give_the_same_states_and_zeros_in_the_padding(llamas, rows):
    ids = torch.tensor([([0] * left + tokens + [0] * 6)[:6] for left, tokens in rows])
    with torch.no_grad(), counting(llamas[0]) as counts:
        found, expected = (model.model(ids, ids != 0).last_hidden_state for model in llamas)
    torch.testing.assert_close(found[ids != 0], expected[ids != 0], atol=1e-4, rtol=1e-4)
    assert not ids.any() or (counts[0] <= ids.count_nonzero() and not found[ids == 0].any())


def test_given_positions_are_kept_and_only_equal_ones_are_shared():
    ours, stock = both("gpt2")
    inputs = padded(side="left")
    counted = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_same(ours, stock, inputs | {"position_ids": counted}, TREE)
    assert_same(ours, stock, inputs | {"position_ids": 2 * counted + torch.tensor([[0], [3], [0], [4], [0]])}, TREE + 4)
    assert_same(ours, stock, padded() | {"position_ids": torch.arange(5, 15)[None]}, TREE)


@pytest.mark.exhaustive
def test_rows_past_a_long_ropes_original_length_keep_the_frequencies_of_the_padded_batch():
    ours, stock = both("phi3")
    assert_same(ours, stock, padded([*SAMPLES, list(range(40, 54))]), 6 * 14)


@pytest.mark.parametrize("side", ["right", wider("left")])
def test_a_classifier_scores_each_row_as_before(side):
    torch.manual_seed(0)
    stock = transformers.AutoModelForSequenceClassification.from_config(tiny_model("llama").config)
    with pytest.raises(ConfigError, match="repack=True"):
        hp.prepare_model(stock)
    ours, stock = with_and_without(stock)
    assert_same(ours, stock, padded(side=side), TREE)
    # It takes this padding for tokens, and scores each row at its last column.
    ours.config.pad_token_id = stock.config.pad_token_id = 1
    assert_same(ours, stock, padded(side=side), PADDED if side == "right" else TREE)


def adapted(model, method="LoraConfig", **options):
    import peft

    torch.manual_seed(0)
    options = options or {"target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(model, getattr(peft, method)(task_type="CAUSAL_LM", **options))


@pytest.mark.parametrize("is_prepared_first", [False, True])
def test_an_adapter_gives_the_same_when_it_is_on_and_when_it_is_off(is_prepared_first):
    if is_prepared_first:
        ours, stock = map(adapted, both("llama"))
    else:
        ours, stock = with_and_without(adapted(tiny_model("llama")))
    assert_same(ours, stock, padded(), TREE)
    with ours.disable_adapter(), counting(ours) as counts:
        assert loss_of(ours, padded()).item() == pytest.approx(loss_of(tiny_model("llama"), padded()).item(), rel=1e-4)
    assert counts == [TREE]
    by_row = padded() | {"adapter_names": ["default", "__base__", "__base__", "default", "default"]}
    assert loss_of(ours.eval(), by_row) == loss_of(stock.eval(), by_row)


@pytest.mark.parametrize("method", ["PromptTuningConfig", wider("PrefixTuningConfig")])
def test_virtual_tokens_learn_the_same(method):
    ours, stock = (adapted(each, method, num_virtual_tokens=3) for each in both("llama"))
    for side in ("right", "left"):
        assert_same(ours, stock, padded(side=side), None)


class Smearing(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden):
        return self.inner(hidden + torch.nn.functional.pad(hidden, (0, 0, 1, -1)))


def test_a_layer_that_is_added_later_is_proven_at_the_next_call():
    ours, stock = both("llama")
    for model in (ours, stock):
        model.model.layers[0].mlp = Smearing(model.model.layers[0].mlp)
    assert_same(ours, stock, padded(), None)
    assert_same(ours, stock, padded(side="left"), PADDED)


@pytest.mark.parametrize(("family", "reentrant"), [("llama", False), wider("lfm2", True)])
def test_checkpointed_layers_see_their_own_batch_again_after_other_calls(family, reentrant):
    ours, stock = both(family, trains=True)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    # The first has no padding, and the shape of the second's row.
    batches = [padded([list(range(40, 40 + TREE))]), padded(), padded(SAMPLES[:3], "left"), padded(SAMPLES[:1])]
    found, expected = (gradient_of(each, [sum(loss_of(each, batch) for batch in batches)]) for each in (ours, stock))
    assert distance(found, expected) < 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("compile", [compile_layers, torch.compile])
def test_a_compiled_model_gives_the_same(compile):
    torch.compiler.reset()
    (ours, stock), graphs = both("llama", trains=True), []
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    ours = compile(ours, backend=lambda graph, _: graphs.append(graph) or graph)
    for inputs in (padded(), padded(SAMPLES[:3], "left")):
        assert distance(*(gradient_of(model, [loss_of(model, inputs)]) for model in (ours, stock))) < 1e-4
        assert not ours(**inputs).logits[inputs["attention_mask"] == 0].any()
    assert graphs


def test_autocast_rounds_no_more_than_before(llamas):
    exact = gradient_of(llamas[1], [loss_of(llamas[1], padded())])
    with torch.autocast("cpu", torch.bfloat16), counting(llamas[0]) as counts:
        losses = [loss_of(model, padded()) for model in llamas]
    ours, stock = (distance(gradient_of(model, [loss]), exact) for model, loss in zip(llamas, losses, strict=True))
    assert counts == [TREE] and 1e-4 < ours < 1.5 * stock


@pytest.mark.parametrize("family", [each if each == "qwen2_vl" else wider(each) for each in VISION])
def test_rows_share_an_image_only_where_it_is_the_same(family):
    ours, stock = both(family)
    pictures = some_rows(family, [[7, 7]])[0]
    names = pictures[0].keys() - {"input_ids", "labels", "position_ids", "token_type_ids"}
    types = {"gemma3": ["token_type_ids"], "qwen2_vl": ["mm_token_type_ids"]}.get(family, [])
    # Its pixels have the same sum as the first one's.
    pictures[0]["pixel_values"] = pictures[0]["pixel_values"].round()
    pictures.append(pictures[0] | {"pixel_values": pictures[0]["pixel_values"][..., ::-1]})

    def batch(samples, shown, side="right"):
        inputs = padded(samples, side)
        media = {name: torch.tensor(np.concatenate([pictures[each][name] for each in shown])) for name in names}
        return inputs | media | dict.fromkeys(types, (inputs["input_ids"] == IMAGE).long())

    prompt = [5, *[IMAGE] * 4, 6]
    samples = [[*prompt, 9, 9], [*prompt, 8], [*prompt, 7], [*prompt, 8], [4, *prompt]]
    for side in ("right", "left"):
        # Gemma 3's mask lets an image's tokens see each other, and no tokens are shared under such a mask.
        assert_same(ours, stock, batch(samples, [0, 1, 0, 2, 0], side), 36 if family == "gemma3" else 28)
    # As many images as rows, but not one for each.
    assert_same(ours, stock, batch([prompt + prompt, [5, 6], prompt], [0, 1, 0]), 20)
    assert_same(ours, stock, padded(), TREE)


@pytest.mark.exhaustive
def test_rows_that_differ_between_their_images_share_none_of_them():
    ours, stock = both("idefics3")
    samples = [[5, *[IMAGE] * 4, between, *[IMAGE] * 4, last] for between, last in [(6, 8), (7, 8), (6, 9)]]
    pixels = torch.randn(1, 2, 3, 8, 8).repeat(3, 1, 1, 1, 1)
    assert_same(ours, stock, padded(samples) | {"pixel_values": pixels}, 11 + 10 + 1)


def test_embeddings_lose_their_padding_and_each_row_gets_its_own_gradient(llamas):
    inputs, gradients = padded(), []
    embeddings = llamas[1].get_input_embeddings()(inputs.pop("input_ids")).detach().requires_grad_()
    for model in llamas:
        gradients += torch.autograd.grad(loss_of(model, inputs | {"inputs_embeds": embeddings}), embeddings)
    assert distance(*gradients) < 1e-4
    states = llamas[0].model(inputs_embeds=embeddings, **inputs).last_hidden_state
    assert not states[inputs["attention_mask"] == 0].any()


@pytest.mark.parametrize("return_dict", [True, False])
def test_every_layers_states_come_in_the_padded_shape(llamas, return_dict):
    inputs = padded(side="left")
    with counting(llamas[0]) as counts:
        found, expected = (each.model(**inputs, output_hidden_states=True, return_dict=return_dict) for each in llamas)
    assert counts == [TREE] and type(found) is type(expected) and len(found) == len(expected)
    mask = inputs["attention_mask"][..., None]
    torch.testing.assert_close(found[2], tuple(each * mask for each in expected[2]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["mixtral", wider("qwen3_next")])
def test_a_routers_loss_counts_a_shared_token_for_each_of_its_rows(family):
    ours, stock = with_and_without(tiny_model(family, output_router_logits=True))
    with counting(ours) as counts:
        found, expected = (model(**padded()).aux_loss for model in (ours, stock))
    assert counts == [TREE]
    torch.testing.assert_close(found, expected)
    assert distance(gradient_of(ours, [found]), gradient_of(stock, [expected])) < 1e-4


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny_model("llama", attention_dropout=0.5),
        wider(lambda: tiny_model("gpt2")),
        wider(lambda: tiny_model("mixtral", router_jitter_noise=0.5)),
        wider(lambda: adapted(tiny_model("llama"), lora_dropout=0.5, init_lora_weights=False)),
    ],
)
def test_under_dropout_the_padding_goes_and_equal_rows_draw_their_own(build):
    model = hp.prepare_model(build(), repack=True)
    with counting(model) as counts:
        noisy, plain = (model.train(trains)(**padded()).logits for trains in (True, False))
    assert counts == [TOKENS, TREE] and not noisy[1].equal(noisy[3]) and plain[1].equal(plain[3])


def test_dropout_that_a_trainer_turns_off_later_lets_rows_share():
    from trl.trainer.utils import disable_dropout_in_model

    ours, stock = both("gpt2", trains=True)
    with counting(ours) as counts:
        ours(**padded())
    assert counts == [TOKENS]
    disable_dropout_in_model(ours)
    assert_same(ours, stock.eval(), padded(), TREE)


def test_neftune_keeps_the_scale_of_its_noise():
    from transformers.integrations.neftune import activate_neftune

    losses = []
    for model in both("llama", trains=True):
        activate_neftune(model, 5.0)
        torch.manual_seed(0)
        losses.append(loss_of(model, padded()))
    assert losses[0] == losses[1]


@pytest.mark.parametrize(
    "change",
    [
        {"use_cache": True},
        {"output_attentions": True},
        {"is_causal": False},
        {"attention_mask": None},
        {"attention_mask": 2 * padded()["attention_mask"]},
        {"attention_mask": torch.ones(5, 1, 10, 10, dtype=torch.bool)},
        padded(side="holes"),
        {"position_ids": torch.arange(10)[None] % 4},
        {"an_input_of_each_row": torch.ones(5)},
        padded([[3, 4, 5], [6, 7, 8]]),
    ],
)
def test_a_call_that_cannot_be_repacked_is_left_exactly_as_it_is(llamas, change):
    found, expected = (model(**padded() | change) for model in llamas)
    assert found.logits.equal(expected.logits) and list(map(type, found.values())) == list(map(type, expected.values()))


def test_a_cache_that_a_repacked_call_did_not_make_is_refused(llamas):
    cache = llamas[0](**padded()).past_key_values
    with pytest.raises(ConfigError, match="use_cache=True"):
        llamas[0](torch.tensor([[5]] * 5), past_key_values=cache)


def test_a_loss_that_reads_the_padding_is_refused(llamas):
    inputs = padded()
    with pytest.raises(ConfigError, match="The loss depends on places where the attention_mask is 0"):
        llamas[0](**inputs, labels=inputs["input_ids"]).loss.backward()


def test_a_first_token_that_is_the_target_of_left_padding_teaches_nothing(llamas):
    inputs = padded(side="left")
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    found = llamas[0](**inputs, labels=labels, num_items_in_batch=1).loss
    rows = [[{"input_ids": sample, "labels": sample} for sample in SAMPLES]]
    expected = gradient_of(llamas[1], [-logprobs_alone(llamas[1], rows).sum()])
    assert distance(gradient_of(llamas[0], [found]), expected) < 1e-4


def test_it_generates_saves_and_loads_as_before(llamas, tmp_path):
    ours, stock = llamas
    ours.save_pretrained(tmp_path / "ours")
    stock.save_pretrained(tmp_path / "stock")
    files = [{each.name: each.read_bytes() for each in (tmp_path / name).iterdir()} for name in ("ours", "stock")]
    assert files[0] == files[1]
    for options in ({}, {"use_cache": False}, {"num_beams": 2}):
        found, expected = (model.generate(**padded(side="left"), max_new_tokens=3, **options) for model in llamas)
        assert found.equal(expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_repacks_with_weights_of_its_own(duplicate):
    original, stock = both("llama")
    loss_of(original, padded()).backward()
    copied = duplicate(original)
    torch.nn.init.zeros_(original.model.norm.weight)
    assert_same(copied, stock, padded(), TREE)


@pytest.mark.parametrize("family", ["llama", wider("lfm2")])
def test_the_same_model_also_takes_packed_rows(family):
    (ours, stock), rows = both(family), some_rows()
    ((model_inputs, loss_inputs),), expected = micro_batches(rows, 4), logprobs_alone(stock, rows)
    hp.check_model(ours, model_inputs)
    logprobs = ours(**model_inputs).logits.log_softmax(2).gather(2, loss_inputs["shift_labels"].clamp(min=0)[..., None])
    for found in (logprobs[loss_inputs["loss_mask"]][:, 0], hp.target_logprobs(ours, model_inputs, loss_inputs)):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert_same(ours, stock, padded() | {"position_ids": torch.arange(10)[None]}, TREE)


@pytest.mark.exhaustive
def test_an_encoder_that_pools_each_row_runs_as_before():
    config = transformers.BertConfig(**DENSE)
    assert_same(*with_and_without(transformers.BertForSequenceClassification(config).eval()), padded(), PADDED)


def test_a_model_that_cannot_gain_says_so_and_runs_as_before(logged):
    warn_once.cache_clear()
    assert_same(*both("bloom"), padded(), PADDED)
    assert any("BloomModel does not repack batches with right padding" in line for line in logged)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: torch.nn.Embedding(4, 4), {}, "needs a decoder-only transformers model"),
        (lambda: tiny_model("llama"), {"form": "rows"}, "saves nothing under form=rows"),
    ],
)
def test_what_cannot_be_repacked_is_refused(build, options, message):
    with pytest.raises(ConfigError, match=message):
        hp.prepare_model(build(), repack=True, **options)


def _errors_on_ranks(family, has_lora):
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    # In its second call, one rank repacks and the other has nothing to gain.
    batches = [[padded(), padded(SAMPLES[:3], "left")], [padded(SAMPLES[1:]), padded(SAMPLES[:1])]]
    adapt = adapted if has_lora else lambda model: model
    stock, mesh, results = adapt(tiny_model(family)), init_device_mesh("cpu", (2,)), []
    expected = gradient_of(stock, [loss_of(stock, batch) / 2 for own in batches for batch in own])
    for is_sharded in (False, True):
        model = wrapped = adapt(both(family)[0]).train()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        if is_sharded:
            for module in (*model.get_decoder().layers, model):
                fully_shard(module, mesh=mesh)
        else:
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
        with counting(model) as counts:
            for batch in batches[dist.get_rank()]:
                loss_of(wrapped, batch).backward()
        gradients = [each.grad for each in model.parameters() if each.requires_grad]
        found = [(each.full_tensor() if is_sharded else each).flatten() for each in gradients]
        results.append((distance(torch.cat(found), expected), counts[0]))
    return results


@pytest.mark.slow
@pytest.mark.parametrize(("family", "has_lora"), [("llama", False), wider("lfm2", False), wider("llama", True)])
def test_ddp_and_fsdp2_get_the_gradient_of_the_padded_batches(family, has_lora):
    for results in run_ranks(2, _errors_on_ranks, family, has_lora):
        assert all(error < 1e-4 and tokens <= TREE for error, tokens in results), results
