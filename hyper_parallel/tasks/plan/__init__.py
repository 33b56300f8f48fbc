"""`task=plan`: what a run will do, on any number of ranks, worked out in one process."""

import math
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig
from rich.console import Console

from hyper_parallel.data.errors import check_bool, check_integer
from hyper_parallel.data.logger import printable
from hyper_parallel.data.progress import ProgressDisplay
from hyper_parallel.distributed_data.forecast import Forecast
from hyper_parallel.distributed_data.store_choice import remote_sources
from hyper_parallel.distributed_data.store_forecast import StoreForecast
from hyper_parallel.tasks.inspect.past import read_state
from hyper_parallel.tasks.plan.budget import foresee
from hyper_parallel.tasks.plan.context_ranks import context_notes, predict_slices
from hyper_parallel.tasks.plan.page import write_plan_page
from hyper_parallel.tasks.plan.selections import count_selections, selection_notes
from hyper_parallel.tasks.plan.table import one_line, print_plan
from hyper_parallel.tasks.report import INSTALL_HINT, can_draw
from hyper_parallel.trainer.budget import budget_of, check_counts_tokens, unmet_budget
from hyper_parallel.trainer.build import LoaderParts, build_loop_loader
from hyper_parallel.trainer.config.schema import TrainConfig
from hyper_parallel.trainer.config.target import plain
from hyper_parallel.trainer.launch.ranks import training_dp_size
from hyper_parallel.trainer.run_folder import run_folder, single_process

# Data without lengths must be tokenised to be planned, so by default only about this many samples are.
SAMPLES_TO_READ = 20_000
# A budget may be far larger than what can be planned window by window.
SAMPLES_BESIDE_A_BUDGET = 2_000_000
RANKS_A_NODE = 8
_NOTABLE_SHARE = 0.02


