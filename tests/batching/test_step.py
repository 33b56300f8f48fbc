import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hyper_parallel as hp
from hyper_parallel.batching.get_batch import target_ids
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.modeling.prepare import form_of
from tests.modeling.families import distance, gradient_of, logprobs_alone, tiny_model

FIELDS = {"advantage": "sample", "weights": "token"}
CAN_SHARE = {"llama": True, "mistral": True, "gpt2": True, "mixtral": True, "gemma2": True}
CAN_SHARE |= {"lfm2": True, "phi3": False, "bloom": False}


def rollouts():
    """Answers to two prompts: some begin alike, two are equal, and one is the beginning of another."""
    random, samples = np.random.default_rng(0), []
    for prompt in (random.integers(3, 90, 9).tolist(), random.integers(3, 90, 4).tolist()):
        stem = random.integers(3, 90, 6).tolist()
        others = [random.integers(3, 90, length).tolist() for length in (1, 7)]
        for answer in (stem, stem, stem[:3], [*stem[:4], 91, 92], [*stem[:4], 91, 93, 94], *others):
            ids, labels = np.array(prompt + answer), np.array([-100] * len(prompt) + answer)
            samples.append(
                {"input_ids": ids, "labels": labels, "advantage": random.normal(), "weights": random.random(len(ids))}
            )
    return samples


@pytest.mark.parametrize(
    ("family", "can_share", "share"),
    [
        *((family, can_share, True) for family, can_share in CAN_SHARE.items()),
        ("llama", True, False),
        *(pytest.param(*each, False, marks=pytest.mark.exhaustive) for each in CAN_SHARE.items() if each[0] != "llama"),
    ],
)
def test_the_weighted_gradient_is_that_of_the_samples_one_by_one(family, can_share, share):
    model, samples = tiny_model(family), rollouts()
    alone = [logprobs_alone(model, [[{name: each[name] for name in ("input_ids", "labels")}]]) for each in samples]
    weights = [each["advantage"] * torch.tensor(each["weights"][each["labels"] != -100]) for each in samples]
    expected = gradient_of(model, [(torch.cat(alone) * torch.cat(weights)).mean()])

    step, losses, shares = hp.pack_step(samples, seq_len=40, dp_size=2, share_prefixes=share, fields=FIELDS), [], []
    for rank in range(2):
        for indices, (model_inputs, loss_inputs) in zip(step.indices[rank], step.batches(rank), strict=True):
            assert not FIELDS.keys() & model_inputs.keys() and ("shift_labels" in loss_inputs) != share
            logprobs = hp.target_logprobs(model, model_inputs, loss_inputs)
            for index in indices:
                torch.testing.assert_close(
                    logprobs[loss_inputs["target_sample"] == index], alone[index], atol=1e-4, rtol=1e-4
                )
            weighted = logprobs * loss_inputs["advantage"] * loss_inputs["weights"]
            losses.append(weighted.sum() / loss_inputs["num_items_in_batch"])
            shares.append(hp.loss_share(model, model_inputs, loss_inputs).item())
    assert distance(gradient_of(model, losses), expected) < 1e-4
    assert sum(shares) == pytest.approx(-torch.cat(alone).mean().item(), rel=1e-5)
    assert form_of(model).shares == can_share


def test_a_model_that_cannot_share_is_told_so_and_refuses_a_direct_call(logged):
    model = hp.prepare_model(tiny_model("bloom"))
    ((model_inputs, loss_inputs),) = hp.pack_step(rollouts(), 99, share_prefixes=True, fields=FIELDS).batches(0)
    hp.loss_share(model, model_inputs, loss_inputs)
    assert "BloomForCausalLM cannot take shared prefixes, so it gets each sample whole" in logged[-1]
    with pytest.raises(ConfigError, match="cannot take shared prefixes"):
        model(**model_inputs)


sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=40)


@given(sequences, st.integers(0, 30), st.integers(12, 40), st.integers(1, 5), st.booleans())
def test_each_sample_comes_once_and_whole_and_a_shared_token_once(tails, stem, room, ranks, share):
    samples = [{"input_ids": [7] * stem + tail} for tail in tails]
    step = hp.pack_step(samples, stem + room, ranks, share_prefixes=share)
    assert len({len(rank) for rank in step.indices}) == 1
    assert sorted(index for rank in step.indices for row in rank for index in row) == list(range(len(samples)))
    for rank in range(ranks):
        for indices, (model_inputs, loss_inputs) in zip(step.indices[rank], step.batches(rank), strict=True):
            ids, own = model_inputs["input_ids"][0].tolist(), [samples[index]["input_ids"] for index in indices]
            beginnings = {tuple(each[:stop]) for each in own for stop in range(1, len(each) + 1)}
            assert len(ids) == max(len(beginnings) if share else sum(map(len, own)), 1) <= stem + room
            assert loss_inputs["target_sample"].tolist() == [at for at in indices for _ in samples[at]["input_ids"][1:]]
            for end, expected in zip(loss_inputs["sample_ends"].tolist(), own, strict=True) if share else ():
                path = [end]
                while (parent := int(model_inputs["prefix_parents"][0, path[0]])) >= 0:
                    path.insert(0, parent)
                assert [ids[place] for place in path] == expected
                assert model_inputs["position_ids"][0, path].tolist() == list(range(len(path)))


