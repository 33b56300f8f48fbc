import inspect
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, DataError, RecordError
from hyper_parallel.data.omni.build_dataset import build_omni_dataset
from hyper_parallel.data.omni.decoder import MediaDecoder
from hyper_parallel.data.text import build_text_transform
from tests.data.omni.media import chat, encoded, noise, write_album, write_records


def assert_same(sample, other):
    assert sample.keys() == other.keys()
    assert all(np.array_equal(sample[name], other[name]) for name in sample)


def targets(sample):
    return sample["labels"][sample["labels"] != -100].tolist()


def test_every_way_to_give_an_image_gives_the_same_sample(tmp_path, build):
    data, question = encoded(noise(60, 90)), {"type": "text", "text": "What?"}
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures" / "a.png").write_bytes(data)
    (tmp_path / "set").mkdir()
    name = "../pictures/a.png"
    records = [
        chat("<image>What?", "Noise.", images=[name]),
        chat([{"type": "image"}, question], "Noise.", images=[str(tmp_path / "pictures" / "a.png")]),
        chat([{"type": "image", "image": name}, question], "Noise."),
        chat([{"type": "image_url", "image_url": {"url": name}}, question], "Noise."),
        {
            "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "Noise."}],
            "image": name,
        },
    ]
    write_records(tmp_path / "set" / "a.jsonl", records)
    for file, image in (("b", data), ("c", {"bytes": data, "path": "gone.png"})):
        table = pa.Table.from_pylist([chat("<image>What?", "Noise.", images=[image])])
        pq.write_table(table, tmp_path / "set" / f"{file}.parquet")
    dataset = build(str(tmp_path / "set"))
    assert len(dataset) == 7 and (dataset[0]["input_ids"] == -200).sum() == 6
    for index in range(7):
        assert_same(dataset[index], dataset[0])
    assert_same(pickle.loads(pickle.dumps(dataset))[6], dataset[0])


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
def test_the_targets_are_those_of_the_text_without_its_media(tmp_path, build, vision_tokenizer, train_on):
    noise(60, 60).save(tmp_path / "a.png")
    turns = ["<image>One?", "Yes.\n<image>That one.", "Two?<image>", "No."]
    dataset = build(write_records(tmp_path / "a.jsonl", [chat(*turns, images=["a.png"] * 3)]), train_on=train_on)
    transform = build_text_transform("chat", tokenizer=vision_tokenizer, train_on=train_on)
    (plain,) = transform(chat(*(turn.replace("<image>", "") for turn in turns)))
    assert vision_tokenizer.decode(targets(dataset[0])) == vision_tokenizer.decode(targets(plain))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (chat("<image>", "A.", images=["gone.png"]), "gone.png does not exist"),
        (chat("<image>", "A.", images=["a.jsonl"]), "is damaged"),
        (chat("<image><image>", "A.", images=["a.png"]), "2 <image> markers"),
        (chat("<image>", "A.", images=["a.png"] * 2), "1 <image> markers"),
        (chat("<image>", "A.", images=[7]), "must be a path"),
        (chat("<image>", "A.", images=["thin.png"]), "aspect ratio"),
        (chat("<|image_pad|>", "A."), "its text holds"),
        (chat("<audio>", "A.", audios=["a.wav"]), "takes only text, image, video"),
    ],
)
def test_a_bad_record_is_named_or_skipped(tmp_path, build, record, message):
    noise(56, 56).save(tmp_path / "a.png")
    noise(900, 2).save(tmp_path / "thin.png")
    path = write_records(tmp_path / "a.jsonl", [chat("Hello.", "Hello."), record])
    dataset = build(path, on_error="skip")
    assert dataset.skipped_records == 1 and dataset.metadata(np.arange(2)).tokens[1] == 0
    for options in ({}, {"on_error": "skip", "max_skipped": 0}):
        with pytest.raises(RecordError, match=rf"line 2 of .*a\.jsonl: .*{message}"):
            build(path, **options)


