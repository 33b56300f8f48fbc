"""Demo media and processors, made offline: coloured shapes, shapes that move, and tones."""

import json
import wave
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image, ImageDraw

from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.demo import demo_tokenizer
from hyper_parallel.data.hashing import fingerprint, shuffled_order

_VERSION = 1
_RECORDS = 2048
_COLOURS = ("red", "green", "blue", "yellow", "orange", "purple")
_SHAPES = ("circle", "square", "triangle")
_SIZES = ((56, 56), (84, 56), (56, 112), (112, 112))
_MOVES = {"right": (1, 0), "left": (-1, 0), "down": (0, 1), "up": (0, -1)}
_PITCHES = {"low": 220, "middle": 880, "high": 3520}
_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>", "<sound>"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'audio' %}<sound>"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_PROCESSORS = {
    "vision": {
        "processor_class": "Qwen2VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": 56 * 56, "longest_edge": 224 * 224},
    },
    "audio": {
        "processor_class": "AudioFlamingo3Processor",
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": 32,
        "chunk_length": 2,
    },
}


def demo_processor(cache_dir: str | Path, kind: str = "vision") -> str:
    """A folder for `tokenizer.name`: Qwen2-VL's processor for `vision`, or Audio Flamingo 3's for `audio`."""
    source = Path(demo_tokenizer(cache_dir))

    def build(folder: Path) -> None:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
        tokenizer.add_special_tokens(_TOKENS)
        config = json.loads((source / "tokenizer_config.json").read_text()) | {"chat_template": _TEMPLATE}
        (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1))
        (folder / "preprocessor_config.json").write_text(json.dumps(_PROCESSORS[kind], indent=1))

    return str(cached_folder(cache_dir, "demo", f"{kind}-processor-{fingerprint(_VERSION, source.name)}", build))


def demo_media(cache_dir: str | Path, modalities: Sequence[str] = ("image", "video")) -> str:
    """A JSONL file of conversations about none to three media of these modalities, with the media beside it."""

    def build(folder: Path) -> None:
        makers = {"image": _images, "video": _videos, "audio": _sounds}
        media = [medium for modality in modalities for medium in makers[modality](folder)]
        picks = iter((shuffled_order(3 * _RECORDS, _VERSION) % len(media)).tolist())
        with open(folder / "records.jsonl", "w") as file:
            for number in range(_RECORDS):
                messages = []
                for _ in range((1, 1, 2, 1, 3, 1, 2, 0)[number % 8]):
                    part, question, answer = media[next(picks)]
                    messages += _exchange([part, {"type": "text", "text": question}], answer)
                messages = messages or _exchange("Name a colour.", f"It is {_COLOURS[number // 8 % len(_COLOURS)]}.")
                file.write(json.dumps({"messages": messages}) + "\n")

    name = "-".join([*modalities, str(_VERSION)])
    return str(cached_folder(cache_dir, "demo", name, build) / "records.jsonl")


def draw_shape(colour: str, shape: str, size: tuple[int, int], shift: tuple[float, float] = (0, 0)) -> Image.Image:
    image = Image.new("RGB", size, "white")
    circle = (size[0] / 2 + shift[0], size[1] / 2 + shift[1], min(size) / 3)
    sides = {"circle": 40, "square": 4, "triangle": 3}[shape]
    ImageDraw.Draw(image).regular_polygon(circle, sides, fill=colour)
    return image


def write_video(path: str | Path, frames: Sequence[Image.Image], rate: int, codec: str = "mpeg4") -> None:
    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream(codec, rate=rate)
        stream.width, stream.height = frames[0].size
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))


def write_tone(
    path: str | Path, hertz: float, seconds: float, rate: int = 22050, gains: Iterable[float] = (0.5,)
) -> None:
    """A WAV file with one channel for each gain."""
    channels = np.outer(np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate), list(gains))
    with wave.open(str(path), "wb") as file:
        file.setparams((channels.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes((channels * 32767).astype("<i2").tobytes())


def _exchange(question: Any, answer: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _images(folder: Path) -> Iterator[tuple[dict[str, str], str, str]]:
    for colour, shape, size in product(_COLOURS, _SHAPES, _SIZES):
        name = f"{colour}-{shape}-{size[0]}x{size[1]}.png"
        draw_shape(colour, shape, size).save(folder / name)
        yield {"type": "image", "path": name}, "What is this?", f"It is a {colour} {shape}."


def _videos(folder: Path) -> Iterator[tuple[dict[str, str], str, str]]:
    for colour, (way, (x, y)) in product(_COLOURS[:3], _MOVES.items()):
        name = f"{colour}-{way}.mp4"
        frames = [draw_shape(colour, "circle", (64, 64), (4 * x * step, 4 * y * step)) for step in range(-4, 4)]
        write_video(folder / name, frames, 4)
        yield {"type": "video", "path": name}, "What happens?", f"A {colour} circle moves {way}."


def _sounds(folder: Path) -> Iterator[tuple[dict[str, str], str, str]]:
    for (pitch, hertz), (length, seconds) in product(_PITCHES.items(), (("short", 0.4), ("long", 1.5))):
        name = f"{length}-{pitch}.wav"
        write_tone(folder / name, hertz, seconds)
        yield {"type": "audio", "path": name}, "What is this?", f"It is a {length}, {pitch} tone."
