"""A run of the last release goes on over traces as it read them."""

import json

import pytest

from hyper_parallel.data.errors import DataError
from tests.data.text.tokenizers_offline import byte_tokenizer
from tests.stored.cases import HERE
from tests.stored.former_reading import samples_in
from tests.stored.former_traces import RUNS, build


@pytest.mark.parametrize("name", [x if x == "chat" else pytest.param(x, marks=pytest.mark.exhaustive) for x in RUNS])
def test_the_rest_of_the_epoch_comes_once(name, tmp_path):
    case = json.loads((HERE / "v2_former_traces.json").read_text())[name]
    with build(name, tmp_path, byte_tokenizer()) as loader:
        loader.load_state_dict(case["state"])
        assert sorted(each for batch in loader for each in samples_in(batch)) == case["rest"]


def test_a_new_run_is_refused_for_the_record_that_only_the_last_release_took(tmp_path):
    with build("chat", tmp_path, byte_tokenizer()) as loader, pytest.raises(DataError, match=r"line 7 of .*arguments"):
        next(iter(loader))
