"""`task=train`: builds the loader and the model, resumes, trains, saves, and prints a summary."""

import math
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from hyper_parallel.data.errors import ConfigError, EmptySplitError, StateError
from hyper_parallel.data.logger import global_rank, logger
from hyper_parallel.data.record_warnings import total_of
from hyper_parallel.distributed_data.agreement import Agreement
from hyper_parallel.distributed_data.data_constructor import PackingDataConstructor
from hyper_parallel.distributed_data.stats import shares_of
from hyper_parallel.distributed_data.topology import Topology
from hyper_parallel.modeling.attention_kernels import is_flash
from hyper_parallel.modeling.limits import ModelLimits
from hyper_parallel.modeling.lora import Lora
from hyper_parallel.tasks.export import check_export, export_model
from hyper_parallel.trainer.budget import (
    budget_of,
    check_counts_tokens,
    count_run_steps,
    describe_steps,
    refuse,
    report_repeats,
)
from hyper_parallel.trainer.build import build_loop_loader
from hyper_parallel.trainer.checkpoint import Checkpoint, choose_checkpoint, save_checkpoint, save_shards
from hyper_parallel.trainer.config.schema import TrainConfig
from hyper_parallel.trainer.config.secrets import without_secrets
from hyper_parallel.trainer.config.target import Target, plain
from hyper_parallel.trainer.fine_tuning import choose_warmup_steps
from hyper_parallel.trainer.launch.ranks import add_up, from_rank_zero, join_process_group, world_size
from hyper_parallel.trainer.launch.stopping import StopRequest, heartbeat
from hyper_parallel.trainer.loop import Loop, uses_bf16
from hyper_parallel.trainer.models import build_pretrained_model, no_model
from hyper_parallel.trainer.reporting import LOGGERS, MetricsFile, StepDisplay, check_loggers_installed, print_summary
from hyper_parallel.trainer.run_folder import accept_job, check_model_is_ours, checks_first, mark_exported, run_folder
from hyper_parallel.trainer.sharding import is_sharded, whole_weights

DEMO_STEPS = 25
# Counting an epoch's steps plans all of it, which is too slow for a progress bar on a larger dataset.
MAX_SAMPLES_TO_COUNT = 2_000_000


@checks_first
def run(args: DictConfig) -> dict[str, Any]:
    """Train until the budget ends or a signal comes, and return the summary.

    Its `startup_seconds` end with the first batch. `seconds`, `tokens_per_second` and `data_wait_share` count from
    there, and leave out validation and saving. Counts cover this start only, except `step`, `epochs` and `tokens_seen`.
    """
    began = time.perf_counter()
    config, model_target = _read_config(args), Target.from_config(args.model, "model", shipped=tuple)
    has_model = model_target.callable is not no_model
    for name in ("tp", "pp"):
        if has_model and args.parallel[name] > 1:
            raise ConfigError(
                f"parallel.{name}={args.parallel[name]} needs a trainer that splits the model, and this loop only "
                "copies it to each rank. Set model=none to try the loader, or use build_dataloader in your trainer."
            )

    device, folder = join_process_group(), run_folder()
    if is_flash(attention := model_target.arguments.get("attn_implementation")) and not uses_bf16(config, device):
        raise ConfigError(f"model.attn_implementation={attention} takes only 16-bit values. Set train.bf16=true.")
    settings = {name: value for name, value in plain(args, "").items() if name not in ("cache_dir", "storage")}
    advice = "Give every node the same command, config files and environment."
    Agreement(Topology(global_rank(), world_size()), "settings", advice).compare(without_secrets(settings))
    exports = model_target.callable is build_pretrained_model
    has_lora = exports and Lora.read(model_target.arguments.get("lora")) is not None
    for name in ["model", *["adapter"] * has_lora] if exports and global_rank() == 0 else ():
        check_model_is_ours(folder, [args.model.name, args.tokenizer.name], name)
    checkpoint = from_rank_zero(choose_checkpoint(folder, config.resume) if global_rank() == 0 else None)

    with ExitStack() as loaders:
        state = None if checkpoint is None else checkpoint.loader
        loader = _open_loader(args, "train", state, loaders)
        run_steps = _run_steps(loader, config) if config.has_ratios else 0
        if checkpoint is not None:
            _resume(loader, checkpoint, is_implied=config.resume is None)
        if exports:
            check_export(args, loader.source, is_resumed=checkpoint is not None)
        loader.schedule.order.check_recipe()
        loader.schedule.check_lengths(loader.cursor)
        if config.warmup_steps is None and config.warmup_ratio is None:
            config = replace(config, warmup_steps=choose_warmup_steps(loader))
        check_counts_tokens(loader, config)
        refuse(from_rank_zero(report_repeats(loader, config) if global_rank() == 0 else None))
        valid_loader = _open_valid_loader(args, state, loaders) if has_model and config.eval_steps != 0 else None
        for each in (loader, valid_loader) if has_model else ():
            _trace_sources(each)
        seq_len = max(phase.seq_len for phase in loader.schedule.order.phases)
        build_model = partial(model_target.build, dataset=loader.source, args=args, seq_len=seq_len, seed=args.seed)
        model = build_model()
        ModelLimits.of(model).check_seq_len(seq_len)
        loop = Loop(loader, model, config, device, args.seed, run_steps)
        if checkpoint is not None and loop.optimizer is not None:
            checkpoint.load_weights(model, loop.optimizer)
        if exports and global_rank() == 0 and (folder / "model").is_dir():
            mark_exported(folder / "model")  # an earlier release's is known only by the config that is now replaced
        accept_job()
        if loop.finished:
            logger.warning(
                f"The run has already ended at step {loader.step}. "
                "Raise train.max_steps, max_tokens or epochs, or set the one that it has reached to null."
            )
        watching = loop.halt.watching_workers([each for each in (loader, valid_loader) if each is not None])
        with StopRequest() as stop, watching, heartbeat(loader.exchange_timeout):
            summary = _train(loop, valid_loader, folder, stop, began)
            weights = whole_weights(model) if exports and is_sharded(model) else None
            if global_rank() == 0:
                if has_lora and weights is not None:  # merging needs the base's weights whole, as its files have them
                    (model := build_model()).load_state_dict(weights, strict=False)
                    weights = None
                if exports:
                    summary |= export_model(model, folder, args, loader.source, weights)
                print_summary(summary)
            add_up()  # a rank that left early would have the launcher end the one that writes
    return summary


