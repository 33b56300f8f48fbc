"""A run of the last release goes on over rankings and media as it read them."""

import json

import pytest

from tests.stored.cases import HERE
from tests.stored.former_media import RUNS, build, samples_in

QUICK = ("several rejected", "options, frames and boxes")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in QUICK)) for name in RUNS]
)
def test_the_rest_of_the_epoch_comes_once_also_over_a_second_resume(name, tmp_path):
    case = json.loads((HERE / "v2_former_media.json").read_text())[name]
    with build(name, tmp_path) as loader:
        loader.load_state_dict(case["state"])
        samples, state = samples_in(next(iter(loader))), loader.state_dict()
    with build(name, tmp_path) as loader:
        loader.load_state_dict(state)
        samples += [each for batch in loader for each in samples_in(batch)]
    assert sorted(samples) == case["rest"]
