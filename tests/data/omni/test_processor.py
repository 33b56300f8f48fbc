"""Our batches against each processor's own output, and against the model on one unpacked sample at a time."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import GetBatch
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.omni.decoder import MediaDecoder
from hyper_parallel.data.omni.demo import demo_processor, write_tone, write_video
from hyper_parallel.data.omni.processor import MediaProcessor
from hyper_parallel.data.omni.references import MediaReference
from hyper_parallel.data.text import build_tokenizer
from hyper_parallel.trainer.models import build_tiny_omni_model
from tests.data.omni.media import chat, noise, write_records
from tests.hub import fetched
from tests.versions import is_older, skip_without_idefics3_images

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def smolvlm():
    skip_without_idefics3_images()
    return build_tokenizer(fetched(SMOLVLM))


def text(words):
    return {"type": "text", "text": words}


def inputs_of(dataset, rows, flatten=False):
    """Rows of record numbers, with a step's targets taken from the plan."""
    indices = np.array([index for row in rows for index in row], np.int64)
    tokens = dataset.metadata(np.arange(len(dataset))).tokens
    width = int(max(tokens[row].sum() for row in rows)) + 3
    pack = FieldPacker(dataset.pad_id, dataset=dataset)
    batch = RowCollator(dataset.pad_id, dataset=dataset)([pack([dataset[at] for at in row], width) for row in rows])
    batch["num_items_in_batch"] = torch.tensor(dataset.count_targets(indices, 0 * indices, tokens[indices]).sum())
    return GetBatch(flatten, media_token_ids=dataset.media_token_ids, dataset=dataset)(batch)


def check_packed_equals_unpacked(dataset, rows, unpacked):
    """`unpacked` holds the processor's own output for each record; the model works out its positions."""
    model = build_tiny_omni_model(dataset, hidden_size=32).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Sharp attention, so that a wrong position shows in the loss.
            parameter *= 10 if "q_proj" in name or "k_proj" in name else 1
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    losses = []
    for index in (index for row in rows for index in row):
        own = unpacked[index]
        mine, _ = inputs_of(dataset, [[index]])
        assert torch.equal(mine["input_ids"][:, : len(dataset[index]["input_ids"])], own["input_ids"])
        for name in own.keys() - {"input_ids", "attention_mask", "mm_token_type_ids"}:
            assert torch.equal(mine[name].flatten(), own[name].flatten()), name
        labels = torch.tensor(dataset[index]["labels"][1:])
        each = torch.nn.functional.cross_entropy(model(**own).logits[0, :-1], labels, reduction="none")
        losses.append(each[labels != -100])
    expected = torch.cat(losses).mean()
    gradients = torch.autograd.grad(expected, parameters, materialize_grads=True)
    for flatten in (False, True):
        model_inputs, loss_inputs = inputs_of(dataset, rows, flatten)
        assert loss_inputs.pop("loss_mask").sum() == loss_inputs["num_items_in_batch"]
        packed = model(**model_inputs, **loss_inputs).loss
        torch.testing.assert_close(packed, expected, atol=1e-5, rtol=0)
        found = torch.autograd.grad(packed, parameters, materialize_grads=True)
        torch.testing.assert_close(found, gradients, atol=1e-5, rtol=1e-4)


