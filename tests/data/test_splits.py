"""Held-out documents stay out of training."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.data.held_out import named_for_other_splits
from hyper_parallel.data.splits import FileSplit, Selection
from hyper_parallel.tasks.cli import run_job
from tests.corpus import take_steps, tokens_of
from tests.shards import documents, tokens_in, write_shard, write_shards
from tests.tasks.configs import compose

KINDS = {
    "indexed": ("", ["data=indexed"]),
    "stream": (".jsonl", ["data=stream", "data.kind=identity"]),
    "records": (".jsonl", ["data=text", "data.cache=false"]),
    "cached": (".jsonl", ["data=text"]),
}
SPLITS = ("train", "valid", "test")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"))


def open_loader(folder, *options, split="train"):
    shape = ["packing.seq_len=16", "dataloader.global_batch_size=4", f"cache_dir={folder}/.cache"]
    return hp.build_dataloader(compose([*options, *shape]), split)


def tokens(folder, *options, split="train"):
    return tokens_of(take_steps(open_loader(folder, *options, split=split)))


def of_shards(folder, kind, shards, split="[6,3,3]"):
    ending, options = KINDS[kind]
    return [*options, f"data.path=[{','.join(f'{folder}/a{each}{ending}' for each in shards)}]", f"data.split={split}"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_file_moves_no_document_between_splits(folder, kind):
    splits = [tokens(folder, *of_shards(folder, kind, range(4)), split=name) for name in SPLITS]
    assert sorted(token for split in splits for token in split) == tokens_in("a") and all(splits)
    fewer = tokens(folder, *of_shards(folder, kind, [2, 1]), split="valid")
    assert fewer == sorted({*splits[1]} & {*tokens_in("a", [1, 2])})
    if kind != "stream":
        assert splits[1] == [token for shard in range(4) for each in documents("a", shard)[6:9] for token in each]


@pytest.mark.parametrize("kind", KINDS)
def test_under_a_split_a_file_may_come_and_go_on_resume_but_the_weights_may_not_change(folder, kind):
    first, second = (open_loader(folder, *of_shards(folder, kind, shards)) for shards in ([0, 1, 2], [3, 2, 0]))
    whole, head = tokens_of(take_steps(second)), tokens_of(take_steps(first, 2))
    second.load_state_dict(first.state_dict())
    assert tokens_of(take_steps(second)) == sorted({*whole} - {*head})
    with pytest.raises(StateError, match="other data"):
        open_loader(folder, *of_shards(folder, kind, [0, 1, 2], "[9,3]")).load_state_dict(first.state_dict())


def test_a_prepared_folder_is_split_as_its_files_are_wherever_its_shards_were_cut(folder, tmp_path):
    options = of_shards(folder, "cached", range(4))
    task = ["task=prepare", f"task.output={tmp_path}/out", "task.shard_bytes=1000", "task.workers=1"]
    run_job(compose([*options[:2], *task, f"cache_dir={folder}/.cache"]), tmp_path / "run")
    valid, pairs = tokens(folder, *options, split="valid"), sorted(tmp_path.glob("out/*.idx"))
    assert len(pairs) > 4 and tokens(folder, f"data.path={tmp_path}/out", options[2], split="valid") == valid
    some = f"data.path=[{','.join(map(str, pairs[1:]))}]"
    assert tokens(folder, some, options[2], split="valid") == sorted({*valid} & {*tokens(folder, some)})


def test_a_split_by_position_cuts_all_files_as_one(folder):
    options = [*of_shards(folder, "indexed", range(4), "[3,1]"), "data.split_by=position"]
    assert tokens(folder, *options, split="valid") == tokens_in("a", [3])


def test_files_of_one_document_are_shared_out_by_the_weights_and_the_choice_is_pinned():
    names = [f"books/{number}.txt" for number in range(2000)]
    splits = [FileSplit([8, 1, 1], name).select(names, [1] * 2000) for name in SPLITS]
    assert sorted(number for split in splits for number in split.take(np.arange(len(split)))) == list(range(2000))
    assert list(map(len, splits)) == [1608, 181, 211]


@given(st.lists(st.integers(0, 30), min_size=2, max_size=12))
def test_a_selection_numbers_its_records_as_a_list_would(edges):
    ranges = list(zip(*[iter(sorted(edges))] * 2, strict=False))
    selection, numbers = Selection(ranges), [number for each in ranges for number in range(*each)]
    assert selection.take(np.arange(len(selection))).tolist() == numbers
    assert selection.count_below(np.arange(32)).tolist() == np.searchsorted(numbers, np.arange(32)).tolist()


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("train.jsonl", "test.jsonl eval.jsonl dev.csv valid.json.gz"),
        ("data/train-00000-of-00002.parquet", "data/validation-00000-of-00001.parquet data/test_prefs-0.parquet"),
        ("train/0.bin train/test_cases.bin", "val/0.bin train/test.bin"),
        ("part-0.jsonl latest.jsonl unit_test_cases.jsonl web_dev.jsonl medieval.txt", "wiki_eval-3.jsonl test/a.txt"),
    ],
)
def test_held_out_files_are_told_by_their_names(trained, held_out):
    names = f"/{trained} {held_out}".replace(" ", " /").split()
    found = [name[1:] for name, is_other in zip(names, named_for_other_splits(names, True), strict=True) if is_other]
    assert found == held_out.split()


@pytest.mark.parametrize("kind", ["indexed", "stream", "cached"])
def test_a_folder_gives_training_none_of_its_held_out_files(tmp_path, kind):
    for shard, name in enumerate(["train", "extra", "eval", "test"]):
        write_shard(tmp_path / name, documents("a", shard))
    ending, options = KINDS[kind]
    everything = f"{tmp_path}/*{ending}"
    assert tokens(tmp_path, *options, f"data.path='{everything}'") == tokens_in("a", [0, 1])
    path = f"++data.path={{train:'{everything}',valid:{tmp_path}/extra{ending}}}"
    assert [tokens(tmp_path, *options, path, split=name) for name in SPLITS[:2]] == [
        tokens_in("a", [n]) for n in (0, 1)
    ]
    listed = f"data.path=[{tmp_path}/train{ending},{tmp_path}/test{ending}]"
    assert tokens(tmp_path, *options, listed) == tokens_in("a", [0, 3])


@pytest.mark.parametrize(
    ("first", "second", "refusal"),
    [
        ("path:A0", "path:[A1,A0]", "would be repeated"),
        ("path:A0", "path:{valid:A0},weight:0", "held-out data"),
        ("path:A0,split:[1,1]", "path:A0,split:[1,2],weight:0", "held-out data"),
        ("path:{train:A0,valid:A0}", "path:A1", "held-out data"),
        ("path:A0,split:[1,1]", "path:A0,split:[1,1],weight:0", None),
        ("path:[A0,A1],exclude:[{file:a0.bin}]", "path:A0", None),
    ],
)
def test_sources_may_not_take_the_same_documents(folder, first, second, refusal):
    sources = f"+data.sources={{a:{{type:indexed,{first}}},b:{{type:indexed,{second}}}}}".replace("A", f"{folder}/a")
    if refusal:
        with pytest.raises(ConfigError, match=rf"from {folder}/a0.bin, so .*{refusal}"):
            tokens(folder, "data=blend", sources)
    assert tokens(folder, "data=blend", sources, f"data.allow_overlap={bool(refusal)}")


def test_an_edit_that_keeps_a_files_size_and_time_is_not_served_from_the_cache(tmp_path):
    file = tmp_path / "a.jsonl"
    lines = [f'{{"input_ids": [1, {number}]{" " * 400}}}\n' for number in range(100, 200)]
    file.write_text("".join(lines))
    options, before = ["data=text", f"data.path={file}"], file.stat()
    assert 115 in tokens(tmp_path, *options)
    file.write_text("".join(lines).replace("115", "999"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert {115, 999} & {*tokens(tmp_path, *options)} == {999}


@pytest.mark.parametrize("kind", ["stream", "cached"])
def test_a_folder_with_the_same_records_in_two_formats_is_refused(tmp_path, kind):
    (tmp_path / "corpus").mkdir()
    for ending in ("jsonl", "ndjson"):
        (tmp_path / f"corpus/a.{ending}").write_text('{"input_ids": [1, 2, 3]}\n')
    options = [*KINDS[kind][1], f"data.path={tmp_path}/corpus"]
    with pytest.raises(ConfigError, match="same records in two formats"):
        tokens(tmp_path, *options)
    assert tokens(tmp_path, *options, "data.allow_overlap=true") == [1, 1, 2, 2, 3, 3]
