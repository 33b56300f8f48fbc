"""A window's metadata to bins. Stored states depend on the order that comes out."""

from collections.abc import Callable, Sequence
from copy import copy
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from hyper_parallel.data.dataset import Origin
from hyper_parallel.data.errors import ConfigError, DataError, check_bool, check_choice, check_integer
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.kernel import kernel
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.windows import Window
from hyper_parallel.distributed_data.cost import AttentionCost
from hyper_parallel.distributed_data.cutting import (
    DROP,
    ERROR,
    FITS,
    OVERSIZED_POLICIES,
    SINGLE,
    SPLIT,
    TRUNCATE,
    Pieces,
    count_cuts,
    cut_at_row_ends,
    cut_samples,
    with_targets,
)
from hyper_parallel.distributed_data.outlines import Outlines
from hyper_parallel.distributed_data.packing import MAX_SEQ_LEN, MAX_WEIGHT, PACKING_VERSION, STRATEGIES, pack_lengths
from hyper_parallel.distributed_data.packing.prefixes import PREFIXES_VERSION
from hyper_parallel.distributed_data.schema import Bins, sum_by_row
from hyper_parallel.distributed_data.stats import Stats

BALANCE_MODES = ("none", "step", "window", "lockstep")
MAX_WINDOW = 1 << 26