def video_by_hand(image_processor, frames):
    """Each patch cut out of the normalised frames: channel, then time, then its rows and columns."""
    frames = [*frames, frames[-1]][: len(frames) + len(frames) % 2]
    pixels = np.stack([np.asarray(frame).transpose(2, 0, 1) for frame in frames]) / 255
    pixels = (pixels - np.reshape(image_processor.image_mean, (3, 1, 1))) / np.reshape(
        image_processor.image_std, (3, 1, 1)
    )
    height, width = pixels.shape[2:]
    patches = [
        pixels[time : time + 2, :, y : y + 14, x : x + 14].swapaxes(0, 1).ravel()
        for time in range(0, len(frames), 2)
        for top in range(0, height, 28)
        for left in range(0, width, 28)
        for y in (top, top + 14)
        for x in (left, left + 14)
    ]
    return torch.tensor(np.array(patches), dtype=torch.float32), torch.tensor(
        [[len(frames) // 2, height // 14, width // 14]]
    )


@pytest.mark.parametrize("dummy_media", [False, True])
def test_qwen2_vl_images_and_video(tmp_path, build, dummy_media):
    images = [noise(100, 60, 1), noise(60, 130, 2), noise(400, 300, 3)]
    for number, image in enumerate(images):
        image.save(tmp_path / f"{number}.png")
    write_video(tmp_path / "a.mp4", [noise(84, 56, seed) for seed in range(9)], 2)
    picture = [{"type": "image", "path": f"{number}.png"} for number in range(3)]
    records = [
        chat([picture[0], text("And"), picture[1]], "Two pictures.", "More?", "No."),
        chat("No picture.", "Right."),
        chat([text("See"), {"type": "video", "path": "a.mp4"}, picture[2]], "A film and a still."),
        chat("Nor here.", "So it is."),
    ]
    dataset = build(write_records(tmp_path / "a.jsonl", records), dummy_media=dummy_media)
    processor = dataset.media_layout.processor.processor
    frames = list(MediaDecoder().frames(MediaReference("video", str(tmp_path / "a.mp4"))))
    video, grid = video_by_hand(processor.image_processor, frames)
    assert grid.tolist() == [[5, 4, 6]]
    torch.testing.assert_close(torch.tensor(dataset[2]["pixel_values_videos"]), video)
    unpacked = []
    for record, own_images in zip(records, [images[:2], None, images[2:], None], strict=True):
        rendered = processor.apply_chat_template(record["messages"])
        # The processor has no video part here, so another special token holds the video's place.
        own = dict(
            processor(text=[rendered.replace("<|video_pad|>", "<sound>" * 30)], images=own_images, return_tensors="pt")
        )
        if (in_video := own["input_ids"] == processor.tokenizer.convert_tokens_to_ids("<sound>")).any():
            own["input_ids"][in_video], own["mm_token_type_ids"][in_video] = processor.video_token_id, 2
            own |= {"pixel_values_videos": torch.tensor(dataset[2]["pixel_values_videos"]), "video_grid_thw": grid}
        unpacked.append(own)
    if not dummy_media:
        # Older releases give the text after a long video positions that the video's own frames have.
        rows = [[1, 0], [], [3]] if is_older("transformers", "5.27") else [[1, 0, 2], [], [3]]
        check_packed_equals_unpacked(dataset, rows, unpacked)
    check_packed_equals_unpacked(dataset, [[1, 3]], unpacked)
    assert ("pixel_values_videos" in inputs_of(dataset, [[0]])[0]) == dummy_media


@pytest.mark.exhaustive
@pytest.mark.slow
def test_smolvlm_on_a_tiny_idefics3(tmp_path, build, smolvlm):
    from transformers import AutoProcessor

    images = [noise(90, 40, 1), noise(40, 90, 2), noise(120, 20, 3)]
    for number, image in enumerate(images):
        image.save(tmp_path / f"{number}.png")
    records = [
        chat([{"type": "image"}, text("And"), {"type": "image"}], [text("Two.")], images=["0.png", "1.png"]),
        chat([text("No picture.")], [text("Right.")]),
        chat([text("See\n"), {"type": "image"}, text("\nthis.")], [text("One.")], images=["2.png"]),
    ]
    options = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}, "image_seq_len": 4}
    path = write_records(tmp_path / "a.jsonl", records)
    dataset = build(path, smolvlm, processor_options=options)
    processor = AutoProcessor.from_pretrained(SMOLVLM, **options)
    unpacked = [
        dict(processor(text=[processor.apply_chat_template(record["messages"])], images=own, return_tensors="pt"))
        for record, own in zip(records, [[images[:2]], None, [images[2:]]], strict=True)
    ]
    check_packed_equals_unpacked(dataset, [[0, 1], [2]], unpacked)

    sample = build(path, smolvlm)[2]
    own = AutoProcessor.from_pretrained(SMOLVLM)(
        text=[processor.apply_chat_template(records[2]["messages"])], images=[images[2:]]
    )
    assert (
        np.where(sample["input_ids"] == -200, processor.image_token_id, sample["input_ids"]).tolist()
        == own["input_ids"][0]
    )
    assert np.array_equal(sample["pixel_values"][:, 0], own["pixel_values"][0])
    assert smolvlm.decode(sample["labels"][sample["labels"] >= 0]).strip() == "One.<end_of_utterance>"


@pytest.mark.slow
@pytest.mark.parametrize(("family", "edge"), [("qwen", None), ("smolvlm", 96), ("smolvlm", 80)])
def test_a_header_gives_the_same_expansion_as_the_pixels(request, family, edge):
    if family == "qwen":
        processor = MediaProcessor(request.getfixturevalue("vision_tokenizer"))
    else:
        options = {"size": {"longest_edge": edge}, "max_image_size": {"longest_edge": 32}, "image_seq_len": 4}
        processor = MediaProcessor(request.getfixturevalue("smolvlm"), options)

    @given(st.integers(4, 500), st.integers(4, 500))
    def check(height, width):
        assert (
            processor.measure("image", (height, width))
            == processor.process("image", [Image.new("RGB", (width, height))])[0][0]
        )

    check()