@single_process
def run(
    args: DictConfig,
    dp_size: int | None = None,
    max_steps: int | None = None,
    report: bool = True,
    nodes: int | None = None,
) -> dict[str, Any]:
    """Print and return the first epoch's counts, and under `run` those of the whole run if it has a budget or phases.

    The counts are those of `Stats`, `shares_of` and `Forecast.summary`. `whole_epoch` is false if planning stopped
    early. `split_tokens` are all those of samples that come in several pieces, and `truncated_tokens` those cut off.
    `predicted_time` is the slowest rank's cost with its padding, times the ranks, summed over steps.
    `empty_rows` fill the last step or even out shards. `unbalanced_` figures are those of
    `packing.balance=none`. `targets` is None where only the tokens would tell, as under `data.eod_mask_loss`.
    `sources` has a blend's `samples`, `tokens`, `share` (in `data.weight_unit`) and `passes`, which for a stream is
    None until its end has been seen. `selections` is what `count_selections` gives, and under `parallel.cp`,
    `context` is what `predict_slices` does. `store` is
    `StoreForecast.summary`, where tokens are read from an object store.
    """
    dp_size = training_dp_size(args) if dp_size is None else dp_size
    check_integer("task.dp_size", dp_size)
    if max_steps is not None:
        check_integer("task.max_steps", max_steps)
    check_bool("task.report", report)
    copies = args.parallel.tp * args.parallel.cp * args.parallel.pp
    nodes = -(-dp_size * copies // RANKS_A_NODE) if nodes is None else nodes
    check_integer("task.nodes", nodes)

    config, estimate = TrainConfig(**plain(args.train, "train")), None
    state = None if config.resume is None else read_state(Path(config.resume).expanduser(), "train.resume")
    ranks = {"dp_rank": 0, "dp_size": dp_size, "cp_rank": 0}
    with build_loop_loader(args, "train", state, **ranks) as loader, ProgressDisplay() as progress:
        budget = budget_of(config)
        if min(budget) < math.inf or len(loader.schedule.order.phases) > 1:
            if state is not None:
                loader.load_state_dict(state)
            check_counts_tokens(loader, config)
            budget = budget if min(budget) < math.inf else budget._replace(epochs=1)
            progress.show("Planning the whole run")
            estimate, whole_run = foresee(loader, budget)
        forecast = Forecast(loader)
        for _ in forecast.run(max_steps):
            progress.show(f"Planning: {forecast.stats.steps:,} steps, {forecast.stats.samples_read:,} samples")
            most = SAMPLES_TO_READ if forecast.reads else math.inf if estimate is None else SAMPLES_BESIDE_A_BUDGET
            if max_steps is None and forecast.stats.samples_read >= most:
                break
        summary = forecast.summary()
        if loader.cp_size > 1:
            parts = LoaderParts(args)
            slicing = loader.cp_size, parts.cp_layout(for_loop=True), parts.attention_ratio
            summary["context"] = predict_slices(forecast.micro_batches, *slicing)
        if selections := count_selections(loader.schedule.order):
            summary["selections"] = selections
        store_notes = []
        if sources := remote_sources(loader.schedule, loader.schedule.order.start()):
            store = StoreForecast(loader, sources, nodes, copies)
            extent = summary if estimate is None or estimate.epoch == math.inf else whole_run
            for _ in store.run(extent["steps"], SAMPLES_TO_READ if forecast.reads else math.inf):
                progress.show(f"Counting requests to the store: {store.steps:,} steps")
            summary["store"] = store.summary(extent["tokens"]) | {"steps": extent["steps"]}
            store_notes = list(filter(None, [store.choice.advice()]))
    summary["notes"] = _notes(summary, forecast) + context_notes(summary) + selection_notes(selections) + store_notes
    if estimate is not None and estimate.epoch == math.inf:
        summary["notes"].append("Only reading it all would tell where this run ends. Set train.max_tokens to plan it.")
        estimate = None
    refusal = estimate and unmet_budget(estimate, budget)
    if estimate is not None:
        summary["run"] = whole_run
        summary["notes"] += [refusal] if refusal else []
    page = run_folder() / "plan.html"
    if report and can_draw():
        write_plan_page(page, summary, forecast, estimate)
    else:
        page.unlink(missing_ok=True)

    if HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN:
        print(one_line(summary) + (f". {refusal}" if refusal else ""), flush=True)
        return summary
    print_plan(Console(), summary)
    print(f"\nSummary  {printable(str(run_folder() / 'summary.json'))}")
    if report:
        print(f"Page     {printable(str(page)) if can_draw() else INSTALL_HINT}", flush=True)
    if refusal:
        summary["exit_code"] = 1
    return summary


def _notes(summary: dict[str, Any], forecast: Forecast) -> list[str]:
    """What limits these figures, and what to try next."""
    truncation, sharded = forecast.schedule.truncation, forecast.schedule.is_sharded
    notes = truncation.sentences(notable=True) if truncation else []
    if forecast.schedule.planner.takes_groups:
        notes.append("A pair, or the turns of a conversation, counts as one sample.")
    if forecast.reads:
        notes.append("This data has no lengths ahead of time, so it was read and transformed to measure it.")
    if not summary["whole_epoch"]:
        notes.append(
            "These figures cover the start of the epoch only; raise task.max_steps for more. Samples count as read, "
            "cut or dropped a whole window at a time."
        )
    if summary["empty_rows"] > _NOTABLE_SHARE * summary["rows"]:
        cause = "even out the ranks' shards and fill" if sharded else "fill"
        notes.append(f"Empty rows that {cause} the last step count as padding: {summary['empty_rows']:,} of them.")
    if summary["dp_size"] == 1:
        notes.append("One rank never waits. Set task.dp_size to plan for more.")
    elif summary["idle_share"] > _NOTABLE_SHARE and (reason := _why_idle(summary, sharded)):
        notes.append(reason)
    if summary["balance"] == "lockstep" and not forecast.schedule.planner.repacks:
        notes.append("Under packing=none, shared prefixes or your own packer, balance=lockstep moves only whole rows.")
    elif summary["balance"] == "step" and summary["lockstep_idle_share"] - summary["idle_share"] > _NOTABLE_SHARE:
        notes.append(
            "Under FSDP, expert or pipeline parallelism, ranks meet at every micro-batch. Try packing.balance=lockstep."
        )
    return notes


def _why_idle(summary: dict[str, Any], sharded: bool) -> str | None:
    if sharded:
        return "Each rank reads its own shard, so rows are not balanced."
    if summary["padding_share"] > summary["idle_share"] / 2:
        return "The idle share leaves padding out, and here light ranks are busy with it. The score counts both."
    if summary["balance"] == "none":
        return "Balancing is off. packing.balance=step evens out the ranks and keeps each step's rows."
    if summary["balance"] == "window":
        return "packing.balance=window needs many steps in a window. Try a larger packing.window."
    if summary["global_batch_size"] == summary["dp_size"]:
        return (
            "At one row a rank, dealing inside a step cannot help. Raise dataloader.global_batch_size, or try "
            "packing.balance=window, which changes which samples share a step."
        )
    return None
