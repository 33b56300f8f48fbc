"""Write the media that vision.jsonl and audio.jsonl name, and print the commands that train on them."""

import argparse
import shutil
from pathlib import Path

from hyper_parallel.data.omni.demo import demo_processor, draw_shape, write_tone, write_video


def make(folder: Path) -> dict[str, list[str]]:
    """Copy the records to `folder`, beside their media and small processors. Returns the overrides for each file."""
    media = folder / "media"
    media.mkdir(parents=True, exist_ok=True)
    draw_shape("red", "circle", (112, 84)).save(media / "circle.png")
    draw_shape("blue", "square", (84, 112)).save(media / "square.jpg")
    write_video(media / "rolling.mp4", [draw_shape("red", "circle", (112, 56), (x, 0)) for x in range(-32, 32, 4)], 8)
    write_tone(media / "low.wav", 220, 1.0)
    write_tone(media / "high.wav", 1760, 0.5, rate=44100, gains=(0.5, 0.3))
    overrides = {}
    for kind in "vision", "audio":
        records = shutil.copy(Path(__file__).with_name(f"{kind}.jsonl"), folder)
        overrides[kind] = ["data=omni", f"data.path={records}", f"tokenizer.name={demo_processor(folder, kind)}"]
    return overrides


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("outputs/omni-example"))
    for overrides in make(parser.parse_args().folder).values():
        print("python train.py", *overrides)
