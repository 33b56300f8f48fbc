"""What the rest of a run will take from each source, across its epochs and phases."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.blend.dataset import BlendDataset
from hyper_parallel.data.blend.windows import weights_at
from hyper_parallel.data.errors import DataError
from hyper_parallel.distributed_data.replay import Replay
from hyper_parallel.distributed_data.route import Route
from hyper_parallel.distributed_data.sizes import SourceSize
from hyper_parallel.distributed_data.state import Cursor

# Up to these, every window is planned. Beyond them, the figures are estimates.
COUNTED_SAMPLES, _COUNTED_BY_READING, _COUNTED_EPOCHS = 5_000_000, 20_000, 500
_NEAR = 1e-9
_SAMPLED_LEGS, _STRETCHES_A_SLOPE = 8, 64


class Budget(NamedTuple):
    """A run ends with the first of these that it reaches."""

    tokens: float = math.inf
    steps: float = math.inf
    epochs: float = math.inf


@dataclass
class Outlook:
    """Arrays have an entry for each source. `passes` is nan for a stream whose size is not known.

    repeats_at, runs_out_at: the step in which it ends its first pass, and its last under `max_passes`; or nan.
    curve: (step, each source's tokens).  starts: the first step of each phase that is reached, by its start.
    is_short: every source runs out before the budget does.  epoch: infinite where the run's end cannot be told.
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
    samples: float = 0
    curve: list[tuple[float, np.ndarray]] = field(default_factory=list)
    starts: dict[int, int] = field(default_factory=dict)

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


class Surveyor:
    """Looks ahead from a loader's cursor, in one process and without moving it."""

    def __init__(self, loader: Any, budget: Budget) -> None:
        self.loader, self.budget, self.course, self.cursor = loader, budget, loader.schedule.course, loader.cursor
        self.blend = blend = loader.source if isinstance(loader.source, BlendDataset) else None
        names = self.course.names
        sources = [blend.opened.get(name) for name in names] if blend else [loader.source]
        self.sizes = [None if each is None else SourceSize.of(loader.reader, slot) for slot, each in enumerate(sources)]
        self.caps = np.array([(each is not None and each.source_limits.max_passes) or math.inf for each in sources])
        self.strategy = blend.stopping_strategy if blend else "first_exhausted"
        self._measures: dict[int, np.ndarray] = {}

    def _measure(self, seq_len: int) -> np.ndarray:
        """Each source's tokens a pass, or nan, and a record."""
        if seq_len not in self._measures:
            planner = self.course.planner.resized(seq_len)
            sizes = [
                (each.tokens_a_pass(planner) or None, each.tokens_a_record(planner) or 1) if each else (None, 1)
                for each in self.sizes
            ]
            self._measures[seq_len] = np.array(sizes, float).T
        return self._measures[seq_len]

    def _begin(self) -> Outlook:
        cursor, course = self.cursor, self.course
        tokens = np.array([(cursor.tokens or {}).get(key, 0) for key in course.keys], float)
        passes = tokens / self._measure(course.timeline.at(cursor.total).seq_len)[0]
        for key, (done, scale) in course.passes_at(cursor).items():
            slot = course.keys.index(key)
            passes[slot] = np.clip(passes[slot] * scale, done, done + 1)
        passes[tokens == 0] = 0
        other = cursor.total - int(tokens.sum())
        outlook = Outlook(
            course.names, cursor.step, cursor.epoch, other, tokens, passes, *np.full((2, len(tokens)), np.nan)
        )
        outlook.curve.append((cursor.step, tokens.copy()))
        return outlook

    def can_count(self, estimate: Outlook) -> bool:
        most = _COUNTED_BY_READING if self.loader.schedule.source.exchanges else COUNTED_SAMPLES
        return estimate.samples <= most and estimate.epoch - self.cursor.epoch <= _COUNTED_EPOCHS

    def count(self) -> Outlook:
        """By planning every window."""
        outlook, budget, course, cursor = self._begin(), self.budget, self.course, self.cursor
        outlook.is_exact, latest = True, np.full(len(outlook.names), np.nan)
        blocks = Replay(self.loader).blocks(cursor)
        while cursor.total < budget.tokens and cursor.step < budget.steps and cursor.epoch < budget.epochs:
            if course.has_run_out(cursor):
                outlook.is_short = True
                break
            block = next(blocks)
            first, counts = block.start.step, block.source_tokens
            steps = int(
                min(counts.sum(axis=1).searchsorted(budget.tokens - cursor.total), block.steps, budget.steps - first)
            )
            passes = outlook.passes + np.where(counts > 0, counts / self._measure(block.seq_len)[0], 0)[: steps + 1]
            ends_first = (outlook.passes < 1 - _NEAR) & (passes[-1] >= 1 - _NEAR)
            outlook.repeats_at[ends_first] = first + (passes >= 1 - _NEAR).argmax(axis=0)[ends_first]
            latest = np.where(counts[steps] > 0, first + (counts >= counts[steps]).argmax(axis=0), latest)
            outlook.starts.setdefault(
                max(start for start in course.timeline.starts if start <= cursor.total), first + 1
            )
            outlook.tokens, outlook.passes, cursor = outlook.tokens + counts[steps], passes[-1], block.cursor(steps)
            outlook.curve.append((cursor.step, outlook.tokens))
        outlook.step, outlook.epoch = cursor.step, cursor.epoch
        for key, (done, _) in course.passes_at(cursor).items():
            if done >= self.caps[slot := course.keys.index(key)]:
                outlook.runs_out_at[slot], outlook.passes[slot] = latest[slot], self.caps[slot]
        return outlook

    def sampled_fills(self) -> Callable[[int], float]:
        """How full rows are from a count of tokens on, by one window for each of a few phases."""
        course, fills = self.course, dict[str, float]()
        for phase in course.phases:
            if (kind := repr((phase.seq_len, phase.weights))) not in fills and len(fills) < _SAMPLED_LEGS:
                start = course.start(0, Cursor(0, 0, 0, {}, tokens={course.keys[0]: phase.start}))
                try:
                    block = next(Route(self.loader.schedule, self.loader.reader).blocks(start))
                except DataError:
                    continue
                rows = np.concatenate([mark.ungrouped.tokens for mark in block.marks])
                fills[kind] = float(rows[rows > 0].mean()) / block.seq_len if rows.any() else 1.0

        def fill(tokens: int) -> float:
            phase = course.phase_at(tokens)
            return fills.get(repr((phase.seq_len, phase.weights)), [1.0, *fills.values()][-1])

        return fill

    def estimate(self, fill: Callable[[int], float] | None = None) -> Outlook:
        """As if sources flowed evenly. Without `fill`, rows count as full unless they hold one sample."""
        outlook, budget, course = self._begin(), self.budget, self.course
        spent_at = self._spent_at(outlook, is_fresh=not self.cursor.epoch_step)
        while (
            outlook.total < budget.tokens - 0.5
            and max(outlook.step - budget.steps, outlook.epoch - budget.epochs) < -_NEAR
        ):
            total = round(outlook.total)
            phase, until = course.phase_at(total), min(self._next_turn(total), budget.tokens)
            assert phase.weights and phase.seq_len and phase.global_batch_size
            named = weights_at(phase.weights, total if until == math.inf else int(total + until) // 2)
            sizes, lengths = self._measure(phase.seq_len)
            weights = np.array([named.get(name, 0.0) for name in outlook.names])
            weights *= lengths if self.blend and self.blend.weight_unit == "samples" else 1
            weights[outlook.passes >= self.caps - _NEAR] = 0
            if not weights.any():
                outlook.is_short = True
                break
            outlook.starts.setdefault(phase.start, math.ceil(outlook.step) + 1)
            spent = outlook.passes >= spent_at - _NEAR
            if self.strategy == "all_exhausted_without_replacement" and not spent[weights > 0].all():
                weights = np.where(weights > 0, sizes, 0) if np.isinf(spent_at).all() else weights * ~spent
            full = fill(total) if fill else self._guess_fill(weights, lengths, phase.seq_len)
            step_tokens, goals = phase.global_batch_size * phase.seq_len * full, np.where(spent, math.inf, spent_at)
            self._advance(outlook, weights / weights.sum(), sizes, lengths, goals, until - outlook.total, step_tokens)
            spent, is_out = outlook.passes >= spent_at - _NEAR, outlook.passes >= self.caps - _NEAR
            if spent[weights > 0].any() if self.strategy == "first_exhausted" else (spent | is_out)[weights > 0].all():
                outlook.epoch += 1
                outlook.step = (math.floor if course.drop_last else math.ceil)(outlook.step)
                spent_at = self._spent_at(outlook, is_fresh=True)
        return outlook

    def _spent_at(self, outlook: Outlook, is_fresh: bool) -> np.ndarray:
        """The passes at which each source has done its part of the epoch; none after very many epochs."""
        if outlook.epoch - self.cursor.epoch > _COUNTED_EPOCHS:
            return np.full(len(self.caps), math.inf)
        wants_whole_pass = is_fresh and self.strategy == "first_exhausted"
        return 1 + (np.ceil(outlook.passes - _NEAR) if wants_whole_pass else np.floor(outlook.passes + _NEAR))

    def _guess_fill(self, weights: np.ndarray, lengths: np.ndarray, seq_len: int) -> float:
        mean = weights.sum() / (weights / lengths).sum()
        return mean / math.ceil(mean / seq_len) / seq_len if self.course.planner.strategy == "none" else 1.0

    def _next_turn(self, tokens: int) -> float:
        """Where the next phase starts, or the weights that follow a schedule have moved a little."""
        turns = [self.course.timeline.next_start(tokens) or math.inf]
        for points in (self.course.phase_at(tokens).weights or {}).values():
            for (start, _), (stop, _) in zip([[0, 0], *points], points, strict=False):
                if start <= tokens < stop:
                    turns.append(min(tokens + math.ceil((stop - start) / _STRETCHES_A_SLOPE), math.ceil(stop)))
        return min(turns)

    def _advance(
        self,
        outlook: Outlook,
        shares: np.ndarray,
        sizes: np.ndarray,
        lengths: np.ndarray,
        goals: np.ndarray,
        most: float,
        step_tokens: float,
    ) -> None:
        """By `most` tokens, or until the budget ends or a source reaches its goal in passes."""
        rates = np.where(shares > 0, shares / sizes, 0)
        known = rates[rates > 0]
        epochs = 0.0
        if len(known) and outlook.epoch - self.cursor.epoch > _COUNTED_EPOCHS:
            epochs = known.max() if self.strategy == "first_exhausted" else known.min()
        # An epoch's last step is half empty on average, or dropped.
        steps = 1 / step_tokens + epochs * (-0.5 if self.course.drop_last and epochs * step_tokens < 1 else 0.5)
        left = (np.minimum(goals, self.caps) - outlook.passes)[rates > 0] / known
        limits = [most, (self.budget.steps - outlook.step) / steps, *left]
        tokens = min([*limits, (self.budget.epochs - outlook.epoch) / epochs] if epochs else limits)
        if tokens == math.inf:  # epochs of streams whose sizes are not known
            outlook.epoch = outlook.samples = math.inf
            return
        passes = outlook.passes + np.where(shares > 0, shares * tokens / sizes, 0)
        for at, goal in ((outlook.repeats_at, np.ones_like(goals)), (outlook.runs_out_at, self.caps)):
            reached = (outlook.passes < goal - _NEAR) & (passes >= goal - _NEAR)
            at[reached] = outlook.step + (goal - outlook.passes)[reached] / rates[reached] * steps
        outlook.tokens, outlook.passes = outlook.tokens + shares * tokens, passes
        outlook.step, outlook.epoch = outlook.step + tokens * steps, outlook.epoch + tokens * epochs
        outlook.samples += float((shares * tokens / lengths).sum())
        outlook.curve.append((outlook.step, outlook.tokens))
