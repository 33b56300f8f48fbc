import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.indexed.hash_split import _hash_documents
from tests.corpus import take_steps, tokens_of
from tests.shards import documents, tokens_in, write_shard, write_shards
from tests.tasks.configs import compose

KINDS = {
    "indexed": ("", ["data=indexed"]),
    "stream": (".jsonl", ["data=stream", "data.kind=identity"]),
    "records": (".jsonl", ["data=text", "data.cache=false"]),
    "cached": (".jsonl", ["data=text"]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_shards(tmp_path_factory.mktemp("shards"))
    write_shard(folder / "copy", documents("a", 1)[::-1])
    return folder


def open_loader(folder, kind, names, split="train"):
    ending, options = KINDS[kind]
    path = ",".join(f"{folder}/{name}{ending}" for name in names)
    options = [*options, f"data.path=[{path}]", "data.split=[6,3,1]", "data.split_by=hash", f"cache_dir={folder}/cache"]
    return hp.build_dataloader(compose([*options, "packing.seq_len=16", "dataloader.global_batch_size=4"]), split)


@pytest.mark.parametrize("kind", KINDS)
def test_a_documents_split_does_not_depend_on_the_other_files_and_a_copy_shares_it(folder, kind):
    def tokens(names, split):
        return tokens_of(take_steps(open_loader(folder, kind, names, split)))

    splits = [tokens(["a0", "a1", "a2", "a3"], split) for split in ("train", "valid", "test")]
    assert sorted(token for split in splits for token in split) == tokens_in("a") and all(splits)
    assert tokens(["copy", "a0"], "valid") == sorted({*splits[1]} & {*tokens_in("a", [0, 1])})


@pytest.mark.parametrize("kind", KINDS)
def test_under_it_a_shard_may_come_and_go_on_resume(folder, kind):
    first, second = open_loader(folder, kind, ["a0", "a1", "a2"]), open_loader(folder, kind, ["a3", "a2", "a0"])
    whole = tokens_of(take_steps(second))
    head = tokens_of(take_steps(first, 3))
    second.load_state_dict(first.state_dict())
    assert tokens_of(take_steps(second)) == sorted({*whole} - {*head})


def test_the_hash_is_pinned_and_the_same_in_any_dtype():
    offsets, hashes = np.array([0, 3, 6, 6]), np.empty((2, 3), np.int64)
    _hash_documents(np.array([1, 2, 3, 3, 2, 1], np.uint16), offsets, hashes[0])
    with np.errstate(over="ignore"):
        _hash_documents.py_func(np.array([1, 2, 3, 3, 2, 1]), offsets, hashes[1])
    assert hashes.tolist() == [[2167959612491210, 7215561091149983, 0]] * 2


@pytest.mark.parametrize("kind", [kind for kind, (ending, _) in KINDS.items() if ending])
@pytest.mark.parametrize("split", ["train", "valid"])
def test_files_for_each_split_are_never_divided_again(folder, kind, split):
    ending, options = KINDS[kind]
    path = f"++data.path={{train:{folder}/a0{ending},valid:{folder}/a1{ending}}}"
    with pytest.raises(ConfigError, match="has nothing to divide"):
        hp.build_dataloader(compose([*options, path, "data.split=[3,1]", "data.split_by=hash"]), split)


def test_an_unknown_kind_of_split_is_refused():
    with pytest.raises(ConfigError, match="split_by=hsah is not one of position, hash"):
        hp.build_dataloader(compose(["data=dummy", "data.split_by=hsah"]))
