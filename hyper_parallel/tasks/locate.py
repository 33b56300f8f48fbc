"""`task=locate`: the steps in which documents were, or will be, trained on."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from omegaconf import DictConfig

from hyper_parallel.data.attributes.join import JoinedDataset
from hyper_parallel.data.dataset import Origin
from hyper_parallel.data.errors import ConfigError, check_integer, suggest
from hyper_parallel.data.logger import printable
from hyper_parallel.data.mixture.exclusion import DocumentSet, read_origins
from hyper_parallel.data.progress import ProgressDisplay
from hyper_parallel.data.windows import source_slots
from hyper_parallel.distributed_data.block import Block
from hyper_parallel.distributed_data.run_estimate import Budget
from hyper_parallel.distributed_data.simulator import Simulator
from hyper_parallel.distributed_data.state import State
from hyper_parallel.distributed_data.topology import Topology
from hyper_parallel.tasks.inspect.past import Past
from hyper_parallel.tasks.report import plural
from hyper_parallel.trainer.budget import budget_of
from hyper_parallel.trainer.build import LoaderParts
from hyper_parallel.trainer.config.schema import TrainConfig
from hyper_parallel.trainer.config.target import plain
from hyper_parallel.trainer.run_folder import checks_first, run_folder, single_process

MAX_PIECES, _SHOWN = 100_000, 40


@single_process
@checks_first
def run(
    args: DictConfig,
    file: str | None = None,
    record: int | None = None,
    source: str | None = None,
    documents: str | None = None,
    first_step: int = 1,
    last_step: int | None = None,
    run: str | None = None,
    state: str | None = None,
    trust_run: bool = False,
) -> dict[str, Any]:
    """Print and return the pieces of the named documents: each with its step, and if it was trained or is to come."""
    check_integer("task.first_step", first_step)
    if last_step is not None:
        check_integer("task.last_step", last_step, least=first_step)
    if (documents is None) == (file is None and record is None):
        raise ConfigError("Name a document by task.file and task.record, or several by task.documents, and not both.")
    past = Past(args, run, state, trust_run)
    parts = LoaderParts(past.cfg)
    named = {
        name: value for name, value in {"file": file, "record": record, "source": source}.items() if value is not None
    }
    entries = list(read_origins("task.documents" if documents else "task", documents or [named], parts.storage))

    pieces: list[dict[str, Any]] = []
    with (
        parts.dataloader(Topology(0, 1), for_loop=True, state=past.latest_state()) as loader,
        ProgressDisplay() as progress,
    ):
        past.check_order(loader)
        wanted, stored, simulator = _find_documents(loader, entries), past.latest_state(), Simulator(loader)
        saved = simulator.open_state(stored) if stored else None
        budget = budget_of(TrainConfig(**plain(past.cfg.train, "train")))
        if last_step is not None:
            budget = Budget(steps=last_step)
        elif min(budget) == math.inf:
            budget = budget._replace(epochs=saved.cursor.epoch + bool(saved.cursor.epoch_step) if saved else 1)
        reached = first_step - 1
        for block, stop in _blocks(simulator, saved, first_step, budget):
            if block.start.epoch >= budget.epochs:
                break
            ends = block.start.step + int(
                block.source_tokens.sum(axis=1).searchsorted(budget.tokens - block.start.total)
            )
            last = min(stop, ends, budget.steps)
            pieces += (piece for piece in _pieces(simulator, block, wanted) if first_step <= piece["step"] <= last)
            reached = int(min(block.start.step + block.steps, last))
            if len(pieces) > MAX_PIECES:
                raise ConfigError(f"These are in over {MAX_PIECES:,} places by step {reached:,}. Set task.last_step.")
            end = block.cursor(reached - block.start.step)
            if reached >= budget.steps or end.total >= budget.tokens or loader.schedule.order.has_run_out(end):
                break
            progress.show(f"Planning: step {reached:,}, {plural(len(pieces), 'piece')} so far")
        for piece in pieces:
            is_past = saved is not None and piece["step"] <= saved.cursor.step
            piece["status"] = "skipped" if piece["step"] in loader.skip_steps else "trained" if is_past else "to come"
    steps = sorted({piece["step"] for piece in pieces})
    print(f"{plural(len(pieces), 'piece')} in {plural(len(steps), 'step')}, of steps {first_step:,} to {reached:,}")
    for piece in pieces[:_SHOWN]:
        place = printable(str(Origin(*(piece[name] for name in Origin._fields)))).replace("\n", "\\n")
        print(f"  step {piece['step']:,} ({piece['status']})  {place}  tokens {piece['start']:,}:{piece['stop']:,}")
    print(f"All of them: {printable(str(run_folder() / 'summary.json'))}", flush=True)
    return {"first_step": first_step, "last_step": reached, "steps": steps, "pieces": pieces}


def _find_documents(loader: Any, entries: list[Origin]) -> dict[int, DocumentSet]:
    dataset, names = loader.source, loader.source_names
    if dataset.gives_rows:
        raise ConfigError("task=locate follows documents, and data=gpt gives windows over them. Use task=inspect.")
    for entry in entries if dataset.source_names else ():
        if entry.source not in (None, *names):
            raise ConfigError(
                f"{entry.source} is no source.{suggest(entry.source, names)} They are {', '.join(names)}."
            )
    wanted, unknown = {}, set(entries)
    for slot, name in enumerate(names):
        if not dataset.source_names or name in dataset.opened:
            own = [entry for entry in entries if not dataset.source_names or entry.source in (None, name)]
            wanted[slot] = DocumentSet(loader.reader.source(slot), own)
            unknown -= {*own} - {*wanted[slot].unknown}
    for entry in sorted(unknown, key=entries.index)[:1]:
        if entry.file is None and any(loader.reader.source(slot).record_finder().files != [None] for slot in wanted):
            raise ConfigError(f"Record {entry.record} of which file? Records count from 1 in each. Add task.file.")
        raise ConfigError(
            f"The train split has no {entry if entry.record else entry.file}. Name it as task=inspect does."
        )
    return wanted


def _blocks(simulator: Simulator, saved: State | None, step: int, budget: Budget) -> Iterator[tuple[Block, float]]:
    """From that step's on, each with the step after which `set_epoch` took the run elsewhere."""
    order, history = simulator.schedule.order, saved.cursor.history if saved else ()
    for stop in [*sorted({each.step for each in history if each.is_jump and each.step >= step}), math.inf]:
        start = order.rewind(saved, step) if saved else simulator.loader.cursor
        for block in simulator.blocks(start, int(min(step, budget.steps))):
            yield block, stop
            if block.start.step + block.steps >= stop:
                break
        step = int(stop) + 1


