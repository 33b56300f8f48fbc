"""Pairs and rankings with media, and boxes that a record lists beside its text."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, RecordError
from hyper_parallel.data.omni.demo import demo_processor
from hyper_parallel.data.registry import build_dataset
from hyper_parallel.data.text import build_tokenizer
from hyper_parallel.modeling.preference import dpo_share
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.trainer.build import build_loop_loader
from hyper_parallel.trainer.models import build_tiny_model
from tests.data.omni.media import chat, encoded, noise, qwen_folder, write_records
from tests.data.omni.test_loader import steps_of
from tests.data.text.corpora import members_of, targets_of
from tests.tasks.configs import compose

CASES = Path(__file__).parent / "cases"
WIDTHS = (56, 84, 112)


def ranking(number):
    """One of three images, or none, with three ranked answers."""
    images = [f"{number % 4}.png"] * (number % 4 < 3)
    answers = [f"It is {number}.", "A red circle, I think.", "No."]
    return {"question": "What?", "images": images, "responses": answers, "scores": [3, 2, 2]}


@pytest.fixture
def settings(tmp_path, cache_dir):
    for number, width in enumerate(WIDTHS):
        noise(width, 56, number).save(tmp_path / f"{number}.png")
    path = write_records(tmp_path / "a.jsonl", map(ranking, range(8)))
    options = [
        f"tokenizer.name={demo_processor(cache_dir)}",
        f"cache_dir={cache_dir}",
        "dataloader.global_batch_size=2",
    ]
    return ["data=preference", f"data.path={path}", "packing.seq_len=160", *options]


def logprob_alone(model, processor, record, answer, folder):
    """By the processor's own inputs and the model's own positions."""
    from PIL import Image

    images = [Image.open(folder / name) for name in record["images"]]
    asked = [{"role": "user", "content": [*[{"type": "image"}] * len(images), {"type": "text", "text": "What?"}]}]
    texts = (
        processor.apply_chat_template(asked, add_generation_prompt=True),
        processor.apply_chat_template([*asked, {"role": "assistant", "content": answer}]),
    )
    prompt, whole = (processor(text=[text], images=images or None, return_tensors="pt") for text in texts)
    start = prompt["input_ids"].shape[1]
    logprobs = model(**whole).logits[0, start - 1 : -1].log_softmax(-1)
    return logprobs.gather(1, whole["input_ids"][0, start:, None]).sum()


@pytest.mark.parametrize("kind", [None, pytest.param("Qwen3VLProcessor", marks=pytest.mark.exhaustive)])
def test_dpo_on_packed_pairs_with_images_equals_each_side_alone(tmp_path, cache_dir, settings, kind):
    more = [f"tokenizer.name={qwen_folder(tmp_path / 'model', cache_dir, kind)}"] if kind else []
    write_records(tmp_path / "a.jsonl", records := [ranking(number) for number in (0, 1, 3)])
    with build_loop_loader(compose([*settings, *more, "packing.seq_len=320"])) as loader:
        model, reference = (
            build_tiny_model(dataset=loader.source, hidden_size=32, layers=1, seed=seed).eval() for seed in (0, 1)
        )
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                parameter *= 10 if "q_proj" in name or "k_proj" in name else 1  # so that a wrong position shows
        processor = loader.source.media_layout.processor.processor

        def reward(record, answer):
            ours, known = (logprob_alone(each, processor, record, answer, tmp_path) for each in (model, reference))
            return 0.1 * (ours - known.detach())

        rewards = torch.stack([torch.stack([reward(each, answer) for answer in each["responses"]]) for each in records])
        expected = -torch.nn.functional.logsigmoid(rewards[:, :1] - rewards[:, 1:]).mean()
        parameters = list(model.parameters())
        gradients = torch.autograd.grad(expected, parameters, materialize_grads=True)
        if kind:  # proving a model takes seconds
            model, reference = hp.prepare_model(model), hp.prepare_model(reference)
        loss = sum(dpo_share(model, reference, *loader.get_batch(batch))[0] for batch in loader)
        assert loader.stats.steps == 1
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        torch.autograd.grad(loss, parameters, materialize_grads=True), gradients, atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("kind", ["chat", "preference"])
def test_a_column_of_images_reaches_the_model_with_a_processor_and_is_refused_with_none(
    tmp_path, vision_tokenizer, kind
):
    options = {"path": str(CASES / "media_column.jsonl"), "cache_dir": str(tmp_path)}
    dataset = build_dataset(kind, tokenizer=vision_tokenizer, **options)
    sides = members_of(dataset[0]) if kind == "preference" else [dataset[0]]
    assert [targets_of(vision_tokenizer, each)[0][:6] for each in sides] == ["A dot.", "A cod."][: len(sides)]
    assert len(dataset[0]["image_grid_thw"]) == len(sides) and all(-200 in each["input_ids"] for each in sides)
    assert not dataset.refusal and dataset.has_pairs == (kind == "preference")
    vision_tokenizer.save_pretrained(tmp_path / "text")
    for more in ({"tokenizer": build_tokenizer(tmp_path / "text")}, {"tokenizer": vision_tokenizer, "cache": False}):
        assert "use data=omni, with data.pairs=true for pairs" in build_dataset(kind, **options, **more).refusal
    text = build_dataset(kind, tokenizer=vision_tokenizer, keys={"images": False}, **options)
    assert text.media_layout is None and not text.refusal


@pytest.mark.exhaustive
def test_images_in_a_table_in_parts_and_in_memory_give_the_same_pair(tmp_path, cache_dir, vision_tokenizer):
    image = {"bytes": encoded(noise(56, 56)), "path": None}
    record = {"question": "What?", "chosen": "A dot.", "rejected": "A cod.", "image": image, "image_path": "old/1.jpg"}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    noise(56, 56).save(tmp_path / "a.png")
    asked = [{"role": "user", "content": [{"type": "image", "path": "a.png"}, {"type": "text", "text": "What?"}]}]
    write_records(tmp_path / "a.jsonl", [{"prompt": asked, "chosen": "A dot.", "rejected": "A cod."}])
    cfg = ["data=preference", f"cache_dir={cache_dir}"]
    found = []
    for more, given in (
        ([f"data.path={tmp_path}/a.parquet"], None),
        ([f"data.path={tmp_path}/a.jsonl"], None),
        ([], [record]),
    ):
        with hp.build_dataloader(compose([*cfg, *more]), dataset=given, tokenizer=vision_tokenizer) as loader:
            (batch,) = (each for each in loader if len(each["pairs"]))
        found.append([batch[name].tolist() for name in ("input_ids", "labels", "pixel_values")])
    assert found[0] == found[1] == found[2]


def test_the_rejected_side_may_have_other_images(tmp_path, build, settings, vision_tokenizer):
    record = chat("<image>What?", "A dot.", images=["0.png"], rejected_images=["2.png"])
    path = write_records(tmp_path / "b.jsonl", [record, record | {"rejected_response": "A cod."}])
    dataset = build(path, pairs=True)
    for pair, worse in zip(dataset, ("A dot.", "A cod."), strict=True):
        assert pair["image_grid_thw"][:, 2].tolist() == [4, 8]
        assert [targets_of(vision_tokenizer, side) for side in members_of(pair)] == [
            [f"{x}<|im_end|>\n"] for x in ("A dot.", worse)
        ]
    assert not build(path).refusal and build(path)[0]["image_grid_thw"][:, 2].tolist() == [4]


@pytest.mark.exhaustive
def test_a_pair_that_is_cut_keeps_the_whole_image_on_both_sides(settings):
    with hp.build_dataloader(compose([*settings, "packing.seq_len=50", "packing.oversized=cut"])) as loader:
        batches = list(loader)
        assert loader.stats.truncated_samples and any("pixel_values" in each for each in batches)
    assert all(4 * (each["input_ids"] == -200).sum() == len(each.get("pixel_values", ())) for each in batches)


@pytest.mark.exhaustive
def test_where_chooses_all_the_pairs_of_a_record(settings):
    pytest.importorskip("duckdb")
    with hp.build_dataloader(compose([*settings, "data.where='len(images) = 0'"])) as loader:
        batches = list(loader)
    assert sum(len(each["pairs"]) for each in batches) == 4 and not any("pixel_values" in each for each in batches)


@pytest.mark.exhaustive
def test_a_blend_of_pairs_with_and_without_images_resumes_on_other_ranks(tmp_path, settings):
    text = write_records(
        tmp_path / "b.jsonl", [{"question": f"{n}?", "chosen": "Yes.", "rejected": "No."} for n in range(9)]
    )
    sources = (
        f"+data.sources={{a:{{type:preference,path:{tmp_path}/a.jsonl}},b:{{type:preference,path:{text},cache:false}}}}"
    )
    options = ["data=blend", sources, *settings[2:]]
    steps = steps_of(options)
    with hp.build_dataloader(compose(options)) as loader:
        batches = iter(loader)
        next(batches), next(batches)
        state = json.loads(json.dumps(loader.state_dict()))
    assert len(steps) > 2 and steps_of(options, ranks=2, state=state) == steps[1:]


@pytest.mark.slow
def test_the_tasks_agree_and_the_loop_learns(tmp_path, settings):
    with hp.build_dataloader(compose(settings)) as loader:
        targets = sum(int(loader.get_batch(batch)[1]["loss_mask"].sum()) for batch in loader)
    assert run_job(compose([*settings, "task=plan", "task.report=false"]), tmp_path / "plan")["targets"] == targets
    verified = run_job(compose([*settings, "task=verify"]), tmp_path / "verify")
    assert verified["targets"] == targets and verified["fit"] and "tie are left out: 8 in 8" in json.dumps(verified)
    inspected = run_job(compose([*settings, "task=inspect"]), tmp_path / "inspect")
    assert [each["part"] for each in inspected["rows"][0]["samples"]][:2] == ["chosen", "rejected"]
    trained = run_job(
        compose([*settings, "train.max_steps=3", "model.hidden_size=32", "model.layers=1"]), tmp_path / "run"
    )
    assert trained["first_loss"] == pytest.approx(np.log(2)) and trained["loss"] < trained["first_loss"]
    assert trained["tied_pairs"] == 8


@pytest.mark.parametrize("option", ["packing.share_prefixes=true", "+fields.score=sample"])
def test_what_does_not_go_with_media_is_refused_by_name(settings, option):
    with (
        pytest.raises(ConfigError, match=option.strip("+").partition("=")[0]),
        hp.build_dataloader(compose([*settings, option])) as loader,
    ):
        next(iter(loader))


def text_of(tokenizer, sample):
    return tokenizer.decode(sample["input_ids"][sample["input_ids"] >= 0])


def test_names_and_boxes_are_filled_in(build, vision_tokenizer):
    dataset = build(str(CASES / "grounding.jsonl"))
    assert "Find the dot." in text_of(vision_tokenizer, dataset[0]) and not any(
        "unused" in each for each in dataset.notes
    )
    assert targets_of(vision_tokenizer, dataset[0]) == ["(161,161),(839,839)"]


def test_qwen2_5_has_boxes_in_the_pixels_that_it_is_shown_between_its_own_tokens(tmp_path, build, cache_dir):
    tokenizer = build_tokenizer(qwen_folder(tmp_path / "model", cache_dir, "Qwen2_5_VLProcessor"))
    tokenizer.add_tokens(["<|box_start|>", "<|box_end|>"], special_tokens=True)
    noise(56, 56).save(tmp_path / "a.png")
    noise(448, 448).save(tmp_path / "b.png")
    record = chat("<image><image>Where?", "<bbox><bbox>", images=["a.png", "b.png"])
    objects = {"bbox": [[100, 50, 448, 200], [10, 20]], "image_id": [1, 0]}
    sample = build(write_records(tmp_path / "a.jsonl", [record | {"objects": objects}]), tokenizer)[0]
    assert targets_of(tokenizer, sample) == ["<|box_start|>(50,25),(224,100)<|box_end|><|box_start|>(10,20)<|box_end|>"]
    assert tokenizer.convert_tokens_to_ids("<|box_end|>") in sample["labels"]
    for wrong in ({"bbox": [[1, 2]]}, {"bbox": [[1, 2], [1, 2, 3]]}, {"image_id": [0, 2]}, {"bbox_type": "norm1000"}):
        with pytest.raises(RecordError, match=r"line 1 of .*objects\."):
            build(write_records(tmp_path / "a.jsonl", [record | {"objects": objects | wrong}]), tokenizer)
