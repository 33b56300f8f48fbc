"""Our loader as the data iterator of Megatron-LM or Megatron Bridge."""

import sys
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any, Self

import numpy as np
import torch

from hyper_parallel.batching.get_batch import GetBatch, context_columns
from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.errors import ConfigError, check_integer
from hyper_parallel.data.indexed.gpt import GPTDataset
from hyper_parallel.data.logger import logger
from hyper_parallel.data.metadata import expand_ranges
from hyper_parallel.distributed_data.iteration import Step
from hyper_parallel.distributed_data.phases import Phase
from hyper_parallel.distributed_data.schedule import check_batch_size
from hyper_parallel.trainer.feed import StepFeed, plain_inputs


class MegatronIterator:
    """Endless micro-batches with Megatron's keys, on the CPU: an `external` dataloader.

    The rows of `data=gpt` stay rows. Any others become one packed sequence, for `packed_seq_params`.

    - `cp_size`: the context size, where Megatron slices the batch itself. Under `parallel.cp` it comes sliced.
    - `attention_mask`: for `data=gpt`, Megatron's dense mask; by default under `data.reset_attention_mask`.
    - `seq_length`: Megatron's, if it cannot take rows of another length. Pipeline stages need it where phases set one.
    - `stop`: makes Megatron save a checkpoint and exit after the step that is under way. It is called before a phase
      that Megatron cannot follow, and the log gives the flags that go on. Without it, such a phase is refused.

    Under `--rampup-batch-size`, each step has the size that Megatron's micro-batch calculator gives it. Phases that
    set a batch size must then describe the same ramp. A loop with no calculator reads `num_microbatches`.
    """

    def __init__(
        self,
        loader: Any,
        cp_size: int = 1,
        attention_mask: bool | None = None,
        *,
        seq_length: int | None = None,
        stop: Callable[[], object] | None = None,
    ) -> None:
        check_integer("cp_size", cp_size)
        if cp_size > 1 and loader.cp_size > 1:
            raise ConfigError(f"cp_size={cp_size} would slice again what parallel.cp has sliced. Leave one out.")
        planner, slices = loader.schedule.planner, cp_size * loader.cp_size
        self.loader, self._multiple = loader, planner.pad_multiple
        self._is_dense = isinstance(loader.source, GPTDataset)
        if attention_mask and not self._is_dense:
            raise ConfigError("Packed rows take no attention_mask. Give the model packed_seq_params(batch).")
        by_default = self._is_dense and loader.source.reset_attention_mask
        self._has_mask = by_default if attention_mask is None else attention_mask
        option, size = ("seq_len", planner.seq_len) if self._is_dense else ("pad_multiple", planner.pad_multiple)
        if slices > 1 and size % (2 * slices):
            raise ConfigError(
                f"Megatron cuts each sequence into {2 * slices} equal parts for {slices} context ranks. "
                f"Set packing.{option} to a multiple of {2 * slices}."
            )
        self._whole = GetBatch(dataset=loader.source)
        self._feed, self._phases = StepFeed(loader), loader.schedule.order.phases
        self._seq_length, self._stop, self._is_checked = seq_length, stop, False

    @property
    def num_microbatches(self) -> int:
        """This rank's micro-batches in the step that the next one belongs to."""
        return len(self._begin_step())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, torch.Tensor]:
        loader = self.loader
        self._begin_step()
        batch = next(self._feed)
        phase_may_follow = self._feed.is_between_steps and len(self._phases) > 1 and not loader.has_run_out
        if self._stop is not None and phase_may_follow and (flags := self._flags_for(self._feed.coming_step())):
            logger.warning("Megatron stops at a phase. To go on, run the same command with: %s", flags)
            self._stop()
        inputs = plain_inputs(*self._whole(batch), "Megatron")
        if self._is_dense:
            edges = batch["cu_seq_lens"] if self._has_mask else None
            return dense_batch(*inputs, edges, loader.cp_rank, loader.cp_size)
        edges, lengths = batch["cu_seq_lens"], batch["packing_length"]
        return packed_batch(*inputs, edges, lengths, self._multiple, loader.cp_rank, loader.cp_size)

    def save_state(self) -> dict[str, Any]:
        """The same on every rank, so any one rank's file restores any number of them."""
        return self.loader.state_dict()

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Go on from what `save_state` gave."""
        self.loader.load_state_dict(state)
        self._feed.reset()
        self._is_checked = False

    def _begin_step(self) -> Step:
        """The coming step, in the size that a ramp gives it."""
        loader, calculator = self.loader, self._calculator()
        if self._feed.is_between_steps:
            if not self._is_checked:
                self._check_phases(calculator)
                self._is_checked = True
            if _is_ramp(calculator):
                rows, order = calculator.get_current_running_global_batch_size(), loader.schedule.order
                if any(phase.global_batch_size != rows for phase in order.phases) and not loader.cursor.micro_batch:
                    loader.rewind(loader.cursor)
                    order.set_batch_size(rows)
                    self._feed.reset()
            if flags := self._flags_for(self._feed.coming_step()):
                raise ConfigError(
                    f"Megatron's sizes are not those of the loader's step {loader.step + 1:,}. Leave the loader's "
                    f"settings as they are, and run the same command with: {flags}"
                )
        step = self._feed.coming_step()
        assert step is not None
        return step

    def _calculator(self) -> Any:
        """Megatron's micro-batch calculator, if there is one. Evaluation does not go by it."""
        module = None if self.loader.restart else sys.modules.get("megatron.core.num_microbatches_calculator")
        return module and module._GLOBAL_NUM_MICROBATCHES_CALCULATOR

    def _flags_for(self, step: Any) -> str:
        """The flags that Megatron lacks for a step."""
        loader, calculator, flags = self.loader, self._calculator(), []
        if self._seq_length not in (None, step.seq_len) and not loader.restart:
            flags.append(f"--seq-length {step.seq_len}")
        if calculator is not None and calculator.get_micro_batch_size() != loader.micro_batch_size:
            flags.append(f"--micro-batch-size {loader.micro_batch_size}")
        is_constant = calculator is not None and not _is_ramp(calculator)
        if is_constant and calculator.get_current_running_global_batch_size() != step.global_batch_size:
            flags.append(f"--global-batch-size {step.global_batch_size}")
        return " ".join(flags)

    def _check_phases(self, calculator: Any) -> None:
        """Refuse a coming phase that Megatron could neither follow nor stop at."""
        loader, tokens = self.loader, self.loader.cursor.total
        current = max(number for number, phase in enumerate(self._phases) if phase.start <= tokens)
        lengths = {phase.seq_len for phase in self._phases[current:]}
        sizes = {phase.global_batch_size for phase in self._phases[current:]}
        if len(lengths) > 1 and self._seq_length is None and _has_pipeline():
            raise ConfigError(
                "Phases change seq_len, and pipeline stages keep one. Give MegatronIterator seq_length and stop."
            )
        if calculator is not None:
            rows = calculator.get_current_running_global_batch_size()
            if calculator.get() * calculator.get_micro_batch_size() * loader.dp_size != rows:
                raise ConfigError(
                    f"The loader was built for {loader.dp_size} data-parallel ranks, and Megatron has another number. "
                    "Give build_dataloader Megatron's dp_rank and dp_size."
                )
        if _is_ramp(calculator):
            _check_ramp(calculator, self._phases, loader)
        elif calculator is not None and len(sizes) > 1 and self._stop is None:
            raise ConfigError(
                "Phases change global_batch_size, and Megatron has no --rampup-batch-size. Give it the same ramp, or "
                "give MegatronIterator a stop."
            )
        if len(lengths) > 1 and self._seq_length is not None and self._stop is None:
            raise ConfigError("Phases change seq_len, and Megatron keeps its seq_length. Give MegatronIterator a stop.")


