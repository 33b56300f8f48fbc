"""A run of the last release goes on over records that today's reads differently or refuses, as it read them."""

import json

import pytest

from tests.data.text.tokenizers_offline import byte_tokenizer
from tests.stored.cases import HERE
from tests.stored.former_reading import RUNS, build, samples_in


@pytest.mark.parametrize("name", RUNS)
def test_the_rest_of_the_epoch_comes_once_also_over_a_second_resume(name, tmp_path):
    case, tokenizer = json.loads((HERE / "v2_former_reading.json").read_text())[name], byte_tokenizer()
    with build(name, tmp_path, tokenizer) as loader:
        loader.load_state_dict(case["state"])
        samples, state = samples_in(next(iter(loader))), loader.state_dict()
    with build(name, tmp_path, tokenizer) as loader:
        loader.load_state_dict(state)
        samples += [each for batch in loader for each in samples_in(batch)]
    assert sorted(samples) == case["rest"]