def _read_config(args: DictConfig) -> TrainConfig:
    config = TrainConfig(**plain(args.train, "train"))
    if config.resume is not None:
        config = replace(config, resume=str(Path(config.resume).expanduser().resolve()))
    check_loggers_installed(config.loggers)
    if min(budget_of(config)) < math.inf:
        return config
    if _is_demo(plain(args.data, "data")):
        logger.info(f"Training {DEMO_STEPS} steps on demo data. data.path names your own.")
        return replace(config, max_steps=DEMO_STEPS)
    return replace(config, epochs=1)


def _run_steps(loader: Any, config: TrainConfig) -> int:
    """The whole run's length. Call it before the loader resumes, so that every start finds the same. Collective."""
    steps = from_rank_zero(count_run_steps(loader, config) if global_rank() == 0 else None)
    if steps == math.inf:
        raise ConfigError(
            "train.warmup_ratio and train.decay_ratio need the run's length, and this data is measured only as it is "
            "read. Set train.max_steps or train.max_tokens, or use train.warmup_steps and train.decay_steps."
        )
    return int(steps)


def _is_demo(data: dict[str, Any]) -> bool:
    named = any(value for name, value in data.items() if name.endswith(("path", "source", "sources")))
    return not named and str(data.get("_target_")).startswith("hyper_parallel.")


def _open_loader(args: DictConfig, split: str, state: Any, loaders: ExitStack) -> Any:
    loader = build_loop_loader(args, split, state)

    def close(kind: type[BaseException] | None, *_: object) -> None:
        # Closing may be collective, and after a failure the other ranks would never join in.
        if kind is None or world_size() == 1:
            loader.close()

    loaders.push(close)
    return loader


def _trace_sources(loader: Any) -> None:
    """Turn on provenance, so that a blend's loss is logged by source, if the rows have the built-in layout."""
    constructor = None if loader is None or len(loader.source_names) < 2 else loader.reader.constructor
    if isinstance(constructor, PackingDataConstructor):
        parts = constructor, constructor.pack_fn, constructor.collate_fn
        loader.reader.provenance |= all(type(part).__module__.startswith("hyper_parallel.") for part in parts)


def _open_valid_loader(args: DictConfig, state: Any, loaders: ExitStack) -> Any:
    try:
        loader = _open_loader(args, "valid", state, loaders)
    except EmptySplitError:
        return None
    loader.schedule.check_lengths(loader.cursor)
    return loader


def _resume(loader: Any, checkpoint: Checkpoint, is_implied: bool) -> None:
    try:
        loader.load_state_dict(checkpoint.loader)
    except StateError as error:
        advice = " To start afresh, choose another hydra.run.dir." if is_implied else ""
        raise StateError(f"Cannot resume from {checkpoint.path}. {error}{advice}") from error
    logger.info(f"Resuming after step {checkpoint.step}, from {checkpoint.path}.")


