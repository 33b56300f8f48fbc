"""Videos against transformers' own video processors and models, and the options of a media part."""

import importlib.util
import json
import sys
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, RecordError
from hyper_parallel.data.omni.decoder import Clip, MediaDecoder
from hyper_parallel.data.omni.demo import write_video
from hyper_parallel.data.omni.options import NO_OPTIONS, MediaOptions
from hyper_parallel.data.omni.processor import MediaProcessor
from hyper_parallel.data.omni.references import MediaReference
from hyper_parallel.data.omni.sampling import Footage, FrameRule
from hyper_parallel.data.text import build_tokenizer
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.trainer.models import build_tiny_model
from tests.data.omni.media import chat, noise, qwen_folder, write_records
from tests.data.omni.test_processor import check_packed_equals_unpacked, text
from tests.tasks.configs import compose
from tests.versions import is_older

CASES = Path(__file__).parent / "cases"
QWEN2_5, QWEN3 = KINDS = ("Qwen2_5_VLProcessor", "Qwen3VLProcessor")
SIZES = {
    QWEN2_5: {"size": {"shortest_edge": 56 * 56, "longest_edge": 84 * 56}},
    QWEN3: {"size": {"shortest_edge": 4096, "longest_edge": 8 * 96 * 64}},
}
needs_todays_qwen = pytest.mark.skipif(
    is_older("transformers", "5.27"), reason="older releases size and place videos otherwise"
)


def wider(*cases):
    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.exhaustive) for case in cases]


def own_video_processor(kind, **settings):
    """transformers' class, with Pillow and torch in place of its three calls of torchvision."""
    from transformers.video_processing_utils import BaseVideoProcessor

    class WithoutTorchvision(BaseVideoProcessor):
        def resize(self, image, size, resample):
            if image.is_meta:
                return size
            frames = (Image.fromarray(each.permute(1, 2, 0).numpy()) for each in image[0])
            frames = [np.asarray(each.resize((size.width, size.height), resample)) for each in frames]
            return torch.tensor(np.stack(frames)).permute(0, 3, 1, 2)[None].contiguous()

        def normalize(self, image, mean, std, **_):
            return (image - torch.as_tensor(mean)[:, None, None]) / torch.as_tensor(std)[:, None, None]

        def convert_to_rgb(self, video):
            return video

    family, name = ("qwen3_vl", "Qwen3VL") if kind == QWEN3 else ("qwen2_vl", "Qwen2VL")
    spec = importlib.util.find_spec(f"transformers.models.{family}.video_processing_{family}")
    module, parts = importlib.util.module_from_spec(spec), ["torchvision", "transforms", "v2", "functional"]
    with pytest.MonkeyPatch.context() as patch:
        for length in range(1, 5):
            patch.setitem(sys.modules, ".".join(parts[:length]), mock.MagicMock())
        patch.setattr("transformers.utils.auto_docstring", lambda kind: kind)
        spec.loader.exec_module(module)
    return type(name, (getattr(module, f"{name}VideoProcessor"), WithoutTorchvision), {})(**settings)


def own_inputs(processor, messages, videos, images=None):
    """What the whole processor makes of a conversation. A video is all its frames, and their rate."""
    metadata = [{"total_num_frames": len(frames), "fps": rate} for frames, rate in videos]
    media = {"videos": [np.stack(frames) for frames, _ in videos], "video_metadata": metadata} if videos else {}
    return dict(processor(text=[processor.apply_chat_template(messages)], images=images, return_tensors="pt", **media))


