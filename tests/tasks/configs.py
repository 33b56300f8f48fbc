"""Configs for tests that need many: Hydra's composition would take most of their time."""

import pickle
from functools import cache

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

import hyper_parallel as hp
from hyper_parallel.trainer.config.composition import keys_of, set_overridden_keys


@cache
def _composed(groups):
    return pickle.dumps(hp.compose_config(groups))


def compose(overrides):
    """Composes each set of group choices once, and sets the other keys on a copy, which is not checked."""
    groups = [each for each in overrides if each.partition("=")[0] in ("task", "data", "model", "packing", "sampler")]
    cfg = pickle.loads(_composed(tuple(sorted(groups))))
    for each in OverridesParser.create().parse_overrides([each for each in overrides if each not in groups]):
        OmegaConf.update(
            cfg, each.key_or_group, each.value(), force_add=each.is_add() or isinstance(each.value(), dict)
        )
    set_overridden_keys(cfg, keys_of(overrides))
    return cfg
