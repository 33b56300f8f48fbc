"""The config's `_target_`s to a loader."""

import inspect
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, open_dict, read_write

from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import CP_LAYOUTS, GetBatch
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.batching.token_constructor import build_constructor
from hyper_parallel.data.attributes import with_attributes
from hyper_parallel.data.blend import limit_keys
from hyper_parallel.data.blend.fim_options import with_fim
from hyper_parallel.data.constants import ONLINE_SPLIT_NAMES
from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.errors import ConfigError, UserError, check_bool, check_choice, check_integer, suggest
from hyper_parallel.data.fields import check_extras
from hyper_parallel.data.held_out import entries_of
from hyper_parallel.data.logger import logger, warn_once
from hyper_parallel.data.mixture.exclusion import read_limits
from hyper_parallel.data.mixture.weights import source_option
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.data.storage.paths import check_no_credentials
from hyper_parallel.distributed_data.data_constructor import as_constructor, default_collate_fn, default_pack_fn
from hyper_parallel.distributed_data.dataset_reader import WorkerOptions
from hyper_parallel.distributed_data.iteration import check_options
from hyper_parallel.distributed_data.loader import PackingDataLoader
from hyper_parallel.distributed_data.phases import open_sources, read_phases
from hyper_parallel.distributed_data.planner import NO_LIMIT, Planner
from hyper_parallel.distributed_data.schedule import check_batch_size, check_phases
from hyper_parallel.distributed_data.simulator import Simulator
from hyper_parallel.distributed_data.state import read_values
from hyper_parallel.distributed_data.topology import Topology, find_topology
from hyper_parallel.migrations.configs import migrate_dataloader, migrate_packing, settings_of
from hyper_parallel.migrations.defaults import EARLIER_SPLIT, earlier_path
from hyper_parallel.trainer.build_dataset import (
    assign_datasets,
    build_section,
    split_by_hash,
    split_by_position,
    with_dataset,
)
from hyper_parallel.trainer.config import CONF_DIR
from hyper_parallel.trainer.config.composition import (
    check_no_group_is_added,
    explain,
    keys_of,
    register,
    set_overridden_keys,
)
from hyper_parallel.trainer.config.data import DataLoaderConfig, DatasetConfig, configured_tokenizer
from hyper_parallel.trainer.config.schema import SECTIONS, ParallelConfig, TokenizerConfig, import_plugins, read_section
from hyper_parallel.trainer.config.target import Target, plain, plain_section
from hyper_parallel.trainer.data_section import (
    RECIPE_KEYS,
    blend_sources,
    source_section,
    take_attribute_options,
    take_recipe_options,
)
from hyper_parallel.trainer.fine_tuning import choose_row_length
from hyper_parallel.trainer.overlap import check_overlap
from hyper_parallel.trainer.tokenizer_check import check_tokenizers

# It imports transformers, so it is loaded only when it is needed.
_FORMER_READING = "hyper_parallel.migrations.former_reading"
_SAMPLER_FIELDS = ("sampler_type", "data_rearrange_map", "data_sharding")
_LOADER_DEFAULTS = {name: each.default for name, each in inspect.signature(PackingDataLoader).parameters.items()}
_LOADER_DEFAULTS["dp_size"] = 1


