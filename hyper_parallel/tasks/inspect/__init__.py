"""`task=inspect`: what one rank trains on at one step, worked out in one process."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from omegaconf import DictConfig
from rich.console import Console

from hyper_parallel.data.errors import ConfigError, StateError, check_integer
from hyper_parallel.data.logger import logger
from hyper_parallel.data.progress import ProgressDisplay
from hyper_parallel.distributed_data.block import Block
from hyper_parallel.distributed_data.simulator import RankStep, Simulator
from hyper_parallel.distributed_data.state import Cursor
from hyper_parallel.distributed_data.topology import Topology
from hyper_parallel.tasks.inspect.history import Mismatch, RunLog
from hyper_parallel.tasks.inspect.page import write_step_page
from hyper_parallel.tasks.inspect.past import Past
from hyper_parallel.tasks.inspect.rows import RowViewer
from hyper_parallel.tasks.inspect.terminal import one_line, print_step
from hyper_parallel.tasks.report import plural
from hyper_parallel.trainer.build import LoaderParts
from hyper_parallel.trainer.launch.ranks import training_dp_size
from hyper_parallel.trainer.run_folder import checks_first, run_folder, single_process

MAX_STEP = 10**9
# How far the plan is followed beyond the step, to meet a checkpoint: the default of train.save_every.
_STEPS_TO_CHECKPOINT = 1000
# The steps before it that are held against the run's log, even where the cache knows a nearer start.
_STEPS_COMPARED = 100


@single_process
@checks_first
def run(
    args: DictConfig,
    step: int = 1,
    dp_rank: int = 0,
    dp_size: int | None = None,
    run: str | None = None,
    trust_run: bool = False,
    state: str | None = None,
) -> dict[str, Any]:
    """Print a rank's rows at a step, write them to `inspect.html`, and return each sample's place.

    With `run`, the step is replayed from the checkpoint before it, which may be the one that the run resumed, through
    the changes that the latest checkpoint records. The data must fit the checkpoints' fingerprints, and each replayed
    step must have the tokens that `metrics.jsonl` logged. After an override, a mismatch is only a note, and the step
    is that of a new run. The replay should also arrive at the next checkpoint, which is tried where that is within
    1,000 steps and nothing must be read to get there.

    The summary's `epoch` counts from 0, as `loader.epoch` does, and the printed one from 1.
    """
    check_integer("task.step", step, most=MAX_STEP)
    past = Past(args, run, state, trust_run)
    cfg, changed = past.cfg, past.changed
    history = None if past.folder is None else RunLog(past.folder, step, cfg.train.get("resume"), past.state)
    notes: list[str] = []
    losses: list[str] = []
    parts = LoaderParts(cfg)
    if dp_size is None:
        dp_size = _dp_size(cfg, history, changed, notes)
    check_integer("task.dp_size", dp_size)
    check_integer("task.dp_rank", dp_rank, least=0)
    if dp_rank >= dp_size:
        raise ConfigError(f"task.dp_rank={dp_rank} must be below task.dp_size={dp_size}. Ranks count from 0.")

    with parts.dataloader(Topology(dp_rank, dp_size), for_loop=True, state=past.latest_state()) as loader:
        past.check_order(loader)
        simulator = Simulator(loader)
        evidence: list[str] = []
        if history is None and past.state is not None:
            start = loader.schedule.order.rewind(simulator.open_state(past.state), step)
            found, evidence = (
                _find(simulator, start, step, None)[0],
                [f"Replayed by task.state, from step {start.step + 1:,}."],
            )
        elif history is None:
            found = _find(simulator, loader.cursor, step, None)[0]
        else:
            found, evidence = _find_in_run(simulator, history, changed, notes)
        if loader.schedule.exchanges:
            evidence.append("This data has no lengths ahead of time, so one process read it up to this step.")
        if step in loader.skip_steps:
            notes.append("train.skip_steps passes over this step, so these rows are not trained on.")
        if (truncation := loader.schedule.truncation) is not None:
            losses = truncation.sentences(notable=False)
            notes += truncation.sentences(notable=True)
        viewer = RowViewer(loader, parts)
        rows = viewer.rows(found)
    notes += viewer.notes

    title = f"Step {step:,}, rank {dp_rank} of {dp_size}"
    facts = [
        f"Epoch {found.epoch + 1}. The rank has {len(rows):,} of the step's {plural(found.batch_size, 'row')}. "
        f"The whole step has {plural(found.tokens, 'token')} and {plural(found.targets, 'target')}."
        + "".join(f" {sentence}" for sentence in losses),
        *evidence,
    ]
    page = run_folder() / "inspect.html"
    write_step_page(page, title, facts, notes, rows)
    print_step(Console(), title, facts, notes, rows)
    print(f"\nEvery row in full: {one_line(str(page))}", flush=True)
    place = {"step": step, "epoch": found.epoch, "dp_rank": dp_rank, "dp_size": dp_size}
    totals = {"tokens": found.tokens, "targets": found.targets, "facts": facts, "notes": notes, "page": str(page)}
    return {**place, **totals, "rows": [row.to_dict() for row in rows]}


def _dp_size(cfg: DictConfig, history: RunLog | None, changed: list[str], notes: list[str]) -> int:
    """What the run logged at this step, or else what follows from its last start and the overrides."""
    if history is None or "launcher.nproc" in changed:
        return training_dp_size(cfg)
    if history.dp_size is not None and not any(key.startswith("parallel.") for key in changed):
        return history.dp_size
    if history.ranks is None and cfg.launcher.nproc == 1:
        notes.append("The run has not recorded its ranks, so one is assumed. task.dp_size sets their number.")
    return training_dp_size(cfg, history.ranks)


def _find(simulator: Simulator, start: Cursor, step: int, history: RunLog | None) -> tuple[RankStep, Iterator[Block]]:
    """The step, and the blocks from its own on."""
    reads = simulator.schedule.exchanges
    if reads:
        logger.info(
            "This data has no lengths ahead of time, so one process reads steps %d to %d.", start.step + 1, step
        )
    blocks = simulator.blocks(start, step - (0 if history is None else _STEPS_COMPARED))
    with ProgressDisplay() as progress:
        while True:
            block = next(blocks)
            if history is not None:
                history.check(block)
            if (reached := block.start.step + block.steps) >= step:
                return simulator.read(block, step), chain([block], blocks)
            progress.show(f"{'Reading' if reads else 'Planning'}: step {reached:,} of {step:,}")


def _is_in_history(key: str) -> bool:
    """Whether a state's history would hide an override of this key."""
    if key.startswith("data.") and {"fim", "max_tokens"} & {*key.split(".")}:
        return True
    return key.rpartition(".")[2] in (
        "phases",
        "seq_len",
        "global_batch_size",
        "drop_last",
        "balance",
        "weight",
        "max_passes",
        "where",
        "repeats",
    )