def _has_pipeline() -> bool:
    state = sys.modules.get("megatron.core.parallel_state")
    return state is not None and state.is_initialized() and state.get_pipeline_model_parallel_world_size() > 1


def _is_ramp(calculator: Any) -> bool:
    return hasattr(calculator, "ramup_samples")  # as Megatron spells it


def _check_ramp(calculator: Any, phases: Sequence[Phase], loader: Any) -> None:
    """Refuse batch sizes that are not those of Megatron's ramp. It counts rows, which are taken to be full.

    A loader with one size follows the ramp to it. A resumed run compares the last size alone, because its
    `data.consumed_samples` need no longer be those from which it began.
    """
    consumed, current = loader.source.first_position, calculator.get_current_running_global_batch_size()
    calculator, tokens, starts = copy(calculator), 0, [phase.start for phase in phases]
    ramp: dict[int, int] = {}  # the tokens at which each size begins
    is_ramping = agrees = True
    while is_ramping:
        calculator.update(consumed, consistency_check=False)
        rows, phase = calculator.get_current_running_global_batch_size(), phases[bisect_right(starts, tokens) - 1]
        ramp.setdefault(rows, tokens)
        agrees &= phase.global_batch_size == rows
        is_ramping = consumed <= calculator.ramup_samples
        consumed, tokens = consumed + max(rows, 1), tokens + rows * (phase.seq_len or 0)
    for size in ramp:
        if size >= current:
            check_batch_size(size, loader.micro_batch_size, loader.dp_size, "A size of --rampup-batch-size")
    if loader.step or len({each.global_batch_size for each in phases}) == 1:
        agrees, phase = True, phases[-1]
    if not agrees or any(each.global_batch_size != rows for each in phases if each.start >= phase.start):
        (first, _), *later = ramp.items()
        listed = ",".join(f"{{start:{start},global_batch_size:{size}}}" for size, start in later)
        raise ConfigError(
            f"The loader's batch sizes are not those of --rampup-batch-size. Set dataloader.global_batch_size={rows} "
            f"and no phase's, or else dataloader.global_batch_size={first} 'phases=[{listed}]'."
        )


