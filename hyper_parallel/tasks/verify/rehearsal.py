"""Starts a run as `task=train` would, short of loading weights, so that `task=verify` meets the same refusals."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hyper_parallel.data.errors import EmptySplitError, UserError
from hyper_parallel.distributed_data.forecast import Forecast
from hyper_parallel.distributed_data.topology import Topology
from hyper_parallel.modeling.limits import ModelLimits
from hyper_parallel.tasks.export import check_export
from hyper_parallel.trainer.budget import budget_of, refuse, report_repeats
from hyper_parallel.trainer.build import LoaderParts
from hyper_parallel.trainer.config.schema import TrainConfig
from hyper_parallel.trainer.config.target import plain
from hyper_parallel.trainer.models import build_empty_model


def find_refusal(args: Any) -> UserError | None:
    """What training would raise by its first step. The data is opened through the cache, as it will be then."""
    config = TrainConfig(**plain(args.train, "train"))
    if min(budget_of(config)) == math.inf:
        config = replace(config, epochs=1)
    try:
        with LoaderParts(args).dataloader(Topology(0, 1), for_loop=True) as loader:
            order = loader.schedule.order
            order.check_recipe()
            order.mixture.raise_refusals()
            loader.schedule.check_lengths(loader.cursor)
            refuse(report_repeats(loader, config))
            next(Forecast(loader).run(1), None)
            if (model := args.get("model") or {}).get("name") is not None:
                check_export(args, loader.source, is_resumed=False)
                _check_positions(model, max(phase.seq_len or 0 for phase in order.phases))
        with suppress(EmptySplitError), LoaderParts(args, "valid").dataloader(Topology(0, 1), for_loop=True) as loader:
            loader.schedule.order.mixture.raise_refusals()
    except UserError as error:
        return error
    return None


def _check_positions(model: Any, seq_len: int) -> None:
    empty = build_empty_model(model["name"], model.get("trust_remote_code", False))
    ModelLimits.of(empty).check_seq_len(seq_len)