def decoded(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


@needs_todays_qwen
@pytest.mark.parametrize("kind", KINDS)
def test_packed_videos_equal_each_alone_under_their_own_processor_and_model(tmp_path, build, cache_dir, kind):
    write_video(tmp_path / "a.mp4", [noise(100, 60, seed) for seed in range(37)], 10)
    write_video(tmp_path / "b.mp4", [noise(40, 70, seed) for seed in range(7)], 5)
    noise(70, 70).save(tmp_path / "c.png")
    first, second = ({"type": "video", "video": name} for name in ("a.mp4", "b.mp4"))
    records = [
        chat([text("See"), first, {"type": "image", "image": "c.png"}], "A film and a still."),
        chat("No picture.", "Right."),
        chat([second, text("And")], "One.", [first], "Two."),
    ]
    tokenizer = build_tokenizer(qwen_folder(tmp_path / "model", cache_dir, kind, SIZES[kind]))
    dataset = build(write_records(tmp_path / "a.jsonl", records), tokenizer)
    processor = MediaProcessor(tokenizer).processor
    processor.video_processor = own_video_processor(kind, **SIZES[kind], do_sample_frames=True, fps=2)
    a, b = (decoded(tmp_path / "a.mp4"), 10), (decoded(tmp_path / "b.mp4"), 5)
    unpacked = [
        own_inputs(processor, record["messages"], *media)
        for record, media in zip(records, [([a], [noise(70, 70)]), ([],), ([b, a],)], strict=True)
    ]
    for index in (0, 2):  # the two normalise in another order, so the last bit may differ
        pixels = torch.tensor(dataset[index]["pixel_values_videos"])
        torch.testing.assert_close(pixels, unpacked[index]["pixel_values_videos"])
        unpacked[index]["pixel_values_videos"] = pixels
    check_packed_equals_unpacked(dataset, [[1, 0, 2], []], unpacked)
    assert tokenizer.decode(dataset[2]["labels"][dataset[2]["labels"] >= 0]) == "One.<|im_end|>Two.<|im_end|>"


@needs_todays_qwen
@pytest.mark.parametrize(
    "settings", [{}, *wider(None, {"cap_pixels_per_frame": True, "max_video_tokens": 40})], ids=str
)
@pytest.mark.parametrize("kind", KINDS)
def test_any_video_has_the_frames_and_the_size_that_its_own_processor_gives(tmp_path, cache_dir, kind, settings):
    from transformers.video_utils import VideoMetadata

    settings = settings if settings is None else {"min_frames": 2} | settings
    grids = MediaProcessor(build_tokenizer(qwen_folder(tmp_path / "model", cache_dir, kind, settings))).grids
    size = json.loads((tmp_path / "model" / "preprocessor_config.json").read_text())["size"]
    own = own_video_processor(kind, **settings or {"size": size}, max_frames=32)

    @given(st.integers(2, 3000), st.sampled_from([1, 5, 12.5, 24, 30000 / 1001]), *[st.integers(20, 2000)] * 2)
    def check(total, rate, height, width):
        numbers = np.asarray(own.sample_frames(VideoMetadata(total, rate), fps=2))
        numbers = numbers[numbers < total]  # rounding can give it one more, past the end
        chosen = grids.rule.choose(Footage(total / rate, total, rate), NO_OPTIONS, 2, 32)
        assert [round(time * rate) for time in chosen.times] == numbers.tolist()
        patches = grids.measure(Clip(chosen, height, width), NO_OPTIONS)[1]
        video, side = torch.empty(1, len(numbers), 3, height, width, device="meta"), own.patch_size
        size = own.resize(video, own.size, None, 2 * side, 2, own.cap_pixels_per_frame)
        assert patches == -(-len(numbers) // 2) * size.height * size.width // side**2

    check()


def colours(dataset, index=0):
    """For each step of time, which of red, green and blue is strongest."""
    sample = dataset[index]
    steps = sample["pixel_values_videos"].reshape(*sample["video_grid_thw"][0][:1], -1, 3, 2 * 14 * 14)
    return "".join("rgb"[at] for at in steps.mean(axis=(1, 3)).argmax(axis=1))


def with_part(tmp_path, **part):
    return write_records(
        tmp_path / "a.jsonl", [chat([{"type": "video", "video": str(CASES / "red_then_blue.mp4")} | part], "A.")]
    )


def test_a_clip_has_only_its_own_seconds(tmp_path, build):
    assert colours(build(str(CASES / "video_clip.jsonl"))) == "bbbb"
    record = chat("<video>", "A.", video=str(CASES / "red_then_blue.mp4"), video_start=1, video_end=3)
    assert colours(build(write_records(tmp_path / "a.jsonl", [record]))) == "rr"


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ({}, "rrrrrbbbbb"),
        ({"fps": 0.4}, "rb"),
        ({"video_end": 4, "fps": "1"}, "rr"),
        ({"video_start": 8, "video_end": 99}, "bb"),
        ({"videoMetadata": {"startOffset": "3s", "endOffset": "7s"}}, "rrbb"),
        *wider(
            ({"nframes": 4}, "rb"),
            ({"max_frames": 4}, "rb"),
            ({"fps": 0.1, "min_frames": 4}, "rb"),
        ),
    ],
    ids=str,
)
def test_a_parts_options_choose_its_frames(tmp_path, build, part, expected):
    assert colours(build(with_part(tmp_path, **part))) == expected