class LoaderParts:
    """The sections that a loader is built from, checked. Making this reads no data."""

    def __init__(
        self, cfg: Any, split: str = "train", base: Any = None, dataset: Any = None, tokenizer: Any = None
    ) -> None:
        check_choice("split", split, ONLINE_SPLIT_NAMES)
        import_plugins(cfg)
        self.cfg, self.split, self.base = cfg, split, base
        self._given_tokenizer = tokenizer
        # Whether the loader that is being built may yet be given the state of an earlier release.
        self._may_resume = False
        if not isinstance(cfg.cache_dir, str | Path):
            raise ConfigError(f"cache_dir={cfg.cache_dir} must be the path of a folder.")
        self.cache_dir = str(Path(cfg.cache_dir).expanduser())
        self.parallel = read_section(ParallelConfig, cfg.parallel, "parallel")
        if self.parallel.cp_layout is not None:
            check_choice("parallel.cp_layout", self.parallel.cp_layout, CP_LAYOUTS)
        self.storage = Target.from_config(cfg.storage, "storage").build(cache_dir=self.cache_dir)

        data, self._given_datasets = assign_datasets(plain_section(cfg.data, "data"), dataset)
        check_bool(f"data.{EARLIER_SPLIT}", data.pop(EARLIER_SPLIT, None) or False)
        self._allows_overlap = data.pop("allow_overlap", None) or False
        check_bool("data.allow_overlap", self._allows_overlap)
        self._checks_tokenizers = read_section(TokenizerConfig, cfg.tokenizer, "tokenizer").check
        self.limits = take_recipe_options(data, "data")
        self._split_by: dict[str | None, str | None] = {None: self.limits.pop("split_by", None)}
        self._attributes: dict[str | None, dict[str, Any]] = {None: take_attribute_options(self.limits)}
        self._fim: dict[str | None, Any] = {None: self.limits.pop("fim", None)}
        self.sources: dict[str, DatasetConfig] = {}
        for name, node in blend_sources(data).items():
            values = plain_section(node, source_option(name))
            limits = take_recipe_options(values, source_option(name))
            self._split_by[name] = limits.pop("split_by", self._split_by[None])
            self._fim[name] = limits.pop("fim", None)
            self._attributes[name] = take_attribute_options(limits)
            self.sources[name] = source_section(name, values, data)
            data["sources"][name] = {key: value for key, value in values.items() if key not in RECIPE_KEYS} | limits
        self.data = DatasetConfig.from_config({**data, "_recursive_": False} if self.sources else data)

        loader = migrate_dataloader(plain_section(cfg.dataloader, "dataloader"))
        self.slots = {
            name: Target.from_config(node, f"dataloader.{name}", shipped=tuple)
            for name in ("sampler", "constructor", "pack_fn", "metadata_fn")
            if (node := loader.pop(name, None)) is not None or name in ("sampler", "constructor")
        }
        self.loader = DataLoaderConfig.from_config(loader)
        for check in (WorkerOptions, check_options, check_batch_size):
            names = inspect.signature(check).parameters
            check(**{name: loader.get(name, default) for name, default in _LOADER_DEFAULTS.items() if name in names})

        self.fields = check_extras(plain(cfg.get("fields"), "fields"))
        self.phases = plain(cfg.get("phases"), "phases") or []
        check_phases(self.phases, loader.get("micro_batch_size", 1), 1)

        packing = migrate_packing(plain_section(cfg.packing, "packing"))
        default_seq_len, self._has_seq_len = packing.pop("default_seq_len"), packing.get("seq_len") is not None
        if not self._has_seq_len:
            check_integer("packing.default_seq_len", default_seq_len)
            packing["seq_len"] = default_seq_len
        self._may_share = packing.get("share_prefixes", False) is None
        packing |= {"share_prefixes": False} if self._may_share else {}
        costs = packing.pop("cost_model", None)
        self.cost_model = None if costs is None else Target.from_config(costs, "packing.cost_model")
        self.packing = Target.from_config(packing, "packing", shipped=lambda: [Planner])
        self.seq_len = packing["seq_len"]
        if packing.get("attention_ratio") != "auto":
            self._build_planner()  # building it checks its values

    @cached_property
    def planner(self) -> Any:
        """With no `packing.seq_len`, a sample may be as long as the context of the config's model."""
        planner = self._build_planner()
        if self._has_seq_len:
            return planner
        from hyper_parallel.trainer.models import model_context

        return planner.with_max_length(model_context(self.cfg) or NO_LIMIT)

    def loop_planner(self, dataset: Dataset, state: Mapping[str, Any] | None = None) -> Any:
        """The planner with the built-in loop's defaults for this data. A run that is resumed keeps its `state`'s."""
        planner, chosen = self.planner, dict[str, Any]()
        saved = None if state is None else settings_of(read_values(state))
        are_text_pairs = dataset.has_pairs and dataset.media_layout is None
        if are_text_pairs and self.shares_pairs and (saved is None or "packing.share_prefixes" in saved):
            chosen["share_prefixes"] = True
        if not self._has_seq_len:
            batch_size = self.cfg.dataloader.global_batch_size
            chosen["seq_len"] = choose_row_length(dataset, planner, batch_size, bool(self.phases), state)
        planner = self._build_planner(**chosen).with_max_length(planner.max_length)
        # The training loader takes up the state's policy when it loads it.
        return planner.resumed(saved) if saved and self.split != "train" and not planner.oversized else planner

    @property
    def shares_pairs(self) -> bool:
        """Whether `packing.share_prefixes` is unset, and no other setting rules it out."""
        parts = self.slots["constructor"], self.slots.get("pack_fn"), self.loader.collate_fn, self.loader.get_batch
        shipped = [build_constructor, FieldPacker, RowCollator, GetBatch]
        if not self._may_share or [each and each.callable for each in (*parts, self.packing)] != [*shipped, Planner]:
            return False
        has_own_fields = any(each and each.arguments.get("field_dims") for each in parts)
        is_flat = self.cfg.dataloader.get_batch.get("flatten")
        return not (has_own_fields or is_flat or self.planner.strategy == "concat" or self.planner.pad_multiple > 1)

    def cp_layout(self, for_loop: bool) -> str:
        """A `get_batch` of the user's own slices for itself, and may not know `per_sample`."""
        is_shipped = self.loader.get_batch is not None and self.loader.get_batch.callable is GetBatch
        return self.parallel.cp_layout or ("per_sample" if for_loop and is_shipped else "contiguous")

    @cached_property
    def attention_ratio(self) -> Any:
        if self.cfg.packing.attention_ratio != "auto":
            return self.cfg.packing.attention_ratio
        from hyper_parallel.trainer.models import model_attention_ratio

        return model_attention_ratio(self.cfg)

    def _build_planner(self, **chosen: Any) -> Any:
        ratio = self.attention_ratio
        cost_model = self.cost_model and self.cost_model.build_callback(attention_ratio=ratio)
        return self.packing.build(
            cost_model=cost_model, attention_ratio=ratio, keep_all=self.split != "train", **chosen
        )

    def sampler(self) -> Any:
        if self.split != "train":  # a user's own sampler may repeat samples or leave some out
            return Sampler("single", self.cfg.seed)
        order = {name: getattr(self.loader, name) for name in _SAMPLER_FIELDS}
        return self.slots["sampler"].build(seed=self.cfg.seed, storage=self.storage, **order)

    def dataset(self, earlier_defaults: bool = False) -> Dataset:
        """With `earlier_defaults`, it has the documents that earlier releases gave under the same config."""
        build = partial(self._build, earlier_defaults)
        runtime = {
            "args": self.cfg,
            "base": self.base,
            "split_name": self.split,
            "storage": self.storage,
            "cache_dir": self.cache_dir,
            "seed": self.cfg.seed,
            "seq_len": self.seq_len,
        }
        runtime |= {"fields": self.fields} if self.fields else {}
        if self._given_tokenizer is not None:
            runtime["tokenizer"] = self._given_tokenizer
        if self.sources:
            openers = {name: partial(build, name, source, runtime) for name, source in self.sources.items()}
            dataset = build_section(
                self.data, {**runtime, "openers": openers, "check_tokenizers": self._checks_tokenizers}
            )
        else:
            dataset = build(None, self.data, {**runtime, "openers": {}})
        limits = {key: value for key, value in self.limits.items() if key in limit_keys(self.split)}
        for key in (*limits, *self._attributes[None], *["fim"] * bool(self._fim[None])) if dataset.source_names else ():
            raise ConfigError(
                f"In a blend, max_passes, exclude and the like belong to a source: data.sources.NAME.{key}."
            )
        if limits:
            dataset.source_limits = read_limits("data", **limits, storage=self.storage)
        return dataset

    def _build(
        self, earlier_defaults: bool, name: str | None, config: DatasetConfig, runtime: dict[str, Any]
    ) -> Dataset:
        if name in self._given_datasets:
            keeps_order = self.loader.sampler_type == "single"
            config, runtime = with_dataset(config, self._given_datasets[name], runtime, keeps_order)
        if earlier_defaults and (path := config.target.arguments.get("path")) is not None:
            config = replace(config, target=config.target.with_arguments(path=earlier_path(path)))
        if self._split_by[name] == "hash":
            dataset = split_by_hash(config, runtime)
        else:
            by_position = earlier_defaults or self._split_by[name]
            build = partial(build_section, split_by_position(config) if by_position else config, runtime)
            may_resume = self._may_resume and not (self._attributes[name] or self._fim[name])
            dataset = self._build_resumable(build, earlier_defaults) if may_resume else build()
        option = source_option(name)
        dataset = with_attributes(dataset, option, self.storage, **self._attributes[name])
        fim = self._fim[name] if self.split == "train" and not dataset.source_names else None
        return with_fim(dataset, option, fim, lambda: self._given_tokenizer or configured_tokenizer(config, self.cfg))

    def _build_resumable(self, build: Callable[[], Dataset], earlier_defaults: bool) -> Dataset:
        """The dataset. If only an earlier release could train on it, its refusal waits for that release's state."""
        try:
            dataset = build()
            if dataset.media_layout is not None and self.cfg.packing.get("share_prefixes"):
                import_module(_FORMER_READING).refuse_shared_media(dataset)
            return dataset
        except UserError as error:
            if error.corpus is None:
                raise
            is_former_run = earlier_defaults and self.split != "train"  # a held-out split is given no state
            return import_module(_FORMER_READING).defer_refusal(error, is_former_run)

    def _reopen(self, earlier_defaults: bool) -> Dataset:
        self._note_defaults(earlier_defaults)
        return self.dataset(earlier_defaults)

    def _note_defaults(self, earlier: bool) -> None:
        """A training loader notes in the config which defaults it has, so that the config's other splits fit it."""
        if self.split == "train" and isinstance(self.cfg, DictConfig) and self._is_noted_earlier() != earlier:
            with read_write(self.cfg), open_dict(self.cfg):
                self.cfg.data[EARLIER_SPLIT] = earlier or None

    def _is_noted_earlier(self) -> bool:
        return bool(self.cfg.data.get(EARLIER_SPLIT))

    def _follow_training(self, loader: Any) -> None:
        """Give a held-out split the defaults that the training loader has taken up since it was built."""
        if self._is_noted_earlier() and not loader.schedule.order.keeps_earlier_defaults:
            Simulator(loader).use_defaults(earlier=True)
            loader.rewind(loader.schedule.order.start())

    def _may_have_had_other_documents(self) -> bool:
        """Whether the defaults of earlier releases matter: some source is split, or is more than a list of files.

        A .npy of tokens may have a label mask beside it.
        """
        options = [config.target.arguments for config in self.sources.values() or [self.data]]
        entries = [entry for own in options for entry in entries_of(own.get("path"))]
        has_folders = not all(os.path.isfile(entry) and not entry.lower().endswith(".npy") for entry in entries)
        return has_folders or any(own.get("split") is not None or isinstance(own.get("path"), dict) for own in options)

    def _checks(self, dataset: Any) -> Sequence[Callable[[], None]]:
        """The checks of the recipe that gave this training dataset, for `RunOrder.checks`."""
        configs: dict[Any, DatasetConfig] = self.sources or {None: self.data}
        opened = dataset.opened if dataset.source_names else {None: dataset}

        def overlap() -> None:
            if not self._allows_overlap and opened.keys() <= configs.keys():
                join_by = {name: options.get("join_by") for name, options in self._attributes.items()}
                check_overlap(configs, self._split_by, join_by, opened, self.storage)

        def tokenizers() -> None:
            assets = self.data.to_dict()["model_assets"].get("tokenizer") or {}
            users = [own for name, own in configs.items() if name in opened and own.target.accepts("tokenizer")]
            is_used = any(own.to_dict()["model_assets"].get("tokenizer") == assets for own in users)
            is_used &= assets.get("name") == self.cfg.tokenizer.name
            if self._checks_tokenizers:
                check_tokenizers(self.cfg, opened, self._given_tokenizer, is_used)

        return overlap, tokenizers

    def dataloader(
        self, topology: Topology, for_loop: bool = False, state: Mapping[str, Any] | None = None
    ) -> PackingDataLoader:
        """`for_loop` is for the built-in loop and the tasks that foresee or replay it: see `loop_planner`."""
        check_batch_size(self.cfg.dataloader.global_batch_size, self.cfg.dataloader.micro_batch_size, topology.dp_size)
        planner, sampler = self.planner, self.sampler()
        self._note_defaults(earlier=False)
        self._may_resume = state is not None or not for_loop
        dataset = self.dataset(is_earlier := self.split != "train" and self._is_noted_earlier())
        if self.split == "train":
            open_sources(dataset, read_phases(self.phases))
        planner = self.loop_planner(dataset, state) if for_loop else planner
        pad_ids = [slot.arguments.get("pad_id") for slot in (self.slots.get("pack_fn"), self.loader.collate_fn) if slot]
        shared = {
            "args": self.cfg,
            "dataset": dataset,
            "pad_id": next((pad_id for pad_id in pad_ids if pad_id is not None), dataset.pad_id),
            "media_token_ids": dataset.media_token_ids,
            "cp_rank": topology.cp_rank,
            "cp_size": topology.cp_size,
            "cp_layout": self.cp_layout(for_loop),
        }
        pack_fn = _callback(self.slots.get("pack_fn"), shared) or default_pack_fn
        collate_fn = _callback(self.loader.collate_fn, shared) or default_collate_fn
        shape = {"seq_len": planner.seq_len, "pad": planner.pad, "share_prefixes": planner.share_prefixes}
        shape |= {"fields": self.fields} if self.fields else {}
        constructor = self.slots["constructor"].build(pack_fn=pack_fn, collate_fn=collate_fn, **shape, **shared)
        if self.fields and not as_constructor(constructor).sample_fields.extras:
            raise ConfigError(
                "fields needs the built-in dataloader.pack_fn, collate_fn and constructor, and not data=gpt."
            )
        get_batch = _callback(self.loader.get_batch, shared | {"attention_ratio": self.attention_ratio})
        if planner.share_prefixes and self._may_share and topology.cp_size > 1:
            constructor.keeps_whole = True  # slices cannot share, and a step must have the same pairs on any ranks
            warn_once(
                "Context ranks cannot share prompts. The steps stay those of one rank, so a row holds each answer's "
                "prompt in full, and may be several times as long as packing.seq_len. To bound its memory, start a "
                "run with packing.share_prefixes=false."
            )
        elif planner.share_prefixes and isinstance(get_batch, GetBatch):
            get_batch.check_sharing()
        if self.split == "train":
            mode: dict[str, Any] = {
                "skip_steps": plain(self.cfg.get("train", {}).get("skip_steps"), "train.skip_steps") or ()
            }
            mode |= {"phases": self.phases} if self.phases else {}
            if self.phases and not self.loader.target.accepts("phases"):
                raise ConfigError("dataloader._target_ takes no phases. Have it name them, and pass them on.")
        else:
            mode = {"restart": True, "drop_last": False}
        loader = self.loader.build(
            args=self.cfg,
            dataset=dataset,
            planner=planner,
            sampler=sampler,
            constructor=constructor,
            get_batch=get_batch,
            metadata_fn=_callback(self.slots.get("metadata_fn"), shared),
            topology=topology,
            **mode,
        )
        if isinstance(loader, PackingDataLoader):
            order = loader.schedule.order
            order.reopen = self._reopen if self._may_have_had_other_documents() else None
            order.checks = (
                self._checks(dataset)
                if self.split == "train"
                else [partial(self._follow_training, weakref.proxy(loader))]
            )
            order.keeps_earlier_defaults = is_earlier
        return loader


