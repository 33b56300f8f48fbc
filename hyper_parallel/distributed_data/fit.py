"""Whether a loader's parts go together."""

from collections.abc import Sequence
from typing import Any

from hyper_parallel.data.dataset import Dataset, RowLimits
from hyper_parallel.data.errors import ConfigError, check_bool
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.distributed_data.data_constructor import Constructor
from hyper_parallel.distributed_data.planner import Planner
from hyper_parallel.distributed_data.recipe import open_sources, read_phases


def fit_together(
    dataset: Dataset,
    sampler: Sampler,
    planner: Planner,
    constructor: Constructor,
    phases: Sequence[Any],
    provenance: bool,
) -> Planner:
    """Refuse parts that disagree, and tell the dataset how its samples will be cut. Returns the planner for it."""
    phases = read_phases(phases)
    open_sources(dataset, phases)
    planner = planner.for_groups() if dataset.has_groups or dataset.has_pairs else planner
    if constructor.seq_len not in (None, planner.seq_len):
        raise ConfigError(f"The constructor's seq_len={constructor.seq_len} is not the planner's {planner.seq_len}.")
    if planner.pad == "longest" and not constructor.pads_to_longest:
        raise ConfigError(
            "packing.pad=longest needs the built-in dataloader.pack_fn, collate_fn and constructor, built with "
            "pad=longest, and not data=gpt. Unset it."
        )
    for is_needed, is_there, cause in (
        (planner.share_prefixes, constructor.shares_prefixes, "packing.share_prefixes=true needs"),
        (planner.takes_groups, constructor.takes_groups, "Pairs and groups of turns need"),
    ):
        if is_needed and not is_there:
            raise ConfigError(f"{cause} the built-in dataloader.pack_fn, collate_fn and constructor, and not data=gpt.")
    check_bool("dataloader.provenance", provenance)
    if provenance and dataset.gives_rows:
        raise ConfigError("A row of data=gpt is one sample of many documents. Set dataloader.provenance=false.")
    dataset.check_loader(sampler, planner, constructor)
    lengths = [phase.seq_len for phase in phases if phase.seq_len]
    for length in lengths:
        planner.check_row_length(length)
    shortest = min([planner.seq_len, *lengths])
    whole_tokens = 0 if planner.strategy == "concat" else shortest
    dataset.fit_rows(RowLimits(constructor.sample_fields, whole_tokens, planner.max_patches is not None))
    return planner
