import pytest

import hyper_parallel as hp
from hyper_parallel.data.demo import demo_tokenizer
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.trainer.build import build_data
from tests.runs import command
from tests.word_records import numbered_texts, texts_of, write_records


def test_prepared_chat_is_the_dataset_that_data_chat_gives(tmp_path, cache_dir):
    (tmp_path / "a.jsonl").write_text('{"prompt": "Two and two?", "completion": "Four."}\n{"messages": []}\n')
    data = ["data=chat", f"data.path={tmp_path}/a.jsonl", f"tokenizer.name={demo_tokenizer(cache_dir)}"]
    data.append(f"cache_dir={tmp_path}/cache")
    task = ["task=prepare", f"task.output={tmp_path}/out"]
    with pytest.raises(ConfigError, match="give it when you train"):
        run_job(hp.compose_config([*data, *task, "data.exclude=bad.jsonl"]), tmp_path / "run")
    summary = run_job(hp.compose_config([*data, *task]), tmp_path / "run")
    assert (summary["finished"], summary["records"], summary["dropped"]) == (True, 2, 1)
    assert not (tmp_path / "cache" / "prepared").exists()
    prepared = build_data(hp.compose_config(["data=indexed", f"data.path={tmp_path}/out"]))
    assert prepared.masked and prepared.fingerprint() == build_data(hp.compose_config(data)).fingerprint()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data=text"], r"task\.output"),
        (["task.output=out"], "data=text or data=chat"),
        (["data=text", "task.output=out", "data.path={train:a,valid:b}"], "each to its own"),
    ],
)
def test_settings_that_cannot_be_prepared_are_refused(tmp_path, overrides, message):
    with pytest.raises(ConfigError, match=message):
        run_job(hp.compose_config(["task=prepare", *overrides]), tmp_path)


@pytest.mark.slow
def test_torchrun_ranks_prepare_one_dataset(tmp_path):
    texts = numbered_texts(200)
    write_records(tmp_path / "a.jsonl.gz", texts)
    arguments = ["task=prepare", "data=text", "data.path=a.jsonl.gz", "task.output=out", "task.shard_bytes=2000"]
    arguments += ["+data.data_transform._target_=tests.word_records.Words", "cache_dir=cache"]
    with command(tmp_path, *arguments, torchrun=["--nproc-per-node=2"]) as process:
        printed = process.communicate(timeout=240)[0]
        assert process.returncode == 0, printed
    assert "Prepared 200 records" in printed
    assert texts_of(IndexedDataset(tmp_path / "out")) == texts


def test_a_users_reading_json_is_not_replaced(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/reading.json").write_text('{"books": []}')
    with pytest.raises(ConfigError, match=r"a reading\.json that task=prepare did not write"):
        run_job(hp.compose_config(["task=prepare", "data=chat", f"task.output={tmp_path}/out"]), tmp_path / "run")
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ['{"books": []}']
