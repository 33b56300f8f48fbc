"""Bins and their samples to one micro-batch, through `pack_fn` and `collate_fn`."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

from hyper_parallel.data.errors import ConfigError, check_integer
from hyper_parallel.data.fields import Fields
from hyper_parallel.distributed_data.schema import PackingBinPlan, SampleKey


def default_pack_fn(samples: Sequence[Any], seq_len: int) -> tuple[Any, ...]:
    """A row's samples, untouched."""
    check_integer("seq_len", seq_len)
    return tuple(samples)


def default_collate_fn(packed_sequences: Sequence[Any]) -> tuple[Any, ...]:
    """A micro-batch's rows, untouched."""
    return tuple(packed_sequences)


class Constructor(ABC):
    """What the loader asks of a constructor.

    - `seq_len`: the row length that it was built for, if it has one.
    - `takes_tokens`: it can be given `TokenPayloads`.
    - `takes_next_token`: it reads the token that follows a row.
    - `pads_to_longest`: its micro-batches are as wide as their longest row, not `seq_len`.
    - `takes_groups`, `shares_prefixes`: it takes groups apart; it holds the common beginnings of a row's samples once.
    - `sample_fields`: how a sample is cut into pieces for it.
    """

    seq_len: int | None = None
    takes_tokens = False
    takes_next_token = False
    pads_to_longest = False
    takes_groups = False
    shares_prefixes = False
    sample_fields = Fields()

    @abstractmethod
    def construct(self, plan: Sequence[PackingBinPlan], payloads: Mapping[SampleKey, Any]) -> Any:
        """One micro-batch."""

    def resized(self, seq_len: int) -> "Constructor":
        """For a phase with rows of another length. Override it if more than `seq_len` depends on that."""
        constructor = copy(self)
        constructor.seq_len = None if self.seq_len is None else seq_len
        return constructor


class _UsersConstructor(Constructor):
    def __init__(self, given: Any) -> None:
        self._given = given
        for name in ("seq_len", "takes_tokens", "takes_next_token", "pads_to_longest"):
            setattr(self, name, getattr(given, name, getattr(Constructor, name)))

    def construct(self, plan: Sequence[PackingBinPlan], payloads: Mapping[SampleKey, Any]) -> Any:
        return self._given.construct(plan, payloads)

    def resized(self, seq_len: int) -> Constructor:
        given = copy(self._given)
        if self.seq_len is not None:
            given.seq_len = seq_len
        return _UsersConstructor(given)


def as_constructor(constructor: Any) -> Constructor:
    """Any object with a `construct` method, with the defaults for what it does not declare."""
    return constructor if isinstance(constructor, Constructor) else _UsersConstructor(constructor)


class PackingDataConstructor(Constructor):
    """Calls `pack_fn(raw_samples, seq_len)` once a bin, with no samples for an empty row, then `collate_fn(rows)`."""

    seq_len: int

    def __init__(
        self,
        pack_fn: Callable[[Sequence[Any], int], Any] = default_pack_fn,
        collate_fn: Callable[[Sequence[Any]], Any] = default_collate_fn,
        *,
        seq_len: int,
    ) -> None:
        for name, callback in (("pack_fn", pack_fn), ("collate_fn", collate_fn)):
            if not callable(callback):
                raise ConfigError(f"{name} must be callable, not a {type(callback).__name__}.")
        check_integer("seq_len", seq_len)
        self.pack_fn, self.collate_fn, self.seq_len = pack_fn, collate_fn, int(seq_len)
        if isinstance(fields := getattr(pack_fn, "fields", None), Fields):  # a `pack_fn` may be any callable
            self.sample_fields = fields

    def construct(self, plan: Sequence[PackingBinPlan], payloads: Mapping[SampleKey, Any]) -> Any:
        """One micro-batch. `payloads` must have exactly the plan's keys."""
        bins = list(plan)
        self._check(bins, payloads)
        return self.collate_fn([self.pack_fn([payloads[key] for key in row.sample_keys], self.seq_len) for row in bins])

    def _check(self, bins: Sequence[PackingBinPlan], payloads: Mapping[SampleKey, Any]) -> None:
        planned = Counter(key for row in bins for key in row.sample_keys)
        missing = [key for key in planned if key not in payloads]
        repeated = [key for key, count in planned.items() if count > 1]
        if missing or repeated or len(planned) != len(payloads):
            unexpected = [key for key in payloads if key not in planned]
            raise ValueError(
                "The payloads' keys must be exactly the plan's, each once: "
                f"missing {missing}, unexpected {unexpected}, repeated in the plan {repeated}."
            )
        for number, row in enumerate(bins):
            if row.pack_tokens > self.seq_len and not row.oversized:
                raise ValueError(
                    f"Bin {number} has {row.pack_tokens} tokens, over seq_len={self.seq_len}, "
                    "and is not marked oversized."
                )
