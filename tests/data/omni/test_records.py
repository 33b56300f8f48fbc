import base64
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hyper_parallel as hp
from hyper_parallel.data.constants import ONLINE_SOURCE_PATH_KEY
from hyper_parallel.data.errors import ConfigError, DataError, RecordError
from hyper_parallel.data.omni.records import RecordReader
from hyper_parallel.data.omni.references import MediaLocator
from hyper_parallel.data.storage import Storage
from hyper_parallel.tasks.cli import run_job
from tests.data.omni.media import chat, encoded, noise, write_records
from tests.data.omni.test_dataset import assert_same
from tests.hub import fetched
from tests.tasks.configs import compose
from tests.versions import skip_without_idefics3_images

PNG = encoded(noise(56, 56))


def read(record, home="/set/a.jsonl", root=None, **options):
    """Each conversation as its turns with markers, and the media's sources."""
    reader = RecordReader(MediaLocator(root=root), Storage(), **options)
    conversations, references = reader.read({**record, ONLINE_SOURCE_PATH_KEY: home})

    def text(content):
        return content if isinstance(content, str) else "".join(x.get("text") or f"<{x['type']}>" for x in content)

    turns = [[text(message["content"]) for message in each.messages] for each in conversations]
    return turns, [reference.source for reference in references]


@pytest.mark.parametrize("marker", ["", "<image>"])
@pytest.mark.parametrize(
    "column",
    ["images", "image_path", "Image Path", "imagePaths", "img", "IMG_PATH", "image_file", "image_url", "file_name"],
)
def test_a_column_of_images_is_read_by_any_usual_name_with_or_without_a_marker(column, marker):
    for value in ("x/a.JPG", ["x/a.JPG"], {"path": "x/a.JPG", "bytes": None}, " x\\a.JPG ", "['x/a.JPG']"):
        record = {"question": f"{marker}What?", "answer": "b.png", column: value}
        assert read(record) == ([["<image>What?", "b.png"]], ["/set/x/a.JPG"])
    for empty in (None, "", [], float("nan")):
        assert read(chat("What?", "A.", **{column: empty})) == ([["What?", "A."]], [])


@pytest.mark.parametrize(
    ("record", "turns", "names"),
    [
        (chat("Q", "A", "R", "B", images=["a", "b"]), ["<image><image>Q", "A", "R", "B"], "ab"),
        (chat("Q", "A", images=["a"], system="S"), ["S", "<image>Q", "A"], "a"),
        (chat("Q<video>", "A", image="a", video_path="b"), ["<image>Q<video>", "A"], "ab"),
        (chat("Q", "A", audio_filepath="a"), ["<audio>Q", "A"], "a"),
        (chat("Q", "A", image_10="c", image_2="b", image_1="a", image_3=None), ["<image>" * 3 + "Q", "A"], "abc"),
        (chat("Q", "A", images=[], image_path="a"), ["<image>Q", "A"], "a"),
        (
            {"messages": [{"role": "user", "content": "Q", "images": ["a"]}, {"role": "assistant", "content": "A"}]},
            ["<image>Q", "A"],
            "a",
        ),
    ],
)
def test_media_with_no_marker_go_before_the_first_question(record, turns, names):
    assert read(record) == ([turns], [f"/set/{name}" for name in names])


def test_a_column_beside_the_media_changes_nothing():
    part = {"type": "image", "path": "a.png"}
    assert read(chat([part], "A", image_file="old/a.png"))[1] == ["/set/a.png"]
    assert read(chat("<image>", "A", image="a.png", video_name="source.mp4", overlay="b.png"))[1] == ["/set/a.png"]


def test_the_start_says_what_was_read_and_what_was_not_from_a_warm_cache_too(tmp_path, build, logged):
    (tmp_path / "a.png").write_bytes(PNG)
    turns = [{"role": "customer", "content": "Q", "images": ["a.png"]}, {"role": "assistant", "content": "A."}]
    records = [
        *[{"image_path": "a.png", "text": "One.", "description": "Two."}] * 2,
        *[{"messages": turns, "image_file": "old.png", "overlay": "b.png"}] * 3,
    ]
    path = write_records(tmp_path / "a.jsonl", records)
    for _ in range(2):
        logged.clear()
        refusal = build(path, roles={"customer": "user"}).refusal
        assert "overlay (3 records)" in refusal and "+data.keys.caption=description" in refusal
        said = "\n".join(logged)
        assert "image_path → images (2 records)" in said and "<|vision_start|><|image_pad|><|vision_end|>" in said
        assert "⟦One.<|im_end|>⟧" in said and "could both be the caption, and differ in 2 records" in said
        assert "other media: overlay (3 records)" in said and "Unused columns: image_file" in said
        assert "not trained on" not in said and "Keys of messages" not in said


def test_a_medium_in_an_unknown_column_stops_its_record_until_the_column_is_named():
    for record in (chat("Q", "A", scan="a.png"), {"scan": "a.png", "caption": "A"}):
        with pytest.raises(RecordError, match=r"\+data\.keys\.images=scan"):
            read(record)
        assert read(record, keys={"images": "scan"})[1] == ["/set/a.png"]
    with pytest.raises(RecordError, match=r"\+data\.keys\.videos=meta\.clip"):
        read(chat("Q", "A", meta={"clip": "a.mp4"}))
    assert read(chat("Q", "A", meta={"clip": "a.mp4"}), keys={"videos": "meta.clip"})[1] == ["/set/a.mp4"]
    assert read(chat("Q", "A", scan="a.png"), keys={"images": False})[1] == []
    assert read(chat("Q", "A", url="https://example.invalid/page.html", path="a.py"))[1] == []
    with pytest.raises(ConfigError, match="Did you mean images"):
        read({}, keys={"image": "scan"})


