"""Fills in the markers <ref-object> and <bbox> from a record's `objects`, as ms-swift lays out grounding data."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.omni.grids import QWEN2_5, picture_size
from hyper_parallel.data.omni.processor import MediaProcessor
from hyper_parallel.data.omni.references import MediaReference
from hyper_parallel.data.online.record_values import structure_of
from hyper_parallel.data.text.conversation import Conversation

COLUMN = "objects"
_MARKER = re.compile("<ref-object>|<bbox>")
# Qwen2-VL and Qwen3-VL count a box in thousandths of the image, and Qwen2.5-VL in the pixels that it is shown.
_THOUSANDTHS = 1000, 1000


def objects_of(record: Mapping[str, Any]) -> Mapping[str, Any] | None:
    objects = structure_of(record.get(COLUMN))
    return objects if isinstance(objects, Mapping) and ("ref" in objects or "bbox" in objects) else None


def grounded(
    conversation: Conversation,
    objects: Mapping[str, Any],
    images: Sequence[MediaReference],
    shape_of: Callable[[MediaReference], tuple[int, int]],
    processor: MediaProcessor,
) -> Conversation:
    """The conversation with each marker replaced by the next name or box, written as the processor's model writes it.

    One with no marker is returned as it is.
    """
    contents = [message["content"] for message in conversation.messages]
    texts = [[own] if isinstance(own, str) else [part.get("text", "") for part in own] for own in contents]
    if not (markers := [marker for own in texts for text in own for marker in _MARKER.findall(text)]):
        return conversation
    if not processor.is_grid:
        raise RecordError(
            f"it has {markers[0]}, and how {processor.name}'s models write boxes is not known. Write them out."
        )
    names, boxes = (objects.get(key) or [] for key in ("ref", "bbox"))
    for marker, key, given in (("<ref-object>", "ref", names), ("<bbox>", "bbox", boxes)):
        if not isinstance(given, list) or len(given) != markers.count(marker):
            raise RecordError(f"it has {markers.count(marker)} {marker} markers. List one for each in {COLUMN}.{key}.")
    owners, unit = objects.get("image_id") or [0] * len(boxes), objects.get("bbox_type") or "real"
    if (
        not isinstance(owners, list)
        or len(owners) != len(boxes)
        or not all(each in range(len(images)) for each in owners)
    ):
        raise RecordError(f"its {COLUMN}.image_id must give each box the number of one of its {len(images)} images.")
    if unit not in ("real", "norm1"):
        raise RecordError(f"its {COLUMN}.bbox_type is {unit!r:.60}, and must be real or norm1.")

    def points(box: Any, image: MediaReference) -> str:
        if (
            not isinstance(box, list)
            or len(box) not in (2, 4)
            or not all(isinstance(x, int | float) and 0 <= x < 1e9 for x in box)
        ):
            raise RecordError(f"its {COLUMN}.bbox holds {box!r:.60}, and a box is x1, y1, x2, y2, or a point x, y.")
        shape = shape_of(image)
        height, width = shape if unit == "real" else (1, 1)
        rows, columns = (
            picture_size(processor.images, *shape, image.options) if processor.name == QWEN2_5 else _THOUSANDTHS
        )
        corners = zip(box[::2], box[1::2], strict=True)
        return ",".join(f"({round(x / width * columns)},{round(y / height * rows)})" for x, y in corners)

    def framed(text: Any, kind: str) -> str:
        start, end = f"<|{kind}_start|>", f"<|{kind}_end|>"
        return f"{start}{text}{end}" if start in processor.tokenizer.get_added_vocab() else str(text)

    fillings = {
        "<ref-object>": (framed(name, "object_ref") for name in names),
        "<bbox>": (framed(points(box, images[int(owner)]), "box") for box, owner in zip(boxes, owners, strict=True)),
    }

    def filled(content: Any) -> Any:
        if isinstance(content, str):
            return _MARKER.sub(lambda match: next(fillings[match[0]]), content)
        return [part | {"text": filled(part["text"])} if "text" in part else part for part in content]

    return conversation._replace(
        messages=[each | {"content": filled(each["content"])} for each in conversation.messages]
    )
