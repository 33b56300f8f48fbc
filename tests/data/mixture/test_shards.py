"""Data that changes on resume, and documents that are left out."""

import json
import shutil

import pytest

import hyper_parallel as hp
from hyper_parallel.data.blend import BlendDataset
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.mixture.exclusion import read_limits
from hyper_parallel.data.online.transformed import TransformedDataset
from hyper_parallel.data.splits import ByPosition
from tests.corpus import make_loader, run_job, take_steps, tokens_of
from tests.shards import KINDS, SHARD_SPAN, documents, open_source, tokens_in, write_shard, write_shards


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"))


def source(folder, kind, shards=range(4), name="a", **limits):
    def make():
        dataset = open_source(folder, kind, name, shards)
        dataset.source_limits = read_limits("data", **limits)
        return dataset

    return make


def file_of(kind, name):
    return f"{name}.bin" if kind == "indexed" else f"{name}.jsonl"


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_of_shards_is_logged_with_its_counts(folder, kind, logged):
    head, state = run_job(source(folder, kind, [0, 1, 2]), most=2)
    tail = tokens_of(run_job(source(folder, kind, [3, 0, 2]), state=state)[0])
    assert tail == sorted({*tokens_in("a", [0, 2, 3])} - {*tokens_of(head)})
    counts = r"blocks" if kind == "stream" else "12 records"
    assert logged[-1].startswith("From step 3 on: data has 1 shard removed") and logged[-1].count(counts) == 2