def _train(loop: Loop, valid_loader: Any, folder: Path, stop: StopRequest, began: float) -> dict[str, Any]:
    loader, config, is_first_rank = loop.loader, loop.config, global_rank() == 0
    summary: dict[str, Any] = {"first_loss": None, "loss": None, "valid_loss": None, "checkpoint": None}
    saved = validated = trained = loader.step
    seconds, tokens = 0.0, 0

    def save() -> None:
        state = loader.state_dict()
        if loop.model is not None and loop.optimizer is not None and is_sharded(loop.model):
            save_shards(folder, loop.model, loop.optimizer)
        if is_first_rank:
            metrics_file.sync()
            options: Any = {"resumed_from": config.resume, "keep": config.keep_checkpoints}
            summary["checkpoint"] = str(save_checkpoint(folder, trained, state, loop.model, loop.optimizer, **options))
        # A rank that left early would have the launcher end the one that writes.
        add_up()

    def save_if_halted() -> None:
        if loop.halt.is_agreed and saved != trained:
            save()
            logger.info(f"The data has failed. Saved step {trained}, from which the run goes on once that is mended.")

    loader.state_dict()  # The first one probes the files, which it could not do after they have failed.
    with ExitStack() as outputs:
        if is_first_rank:
            metrics_file = MetricsFile(folder, loader.step)
            outputs.callback(metrics_file.close)
            loggers = [outputs.enter_context(closing(LOGGERS[name](folder, loader.step))) for name in config.loggers]
            last_step = _last_step(loop)
            if not loop.finished:
                logger.info("%s", describe_steps(loader, config, last_step, config.warmup_in(loop.run_steps)))
            display = StepDisplay(loader.step, last_step)
            outputs.callback(display.close)
        outputs.callback(save_if_halted)
        started = ready = time.perf_counter()
        for metrics in loop.steps():
            trained, elapsed, step_tokens = loader.step, time.perf_counter() - started, loader.stats.tokens - tokens
            elapsed -= 0.0 if seconds else loop.first_wait
            seconds, tokens = seconds + elapsed, tokens + step_tokens
            metrics |= {"tokens": step_tokens, "tokens_per_second": step_tokens / elapsed, "dp_size": loader.dp_size}
            summary["loss"] = metrics.get("loss")
            summary["first_loss"] = summary["loss"] if summary["first_loss"] is None else summary["first_loss"]
            signalled = 0 if loop.finished else stop.agree()
            wants_validation = _is_due(trained, validated, config.eval_every) or loop.finished
            try:
                if valid_loader is not None and wants_validation and not signalled:
                    validated, losses = trained, loop.evaluate(valid_loader)
                    summary, metrics = summary | losses, metrics | losses
            except Exception:
                # The step itself is whole. Other ranks would be waiting in a collective, and could not save.
                loop.halt.is_agreed = world_size() == 1
                raise
            finally:
                if is_first_rank:
                    for output in (metrics_file, *loggers):
                        output.write(metrics)
                    display.show(metrics)
            if signalled:
                summary["exit_code"] = 128 + signalled
                break
            if _is_due(trained, saved, config.save_every):
                saved = trained
                save()
            started = time.perf_counter()
        if saved != trained:
            save()
    # A stream's end may show only after its last step.
    if valid_loader is not None and validated != trained and "exit_code" not in summary:
        summary |= loop.evaluate(valid_loader)
    if loader.has_run_out and is_first_rank:
        limits = loader.schedule.order.settings_at(loader.cursor).limit_names
        logger.warning(f"The run ends at step {trained:,}, where every source has reached its {limits}.")
    summary |= {"tokens_seen": loader.tokens_seen, "startup_seconds": ready - began + loop.first_wait}
    return {"step": trained, "epochs": loader.epoch, **summary, **_count_data(loop, seconds), "folder": str(folder)}


def _is_due(step: int, last: int, every: int | None) -> bool:
    """Whether a multiple of `every` has passed since step `last`, even if that step itself was skipped."""
    return every is not None and step // every > last // every


def _last_step(loop: Loop) -> int | None:
    loader, config = loop.loader, loop.config
    if config.epochs is None:
        return config.max_steps
    try:
        if config.epochs == 1 and _is_even(loader, config) and len(loader.source) <= MAX_SAMPLES_TO_COUNT:
            return int(min(len(loader) // loader.micro_batches_per_step, config.max_steps or math.inf))
    except TypeError:
        pass
    return config.max_steps


def _is_even(loader: Any, config: TrainConfig) -> bool:
    """Whether the number of steps follows from the epoch's micro-batches: there is one phase and no token budget."""
    return config.max_tokens is None and len(loader.schedule.order.phases) == 1


def _count_data(loop: Loop, seconds: float) -> dict[str, Any]:
    loader = loop.loader
    counts = loader.stats.to_dict()
    waited, spent, lost_samples, lost_tokens = add_up(
        loop.waited, seconds, counts["lost_samples"], counts["lost_tokens"]
    )
    copies = world_size() // loader.dp_size
    sources = loader.source.opened.values() if loader.source.source_names else [loader.source]
    # Only a source that was read ahead knows its ties. For any other, task=verify counts them.
    ties = sum(total_of(source.notes or {}, "tied") for source in sources)
    return counts | {
        **({"tied_pairs": ties} if ties else {}),
        "lost_samples": int(lost_samples) // copies,
        "lost_tokens": int(lost_tokens) // copies,
        "skipped_records": counts.get("skipped_records", 0) + loader.source.skipped_records,
        **{name: shares_of(counts)[name] for name in ("padding_share", "idle_share", "lockstep_idle_share")},
        "seconds": seconds,
        "tokens_per_second": counts["tokens"] / seconds if seconds else 0.0,
        "data_wait_share": min(waited / spent, 1.0) if spent else 0.0,
        "ranks": world_size(),
    }
