"""A run's course: the version of the order that it follows, its changes, and what a state must agree with."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hyper_parallel.data.blend.dataset import BlendDataset
from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.errors import ConfigError, StateError, check_integer
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.logger import logger
from hyper_parallel.data.mixture.leg import Leg
from hyper_parallel.data.mixture.packed import unpack_json
from hyper_parallel.data.mixture.sources import LONE_NAME, Mixture, orders_itself
from hyper_parallel.data.samplers import STRATA, Sampler
from hyper_parallel.data.windows import DIRECT_WINDOW, EXCHANGE_WINDOW, Order, Position, open_windows
from hyper_parallel.distributed_data.balance import GROUPED_STEPS
from hyper_parallel.distributed_data.micro_batch_balance import BALANCE_VERSION
from hyper_parallel.distributed_data.planner import Planner
from hyper_parallel.distributed_data.recipe import Phase, Timeline, last_leg, legs_of, open_sources, record, unfold
from hyper_parallel.distributed_data.state import STATE_VERSION, Cursor, State

_SECOND_PACKING = 2  # the version of the packers that version 2 of the order has


class Course:
    """source: the windows of version 1.  mixture: the sources of version 2, while the run follows that."""

    def __init__(
        self,
        dataset: Dataset,
        sampler: Sampler,
        planner: Planner,
        batch_size: int,
        micro_batch_size: int,
        dp_size: int,
        drop_last: bool,
        phases: Sequence[Phase],
        version: int,
    ) -> None:
        check_integer("dataloader.order_version", version, most=STATE_VERSION)
        self.dataset, self.sampler, self.planner, self.drop_last = dataset, sampler, planner, drop_last
        self.micro_batch_size, self.dp_size = micro_batch_size, dp_size
        self.names = list(dataset.source_names) or [LONE_NAME]
        self._blend = blend = dataset if isinstance(dataset, BlendDataset) else None
        weights = blend.weights if blend else {name: [[0.0, 1.0]] for name in self.names}
        self.phases = unfold(Phase(0, planner.seq_len, batch_size, weights), phases)
        open_sources(dataset, phases)
        self._order = Order(sampler, planner.window, dp_size, planner.kept_tokens)
        self.source = open_windows(dataset, self._order)
        self.sharded = dp_size > 1 and (sampler.data_sharding or dataset.sharded)
        self.balance = "none" if self.sharded else planner.balance
        self.mixture: Mixture | None = None

        cause = "dataloader.order_version=1" if version == 1 else self._keeps_first_order()
        if cause and (option := self._needs_second_order()):
            raise ConfigError(f"{option} needs version 2 of the order, and {cause} keeps version 1. Unset one of them.")
        if cause and version > 1 and blend and blend.stopping_strategy != "all_exhausted_without_replacement":
            logger.warning(
                f"{cause} keeps version 1 of the order, in which every epoch starts all sources again. Some documents "
                "then come twice before others have come once."
            )
        self._follow(None if cause else Mixture(dataset, self._order))

    def _keeps_first_order(self) -> str | None:
        if self.dataset.sharded:
            return "data.blend_strategy=local_weighted"
        if self.sampler.data_sharding:
            return "dataloader.data_sharding"
        if not isinstance(self.planner, Planner) or type(self.planner).plan is not Planner.plan:
            return "a planner with its own plan()"
        if not isinstance(self.sampler, Sampler):
            return "a sampler that is no Sampler"
        return "data with an order of its own, such as data=gpt," if orders_itself(self.dataset) else None

    def _needs_second_order(self) -> str | None:
        for number, phase in enumerate(self.phases[1:]):
            for name in ("seq_len", "weights"):
                if getattr(phase, name) != getattr(self.phases[0], name):
                    return f"phases.{number}.{name}"
        if getattr(self.sampler, "strata", None) not in (None, STRATA):
            return "dataloader.sampler.strata"
        sources = {f"data.sources.{name}": each for name, each in self._blend.opened.items()} if self._blend else {}
        for option, source in (sources or {"data": self.dataset}).items():
            for name, value in source.source_limits._asdict().items():
                if value:
                    return f"{option}.{name}"
        return None

    def _follow(self, mixture: Mixture | None) -> None:
        self.mixture = mixture
        self.timeline = Timeline([(phase.start, self._leg(phase, mixture)) for phase in self.phases])

    def _leg(self, phase: Phase, mixture: Mixture | None) -> Leg:
        assert phase.seq_len and phase.global_batch_size and phase.weights
        sources = mixture.by_key(phase.weights) if mixture else {name: {} for name in Leg._fields[4:]}
        regroups = 0 if self.balance != "window" else 1 if self.planner.window else GROUPED_STEPS
        return Leg(phase.seq_len, phase.global_batch_size, self.drop_last, regroups, **sources)

    @property
    def version(self) -> int:
        return 1 if self.mixture is None else 2

    @property
    def keys(self) -> list[str]:
        return self.names if self.mixture is None else self.mixture.keys

    def tokens_by_name(self, cursor: Cursor) -> dict[str, int] | None:
        if cursor.tokens is None:
            return None
        seen = dict.fromkeys(self.names, 0)
        for key, count in cursor.tokens.items():
            name = key if self.mixture is None else self.mixture.name_of(key)
            seen[name] = seen.get(name, 0) + count
        return seen

    def phase_at(self, tokens: int) -> Phase:
        return next(phase for phase in reversed(self.phases) if phase.start <= tokens)

    def passes_at(self, cursor: Cursor) -> dict[str, tuple[int, float]]:
        """For each open source that has been drawn from, `Mixture.passes`."""
        if self.mixture is None:
            return {}
        everything = self.mixture.by_key({name: [[0, 1]] for name in self.names})
        return self.mixture.passes(cursor.undelivered(), self.timeline.at(cursor.total)._replace(**everything))

    def has_run_out(self, cursor: Cursor) -> bool:
        if self.mixture is None or cursor.epoch_step:
            return False
        return self.mixture.has_run_out(cursor.window, self.timeline.at(cursor.total))

    def start(self, epoch: int, previous: Cursor | None) -> Cursor:
        """An epoch's start, for a run that has come as far as `previous`."""
        past = previous or Cursor(epoch, 0, 0, {}, tokens={})
        if self.mixture is None:
            position = self.source.start(epoch, previous.window if previous else None)
            return Cursor(epoch, past.step, 0, position, tokens=past.tokens)
        # A blend that leaves an epoch early keeps its place in each source, or documents would come twice.
        goes_on = self._blend is not None and past.step > 0 and epoch > past.epoch
        position = {**self.mixture.start(epoch, past.undelivered() if goes_on else None), "tokens": past.total}
        place, is_jump = [epoch, 0, position, past.tokens], bool(past.step or epoch)
        history = record(
            past.history if past.step else (), past.step, past.total, self.timeline.at(past.total), place, is_jump
        )
        return Cursor(epoch, past.step, 0, position, tokens=past.tokens, history=history)

    def following(self, epoch: int, after: Position) -> Position:
        """The start of the epoch that follows the last window of the one before."""
        return (self.mixture or self.source).start(epoch, after)

    def enter(self, cursor: Cursor, leg: Leg) -> Cursor:
        """The cursor under `leg`. Where that is a change, what the window has not delivered is drawn anew."""
        before = last_leg(cursor.history)
        if before is None or leg == before:
            return cursor
        if not leg.keeps_rows_of(before):
            cursor = Cursor(*cursor[:3], cursor.undelivered(), tokens=cursor.tokens, history=cursor.history)
        place = [cursor.epoch, cursor.epoch_step, cursor.window, cursor.tokens]
        return cursor._replace(history=record(cursor.history, cursor.step, cursor.total, leg, place))

    def epoch_so_far(self, cursor: Cursor) -> list[tuple[int, int, int]]:
        """The epoch's finished steps, as (steps before, steps, batch size) for each stretch of one size."""
        first, history = cursor.step - cursor.epoch_step, cursor.history
        if len(self.phases) == 1 or not history:
            return [(first, cursor.epoch_step, self.timeline.at(cursor.total).global_batch_size)]
        edges = [*(max(change["step"], first) for change in history), cursor.step]
        return [
            (edges[at], edges[at + 1] - edges[at], leg.global_batch_size) for at, leg in enumerate(legs_of(history))
        ]

    def packer(self, seq_len: int) -> Planner:
        """For the windows of version 2."""
        planner = self.planner.resized(seq_len)
        planner.packing_version = _SECOND_PACKING
        return planner

    def cost_fingerprint(self) -> str:
        probe = np.array([1, 7, 1000, 4093, 131_071], np.int64)
        return fingerprint(np.asarray(self.planner.cost_model(probe, np.arange(6), probe), np.int64).tolist())

    def _describe(self, cursor: Cursor, mixture: Mixture | None) -> State:
        settings = {**self.sampler.settings(), **self.planner.settings(), **self.source.settings()}
        phase = self.phase_at(cursor.total)
        layout = {
            "the number of data-parallel ranks": self.dp_size,
            "dataloader.global_batch_size": phase.global_batch_size,
            "dataloader.micro_batch_size": self.micro_batch_size,
            "dataloader.drop_last": self.drop_last,
            "packing.balance": self.balance + f", in version {BALANCE_VERSION}" * (self.balance == "lockstep"),
            "the cost model (packing.attention_ratio)": self.cost_fingerprint(),
            "the blend's weights": self.source.step_settings(),
        }
        if mixture is None:
            return State(cursor, self.source.fingerprints(), settings, layout)
        settings.pop("packing.seq_len", None)
        settings["packing version"] = _SECOND_PACKING
        settings.pop("the number of ranks that own shards", None)
        leg = self._leg(phase, mixture)
        layout |= {"packing.seq_len": leg.seq_len, "the blend's weights": leg.weights, "max_passes": leg.max_passes}
        layout |= {"exclude": leg.excluded, "the data": mixture.fingerprints(leg)}
        return State(cursor, mixture.fingerprints(), settings, layout)

    def fingerprints(self, cursor: Cursor) -> dict[str, Any]:
        """What all ranks must agree on."""
        state = self._describe(cursor, self.mixture)
        phases = {"phases": fingerprint(self.phases)} if len(self.phases) > 1 else {}
        return {**state.data, **state.settings, **(state.layout or {}), **phases}

    def state(self, cursor: Cursor) -> State:
        return self._describe(cursor, self.mixture)._replace(sources=self.mixture.saved() if self.mixture else None)

    def resume(self, saved: State, quiet: bool = False) -> Cursor:
        """The state's cursor, in its own version of the order. After a refusal, nothing has changed."""
        cursor, mixture, notes = saved.cursor, None, []
        if saved.sources is None:
            former = self.dataset.former_fingerprints()
            saved = saved._replace(data={name: former.get(known, known) for name, known in saved.data.items()})
            self._check_first_order(saved)
        else:
            if cause := self._keeps_first_order():
                raise StateError(f"The state is in version 2 of the order, and {cause} keeps version 1. Set that back.")
            mixture = Mixture(self.dataset, self._order, quiet=self.mixture is not None)
            notes = mixture.resume(saved.sources)
            current = self._describe(cursor, mixture)
            _as_settings_of(saved, current).check(current)
            # Settings name an unset window by its usual size, though under balance=window it grows.
            begun = last_leg(cursor.history) if cursor.micro_batch else None
            if begun and begun.regroups != self._leg(self.phase_at(cursor.total), mixture).regroups:
                raise StateError(
                    "The state was saved inside a step, and packing.window has been set or unset since. "
                    "Set that back, or load a state that was saved at a step's end."
                )
        if cursor.grouping is not None and cursor.grouping.get("costs") != self.cost_fingerprint():
            raise StateError(
                "The state's window was grouped by packing.balance=window under another cost model. "
                "Set packing.attention_ratio and packing.cost_model back."
            )
        if mixture is None:
            self.source.resume(cursor.window, saved.data)
            if self.mixture is not None and not quiet:
                logger.info("The state is in version 1 of the order, and the run goes on in that.")
        self._follow(mixture)
        if mixture and (before := last_leg(cursor.history)):
            notes += mixture.describe_change(before, self.timeline.at(cursor.total))
        if notes and not quiet:
            logger.info("From step %s on: %s.", f"{cursor.step + 1:,}", "; ".join(notes))
        return cursor

    def _check_first_order(self, saved: State) -> None:
        if option := self._needs_second_order():
            raise StateError(f"{option} needs version 2 of the order, and the state is in version 1. Unset it.")
        if saved.cursor.tokens is None and len(self.phases) > 1:
            raise StateError("The state has no count of its tokens, which phases go by. Unset them.")
        saved.check(self._describe(saved.cursor, None))
        if not saved.cursor.window.keys() >= self.source.start(0, None).keys():
            raise StateError("The loader state is damaged: its window is missing or wrong.")

    def rewind(self, saved: State, step: int, known: Cursor | None = None) -> Cursor:
        """Resume, and have the timeline follow the state's history. Returns a cursor that `step` comes after.

        known: an earlier one of the same run, to be used unless there is a later one.
        """
        cursor = self.resume(saved._replace(cursor=saved.cursor._replace(micro_batch=0)), quiet=True)
        if step > cursor.step:
            return cursor
        if self.mixture is None:
            return known or self.start(0, None)
        history = cursor.history
        self.timeline = self.timeline.after(history, cursor.total)
        past = [change for change in history if change["step"] < step]
        first = max(at for at, change in enumerate(past) if not at or change.get("place") or "jump" in change)
        if known is not None and known.step > past[first]["step"]:
            start, first = known, max(at for at, change in enumerate(past) if change["step"] <= known.step)
        elif past[first].get("place"):
            epoch, epoch_step, position, tokens = unpack_json(past[first]["place"])
            start = Cursor(
                epoch, past[first]["step"], epoch_step, position, tokens=tokens, history=history[: first + 1]
            )
        elif "jump" in past[first]:
            raise StateError(f"set_epoch moved the run before step {step:,}, too long ago. Give an earlier state.")
        else:
            start = Cursor(0, 0, 0, self.mixture.start(0), tokens={}, history=history[:1])
        for leg in list(legs_of(history))[first : len(past)]:
            self.mixture.open(leg.weights)
        return start

    def forget_history(self) -> None:
        """Undo `rewind`'s timeline."""
        self._follow(self.mixture)


def _as_settings_of(saved: State, current: State) -> State:
    """A lone dataset has no settings of a blend, and names its default window by its size."""
    if ("data.weight_unit" in saved.settings) == ("data.weight_unit" in current.settings):
        return saved
    settings = {name: value for name, value in saved.settings.items() if name in current.settings}
    windows = {each.settings["packing.window"] for each in (saved, current)}
    if None in windows and windows <= {None, DIRECT_WINDOW, EXCHANGE_WINDOW}:
        del settings["packing.window"]
    return saved._replace(settings={**current.settings, **settings})