@pytest.mark.slow
def test_a_shared_row_is_trls_tree_but_for_the_token_that_it_repeats_at_a_branch():
    from trl.trainer.async_grpo_trainer import TreeRow

    samples, tree = rollouts(), TreeRow()
    for sample in samples:
        tree.add({"input_ids": sample["input_ids"], "completion_mask": sample["labels"] != -100, "group_id": 0})
    theirs = []
    for first, stop, parent in zip(tree.chain_offsets, tree.chain_offsets[1:], tree.chain_parents, strict=False):
        for node in range(first, stop):
            theirs.append(
                (*(theirs[node - 1] if node > first else theirs[parent] if parent >= 0 else ()), tree.tokens[node])
            )
    ((model_inputs, _),), ours = hp.pack_step(samples, 99, share_prefixes=True, fields=FIELDS).batches(0), []
    for token, parent in zip(
        *(model_inputs[name][0].tolist() for name in ("input_ids", "prefix_parents")), strict=True
    ):
        ours.append((*(ours[parent] if parent >= 0 else ()), token))
    assert sorted(ours) == sorted(set(theirs)) and len(ours) < len(theirs)


def test_ranks_that_wait_at_each_micro_batch_are_rarely_idle():
    lengths = np.random.default_rng(0).lognormal(7.5, 1, 4096).clip(1, 16384).astype(int)
    step = hp.pack_step([{"input_ids": range(length)} for length in lengths], 32768, 64)
    costs = np.array([[(lengths[row] + lengths[row] ** 2 / 20480).sum() for row in rank] for rank in step.indices])
    assert costs.shape == (64, 6) and 1 - costs.mean(0).sum() / costs.max(0).sum() < 0.005


def test_answers_stay_with_their_prompt_unless_ranks_would_be_idle():
    random = np.random.default_rng(0)
    prompts = [random.integers(1000, size=700).tolist() for _ in range(4)]
    samples = [{"input_ids": prompt + random.integers(1000, size=100).tolist()} for _ in range(8) for prompt in prompts]
    for ranks, sizes in ((4, [8] * 4), (8, [4] * 8)):
        rows = [row for rank in hp.pack_step(samples, 4096, ranks, share_prefixes=True).indices for row in rank]
        assert [len(row) for row in rows] == sizes and all(len({index % 4 for index in row}) == 1 for row in rows)


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize(
    "masks",
    [
        {"completion_mask": [0, 0, 0, 1, 1, 0]},
        {"assistant_masks": torch.tensor([0, 0, 0, 1, 1, 1], dtype=torch.bool), "loss_mask": None},
        {"completion_mask": [0, 0, 1, 1, 1, 1], "loss_mask": [1, 1, 0, 1, 1, 1]},
        {"completion_mask": [0, 0, 1, 1, 1, 1], "labels": [0, 5, -100, 7, 8, 0]},
    ],
)
def test_the_loaders_mask_columns_choose_the_targets_and_drop_the_padding(masks, share):
    sample = {"input_ids": [0, 5, 6, 7, 8, 0], "attention_mask": [0, 1, 1, 1, 1, 0], **masks}
    fields = {"by_token": "token", "by_target": "token"}
    sample |= {"by_token": [10, 11, 12, 13, 14, 15], "by_target": [1, 2]}
    ((model_inputs, loss_inputs),) = hp.pack_step([sample], 4, share_prefixes=share, fields=fields).batches(0)
    assert model_inputs["input_ids"].tolist() == [[5, 6, 7, 8]] and loss_inputs["num_items_in_batch"] == 2
    assert [each for each in target_ids(loss_inputs).flatten().tolist() if each != -100] == [7, 8]
    assert (loss_inputs["by_token"].tolist(), loss_inputs["by_target"].tolist()) == ([13, 14], [1, 2])


def test_a_mask_of_an_unknown_name_is_refused_with_the_name_that_makes_it_count():
    with pytest.raises(ConfigError, match=r"response_mask.* name it loss_mask"):
        next(hp.pack_step([{"input_ids": [5, 6, 7], "response_mask": [0, 0, 1]}], 4).batches(0))


def test_fields_keep_their_trailing_dimensions_and_may_be_given_for_targets_alone():
    top = torch.arange(8).view(4, 2)
    sample = {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8], "top": top, "old": [-0.5, -1.5], "good": True}
    step = hp.pack_step([sample], 8, 2, fields={"top": "token", "old": "token", "good": "sample"})
    ((_, full),), ((_, empty),) = step.batches(0), step.batches(1)
    assert (full["top"].tolist(), full["old"].tolist(), full["good"].tolist()) == (
        [[4, 5], [6, 7]],
        [-0.5, -1.5],
        [True] * 2,
    )
    assert (empty["top"].shape, empty["top"].dtype, empty["num_items_in_batch"]) == ((0, 2), torch.int64, 2)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"input_ids": [1] * 9, "a": 0}, r"shorter than samples\[1\] \(9 tokens\)"),
        ({"input_ids": [], "a": 0}, r"samples\[1\] must be a dict"),
        ({"input_ids": [1, 2]}, r"samples\[1\]: A sample has no a"),
        ({"input_ids": [1, 2], "a": [1, 2, 3]}, r"samples\[1\]: .* each of its 2 tokens, or of its 1 targets"),
        ({"input_ids": [1, 2], "a": [None, 1]}, r"samples\[1\]: .* only numbers"),
        ({"input_ids": [1, 2], "labels": [1], "a": [1, 2]}, r"samples\[1\]: its labels"),
        ({"input_ids": [1, 2], "completion_mask": [1], "a": [1, 2]}, r"samples\[1\]: its completion_mask must hold"),
        ({"input_ids": [1, 2], "attention_mask": [1, 2], "a": [1, 2]}, r"samples\[1\]: its attention_mask must hold"),
    ],
)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_bad_sample_is_named_on_every_rank(sample, message, rank):
    with pytest.raises(DataError, match=message):
        list(hp.pack_step([{"input_ids": [1], "a": [0]}, sample], 8, 2, fields={"a": "token"}).batches(rank))
