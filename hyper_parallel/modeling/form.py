"""The forms in which packed rows can be given to a model."""

from typing import NamedTuple

from hyper_parallel.modeling.linear_head import Tail

# The fastest first.
KINDS = {
    "samples": "attention runs sample by sample",
    "packed": "it parts a packed row's samples by position_ids",
    "flat": "it parts a packed row's samples by cu_seq_lens",
    "rows": "each sample gets a row of its own, so packing saves nothing (packing=none packing.pad=longest does)",
    "given": "its inputs reach it unchecked",
}


class Form(NamedTuple):
    """How a model is run on packed rows.

    apart: classes of layer that get each sample in a row of its own.
    rotaries: classes of rotary embedding that get one sample at a time.
    tail: how logits follow from the output layer; None where that is unknown, and all are made.
    shares: whether samples that begin alike may hold those tokens once.
    """

    kind: str
    apart: tuple[type, ...] = ()
    rotaries: tuple[type, ...] = ()
    tail: Tail | None = None
    shares: bool = False

    def __str__(self) -> str:
        parts = [KINDS[self.kind]]
        if own := [kind.__name__ for kind in (*self.apart, *self.rotaries)]:
            parts.append(f"{' and '.join(own)} see{'s' * (len(own) == 1)} one sample at a time")
        parts.append("all logits are made" if self.tail is None else "logits are made at targets only")
        return "; ".join(parts)
