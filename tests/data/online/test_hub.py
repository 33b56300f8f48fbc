"""`data.path=org/name`, through the Hub's real client, against a server on loopback."""

import json

import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, DataError, EmptySplitError
from hyper_parallel.data.online.hub import resolve_hub_names
from hyper_parallel.tasks.cli import run_job
from tests.data.storage.test_other_stores import server as server
from tests.tasks.configs import compose

pytestmark = pytest.mark.slow

ROOT = "hf://datasets/team/web"
CARD = """---\r
license: mit\r
configs:\r
- config_name: en\r
  default: true\r
  data_files:\r
  - {split: train, path: "en/a-*"}\r
  - {split: validation, path: [./en/b-0.jsonl]}\r
- config_name: sft\r
  data_dir: sft\r
  data_files:\r
  - {split: train_sft, path: "**/one.jsonl"}\r
  - {split: test_sft, path: two.jsonl}\r
- config_name: nested\r
  data_files: en/a-0.jsonl\r
  field: rows\r
---\r
# Web
"""
FILES = ["en/a-0.jsonl", "en/a-test.jsonl", "en/b-0.jsonl", "sft/deep/one.jsonl", "sft/two.jsonl"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def push(server, names, card=None):
    """The file of number n has the records [n, 1], [n, 2] and [n, 3]."""
    files = {
        name: "".join(json.dumps({"input_ids": [number, row]}) + "\n" for row in (1, 2, 3)).encode()
        for number, name in enumerate(names, 10)
    }
    server.push(files | ({"README.md": card.encode()} if card else {}))


def resolved(server, path, split=None):
    found = resolve_hub_names(path, split, server.storage())
    return json.loads(json.dumps(found).replace(f"{ROOT}/", ""))


def overrides(server, tmp_path):
    options = [f"+storage.options.hf.endpoint='{server.endpoint}'", "+storage.options.hf.token=false"]
    return [*options, f"cache_dir={tmp_path / 'cache'}", "packing.seq_len=16", "dataloader.global_batch_size=1"]


def test_a_card_gives_the_configs_and_their_splits(server):
    push(server, FILES, CARD)
    assert resolved(server, "team/web") == resolved(server, "team/web:en") == {"train": FILES[:2], "valid": FILES[2:3]}
    assert resolved(server, "team/web", split=[9, 1]) == FILES[:2]
    assert resolved(server, ["own.jsonl", "team/web:/validation"]) == ["own.jsonl", FILES[2]]
    named = {"train": "team/web:sft/train_sft", "valid": "team/web", "test": None}
    assert resolved(server, named) == {"train": FILES[3:4], "valid": FILES[2:3], "test": None}
    commit = server.head
    push(server, ["later.jsonl"])
    assert resolved(server, f"team/web@{commit}:sft/test_sft") == [f"{ROOT}@{commit}/sft/two.jsonl"]


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl", "data/test-00000-of-00001.jsonl"],
        ["training/a.jsonl", "en/dev/b.jsonl", "test-1/c.jsonl"],
        ["my_train_1.jsonl", "deep/val.jsonl", "eval.jsonl", "latest.jsonl"],
        ["a.jsonl", "contest/b.jsonl"],
    ],
)
def test_with_no_card_files_have_the_splits_that_datasets_gives_them(server, tmp_path, names):
    from datasets.data_files import DataFilesDict, get_data_patterns

    push(server, names)
    for name in names:
        (tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "copy" / name).touch()
    base = str(tmp_path / "copy")
    theirs = DataFilesDict.from_patterns(get_data_patterns(base), base_path=base)
    assert resolved(server, "team/web") == {
        str(split)[:5]: sorted(file.removeprefix(f"{base}/") for file in files) for split, files in theirs.items()
    }


@pytest.mark.parametrize(
    ("names", "card", "path", "said"),
    [
        (FILES, CARD, "team/web:sft", r"only train_sft, test_sft\. Name one, as in data.path=team/web:sft/train_sft"),
        (FILES, CARD, "team/web:eng", "has no config eng.*en, sft, nested"),
        (FILES, CARD.replace("default: true", "version: 1"), "team/web", "has no default config"),
        (FILES, CARD, "team/web:nested", "the option field"),
        (["test.jsonl"], None, "team/web", "has no split called train, only test"),
        (["web.py", "a.jsonl"], None, "team/web", "is made by a script, and none is run"),
    ],
)
def test_what_cannot_be_known_is_refused_with_the_choices(server, names, card, path, said):
    push(server, names, card)
    with pytest.raises(ConfigError, match=said):
        resolved(server, path)


def test_a_card_cannot_name_files_outside_its_repository(server):
    push(server, ["a.jsonl"], "---\nconfigs:\n- {config_name: x, data_files: ../../a.jsonl}\n---\n")
    assert resolved(server, "team/web") == {"train": ["a.jsonl"]}


def test_a_path_that_could_be_on_this_machine_is_sent_nowhere(server, tmp_path):
    (tmp_path / "team").mkdir()
    server.fault = 500, {}
    for path in ("team/web", "corpus/train.jsonl", "./corpus/web", "corpus/*", "web", "a/b/c"):
        assert resolved(server, path) == path


def test_a_name_that_the_hub_lacks_says_where_it_was_looked_for(server):
    server.fault = 404, {}
    with pytest.raises(DataError, match="team/web is not on this machine, so it was looked for on the Hugging Face"):
        resolved(server, "team/web")


def test_the_hubs_rate_limit_is_waited_out(server, monkeypatch):
    push(server, ["a.jsonl"])
    waits, server.fault, server.headers = [], (429, {}), {"RateLimit": '"api";r=0;t=213'}

    def sleep(seconds):
        waits.append(seconds)
        server.fault = None

    monkeypatch.setattr("hyper_parallel.data.storage.client.sleep", sleep)
    assert resolved(server, "team/web") == {"train": ["a.jsonl"]}
    assert waits == [214]


@pytest.mark.parametrize(
    "data",
    [
        ["data=text", "data.path=team/web"],
        ["data=stream", "data.kind=identity", "data.path=team/web:en"],
        ["data=blend", "+data.sources.web={type:text,path:team/web:en}"],
    ],
)
def test_each_split_of_a_loader_has_the_datasets_own_records(server, tmp_path, data):
    push(server, FILES, CARD)
    cfg = hp.compose_config([*data, *overrides(server, tmp_path)])

    def files_in(split):
        ids = [id for batch in hp.build_dataloader(cfg, split) for id in batch["input_ids"].flatten().tolist()]
        return sorted(id for id in ids if id >= 10)

    assert files_in("train") == [10, 10, 10, 11, 11, 11]
    assert files_in("valid") == [12, 12, 12]
    with pytest.raises(EmptySplitError):
        files_in("test")


def test_verify_reads_every_split_of_it(server, tmp_path):
    push(server, FILES, CARD)
    server.push(server.commits[server.head] | {"en/b-0.jsonl": b'{"input_ids": [1, 2]}\n{broken\n'})
    run = ["task=verify", "model=none", "data=text", "data.path=team/web", *overrides(server, tmp_path)]
    (finding,) = run_job(compose(run), tmp_path / "run")["findings"]
    assert finding["kind"] == "bad_record" and "en/b-0.jsonl" in str(finding)