def packed_seq_params(batch: Mapping[str, torch.Tensor], device: Any = None) -> Any:
    """The model's `packed_seq_params` for a batch of `MegatronIterator`: None for `data=gpt`."""
    from megatron.core.packed_seq_params import PackedSeqParams

    if "cu_seqlens" not in batch:
        return None
    real, padded = (batch[name][0].to(device) for name in ("cu_seqlens_unpadded", "cu_seqlens"))
    longest = int(batch["max_seqlen"])
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=real,
        cu_seqlens_kv=real,
        cu_seqlens_q_padded=padded,
        cu_seqlens_kv_padded=padded,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
    )


Batch = dict[str, torch.Tensor]


def dense_batch(
    ids: torch.Tensor,
    positions: torch.Tensor,
    targets: torch.Tensor,
    edges: torch.Tensor | None,
    cp_rank: int,
    cp_size: int,
) -> Batch:
    """Megatron's batch of rows, [B, S / cp].

    Given the segments' `edges`, it has an `attention_mask` of [B, 1, S / cp, S] that is true where attention is
    blocked.
    """
    rows, width = ids.shape
    layout = "zigzag" if cp_size > 1 else "contiguous"
    columns = torch.from_numpy(context_columns(1, width, None, cp_rank, cp_size, layout)[0])
    batch = _named(ids[:, columns], positions[:, columns], targets[:, columns])
    if edges is not None:
        segments = torch.bucketize(torch.arange(rows * width), edges.long(), right=True).view(rows, 1, 1, width)
        is_later = torch.arange(width) > columns[:, None]
        batch["attention_mask"] = (segments.transpose(2, 3)[:, :, columns] != segments) | is_later
    return batch


def packed_batch(
    ids: torch.Tensor,
    positions: torch.Tensor,
    targets: torch.Tensor,
    edges: torch.Tensor,
    used: torch.Tensor,
    multiple: int,
    cp_rank: int,
    cp_size: int,
) -> Batch:
    """[1, B·S / cp], with each sample padded to `multiple`. What is left of a row is a sequence with no target.

    The keys are Megatron Bridge's, where `cu_seqlens` counts the padding and an `argmin` is a tensor's length.
    """
    rows, width = ids.shape
    starts, lengths = edges.numpy()[:-1].astype(np.int64), edges.diff().numpy().astype(np.int64)
    is_sample = starts % width < used.numpy()[starts // width]
    starts, lengths = starts[is_sample], lengths[is_sample]
    room, row_of = -(-lengths // multiple) * multiple, starts // width
    taken = np.bincount(row_of, room, rows).astype(np.int64)
    # Only packing.oversized=single and packing.pad=longest give rows of a width that the planner did not fill.
    left = max(-(-width // multiple) * multiple, taken.max()) - taken
    order = np.argsort(np.concatenate([row_of, np.flatnonzero(left)]), kind="stable")
    real, padded = (np.concatenate([sizes, left[left > 0]])[order] for sizes in (lengths, room))
    bounds = np.concatenate([[0], np.cumsum(padded)])

    source = torch.from_numpy(expand_ranges(starts, lengths))
    place = torch.from_numpy(expand_ranges(bounds[:-1][order < len(lengths)], lengths))
    total = int(bounds[-1])
    counting = torch.from_numpy(expand_ranges(np.zeros_like(padded), padded))
    fills = torch.zeros(total, dtype=ids.dtype), counting, torch.full((total,), IGNORE_INDEX)
    fields = [
        fill.index_copy(0, place, values.flatten()[source])
        for fill, values in zip(fills, (ids, positions, targets), strict=True)
    ]
    columns = torch.from_numpy(context_columns(1, total, bounds, cp_rank, cp_size, "per_document"))
    return _named(*(values[columns] for values in fields)) | {
        "cu_seqlens": torch.tensor(bounds[None], dtype=torch.int32),
        "cu_seqlens_unpadded": torch.tensor(np.concatenate([[0], np.cumsum(real)])[None], dtype=torch.int32),
        "cu_seqlens_argmin": torch.tensor([[len(bounds)]]),
        "cu_seqlens_unpadded_argmin": torch.tensor([[len(bounds)]]),
        "max_seqlen": torch.tensor([[padded.max()]], dtype=torch.int32),
    }


def _named(ids: torch.Tensor, positions: torch.Tensor, targets: torch.Tensor) -> Batch:
    """The batch under Megatron's keys. Masked labels become 0, because some of its loss kernels do not accept -100."""
    mask = targets != IGNORE_INDEX
    return {"tokens": ids, "labels": targets * mask, "loss_mask": mask.float(), "position_ids": positions}
