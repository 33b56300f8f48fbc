"""What a dataset with media tells the batching layer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.fields import Sample


@dataclass(frozen=True)
class MediaLayout:
    """Holds for every micro-batch of a run, also for one that has only text.

    position_axes: 3 where the model takes multi-axis (M-RoPE) positions.
    field_dims: the processor's fields beyond the default ones, and the dimension that each is joined on.
    input_names: a field's name in the model, where that differs.
    dummies: placeholder id to a small sample of that modality, for micro-batches that lack it.
    processor: the `MediaProcessor` behind the samples, if any; `model=tiny` is built to fit it.
    """

    position_axes: int = 1
    field_dims: Mapping[str, int] = field(default_factory=dict)
    input_names: Mapping[str, str] = field(default_factory=dict)
    dummies: Mapping[int, Sample] = field(default_factory=dict)
    processor: Any = None


def layout_of(dataset: Any) -> MediaLayout:
    return getattr(dataset, "media_layout", None) or MediaLayout()


def merge_layouts(layouts: Iterable[MediaLayout | None]) -> MediaLayout | None:
    """The layout of a blend, from its sources'. A source with only text has None."""
    given = [layout for layout in layouts if layout is not None]
    if not given:
        return None
    if len({layout.position_axes for layout in given}) > 1:
        raise ConfigError("The media sources of a blend differ in their position axes. Give all the same processor.")
    return MediaLayout(
        given[0].position_axes,
        {name: dim for layout in given for name, dim in layout.field_dims.items()},
        {name: own for layout in given for name, own in layout.input_names.items()},
        {placeholder: dummy for layout in given for placeholder, dummy in layout.dummies.items()},
        next((layout.processor for layout in given if layout.processor is not None), None),
    )
