import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hyper_parallel as hp
from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import GetBatch
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.indexed import IndexedWriter
from hyper_parallel.modeling.loss import share_and_scores
from hyper_parallel.modeling.prepare import form_of
from tests.modeling.families import distance, gradient_of, logprobs_alone, micro_batches, some_rows, tiny_model

ROWS = some_rows()


def packed_gradient(model, rows=ROWS, size=2, **options):
    return gradient_of(model, (hp.loss_share(model, *batch) for batch in micro_batches(rows, size, **options)))


def gradient_alone(model, rows=ROWS):
    return gradient_of(model, [-logprobs_alone(model, rows).mean()])


class Largest(TorchDispatchMode):
    """The most values in any tensor that is made, and in any square one."""

    size = square = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(output)):
            self.size = max(self.size, tensor.numel())
            if tensor.ndim > 1 and tensor.shape[-1] == tensor.shape[-2]:
                self.square = max(self.square, tensor.shape[-1])
        return output


@pytest.mark.parametrize(
    "score",
    [
        hp.loss_share,
        lambda *given: -hp.target_logprobs(*given).mean(),
        lambda *given: -hp.target_logprobs(*given, entropy=True)[0].mean(),
    ],
)
def test_neither_a_rows_logits_nor_its_mask_ever_exist_whole(score, monkeypatch):
    monkeypatch.setattr("hyper_parallel.modeling.head._CPU_LOGITS", 2**18)
    model, rows = hp.prepare_model(tiny_model("gemma2", vocab_size=4000)), some_rows(lengths=[[100] * 5])
    with Largest() as largest:
        found = gradient_of(model, [score(model, *micro_batches(rows, 1, seq_len=512)[0])])
    assert largest.size <= 2**18 and largest.square == 100
    assert distance(found, gradient_alone(model, rows)) < 1e-4


def logits_alone(model, samples):
    """At each target, with the targets' ids."""
    ids = [torch.tensor(sample["input_ids"]) for sample in samples]
    return torch.cat([model(each[None]).logits[0, :-1] for each in ids]), torch.cat([each[1:] for each in ids])


ROLLOUTS = [{"input_ids": [5, 6, 7, *answer]} for answer in ([8, 9], [8, 10, 11], [12])]


# Gemma 2 caps its logits, Granite scales them, and `given` makes all of them.
@pytest.mark.parametrize(
    ("family", "form"),
    [("gemma2", None), pytest.param("granite", None, marks=pytest.mark.exhaustive), ("llama", "given")],
)
def test_log_probabilities_and_entropies_at_a_temperature_are_those_of_whole_logits(family, form, monkeypatch):
    monkeypatch.setattr("hyper_parallel.modeling.head.chunk_size", lambda *_: 5)
    model = hp.prepare_model(tiny_model(family), form=form)
    (batch,) = hp.pack_step(ROLLOUTS, 16, share_prefixes=form is None).batches(0)

    def ours():
        alone = hp.target_logprobs(model, *batch, temperature=0.7)
        return alone, *hp.target_logprobs(model, *batch, temperature=0.7, entropy=True)

    def whole():
        logits, targets = logits_alone(model, ROLLOUTS)
        policy = torch.distributions.Categorical(logits=logits / 0.7)
        return policy.log_prob(targets), policy.log_prob(targets), policy.entropy()

    with torch.no_grad():
        torch.testing.assert_close(ours(), whole(), atol=1e-4, rtol=1e-4)
    for number in range(3):
        found, expected = (gradient_of(model, [score()[number].square().sum()]) for score in (ours, whole))
        assert distance(found, expected) < 1e-4


def test_an_id_that_the_model_rules_out_adds_no_entropy():
    model = tiny_model("phi")
    model.lm_head.bias.data[0] = -torch.inf
    _, entropies = hp.target_logprobs(model, *next(hp.pack_step(ROLLOUTS, 16).batches(0)), entropy=True)
    expected = torch.distributions.Categorical(logits=logits_alone(model, ROLLOUTS)[0][:, 1:]).entropy()
    torch.testing.assert_close(entropies, expected)
    assert gradient_of(model, [entropies.sum() * 8]).isfinite().all()


@pytest.mark.parametrize("trains", [True, False])
def test_the_pass_that_gives_the_loss_also_measures_entropy_and_accuracy(trains):
    model = tiny_model("llama")
    samples = [{"input_ids": [*model.generate(torch.tensor([[5, 6]]), max_new_tokens=2)[0].tolist(), 7]}]
    (batch,), (empty,) = map(hp.pack_step(samples, 16, 2).batches, range(2))
    logits, targets = logits_alone(model, samples)
    with torch.set_grad_enabled(trains):
        share, scores = share_and_scores(model, *batch, entropy=True, accuracy=True)
        assert share_and_scores(model, *empty, entropy=True, accuracy=True)[1].is_top1.shape == (0,)
    assert scores.is_top1.tolist() == (logits.argmax(1) == targets).tolist() == [False, True, True, False]
    torch.testing.assert_close(scores.entropies, torch.distributions.Categorical(logits=logits).entropy())
    torch.testing.assert_close(share, cross_entropy(logits, targets))


