import copy
from types import MappingProxyType

import numpy as np
import pytest
import torch

from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import GetBatch
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.data.errors import ConfigError


def batch_of(rows, seq_len, **options):
    return RowCollator(**options)([FieldPacker(**options)(row, seq_len) for row in rows])


def test_labels_are_shifted_once_and_the_batch_is_left_alone():
    batch = batch_of([[{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}]], 6) | {"num_items_in_batch": torch.tensor(3)}
    before = copy.deepcopy(batch)
    model_inputs, loss_inputs = GetBatch()(batch)
    assert set(model_inputs) == {"input_ids", "position_ids", "use_cache"}
    assert model_inputs["use_cache"] is False
    assert model_inputs["input_ids"].tolist() == [[5, 6, 7, 8, 9, 0]]
    assert set(loss_inputs) == {"labels", "shift_labels", "loss_mask", "num_items_in_batch"}
    assert loss_inputs["shift_labels"].tolist() == [[6, 7, -100, 9, -100, -100]]
    assert loss_inputs["loss_mask"].tolist() == [[1, 1, 0, 1, 0, 0]]
    torch.testing.assert_close(batch, before)


def test_a_batch_on_another_device_stays_there():
    batch = batch_of([[{"input_ids": [5, 6, 7]}]], 4) | {"next_token": torch.tensor([3])}
    moved = {name: value if name == "cu_seq_lens" else value.to("meta") for name, value in batch.items()}
    inputs = dict.__or__(*GetBatch(flatten=True, cp_size=2, cp_layout="per_document")(moved))
    assert {value.device.type for value in inputs.values() if torch.is_tensor(value)} == {"meta"}


def test_next_token_ends_each_row_even_when_flattened():
    batch = batch_of([[{"input_ids": [1, 2]}], [{"input_ids": [4, 5]}]], 2) | {"next_token": torch.tensor([3, 6])}
    model_inputs, loss_inputs = GetBatch(flatten=True)(batch)
    assert loss_inputs["shift_labels"].tolist() == [[2, 3, 5, 6]]
    assert model_inputs["cu_seq_lens_q"].tolist() == model_inputs["cu_seq_lens_k"].tolist() == [0, 2, 4]
    assert model_inputs["max_length_q"] == model_inputs["max_length_k"] == 2
    assert "next_token" not in model_inputs


def test_placeholders_become_the_models_ids_and_only_output_ones_are_targets():
    batch = batch_of([[{"input_ids": [1, -200, -300, -400, -201, 2]}]], 7)
    before = copy.deepcopy(batch)
    model_inputs, loss_inputs = GetBatch(media_token_ids={-200: 50, -300: 51, -400: 52, -201: 53})(batch)
    assert model_inputs["input_ids"].tolist() == [[1, 50, 51, 52, 53, 2, 0]]
    assert model_inputs["mm_token_type_ids"].tolist() == [[0, 1, 2, 3, 0, 0, 0]]
    assert loss_inputs["labels"].tolist() == [[-100, -100, -100, -100, 53, 2, -100]]
    torch.testing.assert_close(batch, before)
    with pytest.raises(ConfigError, match=r"input_token_ids\.audio"):
        GetBatch()(batch)
    with pytest.raises(ConfigError, match=r"output_token_ids\.image"):
        GetBatch(media_token_ids={-200: 50, -300: 51, -400: 52})(batch)


def test_the_stream_mask_goes_to_the_loss_aligned_with_shifted_labels():
    batch = batch_of([[{"input_ids": [1, 2, 3], "stream_loss_mask": [1, 0, 0.5]}, {"input_ids": [4, 5]}]], 6)
    model_inputs, loss_inputs = GetBatch()(batch)
    assert "stream_loss_mask" not in model_inputs
    assert (loss_inputs["stream_loss_mask"] * loss_inputs["loss_mask"]).tolist() == [[0, 0.5, 0, 1, 0, 0]]


def test_text_gets_four_position_axes_for_a_model_with_m_rope():
    model_inputs, _ = GetBatch(position_axes=3)(batch_of([[{"input_ids": [1, 2]}, {"input_ids": [3]}]], 3))
    assert model_inputs["position_ids"].tolist() == [[[0, 1, 0]]] * 4


@pytest.mark.parametrize(
    "options", [{"cp_rank": 2, "cp_size": 2}, {"cp_layout": "zig"}, {"flatten": 1}, {"media_token_ids": {-5: 1}}]
)
def test_bad_options_are_refused_at_construction(options):
    with pytest.raises(ConfigError):
        GetBatch(**options)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_packed_loss_and_gradients_equal_unpacked(family, attention, flatten):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(family, **sizes, intermediate_size=32, initializer_range=0.2)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    random = np.random.default_rng(0)
    samples = [{"input_ids": random.integers(1, 64, length)} for length in (7, 1, 5, 16, 3)]
    samples[2]["labels"] = np.where(np.arange(5) < 3, -100, samples[2]["input_ids"])
    targets = 6 + 0 + 2 + 15 + 2

    expected = 0
    for sample in samples:
        ids, labels = torch.tensor(sample["input_ids"]), torch.tensor(sample.get("labels", sample["input_ids"]))
        logits = model(input_ids=ids[None]).logits[0]
        expected += torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="sum") / targets
    batch = batch_of([samples[:3], samples[3:4], [], samples[4:]], 16) | {"num_items_in_batch": torch.tensor(targets)}
    model_inputs, loss_inputs = GetBatch(flatten=flatten)(batch)
    assert loss_inputs.pop("loss_mask").sum() == targets
    packed = model(**model_inputs, **loss_inputs).loss

    torch.testing.assert_close(packed, expected, atol=1e-5, rtol=0)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (packed, expected)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(12))
def test_a_plain_batch_gives_what_any_other_mapping_of_it_does(seed):
    random = np.random.default_rng(seed)
    rows = [
        [{"input_ids": random.integers(0, 9, size)} for size in random.integers(1, 4, 2)] for _ in range(seed % 3 + 1)
    ]
    batch = batch_of(rows, 6, pad_id=0 if seed % 4 == 0 else None) | {"num_items_in_batch": torch.tensor(3)}
    if seed % 2:
        batch["next_token"] = torch.from_numpy(random.choice([-100, 7], len(rows)))
    if seed > 8:
        batch["labels"] = batch["labels"].int()
    before = copy.deepcopy(batch)
    for found, expected in zip(GetBatch()(batch), GetBatch()(MappingProxyType(batch)), strict=True):
        assert list(found) == list(expected)
        torch.testing.assert_close(found, expected)
    torch.testing.assert_close(batch, before)