def test_an_appended_shard_is_mixed_in_at_once(folder):
    _, state = run_job(source(folder, "indexed", [0, 1]), most=1)
    steps, _ = run_job(source(folder, "indexed"), state=state, most=2)
    assert {token // SHARD_SPAN for token in tokens_of(steps)} == {0, 1, 2, 3}


@pytest.mark.parametrize("kind", KINDS)
def test_a_shard_that_comes_back_waits_for_the_next_pass(folder, kind):
    head, state = run_job(source(folder, kind), most=2)
    middle, state = run_job(source(folder, kind, [0, 1, 2]), state=state, most=1)
    tail, state = run_job(source(folder, kind), state=state)
    tokens = tokens_of(head + middle + tail)
    assert len(tokens) == len(set(tokens))
    assert tokens_of(run_job(source(folder, kind), state=state)[0]) == tokens_in("a")


@pytest.mark.parametrize("kind", KINDS)
def test_shards_are_known_by_content(folder, kind, tmp_path):
    for path in folder.glob("a[0-3].*"):
        shutil.copy(path, tmp_path / path.name.replace("a", "c", 1))
    head, state = run_job(source(folder, kind), most=3)
    assert head + run_job(source(tmp_path, kind, name="c"), state=state)[0] == run_job(source(folder, kind))[0]


def test_the_same_documents_in_one_pair_go_on_with_the_same_rows(folder, tmp_path):
    write_shard(tmp_path / "a0", [document for shard in range(4) for document in documents("a", shard)])
    head, state = run_job(source(folder, "indexed"), most=3)
    assert head + run_job(source(tmp_path, "indexed", [0]), state=state)[0] == run_job(source(folder, "indexed"))[0]


@pytest.mark.parametrize("kind", KINDS)
def test_an_edited_shard_and_data_that_shares_nothing_are_refused(folder, kind, tmp_path):
    _, state = run_job(source(folder, kind), most=1)
    for shard in range(4):
        write_shard(tmp_path / f"a{shard}", documents("a", shard)[: -1 if shard == 2 else None])
    with pytest.raises(StateError, match=r"a2(.jsonl)? of data was edited"):
        run_job(source(tmp_path, kind), state=state)
    with pytest.raises(StateError, match="saved with other data"):
        run_job(source(folder, kind, name="b"), state=state)
    with pytest.raises(StateError, match="none of its sources"):
        run_job(lambda: BlendDataset({"b": open_source(folder, kind, "b")}), state=state)


def test_under_a_split_by_position_no_shard_may_go(folder):
    def make(count):
        return lambda: IndexedDataset([str(folder / f"a{shard}") for shard in range(count)], split=ByPosition([9, 1]))

    with pytest.raises(StateError, match=r"other data.*split_by=position"):
        run_job(make(3), state=run_job(make(4), most=1)[1])


class Copy:
    def __call__(self, record):
        return {"input_ids": record["input_ids"]}

    def fingerprint(self):
        return "copy"


@pytest.mark.parametrize(
    "options",
    [["data=indexed"], ["data=text"], ["data=text", "data.cache=false"], ["data=stream"]],
    ids=["indexed", "cached", "uncached", "stream"],
)
def test_a_source_with_a_transform_takes_an_added_shard(folder, tmp_path, options):
    def run(shards, state=None, most=None):
        kind = "indexed" if options == ["data=indexed"] else "records"
        files = ",".join(str(folder / file_of(kind, f"a{shard}")) for shard in shards)
        own = [f"data.path=[{files}]", f"+data.data_transform._target_={__name__}.Copy", f"cache_dir={tmp_path}"]
        sizes = ["packing.seq_len=128", "dataloader.global_batch_size=1", "dataloader.micro_batch_size=1"]
        with hp.build_dataloader(hp.compose_config([*options, *own, *sizes])) as loader:
            if state:
                loader.load_state_dict(state)
            return take_steps(loader, most), loader.state_dict()

    head, state = run([1, 2], most=1)
    assert tokens_of(head + run([0, 1, 2, 3], state)[0]) == tokens_in("a")


def test_a_shard_cannot_move_the_records_that_exclude_numbers(folder, tmp_path):
    def make(shards):
        dataset = TransformedDataset(open_source(folder, "indexed", "a", shards), Copy())
        dataset.source_limits = read_limits("data", exclude=str(tmp_path / "list.jsonl"))
        return dataset

    (tmp_path / "list.jsonl").write_text('{"file": null, "record": 3}\n')
    _, state = run_job(lambda: TransformedDataset(open_source(folder, "indexed", "a", [1]), Copy()), most=1)
    assert not {*documents("a", 1)[2]} & {*tokens_of(run_job(lambda: make([1]), state=state)[0])}
    with pytest.raises(StateError, match="where exclude numbers the records"):
        run_job(lambda: make([0, 1]), state=state)


@pytest.mark.parametrize(("kind", "shards"), [*((kind, [0, 1, 2]) for kind in KINDS), ("indexed", [0])])
def test_a_state_that_knew_a_source_only_as_a_whole_goes_on(folder, monkeypatch, kind, shards):
    make = source(folder, kind, shards)
    with monkeypatch.context() as patch:
        patch.setattr(type(make()), "shards", lambda _: None)
        expected, (head, state) = run_job(make)[0], run_job(make, most=1)
    middle, state = run_job(make, state=state, most=1)
    assert head + middle + run_job(make, state=state)[0] == expected
    if len(shards) == 1:
        assert tokens_of(head + middle + run_job(source(folder, kind), state=state)[0]) == tokens_in("a")
    else:
        with pytest.raises(StateError, match="give new shards a source of their own"):
            run_job(source(folder, kind), state=state)


@pytest.mark.parametrize("kind", KINDS)
def test_a_lone_dataset_becomes_one_source_of_a_blend(folder, kind, logged):
    head, state = run_job(source(folder, kind), most=3)
    sources = {"old": open_source(folder, kind, "a"), "new": open_source(folder, "indexed", "b")}
    loader = make_loader(BlendDataset(sources, stopping_strategy="all_exhausted_without_replacement"))
    loader.load_state_dict(state)
    assert tokens_of(head + take_steps(loader)) == tokens_in("a") + tokens_in("b")
    assert loader.tokens_seen == {"old": len(tokens_in("a")), "new": len(tokens_in("b"))}
    assert "data.sources.old goes on from the place of data" in logged[-1]


@pytest.mark.parametrize("kind", KINDS)
def test_excluded_documents_and_files_do_not_come_from_that_step_on(folder, kind, tmp_path, logged):
    entries = [
        {"file": str(folder / file_of(kind, "a1")), "record": 5, "source": "data", "start": 0},
        {"file": file_of(kind, "a2")},
    ]
    (tmp_path / "bad.jsonl").write_text("\n".join(map(json.dumps, entries)) + "\n\n")
    head, state = run_job(source(folder, kind), most=2)
    tail = tokens_of(run_job(source(folder, kind, exclude=tmp_path / "bad.jsonl"), state=state)[0])
    assert tail == sorted({*tokens_in("a", [0, 1, 3])} - {*documents("a", 1)[4], *tokens_of(head)})
    assert "2 entries" in logged[-1]


@pytest.mark.parametrize(
    "line", ["{", "[1]", '{"record": 0}', '{"file": "a", "recrod": 3}', '{"file": "a", "record": "3"}']
)
def test_a_wrong_line_of_an_exclude_list_is_named(tmp_path, line):
    (tmp_path / "bad.jsonl").write_text('\ufeff{"file": "a"}\r\n' + line)
    with pytest.raises(ConfigError, match=r"Line 2 of data.exclude=.*bad.jsonl must be like"):
        read_limits("data", exclude=tmp_path / "bad.jsonl")
