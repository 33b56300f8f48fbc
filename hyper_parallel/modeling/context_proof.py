"""Proves that a model gives a sample the same when two context ranks divide it. One process plays both in turn."""

import inspect
from collections import defaultdict

import numpy as np
import torch

from hyper_parallel.batching.context_slices import ContextSlices
from hyper_parallel.modeling.context import TOKEN_TYPES
from hyper_parallel.modeling.context_group import ContextGroup
from hyper_parallel.modeling.kernel_choice import summary_of
from hyper_parallel.modeling.packed_call import Form
from hyper_parallel.modeling.packed_forward import PackedForward
from hyper_parallel.modeling.proof import FormProof, differ, logits_of

# A row of two samples. The second has a gap on rank 0, and an image whose tokens lie on both ranks.
_LENGTHS = (4, 19)
_OWNERS = np.repeat([1, 0, 1, 0], [4, 6, 7, 6])
_IMAGE = slice(8, 13)
# Rank 0's last run is right on its second turn. Where an image's tokens see each other, each layer takes one more.
_CAUSAL_TURNS = (0, 1, 0)


class _TakingTurns(ContextGroup):
    """Two ranks, of which each receives what the other sent at the same point of its last turn, or else zeros."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 2
        self.mail: dict[int, list[torch.Tensor]] = defaultdict(list)

    def all_to_all(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        own, other = self.mail[self.rank], self.mail[1 - self.rank]
        own.append(rows)
        return other[len(own) - 1] if other else rows.new_zeros(sum(received), *rows.shape[1:])

    def add_up(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor


def fault_when_divided(proof: FormProof, form: Form) -> str | None:
    """Why the model cannot take context slices in a form that is right for whole rows, or None if it can."""
    if form.kind != "samples":
        return "its attention cannot be replaced, so it would not see the other slices"
    try:
        return _fault_of_logits(proof, form) or proof.fault_of_routers()
    except Exception as error:  # a model's own code may raise anything
        return summary_of(error)


def _fault_of_logits(proof: FormProof, form: Form) -> str | None:
    ids, edges = proof.batches[0]["input_ids"][:1], np.cumsum([0, *_LENGTHS])
    whole = {"input_ids": ids, "position_ids": torch.cat([torch.arange(length) for length in _LENGTHS])[None]}
    taken = inspect.signature(type(proof.inner).forward).parameters
    token_types = [name for name in TOKEN_TYPES if name in taken and proof.inner.config.sub_configs]
    for name in token_types:
        whole[name] = torch.zeros_like(ids)
        whole[name][0, _IMAGE] = 1
    fields = whole | {"shift_labels": ids, "cu_seq_lens_q": torch.from_numpy(edges)}
    group = _TakingTurns()
    packed_forward = PackedForward(proof.probe, form, watches=True, fused=False, cp_group=group)
    try:
        expected = logits_of(proof.probe(**whole))[0]
        layers = proof.inner.config.get_text_config().num_hidden_layers
        found = torch.zeros_like(expected)
        turns = _CAUSAL_TURNS + (1, 0) * layers if token_types else _CAUSAL_TURNS
        for turn, rank in enumerate(turns, 1):
            group.rank, group.mail[rank] = rank, []
            places = torch.from_numpy(np.flatnonzero(rank == _OWNERS)).to(ids.device)
            ContextSlices(_OWNERS, rank, 2, fields).note(index := places[None])
            own = {name: value[:, places] for name, value in whole.items()}
            found[places] = logits_of(proof.probe(**own, cp_token_index=index))[0]
            if turn >= len(_CAUSAL_TURNS) and not differ(expected, found):
                return None
    finally:
        packed_forward.release()
    return "a divided sample's output is not what it gives whole"
