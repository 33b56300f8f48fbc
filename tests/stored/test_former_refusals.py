"""A run of the last release goes on, with the command that made it, although a new run on its data is refused."""

import json

import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import DataError
from hyper_parallel.trainer.build import build_loop_loader
from tests.stored.cases import HERE
from tests.stored.former_refusals import RUNS, config, targets_in

CASES = json.loads((HERE / "v2_former_refusals.json").read_text())


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.exhaustive] * ("shared" not in x)) for x in RUNS])
def test_the_built_in_loop_gets_the_rest_of_the_epoch_and_its_validation(name, tmp_path):
    case, cfg = CASES[name], config(name, tmp_path)
    with build_loop_loader(cfg, state=case["state"]) as loader:
        loader.load_state_dict(case["state"])
        state = loader.state_dict()
    with build_loop_loader(cfg, state=state) as loader:
        loader.load_state_dict(state)
        assert targets_in(list(loader)) == case["rest"]
    if "valid" in case:
        with build_loop_loader(cfg, "valid", state) as loader:
            assert targets_in(list(loader)) == case["valid"]


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.exhaustive] * ("bad" not in x)) for x in RUNS][:2])
def test_a_program_may_build_both_loaders_before_it_loads_the_state(name, tmp_path):
    case, cfg = CASES[name], config(name, tmp_path)
    with hp.build_dataloader(cfg) as loader, hp.build_dataloader(cfg, "valid") as valid:
        with pytest.raises(DataError, match=r"unused key said|cannot share"):
            next(iter(loader))
        loader.load_state_dict(case["state"])
        assert (targets_in(list(loader)), targets_in(list(valid))) == (case["rest"], case["valid"])
