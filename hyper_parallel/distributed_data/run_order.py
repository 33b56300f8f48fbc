"""A run's order: its sources, the settings of its phases, and what a state must agree with to be resumed."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import numpy as np

from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.errors import ConfigError, StateError
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.logger import logger
from hyper_parallel.data.mixture.changes import describe_change
from hyper_parallel.data.mixture.encoding import to_json
from hyper_parallel.data.mixture.fim import MARKERS
from hyper_parallel.data.mixture.position import PhaseSettings
from hyper_parallel.data.mixture.sources import Mixture
from hyper_parallel.data.mixture.weights import constant, shares_at
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.distributed_data.balance import GROUPED_STEPS
from hyper_parallel.distributed_data.micro_batch_balance import BALANCE_VERSION
from hyper_parallel.distributed_data.phases import (
    Change,
    Phase,
    PhaseSchedule,
    Reweighing,
    complete_phases,
    open_sources,
    with_change,
)
from hyper_parallel.distributed_data.planner import NO_LIMIT, OVERSIZED, POLICY_SETTINGS, Planner
from hyper_parallel.distributed_data.reweighing import RunWeights
from hyper_parallel.distributed_data.state import Cursor, State, check_layout, check_settings, unpack_cursor
from hyper_parallel.distributed_data.truncation import may_hold_chats

STRATEGY = "data.stopping_strategy"
EARLIER_DEFAULTS = "the defaults of an earlier release"
_BLEND_SETTINGS = ("data.weight_unit", STRATEGY, "data.blend_strategy")


class EarlierOrderError(StateError):
    """A step cannot be replayed, because an earlier release ran it in an order of its own."""


class RunOrder:
    """Makes, moves and checks cursors. It holds none itself.

    mixture: the sources, as the last state that was resumed knows them.
    phases: as they were given, with every value set.
    phase_schedule: the settings that follow from those and from the data.
    checks: each raises if the recipe would train wrongly. They wait for the first step, when the state is known.
    keeps_earlier_defaults: an earlier release began the run, so it keeps its documents, and `checks` only warn.
    reopen: opens the dataset again, with or without those defaults. None where they change nothing.
    """

    checks: Sequence[Callable[[], None]] = ()
    keeps_earlier_defaults = False
    reopen: Callable[[bool], Dataset] | None = None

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
    ) -> None:
        self.dataset, self.sampler, self.planner, self.drop_last = dataset, sampler, planner, drop_last
        self.micro_batch_size, self.dp_size = micro_batch_size, dp_size
        if any(phase.seq_len == planner.seq_len for phase in phases):
            planner = planner.with_max_length(None)
        self._given_planner = planner
        self._given_phases, self._passed_checks = phases, list[Callable[[], None]]()
        open_sources(dataset, phases)
        mixture = self.new_mixture()
        self.phases = complete_phases(Phase(0, planner.seq_len, batch_size, mixture.weights), phases)
        if dataset.gives_rows and any(phase.seq_len != planner.seq_len for phase in self.phases):
            raise ConfigError("The rows of data=gpt have one length, so phases cannot set seq_len. Use data=indexed.")
        self.is_sharded = mixture.parts > 1
        self.balance = "none" if self.is_sharded else planner.balance
        mixture.check_exclusions()
        self.follow(mixture)

    def check_recipe(self) -> None:
        """Make the `checks`, unless they have been passed."""
        for check in self.checks:
            try:
                check()
            except ConfigError as error:
                if not self.keeps_earlier_defaults:
                    raise
                logger.warning("The run goes on as an earlier release began it. A new one would be refused: %s", error)
            else:
                self._passed_checks.append(check)
        self.checks = ()

    def new_mixture(self, saved_settings: Mapping[str, Any] = {}, kind: type[Mixture] = Mixture) -> Mixture:
        """An unset stopping strategy or `packing.oversized` takes up that of the state which has `saved_settings`."""
        planner = self._given_planner.resumed(saved_settings) if saved_settings else self._given_planner
        mixture = kind(self.dataset, self.sampler, cache(planner.resized), planner.window, self.dp_size)
        if mixture.blend is not None and mixture.named_strategy is None:
            mixture.named_strategy = saved_settings.get(STRATEGY)
        return mixture

    def follow(self, mixture: Mixture) -> None:
        """Go by this mixture and by the phases that were given, whatever history a replay has followed."""
        self.phase_schedule = PhaseSchedule([(phase.start, self.settings_of(phase, mixture)) for phase in self.phases])
        self.mixture, self.planner = mixture, self.planner_in(mixture)
        self._follows_history = False
        # The settings of the last few phases that `set_weights` has changed.
        self._reweighed: tuple[tuple[tuple[Reweighing, int], PhaseSettings], ...] = ()

    def planner_for(self, seq_len: int) -> Planner:
        return cast(Planner, self.mixture.policy(seq_len))

    def planner_in(self, mixture: Mixture) -> Planner:
        return cast(Planner, mixture.policy(self.planner.seq_len))

    def limit_samples(self, max_length: int) -> None:
        """Go by a model's context, where no `seq_len` was given. Call it before a state is resumed."""
        if self._given_planner.max_length is not None:
            self._given_planner = self._given_planner.with_max_length(max_length)
            self.follow(self.new_mixture())

    def set_batch_size(self, rows: int) -> None:
        """Give every phase this batch size, as a resume with it would. No iteration may be under way."""
        self.phases = [phase._replace(global_batch_size=rows) for phase in self.phases]
        self.follow(self.mixture)

    @contextmanager
    def cutting(self) -> Iterator[None]:
        """For a while, go by `packing.oversized=cut` unless another is named."""
        mixture = self.mixture
        self.follow(self.new_mixture({OVERSIZED: "cut"}))
        try:
            yield
        finally:
            self.follow(mixture)

    def settings_of(self, phase: Phase, mixture: Mixture) -> PhaseSettings:
        assert phase.seq_len and phase.global_batch_size and phase.weights
        grouped_steps = 0 if self.balance != "window" else 1 if self.planner.window else GROUPED_STEPS
        sources = mixture.source_settings(phase.weights, mixture.rules(phase.where or {}, phase.repeats or {}))
        for key in sources["fim"]:
            self._check_fim(mixture.readers[key].option, phase.seq_len)
        return PhaseSettings(phase.seq_len, phase.global_batch_size, self.drop_last, grouped_steps, **sources)

    def _check_fim(self, option: str, seq_len: int) -> None:
        planner = self.planner
        for is_there, other in (
            (planner.share_prefixes, "packing.share_prefixes"),
            (planner.takes_groups, "a source of pairs or of groups of turns"),
            (planner.has_own_plan, f"{type(planner).__qualname__}.plan, which takes documents whole"),
            (seq_len <= MARKERS, f"a seq_len of {seq_len}, which its markers would fill"),
        ):
            if is_there:
                raise ConfigError(f"{option}.fim does not go with {other}. Unset one.")

    def phase_at(self, tokens: int) -> Phase:
        return next(phase for phase in reversed(self.phases) if phase.start <= tokens)

    def settings_at(self, cursor: Cursor, tokens: int | None = None) -> PhaseSettings:
        """Those of the step that follows a cursor, or of the later one that follows so many `tokens`."""
        tokens = cursor.total if tokens is None else tokens
        if cursor.reweighing is None or self._follows_history:
            return self.phase_schedule.at(tokens)
        name, known = (cursor.reweighing, self.phase_at(tokens).start), self._reweighed
        if (settings := next((settings for each, settings in known if each == name), None)) is None:
            settings = self._settings_under(cursor.reweighing, tokens, self.mixture)
            self._reweighed = (name, settings), *known[:2]
        return settings

    def _settings_under(self, reweighing: Reweighing | None, tokens: int, mixture: Mixture) -> PhaseSettings:
        weights = self.weights_in(mixture).at(reweighing, tokens)
        return self.settings_of(self.phase_at(tokens)._replace(weights=weights), mixture)

    def weights_in(self, mixture: Mixture) -> RunWeights:
        return RunWeights(mixture, self._given_phases)

    def open_more(self, keys: Sequence[str]) -> None:
        """Open sources during a run, with the checks of its start. After a refusal, they are closed again."""
        dataset, mixture = self.dataset, self.mixture
        kind = dataset.has_groups, dataset.has_pairs, dataset.media_layout
        try:
            mixture.open(keys)
            if kind != (dataset.has_groups, dataset.has_pairs, dataset.media_layout):
                raise ConfigError(
                    f"The loader was built without {', '.join(map(mixture.name_of, keys))}, whose samples need other "
                    "batches. Give it a weight in the config, and call set_weights with 0 before the first step."
                )
            mixture.raise_refusals()
            mixture.check_exclusions()
            for check in self._passed_checks:
                check()
        except Exception:
            mixture.forget(keys)
            raise

    def shares_by_name(self, cursor: Cursor) -> dict[str, float]:
        weights = shares_at(self.settings_at(cursor), cursor.total)
        total, keys = math.fsum(weights.values()), zip(self.mixture.names, self.mixture.keys, strict=True)
        return {name: weights.get(key, 0) / total for name, key in keys}

    def tokens_by_name(self, cursor: Cursor) -> dict[str, int] | None:
        if not cursor.counts_all_tokens:
            return None
        seen = dict.fromkeys(self.mixture.names, 0)
        for key, count in cursor.tokens.items():
            name = self.mixture.name_of(key)
            seen[name] = seen.get(name, 0) + count
        return seen

    def passes_at(self, cursor: Cursor) -> dict[str, tuple[int, float]]:
        """`Mixture.passes`, for every open source."""
        everything = self.mixture.source_settings(dict.fromkeys(self.mixture.names, constant(1)))
        settings = self.settings_at(cursor)
        return self.mixture.passes(cursor.undelivered(), settings._replace(**everything)._replace(rules=settings.rules))

    def has_run_out(self, cursor: Cursor) -> bool:
        """Whether a cursor stands at the start of an epoch for which no source has a pass left."""
        is_at_start = not cursor.epoch_step and cursor.begun is None
        return is_at_start and self.mixture.has_run_out(cursor.window, self.settings_at(cursor))

    def start(self, epoch: int = 0, previous: Cursor | None = None) -> Cursor:
        """An epoch's start, for a run that has come as far as `previous`."""
        position = self.mixture.start(epoch)
        past = previous or Cursor(epoch, 0, 0, position)
        # A blend that leaves an epoch early keeps its place in each source, or documents would come twice. So does a
        # lone dataset whose passes count towards a limit.
        keeps_place = self.mixture.blend is not None or self.settings_at(past).has_limits
        if keeps_place and past.step > 0 and epoch > past.epoch:
            position = past.undelivered().in_next_epoch()
        cursor = Cursor(epoch, past.step, 0, position._replace(tokens=past.total), tokens=past.tokens)
        cursor = cursor._replace(counts_all_tokens=past.counts_all_tokens, history=past.history if past.step else ())
        cursor = cursor._replace(reweighing=past.reweighing)
        return record_change(cursor, self.settings_at(cursor), is_jump=bool(past.step or epoch))

    def enter(self, cursor: Cursor, settings: PhaseSettings) -> Cursor:
        """The cursor under these settings. If they change the rows, what its window has not delivered is drawn anew."""
        before = cursor.history[-1].settings
        if settings == before:
            return cursor
        cursor = cursor if settings.keeps_rows_of(before) else cursor.at(cursor.undelivered())
        # The length of an epoch is counted from the batch sizes in its history, so none of those is forgotten.
        return record_change(cursor, settings, is_call=cursor.follows_call and settings[:2] == before[:2])

    def epoch_so_far(self, cursor: Cursor) -> list[tuple[int, int, int]]:
        """The epoch's finished steps, as (steps before, steps, batch size) for each stretch of one size."""
        first, history = cursor.step - cursor.epoch_step, cursor.history
        if len(self.phases) == 1:
            return [(first, cursor.epoch_step, self.settings_at(cursor).global_batch_size)]
        edges = [first, *(max(change.step, first) for change in history[1:]), cursor.step]
        sizes = (change.settings.global_batch_size for change in history)
        return [(edges[at], edges[at + 1] - edges[at], size) for at, size in enumerate(sizes)]

    def cost_fingerprint(self) -> str:
        probe = np.array([1, 7, 1000, 4093, 131_071], np.int64)
        return fingerprint(np.asarray(self.planner.cost_model(probe, np.arange(6), probe), np.int64).tolist())

    def fixed_settings(self, mixture: Mixture) -> dict[str, Any]:
        """What must be the same for a state to resume."""
        planner = self.planner_in(mixture)
        settings = {**self.sampler.settings(), **planner.settings(), "packing.window": planner.window}
        settings["the number of ranks that own shards"] = mixture.parts
        settings |= {EARLIER_DEFAULTS: True} if self.keeps_earlier_defaults else {}
        if mixture.blend is not None:
            by_rank = "local_weighted" if self.dataset.sharded else "global_interleave"
            settings |= zip(_BLEND_SETTINGS, (mixture.blend.weight_unit, mixture.named_strategy, by_rank), strict=True)
        return settings

    def step_layout(self, tokens: int) -> dict[str, Any]:
        """What decides how the rows of the step after so many tokens are dealt to micro-batches."""
        return {
            "the number of data-parallel ranks": self.dp_size,
            "dataloader.global_batch_size": self.phase_at(tokens).global_batch_size,
            "dataloader.micro_batch_size": self.micro_batch_size,
            "dataloader.drop_last": self.drop_last,
            "packing.balance": self.balance + f", in version {BALANCE_VERSION}" * (self.balance == "lockstep"),
            "the cost model (packing.attention_ratio)": self.cost_fingerprint(),
        }

    def _layout(self, cursor: Cursor, mixture: Mixture) -> dict[str, Any]:
        """All that must be the same to resume inside the step that follows a cursor."""
        settings = self._settings_under(cursor.reweighing, cursor.total, mixture)
        return self.step_layout(cursor.total) | {
            "packing.seq_len": settings.seq_len,
            "the blend's weights": "by size" if settings.by_size else to_json(settings.weights),
            "max_passes": settings.max_passes,
            "exclude": to_json(settings.excluded),
            "the data": mixture.fingerprints(settings),
            "the groups and max_tokens": to_json(settings.groups) or None,
            "fim": to_json(settings.fim) or None,
            "where and repeats": to_json(settings.rules) or None,
        }

    def fingerprints(self, cursor: Cursor) -> dict[str, Any]:
        """What all ranks must agree on."""
        phases = {"phases": fingerprint(self.phases)} if len(self.phases) > 1 else {}
        mixture = self.mixture
        chosen = {f"what is chosen of {each.option}": each.table.selections for each in mixture.readers.values()}
        data = mixture.fingerprints() | {name: fingerprint(own) for name, own in chosen.items() if own}
        return {**data, **self.fixed_settings(mixture), **self._layout(cursor, mixture), **phases}

    def state(self, cursor: Cursor, mixture: Mixture | None = None) -> State:
        mixture = mixture or self.mixture
        layout = self._layout(cursor, mixture) if cursor.micro_batch else None
        return State(cursor, mixture.identities(), self.fixed_settings(mixture), layout)

    def check_fixed_settings(self, saved: Mapping[str, Any], mixture: Mixture) -> None:
        """A lone dataset may join a blend or leave it, so a blend's own settings count only between two blends.

        A run that has cut no chat so far may name `packing.oversized`, as it must once a stream has met a long one.
        """
        current = self.fixed_settings(mixture)
        skipped: tuple[str, ...] = () if (STRATEGY in saved) == (STRATEGY in current) else _BLEND_SETTINGS
        has_chats = mixture.exchanges or any(may_hold_chats(own.dataset) for own in mixture.readers.values())
        if saved.get(OVERSIZED) == current[OVERSIZED] or (saved.get(OVERSIZED) is None and has_chats):
            skipped += POLICY_SETTINGS
        check_settings(*({name: own[name] for name in own if name not in skipped} for own in (saved, current)))

    def check_grouping(self, cursor: Cursor) -> None:
        if cursor.grouping is not None and cursor.grouping.costs != self.cost_fingerprint():
            raise StateError(
                "The state's window was grouped by packing.balance=window under another cost model. "
                "Set packing.attention_ratio and packing.cost_model back."
            )

    def resume(self, saved: State, quiet: bool = False) -> Cursor:
        """Take up a state, and return its cursor. After a refusal, nothing has changed."""
        cursor, mixture = saved.cursor, self.new_mixture(saved.settings)
        self.check_fixed_settings(saved.settings, mixture)
        notes = mixture.resume(saved.sources)
        weights = self.weights_in(mixture)
        if cursor.reweighing and cursor.reweighing.config != weights.identify(cursor.reweighing.tokens):
            cursor = cursor._replace(reweighing=None)
            notes.append("the configured weights have changed, and replace those of set_weights")
        mixture.open(weights.closed_sources(cursor.reweighing, cursor.total))
        if cursor.micro_batch:
            check_layout(saved.layout or {}, self._layout(cursor, mixture))
        self.check_grouping(cursor)
        mixture.check_rules(cursor.undelivered(), self._settings_under(cursor.reweighing, cursor.total, mixture))
        current = self.fixed_settings(mixture)
        before, policy = ({name: own.get(name) for name in POLICY_SETTINGS} for own in (saved.settings, current))
        if before != policy:
            if cursor.micro_batch:
                check_layout(before, policy)
            cursor = record_change(cursor.at(cursor.undelivered()), cursor.history[-1].settings, is_jump=True)
            notes.append(f"{OVERSIZED}={policy[OVERSIZED]} applies to chats and pairs")
        if not cursor.counts_all_tokens and len(self.phases) > 1:
            raise StateError("The state has no count of its tokens, which phases go by. Unset them.")
        self.follow(mixture)
        if quiet:
            return cursor
        if mixture.blend is not None and mixture.named_strategy != mixture.blend.stopping_strategy:
            logger.info("The run keeps %s=%s, under which its state was saved.", STRATEGY, mixture.named_strategy)
        if self.planner.oversized != self._given_planner.oversized:
            logger.info("The run keeps %s=%s, under which its state was saved.", OVERSIZED, self.planner.oversized)
        if notes := notes + describe_change(cursor.history[-1].settings, self.settings_at(cursor), mixture.name_of):
            logger.info("From step %s on: %s.", f"{cursor.step + 1:,}", "; ".join(notes))
        return cursor

    def rewind(self, saved: State, step: int, known: Cursor | None = None) -> Cursor:
        """Resume, and follow the state's history in place of the phases. Returns a cursor from which `step` is reached.

        known: an earlier cursor of the same run, which is used unless the history has a later one.
        """
        cursor = self.resume(saved._replace(cursor=saved.cursor._replace(micro_batch=0)), quiet=True)
        if step > cursor.step:
            return cursor
        history = cursor.history
        if migrated := [change.step for change in history if change.is_migration and change.step >= step]:
            raise EarlierOrderError(
                f"An earlier release ran the steps up to {migrated[-1]:,}, in an order that this one does not have. "
                f"Replay step {step:,} with that release, or set task.step or task.first_step to {migrated[-1] + 1} "
                "or more."
            )
        for until in [change.forgotten_until for change in history if change.step < step <= change.forgotten_until]:
            raise StateError(
                f"This state keeps only the latest calls of set_weights, so it replays the steps from {until + 1:,} "
                f"on. For step {step:,}, give a state that was saved soon after it."
            )
        starts = [cursor.total, *(start for start in self.phase_schedule.starts if start > cursor.total)]
        coming = PhaseSchedule([(start, self.settings_at(cursor, start)) for start in starts])
        self.phase_schedule, self._follows_history = coming.after(history, cursor.total), True
        if (planner := self.planner).oversized is None:  # no step that has run was refused, whatever its rows' length
            self.mixture.policy = cache(lambda seq_len: planner.resized(seq_len).with_max_length(NO_LIMIT))
        past = [change for change in history if change.step < step]
        first = max(at for at, change in enumerate(past) if not at or change.restart or change.is_jump)
        if known is not None and known.step > past[first].step:
            start, first = known, max(at for at, change in enumerate(past) if change.step <= known.step)
        elif (restart := past[first].restart) is not None:
            start = unpack_cursor(restart)._replace(history=history[: first + 1])
        elif past[first].is_jump:
            cause = "was migrated" if past[first].is_migration else "changed its place, as set_epoch does,"
            raise StateError(
                f"The run {cause} after step {past[first].step:,}, and this state no longer says where it went on. "
                f"To replay step {step:,}, give a state that was saved nearer to it."
            )
        else:
            start = Cursor(0, 0, 0, self.mixture.start(0), history=history[:1])
        for change in past[first:]:
            self.mixture.open(change.settings.weights)
        return start


def record_change(cursor: Cursor, settings: PhaseSettings, **flags: bool) -> Cursor:
    """The cursor with a `Change` to these settings added to its history."""
    change = Change(cursor.step, cursor.total, settings, **flags)  # type: ignore[arg-type]
    return cursor._replace(history=with_change(cursor.history, change, cursor.packed))