def test_audio_on_a_tiny_audio_flamingo(tmp_path, build, cache_dir):
    lengths = [0.31, 1.0, 3.3]
    for number, seconds in enumerate(lengths):
        write_tone(tmp_path / f"{number}.wav", 300 * (number + 1), seconds)
    records = [
        *(chat([{"type": "audio", "path": f"{number}.wav"}, text("What?")], f"Tone {number}.") for number in range(3)),
        chat("Silence.", "Yes."),
    ]
    tokenizer = build_tokenizer(demo_processor(cache_dir, "audio"))
    path = write_records(tmp_path / "a.jsonl", records)
    dataset = build(path, tokenizer)
    processor = dataset.media_layout.processor.processor
    sounds = [
        [MediaDecoder().audio(MediaReference("audio", str(tmp_path / f"{number}.wav")), 16000)] for number in range(3)
    ]
    unpacked = [
        dict(processor(text=[processor.apply_chat_template(record["messages"])], audio=own))
        for record, own in zip(records, [*sounds, None], strict=True)
    ]
    check_packed_equals_unpacked(dataset, [[0, 3, 2], [1]], unpacked)
    assert dataset.metadata(np.arange(4)).encoder_cost.tolist() == [4, 12, 40, 0]
    with pytest.raises(RecordError, match=r"line 3 of .*lasts 3\.3 s"):
        build(path, tokenizer, processor_options={"max_audio_len": 2})
    measure = dataset.media_layout.processor
    for samples in (4799, 4641, 4800, 4801, 4960, 4961, 31999, 32000, 32001):
        assert measure.measure("audio", samples) == measure.process("audio", [np.ones(samples, np.float32)])[0][0]


@pytest.mark.parametrize(
    ("kind", "settings", "token"),
    [
        ("Qwen2_5_VLProcessor", {"image_processor_type": "Qwen2VLImageProcessor"}, "<|image_pad|>"),
        ("Qwen3VLProcessor", {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16}, "<|image_pad|>"),
        ("LlavaProcessor", {"image_processor_type": "CLIPImageProcessor"}, "<image>"),
        ("Qwen2AudioProcessor", {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 2}, "<|AUDIO|>"),
    ],
)
def test_other_processors_give_their_own_ids_and_features(tmp_path, build, cache_dir, kind, settings, token):
    tokenizer = build_tokenizer(demo_processor(cache_dir))
    tokenizer.add_tokens([token], special_tokens=True)
    tokenizer.chat_template = tokenizer.chat_template.replace("<|{{ part.type }}_pad|>", token).replace(
        "<sound>", token
    )
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "preprocessor_config.json").write_text(json.dumps(settings | {"processor_class": kind}))
    noise(100, 70).save(tmp_path / "image", "PNG")
    write_tone(tmp_path / "audio", 440, 0.7)
    modality = "audio" if "Audio" in kind else "image"
    record = chat([{"type": modality, modality: modality}, text("What?")], "That.")
    options = {"patch_size": 32} if kind == "LlavaProcessor" else {}
    path = write_records(tmp_path / "a.jsonl", [record])
    dataset = build(path, build_tokenizer(tmp_path / "model"), processor_options=options)
    processor = dataset.media_layout.processor.processor
    sound = MediaDecoder().audio(MediaReference("audio", str(tmp_path / "audio")), 16000)
    media = {"audio": [sound], "sampling_rate": 16000} if modality == "audio" else {"images": [noise(100, 70)]}
    own = processor(text=[processor.apply_chat_template(record["messages"])], return_tensors="pt", **media)
    mine, _ = inputs_of(dataset, [[0]])
    for name in own.keys() - {"attention_mask"}:
        assert torch.equal(mine[name][..., : own[name].shape[-1]], own[name]), name


@pytest.mark.sweep(every=2)
@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]},
        {"do_normalize": False},
        {"do_rescale": False},
        None,
    ],
    ids=["by channel", "not normalised", "not rescaled", "normalised by each tile's own mean"],
)
def test_tiles_are_the_processors_own_to_the_last_bit(smolvlm, options):
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}, "image_seq_len": 4}
    processor = MediaProcessor(smolvlm, sizes | (options or {}))
    if options is None:
        processor.images.normalize = lambda tile, *_: tile - tile.mean()
    images = [noise(90, 40, 1), noise(30, 70, 2)]
    pixels = processor.process("image", images)[1]["pixel_values"][:, 0]
    own = processor.images(images=[images], return_tensors="np")["pixel_values"][0]
    assert pixels.dtype == own.dtype and np.array_equal(pixels, own)