@pytest.mark.parametrize("temperature", [0, -1.0, float("nan")])
def test_a_temperature_must_be_above_zero(temperature):
    with pytest.raises(ConfigError, match=r"temperature=.* above 0"):
        hp.target_logprobs(None, {}, {}, temperature=temperature)


@pytest.mark.parametrize("family", ["llama", "lfm2", "phi3", "llama4_text"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_see_their_own_micro_batch_again_after_other_calls(family, reentrant):
    model = hp.prepare_model(tiny_model(family)).train()
    plain = torch.randint(3, 90, (2, 40))

    def loss():
        first, second = micro_batches(ROWS, 2)
        return hp.loss_share(model, *first) + model(plain, labels=plain).loss + hp.loss_share(model, *second)

    expected = gradient_of(model, [loss()])
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert distance(gradient_of(model, [loss()]), expected) < 1e-5
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_sixteen_bits_give_the_same_gradient_up_to_rounding(family, weights):
    model = tiny_model(family)
    expected = gradient_alone(model)
    model.to(weights)
    with torch.autocast("cpu", torch.bfloat16, enabled=weights == torch.float32):
        losses = [hp.loss_share(model, *batch) for batch in micro_batches(ROWS, 2)]
    assert {loss.dtype for loss in losses} == {torch.float32}
    assert distance(gradient_of(model, losses).float(), expected) < 0.1


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.exhaustive), "lfm2"])
def test_a_compiled_model_is_right_and_does_not_compile_again_for_new_lengths(family):
    graphs, model = [], hp.prepare_model(tiny_model(family))
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    counts = []
    for lengths in ([14, 7, 9, 10], [6, 19], [3, 3, 3, 3, 3, 20], [40], [5, 30, 2]):
        rows = some_rows(lengths=[lengths])
        assert distance(packed_gradient(compiled, rows), gradient_alone(model, rows)) < 1e-4
        counts.append(len(graphs))
    assert counts[0] > 0 and set(counts) == {counts[0]}


def test_a_micro_batch_with_no_target_reaches_every_weight():
    model, empty = tiny_model("lfm2"), micro_batches(ROWS, 1)[-1]
    for score in (hp.loss_share, hp.target_logprobs):
        model.zero_grad()
        (value := score(model, *empty).sum()).backward()
        assert value == 0 and all(not weight.grad.any() for weight in model.parameters())


def test_logits_that_do_not_follow_from_the_output_layer_are_all_made():
    model = tiny_model("llama")
    model.lm_head.register_forward_hook(lambda module, args, output: output + torch.arange(96) / 9)
    assert distance(packed_gradient(model), gradient_alone(model)) < 1e-4
    assert form_of(model).transform is None


def test_a_change_to_the_logits_after_the_proof_is_refused():
    model = hp.prepare_model(tiny_model("gemma2"))
    model.config.final_logit_softcapping = 1.0
    with pytest.raises(ConfigError, match=r"no longer follow.*prepare_model"):
        packed_gradient(model)
    assert distance(packed_gradient(hp.prepare_model(model)), gradient_alone(model)) < 1e-4


@pytest.mark.parametrize("seq_len", [40, 64])
def test_an_auxiliary_loss_counts_once_a_step_and_without_padding(seq_len):
    model = tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    expected, count = -logprobs_alone(model, ROWS).mean(), len(logprobs_alone(model, ROWS))
    for row in filter(None, ROWS):
        ids = [torch.tensor(sample["input_ids"]) for sample in row]
        padded = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
        share = len(logprobs_alone(model, [row])) / count
        expected = expected + 0.5 * share * model(padded, attention_mask=padded > 0).aux_loss
    batches = micro_batches(ROWS, 1, seq_len=seq_len)
    assert distance(packed_gradient(model, size=1, seq_len=seq_len), gradient_of(model, [expected])) < 1e-4
    assert sum(hp.loss_share(model, *batch, auxiliary=False) for batch in batches) < expected - 0.4
    hp.prepare_model(model)
    names = ("labels", "shift_labels", "num_items_in_batch")
    own = sum(model(**inputs, **{name: labels[name] for name in names}).loss for inputs, labels in batches)
    assert own.item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("family", ["mistral", "lfm2"])
