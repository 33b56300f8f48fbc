"""The other tests compose through `hydra_cache`, so it must give what users get."""

from omegaconf import OmegaConf

import hyper_parallel as hp
from tests import hydra_cache

# Neighbours share their choices of files, so a value that leaked from one would show in the next.
OVERRIDES = [
    ["seed=5", "+fields.score=sample", "data.split=[1,1]"],
    [],
    ["data=blend", "+data.sources.a={type:chat}", "packing=greedy"],
    ["packing=greedy", "data=blend"],
    ["+experiment=pretrain_recipe", "task=plan"],
]


def test_a_remembered_config_is_the_one_that_hydra_composes():
    def compose_all():
        return [OmegaConf.to_yaml(hp.compose_config(each), resolve=True) for each in OVERRIDES]

    hydra_cache.uninstall()
    try:
        expected = compose_all()
    finally:
        hydra_cache.install()
    assert compose_all() == compose_all() == expected


def test_a_file_of_ones_own_is_read_again(tmp_path):
    (tmp_path / "experiment").mkdir()
    for seed in (1, 2):
        (tmp_path / "experiment/own.yaml").write_text(f"# @package _global_\nseed: {seed}\n")
        assert hp.compose_config(["+experiment=own"], tmp_path).seed == seed
