"""What the built-in loop minimises: DPO on pairs, and cross-entropy on anything else."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from hyper_parallel.data.logger import logger
from hyper_parallel.modeling.lora import has_adapter
from hyper_parallel.modeling.loss import refuse_bad_answers
from hyper_parallel.modeling.preference import REFERENCE_FIELDS, dpo_share
from hyper_parallel.trainer.launch.ranks import add_up


class Dpo:
    """DPO's loss and its metrics.

    The reference's log-probabilities are read from `fields` if they are there. Otherwise the reference is the model
    with its adapter off, or if it has none, a frozen copy of the model from before any checkpoint was loaded into it.
    """

    def __init__(self, model: torch.nn.Module, beta: float, fields: Mapping[str, str]) -> None:
        self._beta = beta
        self._margins: list[torch.Tensor] = []
        self.reference = None
        if not (has_adapter(model) or all(name in fields for name in REFERENCE_FIELDS)):
            self.reference = copy.deepcopy(model).eval().requires_grad_(False)
        # Dropout would make the model differ from its reference before it has learnt anything. An adapter's does not.
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Dropout) and "lora_dropout" not in name:
                module.p = 0.0
            if isinstance(getattr(module, "attention_dropout", None), float):
                vars(module)["attention_dropout"] = 0.0

    def share(self, model: Any, model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any]) -> torch.Tensor:
        share, margins = dpo_share(
            model, self.reference, model_inputs, loss_inputs, self._beta, auxiliary=torch.is_grad_enabled()
        )
        if torch.is_grad_enabled():
            self._margins.append(margins)
        return share

    def end_step(self) -> dict[str, float]:
        """The step's mean margin of reward, and the share of its pairs in which the chosen side leads. Collective."""
        margins = torch.cat(self._margins).cpu() if self._margins else torch.empty(0)
        self._margins = []
        margin, ahead, pairs = add_up(margins.sum().item(), (margins > 0).sum().item(), len(margins))
        return {"margin": margin / max(pairs, 1), "accuracy": ahead / max(pairs, 1)}


def choose_dpo(loader: Any, model: torch.nn.Module, beta: float) -> Dpo | None:
    """A `Dpo` if the data has pairs. It warns of `fields` that the loop will not use, and refuses a label."""
    fields, has_pairs = loader.reader.fields.extras, loader.source.has_pairs
    if not has_pairs:
        refuse_bad_answers(fields)
    reads_reference = has_pairs and all(name in fields for name in REFERENCE_FIELDS)
    if unused := [name for name in fields if not (reads_reference and name in REFERENCE_FIELDS)]:
        logger.warning(
            "This loop's loss does not use fields.%s. Only a loss of your own does.", ", fields.".join(unused)
        )
    return Dpo(model, beta, fields) if has_pairs else None