@pytest.mark.parametrize("flatten", ["false", "true"])
@pytest.mark.parametrize(("positions", "attention"), [(False, True), (True, False), (True, True), (False, False)])
def test_megatrons_two_reset_flags_are_each_followed(tmp_path, family, flatten, positions, attention):
    with IndexedWriter(tmp_path / "corpus", np.uint16) as writer:
        ids = np.random.default_rng(0).integers(3, 90, 90)
        ids[8::9] = 2
        writer.add_documents(ids, [9] * 10)
    overrides = ["data=gpt", f"data.path={tmp_path}/corpus", "data.eod_id=2", "packing.seq_len=20"]
    overrides += [f"data.reset_position_ids={positions}", f"data.reset_attention_mask={attention}"]
    overrides += ["dataloader.global_batch_size=2", "dataloader.micro_batch_size=2", f"cache_dir={tmp_path}"]
    with hp.build_dataloader(hp.compose_config([*overrides, f"dataloader.get_batch.flatten={flatten}"])) as loader:
        model_inputs, loss_inputs = loader.get_batch(batch := next(iter(loader)))
    model, lengths = tiny_model(family), batch["cu_seq_lens"].diff().tolist()
    pieces = zip(*(batch[name].view(1, -1).split(lengths, 1) for name in ("input_ids", "position_ids")), strict=True)
    logits = [model(ids, torch.ones_like(ids), places, use_cache=False).logits[0] for ids, places in pieces]
    expected = -cross_entropy(torch.cat(logits), loss_inputs["shift_labels"].flatten(), reduction="none")
    torch.testing.assert_close(hp.target_logprobs(model, model_inputs, loss_inputs), expected, atol=1e-4, rtol=1e-4)
    assert distance(hp.target_logprobs(model.bfloat16(), model_inputs, loss_inputs).detach(), expected.detach()) < 0.03


def test_a_mask_of_the_users_own_is_followed_or_refused():
    model_inputs, loss_inputs = micro_batches(ROWS, 1)[0]
    sees_all = torch.ones(1, 1, 40, 40, dtype=torch.bool)
    model, targets = tiny_model("llama", "eager"), loss_inputs["shift_labels"][0]
    logits = model(**model_inputs, attention_mask=torch.zeros(1, 1, 40, 40)).logits[0]
    found = hp.target_logprobs(model, model_inputs | {"attention_mask": sees_all}, loss_inputs)
    torch.testing.assert_close(found, -cross_entropy(logits, targets, reduction="none")[targets != -100])
    with pytest.raises(ConfigError, match="would not follow a 4-D attention_mask"):
        hp.loss_share(tiny_model("mistral"), model_inputs | {"attention_mask": sees_all}, loss_inputs)


def test_a_context_slice_is_refused_for_a_model_that_attends_within_it():
    with pytest.raises(ConfigError, match=r"one context slice of parallel\.cp"):
        packed_gradient(tiny_model("llama"), cp_size=2)


def test_a_graph_that_is_kept_gives_its_gradient_again():
    model = tiny_model("phi")
    loss = hp.loss_share(model, *micro_batches(ROWS, 4)[0])
    (3 * loss).backward(retain_graph=True)
    assert distance(gradient_of(model, [loss]), gradient_alone(model)) < 1e-4


@pytest.mark.parametrize(("family", "flatten"), [("llama", False), ("llama", True), ("bloom", False)])
def test_a_stream_loss_mask_weighs_each_target_and_its_zeros_leave_the_steps_count(family, flatten):
    random, model = np.random.default_rng(0), tiny_model(family)
    samples = [{"input_ids": random.integers(3, 90, size)} for size in (9, 14, 5, 12)]
    for sample in samples[:3]:
        sample["stream_loss_mask"] = random.choice([0, 0.25, 1, 3], len(sample["input_ids"]))
    weights = np.concatenate([each.get("stream_loss_mask", np.ones(12))[1:] for each in samples])
    alone = logprobs_alone(model, [[{"input_ids": each["input_ids"], "labels": each["input_ids"]} for each in samples]])
    expected = gradient_of(model, [-(alone * torch.tensor(weights)).sum() / np.count_nonzero(weights)])
    if flatten:
        batch = RowCollator()([FieldPacker()(row, 24) for row in (samples[:2], samples[2:])])
        batches = [GetBatch(flatten=True)(batch | {"num_items_in_batch": np.count_nonzero(weights)})]
    else:
        batches = hp.pack_step(samples, 24).batches(0)
    assert distance(gradient_of(model, (hp.loss_share(model, *batch) for batch in batches)), expected) < 1e-4


def test_sums_by_sample_name_the_option_that_they_need():
    with pytest.raises(ConfigError, match="provenance=true"):
        hp.sample_logprobs(tiny_model("llama"), *micro_batches(ROWS, 1)[0])