def _callback(target: Target[Any] | None, shared: dict[str, Any]) -> Any:
    """A value that the callback's own section sets wins over what the dataset knows."""
    if target is None:
        return None
    own = target.arguments
    return target.build_callback(**{name: value for name, value in shared.items() if own.get(name) is None})


def build_data(cfg: Any, split: str = "train", base: Any = None) -> Dataset:
    """The dataset alone."""
    return LoaderParts(cfg, split, base).dataset()


def build_dataloader(
    cfg: Any,
    split: str = "train",
    *,
    mesh: Any = None,
    dp_rank: int | None = None,
    dp_size: int | None = None,
    cp_rank: int | None = None,
    base: Any = None,
    dataset: Any = None,
    tokenizer: Any = None,
) -> PackingDataLoader:
    """This rank's loader: by `mesh`, by the given ranks, or else by torch.distributed and `cfg.parallel`.

    Raises `EmptySplitError` where `split` has no data. `base` goes to a dataset builder that asks for it.
    `dataset` stands for `data.path`. It is a list, a `datasets.Dataset` or an iterable; a `DatasetDict` of these by
    split; or a dict of any of them by source, for a blend. A `tokenizer` or processor stands for its name.
    """
    parts = LoaderParts(cfg, split, base, dataset, tokenizer)
    sizes = {name: getattr(parts.parallel, name) for name in ("tp", "cp", "pp")}
    return parts.dataloader(find_topology(mesh=mesh, dp_rank=dp_rank, dp_size=dp_size, cp_rank=cp_rank, **sizes))


