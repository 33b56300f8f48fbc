"""What a dataset with media tells the batching layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hyper_parallel.data.sample import Sample


@dataclass(frozen=True)
class MediaLayout:
    """Holds for every micro-batch of a run, also for one that has only text.

    position_axes: 3 where the model takes multi-axis (M-RoPE) positions.
    field_dims: the processor's fields beyond the default ones, and the dimension that each is joined on.
    input_names: a field's name in the model, where that differs.
    dummies: placeholder id to a small sample of that modality, for micro-batches that lack it.
    """

    position_axes: int = 1
    field_dims: Mapping[str, int] = field(default_factory=dict)
    input_names: Mapping[str, str] = field(default_factory=dict)
    dummies: Mapping[int, Sample] = field(default_factory=dict)


def layout_of(dataset: Any) -> MediaLayout:
    return getattr(dataset, "media_layout", None) or MediaLayout()
