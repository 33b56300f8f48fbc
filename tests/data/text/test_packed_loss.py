import json

import pytest
import torch

import hyper_parallel as hp
from tests.hub import fetched

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(params=[2, pytest.param(30, marks=pytest.mark.exhaustive)], ids="{} layers".format)
def model(request):
    """The real model, with its first layers or with all of them."""
    from transformers import AutoModelForCausalLM

    name = fetched(MODEL, "model.safetensors")
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, num_hidden_layers=request.param).eval()


def unpacked_loss(model, tokenizer, messages):
    """The summed loss and the count of targets, with a mask made from the template's prefixes and none of our code."""

    def count(turns, **options):
        return len(tokenizer.apply_chat_template(turns, return_dict=False, **options))

    ids = torch.tensor(tokenizer.apply_chat_template(messages, return_dict=False))
    labels = torch.full_like(ids, -100)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            # The turn's last token is the line break after its end.
            turn = slice(count(messages[:index], add_generation_prompt=True), count(messages[: index + 1]) - 1)
            labels[turn] = ids[turn]
    logits = model(ids[None]).logits[0]
    return torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="sum"), int((labels != -100).sum())


@pytest.mark.exhaustive
@pytest.mark.slow
@torch.no_grad()
def test_the_packed_loss_of_a_real_model_on_real_conversations_equals_the_unpacked(
    model, smollm, shared_data, tmp_path, cache_dir
):
    records = json.loads((shared_data / "chat/kto_en_demo.json").read_text(encoding="utf-8"))
    chats = sorted((record["messages"] for record in records), key=lambda messages: len(str(messages)))
    chats = [chat for chat in chats if len(chat) == 2][:3] + [chat for chat in chats if len(chat) > 2][:1]
    path = tmp_path / "chats.jsonl"
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    sums, counts = zip(*(unpacked_loss(model, smollm, messages) for messages in chats), strict=True)
    tokens = sum(len(smollm.apply_chat_template(messages, return_dict=False)) for messages in chats)

    overrides = ["data=chat", f"data.path='{path}'", f"tokenizer.name={MODEL}", f"cache_dir='{cache_dir}'"]
    overrides += [f"packing.seq_len={tokens + 7}", "dataloader.global_batch_size=1"]
    with hp.build_dataloader(hp.compose_config(overrides)) as loader:
        (batch,) = loader
        model_inputs, loss_inputs = loader.get_batch(batch)
    loss_inputs.pop("loss_mask")
    assert batch["packing_length"].tolist() == [tokens] and batch["num_items_in_batch"] == sum(counts)
    assert model(**model_inputs, **loss_inputs).loss.item() == pytest.approx(sum(sums).item() / sum(counts), rel=1e-4)