def build_loop_loader(
    cfg: Any, split: str = "train", state: Mapping[str, Any] | None = None, **ranks: int
) -> PackingDataLoader:
    """`build_dataloader` with the built-in loop's defaults, for a run that will resume `state`. It is not loaded."""
    parts = LoaderParts(cfg, split)
    sizes = {name: getattr(parts.parallel, name) for name in ("tp", "cp", "pp")}
    return parts.dataloader(find_topology(**ranks, **sizes), for_loop=True, state=state)


def builder_arguments(parts: LoaderParts, config: DatasetConfig) -> dict[str, Any]:
    """All that the builder would be called with for the train split, its defaults included."""
    target = Target.from_config(
        config.target.to_dict() | {"_target_": config.target.callable, "_partial_": True}, "data"
    )
    runtime = {"args": parts.cfg, "base": None, "seed": parts.cfg.seed, "seq_len": parts.seq_len}
    runtime |= {"fields": parts.fields} if parts.fields else {}
    bound = replace(config, target=target).build(**runtime, cache_dir=parts.cache_dir, storage=parts.storage)
    # The signature of a partial has its bound arguments as defaults.
    return {name: each.default for name, each in inspect.signature(bound).parameters.items()}


_VALUES = ("seed", "cache_dir", "plugins", "phases", "fields")
_TARGETS = ("data", "dataloader", "packing", "storage", "model", "task")


