import inspect
import subprocess
import sys

import pytest
import torch
from hydra import initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError, EmptySplitError
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.distributed_data.data_constructor import PackingDataConstructor
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.distributed_data.planner import Planner
from hyper_parallel.trainer.config.composition import CONF_DIR
from hyper_parallel.trainer.config.data import DatasetConfig
from hyper_parallel.trainer.config.target import Target
from tests.corpus import Measured, rows_of, take_steps, tokens_of

HERE = "tests.trainer.test_build"
CHOICES = sorted(
    f"{'+' * (path.parent.name == 'experiment')}{path.parent.name}={path.stem}" for path in CONF_DIR.glob("*/*.yaml")
)


class Backward(Sampler):
    def indices(self, positions, size, epoch, source=""):
        return size - 1 - positions


class MyPlanner(Planner):
    pass


class MyLoader(PackingDataLoader):
    pass


def counting(count=6, args=None, base=None):
    counting.given = args, base
    return Measured([4] * count)


def words():
    return ["one", "three", "seventeen"]


def spell(record):
    return [{"input_ids": list(record.encode())}]


def lengths_in_row(samples, seq_len):
    return [len(sample["input_ids"]) for sample in samples]


def as_is(rows):
    return rows


def flat_cost(lengths, row_starts, encoder_cost):
    return row_starts[1:] * 0 + 1


def build(*overrides, **options):
    return hp.build_dataloader(hp.compose_config(overrides), **options)


@pytest.mark.sweep(every=2)
@pytest.mark.slow
@pytest.mark.parametrize("choice", CHOICES)
def test_every_shipped_choice_composes_and_builds(choice, cache_dir):
    default = [] if "data=" in choice or "experiment" in choice else ["data=dummy"]
    with build(choice, *default, f"cache_dir={cache_dir}") as loader:
        model_inputs, loss_inputs = loader.get_batch(next(iter(loader)))
    assert model_inputs["input_ids"].shape == loss_inputs["shift_labels"].shape
    assert loss_inputs["loss_mask"].any() and model_inputs["input_ids"].min() >= 0


@pytest.mark.slow
@pytest.mark.parametrize("choice", [choice for choice in CHOICES if choice.startswith(("data=", "task=", "model="))])
def test_the_yaml_repeats_the_defaults_of_the_code(choice):
    cfg = hp.compose_config([choice])
    section = choice.split("=")[0]
    target = (
        DatasetConfig.from_config(cfg.data).target if section == "data" else Target.from_config(cfg[section], section)
    )
    targets = [target] + [
        Target(cfg[key]._target_) for key in ("packing", "dataloader", "storage") if choice == "data=dummy"
    ]
    for each, values in zip(targets, [target.arguments, cfg.packing, cfg.dataloader, cfg.storage], strict=False):
        for name, parameter in inspect.signature(each.callable).parameters.items():
            # The prefetcher is on in the shipped config, and a class that is used alone starts no thread unasked.
            # The config leaves share_prefixes unset, for the built-in loop to choose.
            if (
                name in values
                and parameter.default not in (None, parameter.empty)
                and name not in ("use_background_prefetcher", "share_prefixes")
            ):
                assert values[name] == parameter.default, name


def test_each_part_is_built_from_its_target():
    cfg = hp.compose_config(
        [
            f"data._target_={HERE}.counting",
            "+data.count=3",
            f"packing._target_={HERE}.MyPlanner",
            f"packing.cost_model._target_={HERE}.flat_cost",
            f"dataloader._target_={HERE}.MyLoader",
            f"dataloader.sampler._target_={HERE}.Backward",
            "dataloader.constructor._target_=hyper_parallel.distributed_data.data_constructor.PackingDataConstructor",
        ]
    )
    loader = hp.build_dataloader(cfg, base="trainer")
    assert rows_of(next(iter(loader))) == [(8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3)]
    assert (type(loader), type(loader.schedule.planner)) == (MyLoader, MyPlanner)
    assert type(loader.reader.constructor) is PackingDataConstructor
    assert counting.given == (cfg, "trainer")


def test_plain_functions_serve_as_transform_and_callbacks():
    loader = build(
        "data=dummy",
        f"data._target_={HERE}.words",
        f"+data.data_transform._target_={HERE}.spell",
        f"dataloader.pack_fn._target_={HERE}.lengths_in_row",
        f"dataloader.collate_fn._target_={HERE}.as_is",
        "dataloader.get_batch._target_=builtins.len",
        "sampler=single",
    )
    batch = next(iter(loader))
    assert (batch, loader.get_batch(batch)) == ([[3, 5, 9]], 1)


def test_type_or_target_names_the_builder_and_the_two_must_agree():
    assert len(build("data.type=dummy", "+data.num_samples=9").source) == 9
    with pytest.raises(ConfigError, match="Set only one"):
        hp.compose_config(["data.type=dummy", f"data._target_={HERE}.counting"])


def test_a_valid_loader_is_in_order_and_drops_nothing():
    cfg = hp.compose_config(
        ["data=dummy", "data.split=[99,1]", "packing.seq_len=64", "packing.oversized=drop", "dataloader.drop_last=true"]
    )
    loader = hp.build_dataloader(cfg, split="valid")
    steps = take_steps(loader)
    assert steps == take_steps(loader)
    assert tokens_of(steps) == sorted(token for sample in loader.source for token in sample["input_ids"].tolist())
    with pytest.raises(EmptySplitError):
        hp.build_dataloader(cfg, split="test")


