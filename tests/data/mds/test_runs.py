"""MDS folders under each kind of data, with the loader's features and the tasks."""

import json
import os

import pytest

import hyper_parallel as hp
from hyper_parallel.tasks.cli import run_job
from tests.data.mds.records import CHATS, EOD, ROWS, TEXTS
from tests.data.mds.test_records import FOLDERS, copy_of, unpack
from tests.data.mds.test_tokens import DOCUMENTS, write_pair
from tests.tasks.configs import compose
from tests.test_feature_pairs import HERE, TASKS, take_steps

KINDS = {
    "indexed": ("tokens", None, ["data=indexed", f"data.eod_id={EOD}", "data.where='length > 1'"]),
    "compressed indexed": ("merged", None, ["data=indexed", f"data.eod_id={EOD}"]),
    "text": ("text_zstd", TEXTS, ["data=text", "data.where='score > 0'", "data.split=[3,1]"]),
    "uncached text": ("text_gz", TEXTS, ["data=text", "data.cache=false"]),
    "stream": ("text", TEXTS, ["data=stream", "dataloader.sampler_type=single", "data.where='score > 0'"]),
    "chat": ("chat", [{"messages": chat["messages"]} for chat in CHATS], ["data=chat"]),
    "preference": (
        "pairs",
        [{k: v for k, v in chat.items() if k != "messages"} for chat in CHATS],
        ["data=preference"],
    ),
}
QUICK = ("compressed indexed", "uncached text")


@pytest.fixture
def configure(tmp_path):
    base = [f"cache_dir={tmp_path}/cache", "packing.seq_len=64", "dataloader.global_batch_size=2"]
    return lambda *overrides: compose([*base, *overrides])


@pytest.mark.parametrize("kind", [pytest.param(k, marks=() if k in QUICK else pytest.mark.exhaustive) for k in KINDS])
def test_a_folder_gives_the_steps_of_the_same_data_in_our_formats_and_every_task_reads_it(tmp_path, configure, kind):
    name, records, overrides = KINDS[kind]
    if records is None:
        other = write_pair(tmp_path / "ours")
    else:
        overrides = [*overrides, f"tokenizer.name={HERE}/v1/tokenizer"]
        (other := tmp_path / "ours.jsonl").write_text("\n".join(map(json.dumps, records)))
    cfg = configure(*overrides, f"data.path={FOLDERS / name}")
    steps, _ = take_steps(cfg, 1)
    assert steps == take_steps(configure(*overrides, f"data.path={other}"), 1)[0] != []
    if len(steps) > 1:
        head, state = take_steps(cfg, 1, most=1)
        assert head + take_steps(cfg, 2, state)[0] == steps
    for task in TASKS:
        cfg.task = compose(task).task
        run_job(cfg, tmp_path / "run")
    shard = min((FOLDERS / name).rglob("shard.*"))
    cfg.task = compose(["task=locate", f"task.file={shard}", "task.record=2"]).task
    assert {piece["record"] for piece in run_job(cfg, tmp_path / "run")["pieces"]} == {2}


def test_splits_exclusions_and_blends_name_the_shards_and_not_their_copies(configure):
    def source(name):
        return f"{{type:indexed,path:{FOLDERS / name},eod_id:{EOD},exclude:[{{file:0/shard.00000.mds.zstd}}]}}"

    def targets(*overrides):
        return {target for step in take_steps(configure(*overrides), 1)[0] for _, target in step}

    kept = {token for document in DOCUMENTS[len(DOCUMENTS) // 2 :] for token in document[1:]}
    assert targets("data=blend", f"+data.sources={{a:{source('merged')}}}") == kept
    halves = targets("data=indexed", f"data.path={FOLDERS}/merged", f"data.eod_id={EOD}", "data.split=[1,1]")
    assert {ROWS[0, 1], ROWS[6, 1]} < halves and not {ROWS[5, 1], ROWS[11, 1]} & halves


def test_a_fraction_of_repeats_takes_the_same_documents_once_a_shard_is_unpacked(tmp_path, configure):
    folder = copy_of("merged", tmp_path / "corpus")
    cfg = configure("data=indexed", f"data.path={folder}", f"data.eod_id={EOD}", "data.repeats='0.5'")
    packed, _ = take_steps(cfg, 1)
    unpack(folder / "0/shard.00000.mds.zstd")
    assert take_steps(cfg, 1)[0] == packed != []


@pytest.mark.parametrize(
    "name, overrides", [("tokens", ["data=indexed", f"data.eod_id={EOD}"]), ("text", ["data=text"])]
)
def test_verify_reports_each_lost_shard_and_reads_the_rest(tmp_path, configure, name, overrides):
    folder = copy_of(name, tmp_path / "corpus")
    (folder / "shard.00000.mds").unlink()
    os.truncate(folder / "shard.00001.mds", 300)
    tokenizer = [f"tokenizer.name={HERE}/v1/tokenizer"] * (name == "text")
    summary = run_job(configure(*overrides, *tokenizer, "task=verify", f"data.path={folder}"), tmp_path / "run")
    assert [(each["kind"], each["count"]) for each in summary["findings"] if each["kind"] != "misread"] == [
        ("unreadable", 2)
    ]
    assert summary["samples"] == (6 if name == "text" else len(DOCUMENTS) // 3)


@pytest.mark.exhaustive
def test_omni_reads_the_images_in_a_shard(configure):
    processor = f"tokenizer.name={HERE}/v1_more/inputs/processor"
    with hp.build_dataloader(configure("data=omni", f"data.path={FOLDERS}/pictures", processor)) as loader:
        assert sum(len(batch.get("image_grid_thw", ())) for batch in loader) == 2
