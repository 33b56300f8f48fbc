from itertools import islice

import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.omni.demo import write_video
from hyper_parallel.tasks.cli import run_job
from tests.data.omni.media import chat, encoded, noise, write_records
from tests.data.omni.test_dataset import assert_same
from tests.data.online.test_tar_reader import write_shard
from tests.object_store import store as store
from tests.tasks.configs import compose


@pytest.fixture
def shards(tmp_path):
    """A shard, and the same samples as loose files."""
    files = {f"{number}.png": encoded(noise(56 + 28 * number, 56, number)) for number in range(3)}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    write_video(tmp_path / "v.mp4", [noise(64, 64, seed) for seed in range(4)], 2)
    one, two, three = files.values()
    parts = [{"type": "image", "path": "d.png"}, {"type": "text", "text": "Q"}]
    members = {
        **{"a.png": one, "a.txt": "A.", "a.json": {"url": "https://example.invalid/a.png", "caption": "A."}},
        **{"b.10.png": three, "b.2.png": two, "b.json": chat("<image>or<image>", "B.")},
        **{"c.x.png": one, "c.y.png": two, "c.json": chat("Q", "C.", images=["c.y.png", "x.png"])},
        **{"d.png": three, "d.json": chat(parts, "D.")},
        **{"e.png": two, "e.json": chat("Q<image>", "E.", image="coco/000017.jpg")},
        **{"f.mp4": (tmp_path / "v.mp4").read_bytes(), "f.txt": "F."},
    }
    loose = [
        chat("<image>", "A.", images=["0.png"]),
        chat("<image>or<image>", "B.", images=["1.png", "2.png"]),
        chat("<image><image>Q", "C.", images=["1.png", "0.png"]),
        chat("<image>Q", "D.", images=["2.png"]),
        chat("Q<image>", "E.", images=["1.png"]),
        chat("<video>", "F.", videos=["v.mp4"]),
    ]
    (tmp_path / "shards").mkdir()
    return write_shard(tmp_path / "shards" / "0.tar", members), write_records(tmp_path / "loose.jsonl", loose)


def test_a_shard_gives_the_samples_of_its_loose_files_and_its_media_stay_in_it(tmp_path, build, shards):
    packed, loose = map(build, shards)
    assert len(packed) == len(loose) == 6 and packed.origin(5)[:2] == (shards[0], 6)
    for index in range(6):
        assert_same(packed[index], loose[index])
    assert sum(file.stat().st_size for file in (tmp_path / "cache" / "records").rglob("records")) < 4000


def test_a_key_picks_a_member_and_a_damaged_one_is_named(tmp_path, build):
    path = write_shard(tmp_path / "a.tar", {"a.png": encoded(noise(56, 56)), "a.seg.png": b"?", "a.txt": "A."})
    with pytest.raises(RecordError, match=r"sample 1 of .*a\.tar: its image a\.seg\.png in .*a\.tar is damaged"):
        build(path)
    assert len(build(path, keys={"images": "png"})[0]["image_grid_thw"]) == 1


@pytest.mark.slow
def test_a_shard_is_resumed_from_a_store_and_inspected_and_verified(tmp_path, shards, store, cache_dir):
    shape = ["packing.seq_len=40", "dataloader.global_batch_size=1", f"cache_dir={cache_dir}", *store.overrides]

    def config(path, *more):
        return compose(["data=omni", f"data.path={path}", *shape, *more])

    with hp.build_dataloader(config(shards[0])) as loader:
        list(islice(loader, 1))
        state, rest = loader.state_dict(), list(loader)
    with hp.build_dataloader(config(store.upload(tmp_path / "shards"))) as loader:
        loader.load_state_dict(state)
        for batch, wanted in zip(loader, rest, strict=True):
            assert_same(batch, wanted)
    assert len(rest) > 1 and run_job(config(shards[0], "task=verify"), tmp_path / "verify")["fit"]
    run_job(config(shards[0], "task=inspect"), tmp_path / "inspect")
    assert f" in {shards[0]}" in (tmp_path / "inspect" / "inspect.html").read_text()