def test_the_times_of_a_clip_are_those_of_the_whole_video(tmp_path, build, cache_dir):
    write_video(tmp_path / "a.mp4", [noise(64, 64, seed) for seed in range(50)], 5)
    path = with_part(tmp_path, video="a.mp4", video_start=6, video_end=9, fps=1.25)
    tokenizer = build_tokenizer(qwen_folder(tmp_path / "3", cache_dir, QWEN3))
    ids = build(path, tokenizer)[0]["input_ids"]
    assert "<6.5 seconds><|vision_start|><|vision_end|><8.5 seconds>" in tokenizer.decode(ids[ids >= 0])
    sample = build(path, build_tokenizer(qwen_folder(tmp_path / "2.5", cache_dir, QWEN2_5)))[0]
    assert sample["second_per_grid_ts"].tolist() == pytest.approx([1.6])


@pytest.mark.parametrize(
    "record",
    [
        chat([{"type": "video", "video": ["f/1.png", "f/2.png", "f/10.png"]}, text("Q")], "A"),
        chat("<video>Q", "A", videos=[["f/1.png", "f/2.png", "f/10.png"]]),
        chat("Q", "A", video=["f/1.png", "f/2.png", "f/10.png"]),
        chat("<video>Q", "A", videos=[{"type": "video", "video": ["f/1.png", "f/2.png", "f/10.png"], "fps": 2}]),
        chat("<image>Q", "A", video="f"),
    ],
    ids=["part", "nested", "column", "object", "a folder, marked as LLaVA-Video does"],
)
def test_a_list_of_frames_is_a_video(tmp_path, build, record):
    (tmp_path / "f").mkdir()
    for name, colour, side in (("1", "red", 56), ("2", "red", 90), ("10", "blue", 56)):
        Image.new("RGB", (side, side), colour).save(tmp_path / "f" / f"{name}.png")
    dataset = build(write_records(tmp_path / "a.jsonl", [record]))
    assert colours(dataset) == "rb" and dataset[0]["video_grid_thw"].tolist() == [[2, 4, 4]] and not dataset.refusal


def test_listed_frames_have_the_times_of_their_rate():
    def times(count, **options):
        rate = options.get("fps", 2)
        return (
            FrameRule("ends", 4).choose(Footage(count / rate, count, rate, True), MediaOptions(**options), 2, 5).times
        )

    assert times(3) == (0, 0.5, 1) and times(1) == (0,) and times(3, fps=0.5) == (0, 2, 4)
    assert times(9) == (0, 1, 2, 3, 4) and times(9, video_start=3) == (3, 3.5, 4)


def test_the_cases_of_listed_frames_and_of_an_image_under_content(build, vision_tokenizer):
    assert build(str(CASES / "video_frames.jsonl"))[0]["video_grid_thw"][:, 0].tolist() == [2]
    sample = build(str(CASES / "image_under_content.jsonl"))[0]
    assert len(sample["image_grid_thw"]) == 1
    assert vision_tokenizer.decode(sample["labels"][sample["labels"] >= 0]) == "Red.<|im_end|>"


@pytest.mark.parametrize(
    ("part", "grid"),
    [
        ({"type": "image"}, [1, 12, 18]),
        ({"type": "image", "detail": "high", "width": 300}, [1, 12, 18]),
        ({"type": "image", "max_pixels": 56 * 84}, [1, 4, 6]),
        *wider(
            ({"type": "image", "min_pixels": 400 * 600}, [1, 30, 44]),
            ({"type": "image", "resized_height": 110, "resized_width": 30}, [1, 8, 2]),
            ({"type": "video", "max_pixels": 56 * 84}, [2, 4, 6]),
            ({"type": "video", "total_pixels": 2 * 56 * 84}, [2, 4, 6]),
            ({"type": "video", "resized_height": 56, "resized_width": 28}, [2, 4, 2]),
        ),
    ],
    ids=str,
)
def test_a_parts_options_choose_its_size(tmp_path, build, part, grid):
    noise(300, 200).save(tmp_path / "a.png")
    part = part | {"path": ["a.png"] * 4 if part["type"] == "video" else "a.png"}
    dataset = build(write_records(tmp_path / "a.jsonl", [chat([part], "A.")]))
    assert dataset[0][f"{part['type']}_grid_thw"].tolist() == [grid] and not dataset.refusal


