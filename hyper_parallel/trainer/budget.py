"""A run's budget against its data: what will be repeated, and whether it can be met."""

import math
from typing import Any

from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.data.logger import logger
from hyper_parallel.distributed_data.run_estimate import Budget, RunEstimate, RunEstimator
from hyper_parallel.trainer.config.schema import TrainConfig

# How far an estimate may be off, for the purpose of checking it by a count.
_MARGIN = 1.05


def budget_of(config: TrainConfig) -> Budget:
    return Budget(*(limit or math.inf for limit in (config.max_tokens, config.max_steps, config.epochs)))


def check_counts_tokens(loader: Any, config: TrainConfig) -> None:
    if config.max_tokens is not None and loader.tokens_seen is None:
        raise StateError("The state has no count of its tokens, which train.max_tokens goes by. Set train.max_steps.")


def unmet_budget(run: RunEstimate, budget: Budget) -> str | None:
    """Why the budget cannot be met. Epochs end where the data does, so any number of them can be."""
    if not run.is_short or budget.epochs < math.inf:
        return None
    about = "" if run.is_exact else "about "
    wanted = (
        f"train.max_steps={budget.steps:,}" if budget.tokens == math.inf else f"train.max_tokens={budget.tokens:,.0f}"
    )
    return (
        f"{wanted} cannot be met: every source has reached its {run.limit_names} after {about}{run.total:,.0f} tokens, "
        f"at step {math.ceil(run.step):,}. Lower it, raise a max_passes, or add data."
    )


def describe_repeats(run: RunEstimate) -> list[str]:
    sentences, about = [], "" if run.is_exact else "about "
    for name, source in run.to_dict()["sources"].items():
        subject, passes = "The data" if len(run.names) == 1 else f"Source {name}", source["passes"]
        if name in run.repeats_every:
            sentences.append(
                f"{subject} will be repeated: one pass in about every {run.repeats_every[name]:,.0f} tokens, "
                "for as long as the streams of unknown size last."
            )
        elif passes is None and source["tokens"] and run.epoch < math.inf:
            sentences.append(
                f"{subject} must give {about}{source['tokens']:,} tokens, and is repeated if it has fewer."
            )
        elif passes is not None and round(passes, 2) > 1:
            sentences.append(f"{subject} will be repeated: {about}{passes:,.2f} passes.")
        if source["runs_out_at_step"] is not None:
            sentences.append(f"{subject} reaches its {run.limit_names} at {about}step {source['runs_out_at_step']:,}.")
    return sentences


def report_repeats(loader: Any, config: TrainConfig) -> str | None:
    """Say what will be repeated. Returns why the budget cannot be met, if it cannot."""
    budget = budget_of(config)
    dataset, has_limits = loader.source, any(each.has_limits for each in loader.schedule.order.phase_schedule.settings)
    if dataset.gives_rows or (budget.epochs == 1 and not dataset.source_names and not has_limits):
        return None
    estimator = RunEstimator(loader, budget)
    run = estimator.estimate()
    if has_limits and estimator.can_count(run):
        estimator.budget = Budget(budget.tokens * _MARGIN, budget.steps * _MARGIN, budget.epochs)
        is_close, estimator.budget = estimator.estimate().is_short, budget
        run = estimator.count() if is_close else run
    if (refusal := unmet_budget(run, budget)) is None and (sentences := describe_repeats(run)):
        logger.info("%s", " ".join(sentences))
    return refusal


def count_run_steps(loader: Any, config: TrainConfig) -> float:
    """The steps from the loader's cursor to the budget's end. It is infinite if the data's size is unknown.

    They are counted where that is cheap, and otherwise estimated.
    """
    estimator = RunEstimator(loader, budget_of(config))
    run = estimator.estimate()
    if run.epoch == math.inf:
        return math.inf
    if config.epochs is None and config.max_tokens is None:
        return config.max_steps or math.inf
    return math.ceil((estimator.count() if estimator.can_count(run) else estimator.estimate_from_windows()).step)


def describe_steps(loader: Any, config: TrainConfig, last_step: int | None, warmup_steps: int) -> str:
    """How long the run is, and how much of it is warm-up. `last_step` is estimated if it is not given."""
    if last_step is not None:
        is_bound = config.max_tokens is not None or (config.epochs is not None and last_step == config.max_steps)
        steps = "at most " * is_bound + f"{last_step:,} step" + "s" * (last_step != 1)
    elif math.isfinite(estimate := RunEstimator(loader, budget_of(config)).estimate().step):
        steps = f"about {math.ceil(estimate):,} steps"
    else:
        steps = "an unknown number of steps, since the data is measured as it is read,"
    shape = f"{loader.global_batch_size:,} rows of {loader.seq_len:,} tokens"
    return f"The run has {steps} with {warmup_steps:,} of warm-up. A step is {shape}."


def refuse(reason: str | None) -> None:
    if reason is not None:
        raise ConfigError(reason)
