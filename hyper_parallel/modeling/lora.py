"""PEFT's LoRA on a transformers model. PEFT is imported only when an adapter is asked for."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from importlib.util import find_spec
from typing import Any

from hyper_parallel.data.errors import ConfigError, check_choice, check_integer, check_number


@dataclass
class Lora:
    """The `model.lora` section, which `conf/model/pretrained.yaml` describes."""

    r: int
    alpha: Any = None
    dropout: float = 0.0
    targets: str | list[str] = "all-linear"

    @classmethod
    def read(cls, section: Any) -> "Lora | None":
        """The checked section, or None if nothing in it is set."""
        if not isinstance(section, Mapping | None):
            raise ConfigError(f"model.lora={section} must be a section. Set model.lora.r=16, for example.")
        if not (given := {name: value for name, value in (section or {}).items() if value is not None}):
            return None
        for name in given:
            check_choice("An option of model.lora", name, [each.name for each in fields(cls)])
        if "r" not in given:
            raise ConfigError(f"model.lora.{min(given)} is set, and only model.lora.r turns LoRA on. Set that too.")
        return cls(**given)

    def __post_init__(self) -> None:
        check_integer("model.lora.r", self.r)
        self.alpha = 2 * self.r if self.alpha is None else self.alpha
        check_number("model.lora.alpha", self.alpha)
        if type(self.dropout) not in (int, float) or not 0 <= self.dropout < 1:
            raise ConfigError(f"model.lora.dropout={self.dropout} must be a number from 0 to below 1.")
        if self.targets != "all-linear":
            self.targets = [self.targets] if isinstance(self.targets, str) else self.targets
            if not isinstance(self.targets, list) or {type(name) for name in self.targets} != {str}:
                raise ConfigError(f"model.lora.targets={self.targets} must name layers, as [q_proj,v_proj] does.")
        if find_spec("peft") is None:
            raise ConfigError("model.lora needs PEFT. Run: pip install 'hyper-parallel[lora]'")

    def wrap(self, model: Any, task_type: str | None) -> Any:
        """The model, frozen, with a new adapter whose weights come from torch's global generator."""
        from peft import LoraConfig, get_peft_model

        inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
        config = LoraConfig(
            r=self.r, lora_alpha=self.alpha, lora_dropout=self.dropout, target_modules=self.targets, task_type=task_type
        )
        for name in self.targets if isinstance(self.targets, list) else ():
            # PEFT passes over a name that matches nothing, as long as another name matches.
            named = [layer for path, layer in model.named_modules() if f".{path}".endswith(f".{name}")]
            if not named and not any(f".{path}".endswith(f".{name}") for path, _ in model.named_parameters()):
                raise ConfigError(f"model.lora.targets names {name}, and {type(model).__name__} has no such layer.")
            if inputs.weight is getattr(outputs, "weight", None) and {inputs, outputs} & set(named):
                raise ConfigError(
                    f"model.lora.targets names {name}, but the embedding and the output layer share their weights, "
                    "so an adapter on one of them could not be merged. Leave it out."
                )
        try:
            return get_peft_model(model, config)
        except ValueError as error:
            raise ConfigError(f"model.lora does not fit {type(model).__name__}: {str(error)[:400]}") from error


def has_adapter(model: Any) -> bool:
    """Whether it is a PEFT model."""
    return isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))


@contextmanager
def adapter_off(model: Any) -> Iterator[None]:
    """Inside the block, a PEFT model computes what its base model does."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    with model.disable_adapter():
        # PEFT also freezes the adapter, and FSDP2 would keep it frozen if it first gathered the weights now.
        for weight in trained:
            weight.requires_grad_()
        yield
