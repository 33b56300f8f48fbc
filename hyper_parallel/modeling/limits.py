"""What a model can take. Past these limits its own error would be an index fault, or a crash on a GPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from hyper_parallel.batching.get_batch import target_ids
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.distributed_data.device import on_host

# OPT, BART and RoBERTa keep a few rows before their first position.
_RESERVED_ROWS = 4


def _has_table(model: torch.nn.Module, positions: int, tokens: torch.nn.Module) -> bool:
    """Whether an embedding other than that of the `tokens`, or a precomputed matrix, has a row for each position."""
    tables = [each for each in model.modules() if isinstance(each, torch.nn.Embedding) and each is not tokens]
    sizes = [each.num_embeddings for each in tables] + [each.shape[-2] for each in model.buffers() if each.ndim > 1]
    return any(0 <= size - positions <= _RESERVED_ROWS for size in sizes)


@dataclass(frozen=True)
class ModelLimits:
    """The sizes of a model's token and position tables. Each is None if there is none, or the model does not tell."""

    vocab_size: int | None = None
    positions: int | None = None

    @classmethod
    def of(cls, model: Any) -> "ModelLimits":
        if not hasattr(model, "get_input_embeddings"):
            return cls()
        config, tokens = model.config.get_text_config(), model.get_input_embeddings()
        # Rotary and recurrent models go on past the length that they were trained for. Only a table has an end.
        positions = getattr(config, "max_position_embeddings", None)
        if getattr(config, "rope_parameters", None) or not (positions and _has_table(model, positions, tokens)):
            positions = None
        return cls(getattr(tokens, "num_embeddings", None), positions)

    def check_seq_len(self, seq_len: int) -> None:
        if self.positions is not None and seq_len > self.positions:
            raise ConfigError(
                f"packing.seq_len={seq_len} is beyond the model's {self.positions} learned positions. "
                f"Set packing.seq_len={self.positions} or less."
            )

    def check(self, model_inputs: Mapping[str, Any], loss_inputs: Mapping[str, Any]) -> None:
        if self.vocab_size is not None:
            ids = model_inputs["input_ids"], target_ids(loss_inputs)
            largest = int(torch.cat([on_host(each).flatten() for each in ids]).max())
            if largest >= self.vocab_size:
                raise ConfigError(
                    f"The data holds the token id {largest}, and the model's vocabulary has {self.vocab_size} ids. "
                    f"Under model=tiny, set model.vocab_size to at least {largest + 1}. For a pretrained model, "
                    "tokenise the data with its own tokenizer (tokenizer.name)."
                )
        if self.positions is not None and "position_ids" in model_inputs:
            longest = int(on_host(model_inputs["position_ids"]).max()) + 1
            if longest > self.positions:
                raise ConfigError(
                    f"A row of {longest} tokens is beyond the model's {self.positions} learned positions. "
                    "Set packing.oversized to split, truncate or drop."
                )
