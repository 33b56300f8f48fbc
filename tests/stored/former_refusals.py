"""Runs that the last release took, and that today's reading would stop. Run there, it wrote v2_former_refusals.json."""

import json
import sys
import tempfile
from pathlib import Path

from PIL import Image

import hyper_parallel as hp
from tests.stored.former_media import PROCESSOR, exchange, image_column


def hidden_text(number):
    return {"messages": [{"role": "user", "content": "", "said": "w30"}, *exchange("w30", number)[1:]]}


RUNS = {
    "every record is bad": (hidden_text, "data=chat data.split=[3,1]"),
    "shared prefixes beside images": (image_column, "data=preference data.split=[3,1] packing.share_prefixes=true"),
    "images that are gone": (lambda number: image_column(number) | {"images": ["gone.png"]}, "data=preference"),
}


def config(name, folder):
    record, settings = RUNS[name]
    (folder / "a.jsonl").write_text("".join(json.dumps(record(number)) + "\n" for number in range(16)))
    Image.new("RGB", (8, 8), "red").save(folder / "a.png")
    settings += f" data.path={folder}/a.jsonl tokenizer.name={PROCESSOR} cache_dir={folder}/cache packing.seq_len=32"
    return hp.compose_config(f"{settings} dataloader.global_batch_size=1".split())


def targets_in(batches):
    """The targets of an epoch, in any rows."""
    names = (next(name for name in ("target_ids", "labels") if name in batch) for batch in batches)
    found = (batch[name].flatten().tolist() for batch, name in zip(batches, names, strict=True))
    return sorted(each for targets in found for each in targets if each != -100)


if __name__ == "__main__":
    cases = {}
    for name, (_, settings) in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            cfg = config(name, Path(folder))
            with hp.build_dataloader(cfg) as loader:
                batches = iter(loader)
                next(batches)
                cases[name] = {"state": loader.state_dict(), "rest": targets_in(list(batches))}
            if "split" in settings:
                with hp.build_dataloader(cfg, "valid") as loader:
                    cases[name]["valid"] = targets_in(list(loader))
    Path(sys.argv[1]).write_text(json.dumps(cases, separators=(",", ":")) + "\n")