def _pieces(simulator: Simulator, block: Block, wanted: dict[int, DocumentSet]) -> Iterator[dict[str, Any]]:
    bins, loader = block.bins, simulator.loader
    slots, addresses = source_slots(bins.indices), simulator.addresses(bins.indices)
    held, stops = np.zeros(len(slots), bool), bins.read_stops
    for slot, documents in wanted.items():
        held[slots == slot] = documents.hold(addresses[slots == slot])
    for at in np.flatnonzero(held).tolist():
        row = int(bins.row_starts.searchsorted(at, "right")) - 1
        source, address, span = loader.reader.source(slots[at]), addresses[at].tolist(), (bins.starts[at], stops[at])
        if isinstance(source, JoinedDataset):
            named = {(file, entry.record) for entry, file in wanted[slots[at]].files.items()}
            members = source.members(address[1], *span)
            parts = [each for each in members if not named.isdisjoint([each[0][:2], (each[0].file, 0)])]
        else:
            parts = [(source.origin_at(*address), *span)]
        for origin, start, stop in parts:
            origin = origin._replace(source=loader.source_names[slots[at]] if loader.source.source_names else None)
            step = block.start.step + 1 + row // block.batch_size
            yield {"step": step, **origin._asdict(), "start": int(start), "stop": int(stop)}