class Samples(Protocol):
    """What the planner asks about the samples that a window's indices name."""

    counts_by_reading: bool

    def count_targets(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The targets in each span."""

    def origin(self, index: int) -> Origin:
        """Where a sample came from, for an error's message."""

    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Sequence[Any]:
        """Asked only for groups and shared prefixes."""


@kernel
def _gather_rows(row_of: np.ndarray, lengths: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Pieces grouped by row, and each row's start, with rows in the order of their (first) longest piece."""
    longest = np.full(rows, -1, np.int64)
    slot = np.zeros(rows, np.int64)
    for piece in range(len(row_of)):
        row = row_of[piece]
        slot[row] += 1
        if longest[row] < 0 or lengths[piece] > lengths[longest[row]]:
            longest[row] = piece
    row_starts = np.zeros(rows + 1, np.int64)
    placed = 0
    for piece in range(len(row_of)):
        row = row_of[piece]
        if longest[row] == piece:
            row_starts[placed + 1] = row_starts[placed] + slot[row]
            slot[row] = row_starts[placed]
            placed += 1
    order = np.empty(len(row_of), np.int64)
    for piece in range(len(row_of)):
        order[slot[row_of[piece]]] = piece
        slot[row_of[piece]] += 1
    return order, row_starts[: placed + 1]


class Planner:
    """The `packing.` settings, and the bins that they give a window.

    A subclass overrides `assign_rows` to pack otherwise. One that overrides `plan` keeps version 1 of the order.
    `keep_all` is for evaluation: no sample is dropped, whatever `oversized` says.
    """

    pad = "seq_len"
    share_prefixes = False
    takes_groups = False
    pad_multiple = 1
    packing_version = PACKING_VERSION

    def __init__(
        self,
        *,
        seq_len: int = 512,
        strategy: str = "tight",
        window: int | None = None,
        oversized: str | None = None,
        balance: str = "step",
        attention_ratio: int = 20480,
        max_patches: int | None = None,
        cost_model: Callable[..., np.ndarray] | None = None,
        keep_all: bool = False,
        pad: str = "seq_len",
        share_prefixes: bool = False,
        pad_multiple: int = 1,
    ) -> None:
        check_integer("packing.seq_len", seq_len, most=MAX_SEQ_LEN)
        check_choice("packing.strategy", strategy, (*STRATEGIES, "concat"))
        check_choice("packing.balance", balance, BALANCE_MODES)
        check_choice("packing.pad", pad, ("seq_len", "longest"))
        check_bool("packing.share_prefixes", share_prefixes)
        if share_prefixes and strategy == "concat":
            raise ConfigError(
                "packing.share_prefixes=true keeps samples whole, and packing=concat cuts them. Unset one."
            )
        if window is not None:
            check_integer("packing.window", window, most=MAX_WINDOW)
        if oversized is not None:
            check_choice("packing.oversized", oversized, OVERSIZED_POLICIES)
        if max_patches is not None:
            check_integer("packing.max_patches", max_patches, most=MAX_WEIGHT)
        self.seq_len, self.strategy, self.window, self.max_patches = int(seq_len), strategy, window, max_patches
        self.oversized = None if keep_all and oversized == "drop" else oversized
        self.balance = "step" if keep_all and balance == "window" else balance
        self.cost_model = cost_model or AttentionCost(attention_ratio)
        self.keep_all, self.pad, self.share_prefixes = keep_all, pad, share_prefixes
        self.pad_multiple = pad_multiple
        check_integer("packing.pad_multiple", pad_multiple)
        self.check_row_length(seq_len)
        if self._has_own_packer and (strategy in ("concat", "none") or share_prefixes or max_patches):
            raise ConfigError(
                f"{type(self).__qualname__}.assign_rows does not go with packing=concat, packing=none, "
                "packing.share_prefixes or packing.max_patches, which choose the rows themselves. Unset that."
            )

    @property
    def _has_own_packer(self) -> bool:
        return type(self).assign_rows is not Planner.assign_rows

    def assign_rows(self, lengths: np.ndarray, room: int) -> np.ndarray:
        """The row of each sample, such that no row's `lengths` add up to more than `room`. A subclass may override it.

        Long samples are already cut. The answer must depend on nothing but the arguments and the planner's options,
        since every rank and every resume asks again. A state knows it by its rows for one fixed list of lengths.
        """
        return pack_lengths(lengths, room, self.strategy, version=self.packing_version)

    def _assign_checked(self, lengths: np.ndarray, room: int) -> np.ndarray:
        if not self._has_own_packer or not len(lengths):
            return Planner.assign_rows(self, lengths, room)
        rows, name = np.asarray(self.assign_rows(lengths.copy(), room)), f"{type(self).__qualname__}.assign_rows"
        if rows.shape != lengths.shape or rows.dtype.kind not in "iu":
            raise ConfigError(f"{name} must give {len(lengths)} integers, and gave {rows.dtype} of shape {rows.shape}.")
        rows = np.unique(rows, return_inverse=True)[1]
        if (fullest := int(np.bincount(rows, lengths).max())) > room:
            raise ConfigError(f"{name} put {fullest} tokens in a row that has room for {room}.")
        return rows

    def check_row_length(self, seq_len: int) -> None:
        """Refuse a `seq_len`, the planner's own or a phase's, that the other settings rule out."""
        if seq_len % self.pad_multiple:
            raise ConfigError(f"packing.pad_multiple={self.pad_multiple} must divide the seq_len of {seq_len}.")
        if self.pad_multiple > 1 and (self.share_prefixes or self.takes_groups):
            raise ConfigError("packing.pad_multiple does not go with pairs, groups or shared prefixes. Unset it.")
        if self.pad_multiple > 1 and self.strategy == "concat":
            raise ConfigError("packing=concat fills each row, and leaves no room for packing.pad_multiple. Use tight.")

    def settings(self) -> dict[str, Any]:
        """What must be the same for a state to resume."""
        return {
            "packing.seq_len": self.seq_len,
            "packing": self.strategy if type(self) is Planner else f"{self.strategy} by {type(self).__qualname__}",
            "packing.oversized": self.oversized,
            "packing.max_patches": self.max_patches,
            "packing version": self.packing_version,
            **({"packing.share_prefixes": f"true, in version {PREFIXES_VERSION}"} if self.share_prefixes else {}),
            **({"packing.pad_multiple": self.pad_multiple} if self.pad_multiple > 1 else {}),
            **({"assign_rows": self._probe_packer()} if self._has_own_packer else {}),
        }

    def _probe_packer(self) -> str:
        lengths = 1 + (np.arange(1000) * 7919 % 4096 >> np.arange(1000) % 12)
        return fingerprint(self._assign_checked(lengths, 4096).tolist())

    def for_groups(self) -> "Planner":
        """For data whose samples are groups, which must each stay in one row."""
        if self.strategy == "concat" or self.oversized == "split":
            setting = "packing=concat" if self.strategy == "concat" else "packing.oversized=split"
            raise ConfigError(
                f"{setting} would part a pair, or the turns of a conversation, from each other. Unset it."
            )
        planner = copy(self)
        planner.takes_groups = True
        planner.check_row_length(self.seq_len)
        return planner

    @property
    def repacks(self) -> bool:
        """Whether a step's samples may change rows. Not where a row's samples were put together for a reason."""
        is_free = self.strategy != "none" and not self.share_prefixes and type(self).plan is Planner.plan
        return self.balance == "lockstep" and is_free and not self._has_own_packer

    def kept_tokens(self, metadata: Metadata) -> np.ndarray:
        """How much of each sample the oversized policy keeps."""
        fate = self._fates(metadata)
        return np.where(fate == DROP, 0, np.where(fate == TRUNCATE, self.seq_len, metadata.tokens))

    def splits(self, metadata: Metadata) -> np.ndarray:
        """Which samples are cut into pieces."""
        return self._fates(metadata) == SPLIT

    def resized(self, seq_len: int) -> "Planner":
        """For rows of another length."""
        planner = copy(self)
        planner.seq_len = seq_len
        return planner

    def plan(self, window: Window, samples: Samples) -> tuple[Bins, Stats]:
        """The window's bins, and the counts of what was read, cut and dropped."""
        metadata = window.metadata
        fate = self._fates(metadata)
        outlines = self._read_outlines(window, fate, samples)
        self._refuse(window, fate, samples)
        pieces = cut_samples(metadata.tokens, fate, self.seq_len, splits=self.strategy != "concat")
        if outlines is not None and self.takes_groups:
            for at in np.flatnonzero(fate[pieces.sample] == TRUNCATE).tolist():
                pieces.stops[at] = outlines.longest_fit(int(pieces.sample[at]), self.seq_len)
            pieces = pieces.select(pieces.stops > 0)
        if window.own_rows is not None:
            pieces = pieces._replace(alone=pieces.alone | window.own_rows[pieces.sample])
        if metadata.masked is not None and not self.keep_all:
            pieces = with_targets(pieces, window, metadata.masked, samples.count_targets)
        if window.parts is None:
            bins, pieces = self._pack(pieces, window, samples, outlines)
        else:
            bounds = np.searchsorted(pieces.sample, window.parts)
            packed = [self._pack(pieces.select(slice(*part)), window, samples, outlines) for part in pairwise(bounds)]
            bins = _interleave([part for part, _ in packed])
            pieces = Pieces(*map(np.concatenate, zip(*(part for _, part in packed), strict=True)))
        return bins, count_cuts(window, fate, pieces, bins)

    def _fates(self, metadata: Metadata) -> np.ndarray:
        fate = np.full(len(metadata.tokens), FITS, np.int8)
        long = np.flatnonzero(metadata.tokens > self.seq_len)
        if self.oversized is not None:
            fate[long] = OVERSIZED_POLICIES.index(self.oversized)
        else:
            fate[long] = SPLIT if metadata.masked is None else np.where(metadata.masked[long], TRUNCATE, SPLIT)
        # No cut helps a sample whose media alone are too much for a row.
        hopeless = ERROR if self.oversized == "error" else DROP
        if self.oversized == "single" or (self.keep_all and hopeless == DROP):
            hopeless = SINGLE
        if metadata.uncut is not None:
            fate[metadata.uncut > self.seq_len] = hopeless
        if self.max_patches is not None and metadata.patches is not None:
            fate[metadata.patches > self.max_patches] = hopeless
        return fate

    def _read_outlines(self, window: Window, fate: np.ndarray, samples: Samples) -> Outlines | None:
        """A group that fits a row once its beginnings are shared has its fate changed here."""
        metadata = window.metadata
        if self.share_prefixes and any(each is not None and each.any() for each in (metadata.uncut, metadata.patches)):
            raise ConfigError("Samples with media cannot share their beginnings. Set packing.share_prefixes=false.")
        if not self.share_prefixes and not self.takes_groups:
            return None
        wanted = np.flatnonzero(metadata.tokens > 0 if self.share_prefixes else fate == TRUNCATE)
        outlines = Outlines(samples.read, window.indices, metadata.tokens, wanted, self.share_prefixes)
        for place in np.flatnonzero(fate != FITS).tolist() if self.share_prefixes and self.takes_groups else ():
            if outlines.size(place, 0, int(metadata.tokens[place])) <= self.seq_len:
                fate[place] = FITS
        return outlines

    def _refuse(self, window: Window, fate: np.ndarray, samples: Samples) -> None:
        metadata = window.metadata
        if len(fate) and metadata.tokens.min() < 0:
            raise DataError(f"{samples.origin(int(window.indices[metadata.tokens.argmin()]))} has a negative length.")
        if self.strategy == "concat" and any(
            column is not None and column.any() for column in (metadata.masked, metadata.uncut, metadata.patches)
        ):
            raise ConfigError(
                "packing=concat cuts samples at row ends, which would part an answer from its question or cut "
                "through media. Use packing=tight for chat and media."
            )
        for position in np.flatnonzero(fate == ERROR)[:1]:
            origin = samples.origin(int(window.indices[position]))
            if metadata.tokens[position] > self.seq_len:
                raise DataError(
                    f"packing.seq_len={self.seq_len} is shorter than {origin} ({metadata.tokens[position]} tokens). "
                    "Raise it, or set packing.oversized to split, truncate, drop or single."
                )
            raise DataError(
                f"packing.max_patches={self.max_patches} is too few for {origin}. "
                "Raise it, or set packing.oversized to drop or single."
            )

    def _pack(
        self, pieces: Pieces, window: Window, samples: Samples, outlines: Outlines | None = None
    ) -> tuple[Bins, Pieces]:
        metadata = window.metadata
        if self.strategy == "concat":
            pieces, rows = cut_at_row_ends(pieces, self.seq_len)
        else:
            shared = pieces.select(~pieces.alone) if pieces.alone.any() else pieces
            caps: dict[str, Any] = {}
            if self.max_patches is not None and metadata.patches is not None and metadata.patches.any():
                caps = {"weights": shared.first_only(metadata.patches), "max_weight": self.max_patches}
            if outlines is not None and self.share_prefixes and self.strategy != "none":
                rows = outlines.rows(shared[:3], self.seq_len, self.strategy)
            elif self.strategy == "none":  # a group may be longer than the row that it shares its way into
                rows = np.arange(len(shared.sample))
            else:
                lengths, unit = shared.stops - shared.starts, self.pad_multiple
                room = lengths if unit == 1 else -(-lengths // unit)
                if caps:
                    rows = pack_lengths(room, self.seq_len // unit, self.strategy, version=self.packing_version, **caps)
                else:
                    rows = self._assign_checked(room, self.seq_len // unit)
        row_of = np.empty(len(pieces.alone), np.int64)
        row_of[~pieces.alone] = rows
        row_of[pieces.alone] = rows.max(initial=-1) + 1 + np.arange(len(row_of) - len(rows))
        order, row_starts = _gather_rows(row_of, pieces.stops - pieces.starts, int(row_of.max(initial=-1)) + 1)

        pieces = pieces.select(order)
        indices, lengths = window.indices[pieces.sample], pieces.stops - pieces.starts
        encoder_cost = None if metadata.encoder_cost is None else pieces.first_only(metadata.encoder_cost)
        costs = np.asarray(self.cost_model(lengths, row_starts, encoder_cost), np.int64)
        if samples.counts_by_reading:
            counts = np.zeros_like(lengths)
        else:
            counts = samples.count_targets(indices, pieces.starts, pieces.stops)
            if outlines is not None and self.takes_groups:  # a pair that is cut keeps a beginning of each side
                for at in np.flatnonzero(lengths < metadata.tokens[pieces.sample]).tolist():
                    counts[at] = sum(outlines.targets(int(pieces.sample[at]), int(lengths[at])))
        tokens, targets = sum_by_row(lengths, row_starts), sum_by_row(counts, row_starts)
        bins = Bins(row_starts, indices, pieces.starts, pieces.stops, tokens, targets, costs)
        if outlines is not None and self.share_prefixes:
            bins = outlines.shared(bins, pieces.sample, self.cost_model)
        if self.repacks:
            media = metadata.patches, metadata.encoder_cost
            columns = [np.zeros_like(lengths) if each is None else pieces.first_only(each) for each in media]
            bins = bins._replace(details=np.stack([counts, *columns], axis=1, dtype=np.int64))
        return bins, pieces


def _interleave(parts: list[Bins]) -> Bins:
    """Row j of each part in turn, with empty rows where a part has run out."""
    longest = max(part.rows for part in parts)
    joined = Bins.concatenate([*parts, Bins.empty(1)])
    sizes = np.array([part.rows for part in parts])
    depth = np.arange(longest)[:, None]
    return joined.take(np.where(depth < sizes, np.cumsum(sizes) - sizes + depth, joined.rows - 1).ravel())