def _find_in_run(
    simulator: Simulator, history: RunLog, changed: list[str], notes: list[str]
) -> tuple[RankStep, list[str]]:
    """The step, and what shows that it is the run's. A step that is known not to be is shown only on request."""
    step, schedule = history.step, simulator.schedule
    try:
        start = history.start(simulator, follows=not any(map(_is_in_history, changed)))
        found, blocks = _find(simulator, start, step, history)
    except Mismatch as mismatch:
        if not changed:
            raise StateError(
                f"The saved settings do not give the run's step {step:,}. {mismatch} A run's config holds the "
                "settings of its last start: if it was resumed with another batch size or other weights, "
                "give the earlier ones as overrides. Otherwise its data has changed."
            ) from mismatch
        notes.append(
            f"This is NOT what the run trained on, but what a new run with your {', '.join(changed)} would. {mismatch}"
        )
        schedule.order.follow(schedule.order.mixture)
        return _find(simulator, schedule.order.start(), step, None)[0], []

    evidence = [f"Replayed from {history.before.path if history.before else 'the first step'}."]
    if start.step != (history.before.step if history.before else 0):
        evidence = [f"Replayed from the change after step {start.step:,}."]
    if history.logged is not None:
        loss = f" The run's loss here was {history.logged['loss']:.4g}." if "loss" in history.logged else ""
        evidence.append(f"The token counts agree with metrics.jsonl over {plural(history.compared, 'step')}.{loss}")
    elif step not in simulator.loader.skip_steps:
        notes.append("The run has not logged this step. These are the rows that its settings lead to.")
    after = history.after
    if after is not None and history.can_arrive(0 if schedule.exchanges else _STEPS_TO_CHECKPOINT):
        if history.arrives(next(block for block in blocks if block.start.step + block.steps >= after.step)):
            evidence.append(f"The replay arrives exactly at the checkpoint of step {after.step:,}.")
        else:
            notes.append(
                f"These rows may NOT be the run's: the replay misses the checkpoint of step {after.step:,}, so the "
                f"run had other settings somewhere between step {start.step + 1:,} and there."
            )
    if changed:
        notes.append(f"Your overrides replace the run's {', '.join(changed)}.")
    if history.dp_size is not None and history.dp_size != schedule.dp_size:
        notes.append(f"The run had {plural(history.dp_size, 'rank')} at this step, so its ranks got other rows.")
    elif history.dp_size is None and schedule.dp_size > 1:
        evidence.append(
            f"Rows are dealt to {schedule.dp_size} ranks. If the run had another number then, this rank got others."
        )
    return found, evidence
