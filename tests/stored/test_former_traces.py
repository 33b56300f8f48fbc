"""A run of the last release goes on over traces as it read them."""

import json

import pytest

from tests.data.text.tokenizers_offline import byte_tokenizer
from tests.stored.cases import HERE
from tests.stored.former_reading import samples_in
from tests.stored.former_traces import RUNS, build


@pytest.mark.parametrize("name", [x if x == "chat" else pytest.param(x, marks=pytest.mark.exhaustive) for x in RUNS])
def test_the_rest_of_the_epoch_comes_once(name, tmp_path):
    case = json.loads((HERE / "v2_former_traces.json").read_text())[name]
    # A cache is built before the state is seen, and one kind of these records is bad today.
    more = ["data.on_error=skip"] * (name in ("chat", "each_turn"))
    with build(name, tmp_path, byte_tokenizer(), *more) as loader:
        loader.load_state_dict(case["state"])
        assert sorted(each for batch in loader for each in samples_in(batch)) == case["rest"]
