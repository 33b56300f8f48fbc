"""What the rest of a run will take from each source, across its epochs and phases."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.hashing import spread
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.mixture.fim import expected_markers
from hyper_parallel.data.mixture.position import EVERY_RECORD, PhaseSettings, SelectionRule
from hyper_parallel.data.mixture.readers import SourceReader
from hyper_parallel.data.mixture.sized_reader import SizedReader
from hyper_parallel.data.mixture.sources import EACH_ONCE
from hyper_parallel.data.mixture.stream_reader import StreamReader
from hyper_parallel.data.mixture.weights import shares_at
from hyper_parallel.distributed_data.dataset_reader import DatasetReader, LoadJob
from hyper_parallel.distributed_data.planner import Planner
from hyper_parallel.distributed_data.run_order import RunOrder
from hyper_parallel.distributed_data.schema import Bins
from hyper_parallel.distributed_data.simulator import Simulator

# Up to these, every window is planned. Beyond them, the figures are estimates.
COUNTED_SAMPLES, _COUNTED_BY_READING, _COUNTED_EPOCHS = 5_000_000, 20_000, 500
# The records that a source's size is judged by, where lengths are free, cost a read, or cost a transform.
_MEASURED, _MEASURED_BY_READING, _READ = 1 << 14, 1024, 256
_NEAR = 1e-9
_SAMPLED_PHASES, _STRETCHES_PER_SLOPE = 8, 64


class SourceSize(NamedTuple):
    """The size of a source, found in a time that does not grow with it.

    metadata: that of the samples of `probed` records.
    records: their number in the whole source, or None if only reading all of it would tell.
    tokens: those in the whole source, where that is known.
    """

    metadata: Metadata
    probed: int
    records: float | None
    tokens: int | None = None
    fim_rate: float = 0.0

    @classmethod
    def of(cls, loading: DatasetReader, reader: SourceReader, rule: SelectionRule) -> "SourceSize":
        """Of what a rule chooses, with every copy."""
        source, records = reader.dataset, reader.estimate_records(rule)
        fim_rate, is_known = source.fim.rate if source.fim else 0.0, True
        if isinstance(reader, StreamReader):
            items, _, is_rough = source.first_records
            chosen = np.repeat(np.arange(len(items)), reader.first_copies(rule))
            items = [items[at] for at in chosen[spread(len(chosen), _READ)]] or items
            is_known = not is_rough and len(chosen) > 0
        else:
            assert isinstance(reader, SizedReader)
            most = _READ if not reader.is_measured else _MEASURED_BY_READING if source.counts_by_reading else _MEASURED
            indices = reader.sample(rule, most)
            if reader.is_measured:
                count = source.count_tokens if rule == EVERY_RECORD else lambda: reader.selection(rule).tokens
                tokens = count() if len(indices) < records else None
                return cls(source.metadata(indices), len(indices), records, tokens, fim_rate)
            items = indices.tolist()
        table = loading.load(LoadJob(reader.slot, items)).table
        return cls(table.metadata(np.arange(len(table))), len(items), records if is_known else None, None, fim_rate)

    def tokens_per_record(self, planner: Planner) -> float:
        """The mean tokens that the planner keeps of a record."""
        lengths = planner.kept_tokens(self.metadata)
        kept = int(lengths.sum()) + expected_markers(lengths, planner.seq_len, self.fim_rate)
        if self.tokens is not None and self.records:
            return self.tokens * kept / max(int(self.metadata.tokens.sum()), 1) / self.records
        return kept / max(self.probed, 1)

    def tokens_per_pass(self, planner: Planner) -> float | None:
        return None if self.records is None else self.records * self.tokens_per_record(planner)


class SampleLengths:
    """The lengths of the samples that a model sees in a phase. A piece of a split document is one sample."""

    def __init__(self, seq_len: int) -> None:
        self.seq_len, self._counts = seq_len, Counter[int]()

    def add(self, bins: Bins) -> None:
        lengths, counts = np.unique(bins.stops - bins.starts, return_counts=True)
        self._counts.update(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))

    def to_dict(self) -> dict[str, Any]:
        """`median` is the length of the sample that the middle token lies in. `full_row_share` counts tokens too."""
        lengths, counts = np.array(sorted(self._counts.items()) or [(0, 1)]).T
        tokens = lengths * counts
        return {
            "mean": float(tokens.sum() / counts.sum()),
            "median": int(lengths[tokens.cumsum().searchsorted(tokens.sum() / 2)]),
            "full_row_share": float(tokens[lengths >= self.seq_len].sum() / max(tokens.sum(), 1)),
        }


class Budget(NamedTuple):
    """A run ends with the first of these that it reaches."""

    tokens: float = math.inf
    steps: float = math.inf
    epochs: float = math.inf


@dataclass
class RunEstimate:
    """Where a run will end. The arrays have an entry for each source.

    epoch: it is infinite where the run's end cannot be told.
    other_tokens: those of sources that the run no longer has.
    passes: nan for a stream whose size is not known.
    repeats_at, runs_out_at: the step in which a source ends its first pass, and its last under `max_passes`, or nan.
    is_short: every source runs out before the budget does, by the options `limit_names`.
    repeats_every: where an epoch's end cannot be told, the run's tokens in each pass of a source that repeats.
    samples: how many the rest of the run has. Only an estimate counts them.
    curve: points of (step, each source's tokens).
    starts, lengths: for each phase that is reached, by its start: its first step, and the lengths of its samples.
    """

    names: list[str]
    step: float
    epoch: float
    other_tokens: int
    tokens: np.ndarray
    passes: np.ndarray
    repeats_at: np.ndarray
    runs_out_at: np.ndarray
    is_exact: bool = False
    is_short: bool = False
    limit_names: str = "max_passes"
    repeats_every: dict[str, float] = field(default_factory=dict)
    samples: float = 0
    curve: list[tuple[float, np.ndarray]] = field(default_factory=list)
    starts: dict[int, int] = field(default_factory=dict)
    lengths: dict[int, SampleLengths] = field(default_factory=dict)

    @property
    def total(self) -> float:
        return self.other_tokens + float(self.tokens.sum())

    def to_dict(self) -> dict[str, Any]:
        def whole(step: float) -> int | None:
            return None if math.isnan(step) else math.ceil(step)

        sources = {
            name: {
                "tokens": round(self.tokens[slot]),
                "passes": None if math.isnan(self.passes[slot]) else float(self.passes[slot]),
                "repeats_after_step": whole(self.repeats_at[slot]) if self.passes[slot] > 1 + _NEAR else None,
                "runs_out_at_step": whole(self.runs_out_at[slot]),
            }
            for slot, name in enumerate(self.names)
        }
        totals = {"steps": math.ceil(self.step), "tokens": round(self.total), "is_exact": self.is_exact}
        return {**totals, "is_short": self.is_short, "sources": sources}


class RunEstimator:
    """Looks ahead from a loader's cursor to the end of a budget, in one process and without moving the loader."""

    def __init__(self, loader: Any, budget: Budget) -> None:
        self.loader, self.budget, self.cursor = loader, budget, loader.cursor
        self.order: RunOrder = loader.schedule.order
        self.mixture = self.order.mixture
        self._readers = self.mixture.readers
        readers = map(self._readers.get, self.mixture.keys)
        self.caps = np.array([(each and each.max_passes) or math.inf for each in readers])
        self._size_of = cache(lambda key, rule: SourceSize.of(loader.reader, self._readers[key], rule))
        self._measure_source = cache(self._find_measures)

    def _find_measures(self, key: str, rule: SelectionRule, seq_len: int) -> tuple[float, float]:
        if key not in self._readers:
            return math.nan, 1
        size, planner = self._size_of(key, rule), self.order.planner_for(seq_len)
        return size.tokens_per_pass(planner) or math.nan, size.tokens_per_record(planner) or 1

    def _measure(self, settings: PhaseSettings) -> np.ndarray:
        """For each source: tokens per pass (nan if unknown), and mean tokens per record, as [2, sources]."""
        rules = ((key, settings.rules.get(key, EVERY_RECORD)) for key in self.mixture.keys)
        return np.array([self._measure_source(key, rule, settings.seq_len) for key, rule in rules], float).T

    def _share_of_pass(self, key: str, done: int, settings: PhaseSettings) -> float:
        """How far a source whose rule has changed is beyond `done` passes, as if each rule narrowed the widest."""
        parts = [part[key] for part in self.cursor.undelivered().parts if key in part and part[key].pass_number == done]
        groups = [each.group for part in parts for each in part.unread]
        rules = {each.rule for group in groups for each in (group, *group.earlier)}
        rules.add(settings.rules.get(key, EVERY_RECORD))
        size = np.max([self._measure_source(key, rule, settings.seq_len)[0] for rule in rules])
        return np.minimum(sum(part.tokens - (part.pass_start or 0) for part in parts) / size, 1)

    def _begin(self) -> RunEstimate:
        cursor, order = self.cursor, self.order
        tokens = np.array([cursor.tokens.get(key, 0) for key in self.mixture.keys], float)
        settings = order.settings_at(cursor)
        passes = tokens / self._measure(settings)[0]
        for key, (done, scale) in order.passes_at(cursor).items():
            slot = self.mixture.keys.index(key)
            passes[slot] = np.clip(passes[slot] * scale, done, done + 1)
            if any(change.settings.rules.get(key) != settings.rules.get(key) for change in cursor.history):
                passes[slot] = done + self._share_of_pass(key, done, settings)
        passes[tokens == 0] = 0
        other = cursor.total - int(tokens.sum())
        run = RunEstimate(
            self.mixture.names, cursor.step, cursor.epoch, other, tokens, passes, *np.full((2, len(tokens)), np.nan)
        )
        run.curve.append((cursor.step, tokens.copy()))
        run.limit_names = settings.limit_names
        return run

    def _enter(self, run: RunEstimate, before: PhaseSettings, settings: PhaseSettings) -> PhaseSettings:
        """Returns `settings`. Where they choose more of a source, what it has given is a smaller share of its pass."""
        if before.rules != settings.rules:
            old, new = (self._measure(settings._replace(rules=each.rules))[0] for each in (before, settings))
            was_used = np.isin(self.mixture.keys, list(before.weights.keys() & settings.weights.keys()))
            run.passes = run.passes - np.where(was_used & (new > old), (run.passes + _NEAR) % 1 * (1 - old / new), 0)
        return settings

    def can_count(self, estimate: RunEstimate) -> bool:
        most = _COUNTED_BY_READING if self.loader.schedule.exchanges else COUNTED_SAMPLES
        return estimate.samples <= most and estimate.epoch - self.cursor.epoch <= _COUNTED_EPOCHS

    def count(self) -> RunEstimate:
        """The exact figures, from planning every window."""
        run, budget, order, cursor = self._begin(), self.budget, self.order, self.cursor
        run.is_exact, latest = True, np.full(len(run.names), np.nan)
        blocks, settings = Simulator(self.loader).blocks(cursor), order.settings_at(cursor)
        while cursor.total < budget.tokens and cursor.step < budget.steps and cursor.epoch < budget.epochs:
            if order.has_run_out(cursor):
                run.is_short = True
                break
            block = next(blocks)
            first, counts = block.start.step, block.source_tokens
            steps = int(
                min(counts.sum(axis=1).searchsorted(budget.tokens - cursor.total), block.steps, budget.steps - first)
            )
            settings = self._enter(run, settings, order.settings_at(block.start))
            passes = run.passes + np.where(counts > 0, counts / self._measure(settings)[0], 0)[: steps + 1]
            ends_first = (run.passes < 1 - _NEAR) & (passes[-1] >= 1 - _NEAR)
            run.repeats_at[ends_first] = first + (passes >= 1 - _NEAR).argmax(axis=0)[ends_first]
            latest = np.where(counts[steps] > 0, first + (counts >= counts[steps]).argmax(axis=0), latest)
            phase_start = order.phase_at(cursor.total).start
            run.starts.setdefault(phase_start, first + 1)
            lengths = run.lengths.setdefault(phase_start, SampleLengths(block.seq_len))
            lengths.add(block.bins.between(0, steps * block.batch_size))
            run.tokens, run.passes, cursor = run.tokens + counts[steps], passes[-1], block.cursor(steps)
            run.curve.append((cursor.step, run.tokens))
        run.step, run.epoch = cursor.step, cursor.epoch
        run_out = self.mixture.run_out(cursor.undelivered(), order.settings_at(cursor))
        for key, (done, _) in order.passes_at(cursor).items():
            if done >= self.caps[slot := self.mixture.keys.index(key)]:
                run.runs_out_at[slot], run.passes[slot] = latest[slot], self.caps[slot]
            elif key in run_out:
                run.runs_out_at[slot], run.passes[slot] = latest[slot], np.minimum(run.passes[slot], self.caps[slot])
        return run

    def estimate_from_windows(self) -> RunEstimate:
        """`estimate`, with the rows' fill and the samples' lengths from one window of each of a few phases."""
        order, phases = self.order, self.order.phase_schedule
        sampled: dict[str, tuple[float, SampleLengths]] = {}

        def kind_at(tokens: int) -> str:
            return repr((phases.at(tokens).seq_len, phases.at(tokens).weights, phases.at(tokens).rules))

        for tokens in phases.starts:
            if kind_at(tokens) not in sampled and len(sampled) < _SAMPLED_PHASES:
                start = order.start(0, order.start()._replace(tokens={self.mixture.keys[0]: tokens}))
                with suppress(DataError):
                    block = next(Simulator(self.loader).epoch_blocks(start))
                    bins = Bins.concatenate([window.ungrouped for window in block.windows])
                    rows, lengths = bins.tokens[bins.tokens > 0], SampleLengths(block.seq_len)
                    lengths.add(bins)
                    sampled[kind_at(tokens)] = float(rows.mean()) / block.seq_len if len(rows) else 1.0, lengths
        fills = {kind: fill for kind, (fill, _) in sampled.items()}
        run = self.estimate(lambda tokens: fills.get(kind_at(tokens), [1.0, *fills.values()][-1]))
        run.lengths = {start: sampled[kind_at(start)][1] for start in run.starts if kind_at(start) in sampled}
        return run

    def estimate(self, fill: Callable[[int], float] | None = None) -> RunEstimate:
        """As if the sources flowed evenly. `fill` says how full rows are after so many tokens; else that is guessed."""
        run, budget, order = self._begin(), self.budget, self.order
        settings = order.settings_at(self.cursor)
        goals = self._epoch_goals(run, settings, is_fresh=not self.cursor.epoch_step)
        while run.total < budget.tokens - 0.5 and max(run.step - budget.steps, run.epoch - budget.epochs) < -_NEAR:
            total = round(run.total)
            settings = self._enter(run, settings, order.settings_at(self.cursor, total))
            until = min(self._next_turn(total), budget.tokens)
            strategy = self.mixture.stopping_strategy(settings)
            going = set(compress(self.mixture.keys, ~self._is_out(run, settings)))
            by_key = shares_at(settings, total if until == math.inf else int(total + until) // 2, going)
            sizes, lengths = self._measure(settings)
            weights = np.array([by_key.get(key, 0.0) for key in self.mixture.keys])
            weights *= 1 if self.mixture.counts_tokens(settings) else lengths
            if not weights.any():
                run.is_short = True
                break
            run.starts.setdefault(order.phase_at(total).start, math.ceil(run.step) + 1)
            is_done = run.passes >= goals - _NEAR
            if strategy == EACH_ONCE and not is_done[weights > 0].all():
                by_size = np.isinf(goals).all() and not np.isnan(sizes[weights > 0]).any()
                weights = np.where(weights > 0, sizes, 0) if by_size else weights * ~is_done
            full = fill(total) if fill else self._guess_fill(weights, lengths, settings.seq_len)
            shares, open_goals = weights / weights.sum(), np.where(is_done, math.inf, goals)
            self._advance(run, settings, shares, open_goals, until - run.total, full)
            is_done, is_out = run.passes >= goals - _NEAR, self._is_out(run, settings)
            if is_done[weights > 0].any() if strategy == "first_exhausted" else (is_done | is_out)[weights > 0].all():
                run.epoch += 1
                run.step = (math.floor if order.drop_last else math.ceil)(run.step)
                goals = self._epoch_goals(run, settings, is_fresh=True)
        return run

    def _budgets(self, run: RunEstimate, settings: PhaseSettings) -> list[tuple[np.ndarray, float]]:
        """For each `max_tokens`: a mask of the sources that it holds for, and the tokens that it has left."""
        masks = ((np.isin(self.mixture.keys, own.keys), own.max_tokens) for own in settings.groups if own.max_tokens)
        return [(members, budget - run.tokens[members].sum()) for members, budget in masks]

    def _is_out(self, run: RunEstimate, settings: PhaseSettings) -> np.ndarray:
        spent = [members for members, left in self._budgets(run, settings) if left < 0.5]
        return np.any([run.passes >= self.caps - _NEAR, *spent], axis=0)

    def _epoch_goals(self, run: RunEstimate, settings: PhaseSettings, is_fresh: bool) -> np.ndarray:
        """The passes at which each source has done its part of the epoch. After very many epochs there are none."""
        if run.epoch - self.cursor.epoch > _COUNTED_EPOCHS:
            return np.full(len(self.caps), math.inf)
        needs_whole_pass = is_fresh and self.mixture.stopping_strategy(settings) == "first_exhausted"
        return 1 + (np.ceil(run.passes - _NEAR) if needs_whole_pass else np.floor(run.passes + _NEAR))

    def _guess_fill(self, weights: np.ndarray, lengths: np.ndarray, seq_len: int) -> float:
        mean = weights.sum() / (weights / lengths).sum()
        return mean / math.ceil(mean / seq_len) / seq_len if self.order.planner.strategy == "none" else 1.0

    def _next_turn(self, tokens: int) -> float:
        """Where the next phase starts, or the weights that follow a schedule have moved a little."""
        turns = [self.order.phase_schedule.next_start(tokens) or math.inf]
        settings = self.order.settings_at(self.cursor, tokens)
        for points in (*settings.weights.values(), *(group.weight for group in settings.groups if group.weight)):
            for (start, _), (stop, _) in zip([[0, 0], *points], points, strict=False):
                if start <= tokens < stop:
                    turns.append(min(tokens + math.ceil((stop - start) / _STRETCHES_PER_SLOPE), math.ceil(stop)))
        return min(turns)

    def _advance(
        self,
        run: RunEstimate,
        settings: PhaseSettings,
        shares: np.ndarray,
        goals: np.ndarray,
        most: float,
        fill: float,
    ) -> None:
        """Go on by `most` tokens, or until the budget ends or a source reaches its goal in passes."""
        sizes, lengths = self._measure(settings)
        step_tokens = settings.global_batch_size * settings.seq_len * fill
        rates = np.where(shares > 0, shares / sizes, 0)
        known = rates[rates > 0]
        epochs = 0.0
        if len(known) and run.epoch - self.cursor.epoch > _COUNTED_EPOCHS:
            epochs = known.max() if self.mixture.stopping_strategy(settings) == "first_exhausted" else known.min()
        # An epoch's last step is half empty on average, or dropped.
        steps = 1 / step_tokens + epochs * (-0.5 if self.order.drop_last and epochs * step_tokens < 1 else 0.5)
        left = (np.minimum(goals, self.caps) - run.passes)[rates > 0] / known
        limits = [most, (self.budget.steps - run.step) / steps, *left]
        limits += [rest / share for members, rest in self._budgets(run, settings) if (share := shares[members].sum())]
        tokens = min([*limits, (self.budget.epochs - run.epoch) / epochs] if epochs else limits)
        if tokens == math.inf:  # epochs of streams whose sizes are not known
            run.epoch = run.samples = math.inf
            run.repeats_every = {name: 1 / rate for name, rate in zip(run.names, rates, strict=True) if rate > 0}
            return
        passes = run.passes + np.where(shares > 0, shares * tokens / sizes, 0)
        for at, goal in ((run.repeats_at, np.ones_like(goals)), (run.runs_out_at, self.caps)):
            reached = (run.passes < goal - _NEAR) & (passes >= goal - _NEAR)
            at[reached] = run.step + (goal - run.passes)[reached] / rates[reached] * steps
        run.tokens, run.passes = run.tokens + shares * tokens, passes
        run.step, run.epoch = run.step + tokens * steps, run.epoch + tokens * epochs
        run.runs_out_at[np.isnan(run.runs_out_at) & (shares > 0) & self._is_out(run, settings)] = run.step
        run.samples += float((shares * tokens / lengths).sum())
        run.curve.append((run.step, run.tokens))