def test_base64_in_a_column_is_the_image():
    assert read(chat("Q", "A", image_base64=base64.encodebytes(PNG).decode()))[1] == [PNG]


def test_a_caption_answers_its_medium():
    assert read({"image": "a", "caption": "A."}) == ([["<image>", "A."]], ["/set/a"])
    assert read({"file_name": "a.wav", "transcription": "A."}, caption_prompt="Say.")[0] == [["<audio>Say.", "A."]]
    assert read({"image": "a", "captions": ["A.", "B."]})[0] == [["<image>", "A."], ["<image>", "B."]]
    assert read(chat("Q", "A.", image="a", caption="B."))[0] == [["<image>Q", "A."]]
    both = {"image": "a", "caption": "A.", "description": "B."}
    assert read(both)[0] == [["<image>", "A."]]
    assert read(both, keys={"caption": "description"})[0] == [["<image>", "B."]]
    for record in ({"image": "a", "caption": " "}, {"image": "a", "question": "Q", "caption": "A."}, {"caption": "A."}):
        with pytest.raises(RecordError):
            read(record)


def test_media_root_takes_the_place_of_the_records_folder(tmp_path):
    def source(path, **where):
        return read(chat("Q", "A", image=path), **where)[1][0]

    assert source("x/a.png", root=tmp_path) == f"{tmp_path}/x/a.png"
    assert source("/other/a.png", root=tmp_path) == "/other/a.png"
    assert source("x/a.png", root="memory://pictures/all/") == "memory://pictures/all/x/a.png"
    assert source("a.png", root=tmp_path, home="memory://own/a.jsonl") == f"{tmp_path}/a.png"
    for root in (tmp_path, "memory://pictures/all"):
        with pytest.raises(RecordError, match="allow_urls"):
            source("../a.png", root=root, home="memory://own/a.jsonl")
    with pytest.raises(ConfigError, match="must be a folder that exists"):
        source("a.png", root=tmp_path / "gone")


def test_every_layout_on_disk_gives_the_sample_of_the_marked_conversation(tmp_path, build):
    for folder in ("pictures", "pairs"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.PNG").write_bytes(PNG)
    wanted = build(write_records(tmp_path / "a.jsonl", [chat("<image>Say.", "Noise.", images=["pictures/a.PNG"])]))[0]
    (tmp_path / "pairs" / "a.txt").write_bytes(b"\xef\xbb\xbfNoise.\r\n")
    (tmp_path / "b.CSV").write_bytes(b"\xef\xbb\xbfImage_Path,Caption\r\na.PNG,Noise.\r\n")
    pq.write_table(pa.table({"image": [{"bytes": PNG, "path": None}], "text": ["Noise."]}), tmp_path / "c.parquet")
    write_records(tmp_path / "d.jsonl", [{"image_path": "a.PNG", "question": "Say.", "answer": "Noise."}])
    for name in ("b.CSV", "c.parquet", "d.jsonl"):
        dataset = build(str(tmp_path / name), media_root=str(tmp_path / "pictures"), caption_prompt="Say.")
        assert_same(dataset[0], wanted)
    assert_same(build(str(tmp_path / "pairs"), caption_prompt="Say.")[0], wanted)
    with pytest.raises(RecordError, match=r"does not exist.*data\.media_root"):
        build(str(tmp_path / "d.jsonl"))
    with pytest.raises(ConfigError, match=r"data\.media_root has no effect"):
        build(str(tmp_path / "d.jsonl"), media_root=str(tmp_path), data_transform=dict)


def test_each_of_several_captions_is_a_sample_and_the_prompt_is_in_the_fingerprint(tmp_path, build):
    (tmp_path / "a.png").write_bytes(PNG)
    path = write_records(tmp_path / "a.jsonl", [{"image": "a.png", "captions": ["One.", "And another one."]}])
    dataset = build(path)
    assert len(dataset) == 2 and len(dataset[0]["input_ids"]) < len(dataset[1]["input_ids"])
    assert np.array_equal(dataset[0]["pixel_values"], dataset[1]["pixel_values"])
    assert build(path, caption_prompt="Say.").fingerprint() != dataset.fingerprint()


def test_a_corpus_with_no_media_is_refused_and_is_not_fit(tmp_path, build, cache_dir):
    path = write_records(tmp_path / "a.jsonl", [chat("Q", "A", scan_id="17")])
    (tmp_path / "b.jsonl").write_text(json.dumps(chat("Q", "A")) + "\n{\n")
    for name in ("a.jsonl", "b.jsonl"):
        with pytest.raises(DataError, match=r"would see none.*data\.keys\.images"):
            build(str(tmp_path / name), on_error="skip")
    assert len(build({"train": "elsewhere", "valid": path}, split_name="valid")) == 1
    summary = run_job(
        compose(["task=verify", "data=omni", f"data.path={path}", f"cache_dir={cache_dir}"]), tmp_path / "run"
    )
    assert not summary["fit"] and "would see none" in summary["findings"][0]["examples"][0]


@pytest.mark.slow
def test_the_default_row_holds_an_image_as_smolvlm_tiles_it(tmp_path, cache_dir):
    noise(640, 640).save(tmp_path / "a.jpg")
    path = write_records(tmp_path / "a.jsonl", [{"image_path": "a.jpg", "caption": "Noise. " * 50}])
    skip_without_idefics3_images()
    name = fetched("HuggingFaceTB/SmolVLM-256M-Instruct")
    cfg = compose(["data=omni", f"data.path={path}", f"tokenizer.name={name}", f"cache_dir={cache_dir}"])
    with hp.build_dataloader(cfg) as loader:
        assert sum(int((batch["input_ids"] == -200).sum()) for batch in loader) == 17 * 64
        assert loader.stats.dropped_tokens == 0
