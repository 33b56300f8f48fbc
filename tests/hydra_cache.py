"""Hydra reads and merges the same files for every config, which would take a large part of the tests' time.

Only the steps before the overrides are applied are remembered, so each config is still finished and checked by the
product. A search path with a folder of the test's own, whose files may change, is left alone.
"""

import pickle
from functools import cache

import pytest
from hydra._internal import config_loader_impl
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import Overrides, create_defaults_list
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import _utils, base, grammar_parser

from hyper_parallel.trainer.config import CONF_DIR

_load_config = ConfigRepository.load_config
_merge_defaults = ConfigLoaderImpl._compose_config_from_defaults_list
_parse_rule = OverridesParser.parse_rule
_patch = pytest.MonkeyPatch()
_results = {}


def install():
    """Make Hydra and OmegaConf remember their work, in this process and its forks."""
    parse = cache(grammar_parser.parse)
    _patch.setattr(base, "parse", parse)
    _patch.setattr(_utils, "parse", parse)
    _patch.setattr(OverridesParser, "parse_rule", _parse_once)
    _patch.setattr(ConfigRepository, "load_config", _load_once)
    _patch.setattr(config_loader_impl, "create_defaults_list", _list_defaults_once)
    _patch.setattr(ConfigLoaderImpl, "_compose_config_from_defaults_list", _merge_once)


def uninstall():
    _patch.undo()


def _once(key, compute):
    if key not in _results:
        _results[key] = pickle.dumps(compute())
    # Callers change what they get, and unpickling is several times as fast as a deep copy.
    return pickle.loads(_results[key])


def _once_if_shipped(repo, key, compute):
    sources = tuple(source.full_path() for source in repo.get_sources())
    if any(source.startswith("file://") and source != f"file://{CONF_DIR}" for source in sources):
        return compute()
    return _once((sources, *key), compute)


def _parse_once(parser, text, rule_name):
    return _once(("parse", text, rule_name), lambda: _parse_rule(parser, text, rule_name))


def _load_once(repo, config_path):
    return _once_if_shipped(repo, ("load", config_path), lambda: _load_config(repo, config_path))


def _list_defaults_once(repo, config_name, overrides_list, **options):
    values = Overrides(repo, overrides_list).config_overrides
    choices = [each for each in overrides_list if not any(each is value for value in values)]
    key = ("list", config_name, *(each.input_line for each in choices), *options.items())
    defaults = _once_if_shipped(repo, key, lambda: create_defaults_list(repo, config_name, choices, **options))
    defaults.config_overrides = defaults.overrides.config_overrides = values
    return defaults


def _merge_once(loader, defaults, repo):
    key = ("merge", *((each.config_path, each.package) for each in defaults))
    return _once_if_shipped(repo, key, lambda: _merge_defaults(loader, defaults, repo))