def test_data_with_nothing_to_train_on_is_refused(tmp_path, build):
    with pytest.raises(DataError, match="None of the 1 records"):
        build(write_records(tmp_path / "a.jsonl", [chat("Only a question.")]))


def test_measuring_decodes_nothing_and_happens_once(tmp_path, build, monkeypatch, logged):
    path = write_album(tmp_path, 6)
    monkeypatch.setattr(MediaDecoder, "image", None)
    first = build(path)
    assert first.metadata(np.arange(3)).patches.tolist() == [16, 24 + 36, 0]
    assert build(path).fingerprint() == first.fingerprint()
    assert sum(message.startswith("Measuring") for message in logged) == 1


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes even 20 records worth starting workers for."""
    monkeypatch.setattr("hyper_parallel.data.omni.dataset._RECORDS_WITHOUT_WORKERS", 0)
    monkeypatch.setattr("hyper_parallel.data.prepare.inputs.CHUNK_BYTES", 4096)


def test_measuring_in_processes_gives_the_same_table_wherever_the_data_lies(tmp_path, build, small_chunks):
    (tmp_path / "here").mkdir()
    alone = build(write_album(tmp_path / "here", 20), measure_workers=1)
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    together = build(str(tmp_path / "there" / "album.jsonl"), measure_workers=2)
    assert together.store.folder != alone.store.folder and together.fingerprint() == alone.fingerprint()


@pytest.mark.slow
def test_a_measuring_process_that_dies_is_an_error_that_names_the_option(tmp_path, build, small_chunks):
    def die_in_a_worker(record, parent=os.getpid()):  # noqa: B008
        return {"input_ids": [1, 2]} if os.getpid() == parent else os._exit(1)

    with pytest.raises(DataError, match=r"worker process died.*data\.measure_workers"):
        build(write_album(tmp_path, 20), None, data_transform=die_in_a_worker, measure_workers=2)


def test_settings_that_change_tokens_are_measured_anew(tmp_path, build):
    path = write_album(tmp_path, 2)
    changes = [{}, {"train_on": "all"}, {"processor_options": {"max_pixels": 56 * 56}}, {"patch_cost": 1.0}]
    assert len({build(path, **options).store.summary["digest"] for options in changes}) == len(changes)
    with pytest.raises(RecordError, match=r"data\.max_pixels"):
        build(path, max_pixels=100)
    with pytest.raises(ConfigError, match="Did you mean max_pixels"):
        build(path, processor_options={"max_pixel": 5000})


def test_a_replaced_image_is_refused_in_a_run_and_measured_again_at_the_next(tmp_path, build):
    path = write_album(tmp_path, 4)
    dataset = build(path)
    noise(112, 112).save(tmp_path / "0-0.png")
    with pytest.raises(RecordError, match=r"line 1 of .*other tokens than were planned"):
        dataset[0]
    again = build(path)
    assert (again[0]["input_ids"] == -200).sum() == 16 and again.fingerprint() != dataset.fingerprint()


def test_a_mended_image_is_no_longer_skipped_and_a_lost_one_keeps_the_plan(tmp_path, build):
    path = write_album(tmp_path, 4)
    (tmp_path / "0-0.png").rename(tmp_path / "away.png")
    assert build(path, on_error="skip").skipped_records == 1
    (tmp_path / "away.png").rename(tmp_path / "0-0.png")
    mended = build(path)
    assert mended.skipped_records == 0
    (tmp_path / "3-0.png").unlink()
    later = build(path, on_error="skip")
    assert later.fingerprint() == mended.fingerprint() and later[3] is None


def test_splits_share_out_the_records(tmp_path, build):
    path = write_album(tmp_path, 8)
    whole, valid = build(path), build(path, split=[3, 1], split_name="valid")
    assert len(valid) == 2 and valid.origin(0).record == 7
    assert_same(valid[1], whole[7])


def test_a_cut_keeps_the_media_with_the_first_piece(tmp_path, build):
    dataset = build(write_album(tmp_path, 1))
    whole = dataset[0]
    cut, length = int(dataset.metadata(np.arange(1)).uncut[0]) + 2, len(whole["input_ids"])
    head, tail = dataset.read(np.array([0, 0]), np.array([0, cut]), np.array([cut, length]))
    assert np.array_equal(head["pixel_values"], whole["pixel_values"]) and "pixel_values" not in tail
    assert np.array_equal(np.hstack([head["position_ids"], tail["position_ids"]]), whole["position_ids"])


def paint(record):
    ids = [1, -200, -200, 2, -201, -201, 3]
    return [{"input_ids": [*ids, 4 + copy], "pixel_values": np.ones((2, 3))} for copy in range(record["copies"])]


def test_a_users_transform_may_give_any_number_of_samples_and_output_placeholders(tmp_path, build):
    path = write_records(tmp_path / "a.jsonl", [{"copies": 2}, {"copies": 0}, {"copies": 1}])
    dataset = build(path, None, data_transform=paint, input_token_ids={"image": 8}, output_token_ids={"image": 9})
    assert dataset.media_token_ids == {-200: 8, -201: 9}
    assert [dataset.origin(index).record for index in range(len(dataset))] == [1, 1, 2, 3]
    assert dataset[1]["input_ids"][-1] == 5
    assert dataset.count_targets(np.array([0]), np.array([0]), np.array([8])).tolist() == [5]
    named = build(path, data_transform=paint, output_token_ids={"image": "<sound>"})
    assert named.media_token_ids == {-200: 2050, -300: 2051, -201: 2052}


def test_a_users_samples_keep_or_get_positions_on_three_axes(tmp_path, build):
    path = write_records(tmp_path / "a.jsonl", [{"a": 1}])
    sample = {"input_ids": [1, -200, -200, 2], "image_grid_thw": [[1, 2, 4]]}
    positions = [[0, 1, 1, 3], [0, 1, 1, 3], [0, 1, 2, 3]]

    def placed(_):
        return sample | {"position_ids": positions}

    assert build(path, data_transform=lambda _: sample)[0]["position_ids"].tolist() == positions
    assert build(path, None, data_transform=placed).media_layout.position_axes == 3


def test_a_transform_that_varies_is_refused(tmp_path, build):
    lengths = iter(range(2, 99))
    with pytest.raises(ConfigError, match="measured twice"):
        build(
            write_records(tmp_path / "a.jsonl", [{"a": 1}]),
            None,
            data_transform=lambda _: {"input_ids": [1] * next(lengths)},
        )


def test_the_yaml_repeats_the_builders_defaults():
    options = hp.compose_config(["data=omni"]).data
    defaults = {name: parameter.default for name, parameter in inspect.signature(build_omni_dataset).parameters.items()}
    given = {"split_name", "storage", "cache_dir", "tokenizer", "chat_template", "data_transform", "fields"}
    own = {name: value for name, value in defaults.items() if name not in given}
    assert {name: None if options[name] == {} else options[name] for name in own} == own


@pytest.mark.slow
def test_the_builder_imports_no_decoder_and_no_transformers():
    code = "import sys, hyper_parallel.data.omni.build_dataset; print({'PIL', 'av', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_special_tokens_beside_media_are_text(tmp_path, build, vision_tokenizer):
    noise(60, 90).save(tmp_path / "a.png")
    end = "<|im_end|>"
    records = [chat(f"{said}<image>{said}", f"A{said}B", images=["a.png"]) for said in ("", end)]
    write_records(tmp_path / "a.jsonl", records)
    plain, spelt = (build(str(tmp_path / "a.jsonl"))[index] for index in range(2))
    for token in (-200, vision_tokenizer.convert_tokens_to_ids(end)):
        assert (spelt["input_ids"] == token).sum() == (plain["input_ids"] == token).sum() > 0
    assert vision_tokenizer.decode(targets(spelt)) == f"A{end}B{end}"
