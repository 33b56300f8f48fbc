"""A loader's micro-batches in the form that the Trainer's loops take, and what is counted over them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import recursively_apply
from torch.nn.utils.rnn import pad_sequence

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.modeling.segments import Segments
from hyper_parallel.trainer.feed import StepFeed
from hyper_parallel.trainer.launch.ranks import add_up

LOSS_KEYS = ("shift_labels", "num_items_in_batch")


class Batch(dict[str, Any]):
    """The model's inputs and `LOSS_KEYS`, with all `loss_inputs` beside them."""

    loss_inputs: dict[str, Any]

    @classmethod
    def of(cls, model_inputs: dict[str, Any], loss_inputs: dict[str, Any]) -> "Batch":
        inputs = cls(model_inputs | {name: loss_inputs[name] for name in LOSS_KEYS if name in loss_inputs})
        inputs.loss_inputs = loss_inputs
        return inputs


def split_inputs(inputs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """`(model_inputs, loss_inputs)` of a `Batch`, or of a plain dict that a subclass has made of one."""
    loss_inputs = inputs.loss_inputs if isinstance(inputs, Batch) else {}
    return (
        {name: value for name, value in inputs.items() if name not in LOSS_KEYS},
        loss_inputs | {name: inputs[name] for name in LOSS_KEYS if name in inputs},
    )


class TrainingBatches:
    """All epochs. It has no length, so that the Trainer's epoch ends when the loader's does."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Batch]:
        return EpochBatches(self.loader)


class EpochBatches(StepFeed):
    """The iterator of one of the Trainer's epochs."""

    has_begun = False

    def __next__(self) -> Batch:
        self.has_begun = True
        return Batch.of(*self.loader.get_batch(super().__next__()))


class EvaluationBatches(DataLoaderStateMixin):
    """One pass. It tells Accelerate which batch is the last, which `batch_eval_metrics` goes by."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.gradient_state = loader, GradientState()

    def __iter__(self) -> Iterator[Batch]:
        self.begin()
        try:
            batches = (Batch.of(*self.loader.get_batch(batch)) for batch in self.loader)
            for batch, following in itertools.pairwise(itertools.chain(batches, [None])):
                assert batch is not None
                self.end_of_dataloader = following is None
                yield batch
        finally:
            self.end()


def rows_by_sample(
    model_inputs: Mapping[str, Any], labels: torch.Tensor, logits: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The ids, labels and logits with a row for each sample that has a target. The first two are padded with -100."""
    segments = Segments.of(model_inputs)
    lengths = [labels.shape[1]] * len(labels) if segments is None else segments.lengths.tolist()
    values = model_inputs["input_ids"], labels, logits[:, -labels.shape[1] :]  # behind any virtual tokens
    samples = zip(*(each.flatten(0, 1).split(lengths) for each in values), strict=True)
    kept = [sample for sample in samples if (sample[1] != IGNORE_INDEX).any()]
    if not kept:
        return values[0][:0], values[1][:0], values[2][:0]
    ids, own_labels, own_logits = map(list, zip(*kept, strict=True))
    return (
        pad_sequence(ids, batch_first=True, padding_value=IGNORE_INDEX),
        pad_sequence(own_labels, batch_first=True, padding_value=IGNORE_INDEX),
        pad_sequence(own_logits, batch_first=True),
    )


def gather_rows(accelerator: Any, values: Any) -> Any:
    """The rows of all ranks, of each tensor in `values`. Ranks may have different numbers of them. Collective."""

    def gather(rows: torch.Tensor) -> torch.Tensor:
        counts = accelerator.gather(torch.tensor([len(rows)], device=rows.device)).tolist()
        by_rank = accelerator.gather(accelerator.pad_across_processes(rows.contiguous())).tensor_split(len(counts))
        return torch.cat([own[:count] for own, count in zip(by_rank, counts, strict=True)])

    return recursively_apply(gather, values)


class Means:
    """Weighted means by name. Their sums stay on the device until they are read."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, Any] = defaultdict(float)
        self._weights: defaultdict[str, float] = defaultdict(float)

    def add(self, name: str, total: torch.Tensor, weight: float) -> None:
        self._sums[name] += total.detach().double()
        self._weights[name] += weight

    def take(self) -> dict[str, float]:
        """The means over all ranks of those that have any weight. It then starts anew. Collective."""
        names = sorted(self._sums)
        totals = add_up(*(float(part.pop(name)) for part in (self._sums, self._weights) for name in names))
        counted = zip(names, totals, totals[len(names) :], strict=False)
        return {name: total / weight for name, total, weight in counted if weight}