def test_a_blend_opens_its_sources_from_the_command_line():
    sources = [
        f"+data.sources.mine={{_target_:{HERE}.counting,count:50,weight:1}}",
        "+data.sources.dummy={type:dummy,weight:3,min_length:1,max_length:7}",
        "+data.sources.off={type:indexed,path:nowhere,weight:0}",
    ]
    loader = build("data=blend", *sources, "data.split=[99,1]")
    take_steps(loader)
    shares = {name: source["share"] for name, source in loader.stats.to_dict()["sources"].items()}
    assert shares == pytest.approx({"mine": 0.25, "dummy": 0.75, "off": 0}, abs=0.01)
    valid = build("data=blend", *sources, "data.split=[99,1]", split="valid")
    take_steps(valid)
    assert valid.stats.samples_read == 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["packing.seqlen=8"], "packing.seqlen"),
        (["+packing.seqlen=8"], "packing.seqlen.*Did you mean seq_len"),
        (["+data.pth=x"], "data.pth.*Did you mean path"),
        (["+dataloader.num_worker=1"], "Did you mean num_workers"),
        (["+parallel.tpp=1"], "parallel.tpp.*Did you mean tp"),
        (["+tokenizer.nmae=x"], "Did you mean name"),
        (["packing=tihgt"], "tight"),
        (["packing.balance=steps"], "Did you mean step"),
        (["packing.seq_len=4k"], "packing.seq_len"),
        (["parallel.cp=two"], "parallel.cp"),
        (["parallel.cp_layout=zig"], "parallel.cp_layout"),
        (["seed=-1"], "seed"),
        (["dataloader.num_workers=-1"], "dataloader.num_workers"),
        (["dataloader.global_batch_size=0"], "global_batch_size"),
        (["dataloader.drop_last=maybe"], "drop_last"),
        (["dataloader.prefetch_batches=0"], "prefetch_batches"),
        (["dataloader.collate_fn._target_=no.such"], "dataloader.collate_fn._target_"),
        (["plugins=[no_such_module]"], "plugins names no_such_module"),
        (["data.type=nothing"], "Known types"),
        (["data=blend", "+data.sources.a={type:dummy,num_sample:3}"], "data.sources.a.num_sample"),
        (["data.path=a=b"], "quote"),
    ],
)
def test_a_mistake_fails_when_the_config_is_composed(overrides, message):
    with pytest.raises(ConfigError, match=f"(?s){message}"):
        hp.compose_config(overrides)


def test_an_unknown_top_level_key_only_warns(monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "hyper_parallel.data.logger.logger.warning", lambda text, *values: warnings.append(text % values)
    )
    hp.compose_config(["+sed=3"])
    assert "Did you mean seed" in warnings[0]


def test_composing_leaves_someone_elses_hydra_alone(tmp_path):
    (tmp_path / "packing").mkdir()
    (tmp_path / "packing" / "mine.yaml").write_text("strategy: greedy\nseq_len: 77\n")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        theirs = GlobalHydra.instance().hydra
        assert hp.compose_config(["packing=mine"], config_dir=tmp_path).packing.seq_len == 77
        assert GlobalHydra.instance().hydra is theirs


def test_a_resolved_config_builds_the_same_loader():
    cfg = hp.compose_config(["data=dummy"])
    saved = OmegaConf.create(OmegaConf.to_yaml(cfg, resolve=True))
    torch.testing.assert_close(*(next(iter(hp.build_dataloader(each))) for each in (cfg, saved)))


def test_the_attention_ratio_can_come_from_the_models_size(tmp_path):
    from transformers import LlamaConfig

    LlamaConfig(hidden_size=2048, intermediate_size=5461, num_hidden_layers=4, vocab_size=1).save_pretrained(tmp_path)
    loader = build("data=dummy", "model=pretrained", f"model.name={tmp_path}", "packing.attention_ratio=auto")
    assert loader.schedule.planner.cost_model.attention_ratio == pytest.approx(20480, rel=0.01)


@pytest.mark.slow
def test_a_loader_over_indexed_files_imports_no_transformers_and_installs_no_handler(cache_dir):
    script = (
        "import logging, sys, hyper_parallel as hp\n"
        f"next(iter(hp.build_dataloader(hp.compose_config(['cache_dir={cache_dir}']))))\n"
        "print('transformers' in sys.modules, logging.getLogger('hyper_parallel.data').handlers)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False []\n"


def test_a_valid_loader_is_in_order_under_a_users_sampler():
    options = ["data=dummy", "data.split=[99,1]"]
    own = build(*options, f"dataloader.sampler._target_={HERE}.Backward", split="valid")
    assert take_steps(own) == take_steps(build(*options, split="valid"))


def words_for(tokenizer):
    return [tokenizer]


def test_a_builder_gets_its_tokenizer_beside_a_transform_that_it_does_not_take():
    loader = build(
        f"data._target_={HERE}.words_for",
        f"+data.data_transform._target_={HERE}.spell",
        "~data.model_assets.tokenizer",
        "+data.model_assets.tokenizer={_target_:builtins.str,_args_:[ab]}",
    )
    assert rows_of(next(iter(loader))) == [(97, 98)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cache_dir=null"], "cache_dir=None must be"),
        (["plugins=[./mine.py]"], "names of modules"),
        (["data.type=[1]"], "dummy"),
        (["dataloader.sampler=null"], "dataloader.sampler=None must be a section"),
        (["dataloader.constructor=null"], "dataloader.constructor=None must be a section"),
        (["data=blend", "+data.sources.a={type:dummy,model_assets:x}"], "data.sources.a.model_assets"),
        (["data=blend", f"+data.data_transform._target_={HERE}.spell"], "data.sources.NAME.data_transform"),
    ],
)
def test_a_value_of_the_wrong_shape_is_refused_by_name(overrides, message):
    with pytest.raises(ValueError, match=message):
        hp.compose_config(overrides)