def test_an_option_that_cannot_be_followed_is_refused_until_it_is_ignored(tmp_path, build):
    path = with_part(tmp_path, crop=[0, 0, 8, 8], video_start=6)
    assert (
        "option crop in 1 record" in build(path).refusal and "data.ignore_media_options=[crop]" in build(path).refusal
    )
    dataset = build(path, ignore_media_options=["crop", "video_start"])
    assert not dataset.refusal and colours(dataset) == "rrrrrbbbbb"
    with pytest.raises(ConfigError, match="must be a list of keys"):
        build(path, ignore_media_options="crop")


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"fps": 0}, "fps is 0, and must be a positive number"),
        *wider(
            ({"fps": float("inf")}, "fps is inf"),
            ({"video_start": "soon"}, "video_start is 'soon'"),
            ({"video_start": 7, "video_end": 3}, "video_start=7.0 is above"),
            ({"video_start": 12}, "lasts 10.00 s, and has no frame"),
            ({"nframes": 700}, "frames to choose from"),
            ({"nframes": 10**6}, "up to 768"),
            ({"resized_height": 56}, "Give both"),
            ({"resized_height": 10**6, "resized_width": 10**6}, "over 64,000,000 pixels"),
            ({"video": [str(CASES / "dot.png"), "gone.png"]}, "gone.png"),
        ),
    ],
    ids=str,
)
def test_an_impossible_option_is_a_bad_record(tmp_path, build, part, message):
    with pytest.raises(RecordError, match=f"line 1 of .*{message}"):
        build(with_part(tmp_path, **part))


def test_the_index_of_a_bare_part_names_its_image(tmp_path, build):
    for name, width in (("a.png", 56), ("b.png", 84)):
        noise(width, 56).save(tmp_path / name)
    record = chat([{"type": "image", "index": 1}, {"type": "image", "index": 0}], "A.", images=["a.png", "b.png"])
    assert build(write_records(tmp_path / "a.jsonl", [record]))[0]["image_grid_thw"][:, 2].tolist() == [6, 4]


def test_qwen2_5_needs_its_models_positions_a_second(tmp_path, build, cache_dir):
    tokenizer = build_tokenizer(qwen_folder(tmp_path / "model", cache_dir, QWEN2_5, tokens_per_second=None))
    with pytest.raises(RecordError, match=r"\+data\.processor_options\.tokens_per_second"):
        build(str(CASES / "video_frames.jsonl"), tokenizer)
    sample = build(str(CASES / "video_frames.jsonl"), tokenizer, processor_options={"tokens_per_second": 25})[0]
    assert np.ptp(sample["position_ids"][0][sample["input_ids"] == -300]) == 25


def test_a_video_whose_container_counts_no_frames_has_the_same_ones(tmp_path):
    decoder, numbers = MediaDecoder(rule=FrameRule("ends", 4)), []
    for name in ("a.mp4", "a.mkv"):
        write_video(tmp_path / name, [Image.new("L", (32, 16), 4 * at) for at in range(60)], 24)
        numbers.append(
            [round(np.mean(each) / 4) for each in decoder.frames(MediaReference("video", str(tmp_path / name)))]
        )
    assert numbers == [[0, 15, 30, 44, 59]] * 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_every_task_takes_video_and_the_model_is_saved_with_the_settings_that_it_learnt(tmp_path, cache_dir, kind):
    paths = ",".join(str(CASES / f"{name}.jsonl") for name in ("video_clip", "video_frames", "grounding"))
    size = {"shortest_edge": 4096, "longest_edge": 40000}
    options = ["data=omni", f"data.path=[{paths}]", f"cache_dir={cache_dir}", "dataloader.global_batch_size=1"]
    options += [f"tokenizer.name={qwen_folder(tmp_path / 'model', cache_dir, kind)}", "packing.seq_len=256"]
    options += [f"+data.processor_options.size.{name}={value}" for name, value in size.items()]
    plan, verified, inspected = (
        run_job(compose([*options, f"task={task}"]), tmp_path / task) for task in ("plan", "verify", "inspect")
    )
    assert plan["targets"] == verified["targets"] == inspected["targets"] and verified["fit"]
    assert "4 frames, from" in Path(inspected["page"]).read_text()
    with hp.build_dataloader(compose(options)) as loader:
        build_tiny_model(dataset=loader.source).save_pretrained(tmp_path / "model")
    pretrained = ["model=pretrained", f"model.name={tmp_path}/model", "train.max_steps=3"]
    trained = run_job(compose([*options, *pretrained]), tmp_path / "run")
    assert trained["loss"] < trained["first_loss"]
    assert json.loads((Path(trained["model"]) / "video_preprocessor_config.json").read_text())["size"] == size
