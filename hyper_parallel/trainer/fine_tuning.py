"""The defaults that the built-in loop chooses for chats and pairs, from the data.

None depends on the number of ranks or on the run's budget, so neither changes a step's rows or its learning rate.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hyper_parallel.data.blend.dataset import BlendDataset
from hyper_parallel.data.dataset import Dataset
from hyper_parallel.data.mixture.sources import open_reader
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.distributed_data.planner import Planner
from hyper_parallel.distributed_data.state import STATE_VERSION, State
from hyper_parallel.distributed_data.truncation import may_hold_chats, survey
from hyper_parallel.trainer.config.schema import WARMUP_STEPS

# Rows are halved until an epoch has this many steps, or until they are this short.
WANTED_STEPS, SHORTEST_ROW = 32, 128
_LEAST_GAIN = 1.1


class ChatLengths:
    """Some lengths from each source, with the number of samples that one of them stands for."""

    def __init__(self, sources: list[tuple[np.ndarray, float]]) -> None:
        self._sources = sources

    @classmethod
    def of(cls, dataset: Dataset) -> "ChatLengths | None":
        """None unless every source is known to hold only chats or pairs."""
        sources = []
        for source in dataset.opened.values() if isinstance(dataset, BlendDataset) else [dataset]:
            metadata = survey(source) if may_hold_chats(source) else None
            if metadata is None or metadata.masked is None or not metadata.masked[metadata.tokens > 0].all():
                return None
            reader = open_reader(source, None, 0, Sampler())
            records = reader.estimate_records(reader.rule)
            sources.append((metadata.tokens, records / max(len(metadata.tokens), 1)))
        return cls(sources)

    def rows(self, seq_len: int) -> float:
        """About how many rows an epoch has. A longer sample takes one."""
        return sum(float(np.minimum(lengths, seq_len).sum()) * weight for lengths, weight in self._sources) / seq_len


def choose_row_length(
    dataset: Dataset, planner: Planner, batch_size: int, has_phases: bool, state: Mapping[str, Any] | None
) -> int:
    """The tokens in a row, where `packing.seq_len` is unset. A resumed run keeps those of its `state`.

    A row of chats is no longer than the model's context. Small data gets shorter rows, so that packing does not leave
    it a handful of steps, unless another setting depends on their length.
    """
    if (lengths := ChatLengths.of(dataset)) is None or (state is not None and state["version"] < STATE_VERSION):
        return planner.seq_len
    if state is not None and not planner.keep_all:  # the state has the rows of training, not of validation
        history = State.from_dict(state).cursor.history
        return history[0 if has_phases else -1].settings.seq_len
    seq_len = min(planner.seq_len, planner.limit)
    shortens = not (has_phases or planner.keep_all or planner.oversized or planner.pad_multiple > 1)
    while shortens and seq_len >= 2 * SHORTEST_ROW and lengths.rows(seq_len) < WANTED_STEPS * batch_size:
        if lengths.rows(seq_len // 2) < _LEAST_GAIN * lengths.rows(seq_len):
            break  # nearly every sample has a row of its own
        seq_len //= 2
    return seq_len


def choose_warmup_steps(loader: Any) -> int:
    """Five steps, or on chats and pairs a tenth of an epoch if that is less. An earlier release's run keeps five."""
    if any(change.is_migration for change in loader.cursor.history) or not (lengths := ChatLengths.of(loader.source)):
        return WARMUP_STEPS
    first = loader.schedule.order.phases[0]
    # Under packing=none every sample takes a row, as it would if rows held one token.
    rows = lengths.rows(1 if loader.schedule.planner.strategy == "none" else first.seq_len)
    return min(WARMUP_STEPS, int(rows / first.global_batch_size / 10))