def check_config(cfg: Any) -> None:
    """Raise `ConfigError` for a wrong key or value. An unknown top-level key may be the user's, so it only warns."""
    check_no_credentials({key: plain(cfg[key], key) for key in ("storage", "data", "dataloader", "task") if key in cfg})
    known = (*_VALUES, *_TARGETS, *SECTIONS)
    for key in cfg:
        if key not in known:
            logger.warning("%s is not a setting of hyper_parallel, and has no effect.%s", key, suggest(key, known))
    check_integer("seed", cfg.seed, least=0)
    for key, schema in SECTIONS.items():
        read_section(schema, cfg[key], key)
    LoaderParts(cfg)
    for key in ("model", "task"):
        if key in cfg:
            Target.from_config(cfg[key], key, shipped=tuple)


def compose_config(overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> DictConfig:
    """The checked config for these command-line overrides. `config_dir` adds a folder of your own choices."""
    if isinstance(overrides, str):
        raise ConfigError(f"overrides must be a list of strings, such as {overrides.split()}.")
    check_no_group_is_added(overrides)
    register()
    setup_globals()
    search_path = create_config_search_path(f"file://{CONF_DIR}")
    if config_dir is not None:
        search_path.prepend("config_dir", f"file://{Path(config_dir).resolve()}", SearchPathQuery(provider="schema"))
    # Hydra's public compose works through global state, which belongs to the caller's own application.
    try:
        cfg = ConfigLoaderImpl(search_path).load_configuration("config", list(overrides), RunMode.RUN, from_shell=False)
    except HydraException as error:
        raise explain(error) from error
    with open_dict(cfg):
        del cfg["hydra"]
    set_overridden_keys(cfg, keys_of(overrides))
    check_config(cfg)
    return cfg
