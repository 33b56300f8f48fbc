"""Released import paths that lead elsewhere now. Programs and saved configs that use them keep working."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# `module` to its new path, which gives the very same module object; or `module:name` to `module` or `module:name`.
# A name's entry is under today's path of the module that it left. Paths are inside hyper_parallel.
MOVED = {
    "batching.fields": "data.fields",
    "data.blend:WEIGHT_UNITS": "data.blend.dataset",
    "data.blend:Weight": "data.blend.dataset",
    "data.blend_draw": "data.blend.draw",
    "data.blend_windows": "data.blend.windows",
    "data.fields:cut_sample": "retired.samples",
    "data.fields:resolve_dims": "retired.samples",
    "data.foreign": "data.map_style",
    "data.hashing:transform_fingerprint": "retired.samples",
    "data.indexed.gpt_dataset": "data.indexed.gpt.dataset",
    "data.indexed.gpt_tables": "data.indexed.gpt.tables",
    "data.indexed.gpt_windows": "data.indexed.gpt.windows",
    "data.indexed.index_file": "data.indexed.formats.idx",
    "data.indexed.manifest:vocab_fingerprint": "data.vocabulary",
    "data.indexed.manifest:vocab_fingerprint_of": "data.vocabulary",
    "data.indexed.mask_file": "data.indexed.formats.mask",
    "data.map_style:load_records": "retired.samples",
    "data.map_style:transform_records": "retired.samples",
    "data.omni.survey:too_many": "retired.samples",
    "data.online.csv_reader": "data.online.formats.csv",
    "data.online.formats.csv:Grammar": "retired.csv_grammar",
    "data.online.json_reader": "data.online.formats.json",
    "data.online.mapping": "data.map_style",
    "data.online.table_reader": "data.online.formats.table",
    "data.online.text_reader": "data.online.formats.text",
    "data.prepare:transform_key": "retired.samples",
    "data.prepare_corpus": "data.text.corpus",
    "data.prepare_documents": "data.prepare.documents",
    "data.prepare_input": "data.prepare.inputs",
    "data.prepare_output": "data.prepare.output",
    "data.prepare_pool": "data.prepare.pool",
    "data.prepare_progress": "data.progress",
    "data.progress:Progress": "data.prepare.progress",
    "data.progress:Ticker": "data.progress:ProgressDisplay",
    "data.sample": "data.fields",
    "data.storage.client:MissingObjectError": "data.storage.replies",
    "data.storage.ranges:RangedFile": "data.storage.ranged_file",
    "data.storage:full_name": "data.storage.file_info",
    "data.storage_client": "data.storage.client",
    "data.storage_ranges": "data.storage.ranges",
    "data.storage_remote": "data.storage.remote",
    "data.storage_secrets": "data.storage.secrets",
    "data.text.built_in_templates": "data.text.templates.built_in",
    "data.text.dialect": "data.text.templates.dialect",
    "data.text.marks": "data.text.templates.marks",
    "data.text.turn_layout": "data.text.templates.turn_layout",
    "distributed_data.device": "distributed_data.delivery.device",
    "distributed_data.packing_capped": "distributed_data.packing.capped",
    "distributed_data.packing_tight": "distributed_data.packing.tight",
    "distributed_data.peers": "distributed_data.exchange.peers",
    "distributed_data.pipeline": "distributed_data.delivery.pipeline",
    "distributed_data.prefetch": "distributed_data.delivery.prefetch",
    "distributed_data.wire": "data.wire",
    "distributed_data.workers": "distributed_data.delivery.workers",
    "modeling.loss:validation_loss": "trainer.validation",
    "tasks.chart": "tasks.report.chart",
    "tasks.inspect_history": "tasks.inspect.history",
    "tasks.inspect_media": "tasks.inspect.media",
    "tasks.inspect_page": "tasks.inspect.page",
    "tasks.inspect_rows": "tasks.inspect.rows",
    "tasks.inspect_settings": "tasks.inspect.settings",
    "tasks.inspect_terminal": "tasks.inspect.terminal",
    "tasks.inspect_text": "tasks.inspect.text",
    "tasks.page": "tasks.report.page",
    "tasks.plan_forecast": "distributed_data.forecast",
    "tasks.plan_page": "tasks.plan.page",
    "tasks.plan_table": "tasks.plan.table",
    "tasks.report.page:Content": "retired.markup",
    "tasks.report.page:Html": "retired.markup",
    "tasks.report.page:image": "retired.markup",
    "tasks.report.page:join": "retired.markup",
    "tasks.report.page:table": "retired.markup",
    "tasks.report.page:tag": "retired.markup",
    "tasks.report.page:write_page": "retired.markup",
    "tasks.shares": "distributed_data.stats",
    "tasks.sweep_chart": "tasks.sweep.chart",
    "tasks.sweep_ranking": "tasks.sweep.ranking",
    "tasks.ticker": "data.progress",
    "tasks.verify_files": "tasks.verify.files",
    "tasks.verify_findings": "tasks.verify.findings",
    "tasks.verify_pairs": "tasks.verify.pairs",
    "tasks.verify_samples": "tasks.verify.samples",
    "tasks.verify_source": "tasks.verify.source",
    "tasks.wording": "tasks.report.wording",
    "trainer.attention_ratio": "trainer.models.attention_ratio",
    "trainer.config.checks:import_plugins": "trainer.config.plugins",
    "trainer.failure": "trainer.launch.failure",
    "trainer.launcher": "trainer.launch.launcher",
    "trainer.lightning_adapter": "trainer.adapters.lightning",
    "trainer.loss": "modeling.loss",
    "trainer.model_limits": "modeling.limits",
    "trainer.models:needs_flat_rows": "modeling.kernels:is_flash",
    "trainer.omni_model": "trainer.models.omni",
    "trainer.positions": "modeling.positions",
    "trainer.progress:SECONDS_BETWEEN_LINES": "data.progress",
    "trainer.ranks": "trainer.launch.ranks",
    "trainer.stop": "trainer.launch.stop",
    "trainer.transformers_adapter": "trainer.adapters.transformers",
}

_ROOT = "hyper_parallel."
_LEFT = {old.partition(":")[0] for old in MOVED if ":" in old}


def _moved_name(path: str, name: str) -> Any:
    if f"{path}:{name}" not in MOVED:
        raise AttributeError(f"module {_ROOT + path!r} has no attribute {name!r}")
    module, _, renamed = MOVED[f"{path}:{name}"].partition(":")
    return getattr(import_module(_ROOT + module), renamed or name)


class _Alias:
    """Loads an old path as the module at the new one."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_ROOT + MOVED[module.__name__.removeprefix(_ROOT)])


class _WithMovedNames:
    """Loads a module as `loader` does, and lets it answer for the names that have left it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_moved_name, module.__name__.removeprefix(_ROOT))
        self._loader.exec_module(module)


class AliasFinder:
    """For `sys.meta_path`. It imports nothing until an old path is asked for."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(_ROOT):
            return None
        if name.removeprefix(_ROOT) in MOVED:
            return ModuleSpec(name, _Alias())  # type: ignore[arg-type]
        spec = PathFinder.find_spec(name, path) if name.removeprefix(_ROOT) in _LEFT else None
        if spec is not None:
            spec.loader = _WithMovedNames(spec.loader)  # type: ignore[assignment]
        return spec
