"""Packing a window's samples into rows. Stored states depend on every cut, and on the order of the rows."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple, Protocol

import numpy as np

from hyper_parallel.data.dataset import Origin
from hyper_parallel.data.errors import ConfigError, DataError, OversizedError, check_bool, check_choice, check_integer
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.kernel import kernel
from hyper_parallel.data.metadata import Metadata, expand_ranges
from hyper_parallel.data.windows import Window
from hyper_parallel.distributed_data.cost import AttentionCost
from hyper_parallel.distributed_data.packing import MAX_SEQ_LEN, MAX_WEIGHT, PACKING_VERSION, STRATEGIES, pack_lengths
from hyper_parallel.distributed_data.packing.prefixes import PREFIXES_VERSION
from hyper_parallel.distributed_data.prefix_index import PrefixIndex
from hyper_parallel.distributed_data.schema import Bins, sum_by_row
from hyper_parallel.distributed_data.stats import Stats, count_packed

BALANCE_MODES = ("none", "step", "window", "lockstep")
MAX_WINDOW = 1 << 26
DEFAULT_SEQ_LEN = 512
NO_LIMIT = 1 << 62
OVERSIZED_POLICIES = ("split", "truncate", "drop", "error", "single", "cut")
# What is done with a sample: one of the first five policies, or nothing, because it fits.
SPLIT, TRUNCATE, DROP, ERROR, SINGLE, FITS = range(6)
# The keys of `Planner.settings` that say what becomes of a long sample.
OVERSIZED, MAX_LENGTH, SPARES_TEXT = POLICY_SETTINGS = (
    "packing.oversized",
    "the length past which packing.oversized applies",
    "that plain text is split whatever packing.oversized says",
)


class Samples(Protocol):
    """What the planner asks about the samples that a window's indices name."""

    counts_by_reading: bool

    def count_targets(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The targets in each span."""

    def origin(self, index: int) -> Origin:
        """Where a sample came from, for an error's message."""

    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Sequence[Any]:
        """The spans themselves. They are asked for only where there are groups or shared prefixes."""


class _Pieces(NamedTuple):
    """What is packed: spans of the samples at `places` in a window. `alone` marks one that takes a row of its own."""

    places: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    alone: np.ndarray

    def select(self, which: Any) -> "_Pieces":
        return _Pieces(*(column[which] for column in self))

    def first_only(self, values: np.ndarray) -> np.ndarray:
        """A value for each piece from one for each sample, whose media all lie in its first piece."""
        return np.where(self.starts == 0, values[self.places], 0)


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

    A subclass overrides `assign_rows` to pack otherwise. One that overrides `plan` is handed its samples whole, so the
    pieces of a long document are not spread.
    `keep_all` is for evaluation: no sample is dropped, whatever `oversized` says.

    Unless `oversized` is named, plain text is split, and a sample with a loss mask, media or several members is never
    cut. With no `seq_len`, rows have 512 tokens, and such a sample gets a row of its own if it is longer. With a
    `seq_len`, a longer one is refused.
    """

    # The longest sample that may have a row of its own, such as the model's context. None if `seq_len` was given.
    max_length: int | None = None
    # `oversized` was named on resume. Plain text is then still split, since the state counts its pieces.
    spares_text = False
    pad = "seq_len"
    share_prefixes = False
    takes_groups = False
    pad_multiple = 1
    packing_version = PACKING_VERSION

    def __init__(
        self,
        *,
        seq_len: int | None = None,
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
        if seq_len is None:
            seq_len, self.max_length = DEFAULT_SEQ_LEN, NO_LIMIT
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
        self.oversized = "cut" if keep_all and oversized == "drop" else oversized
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

    @property
    def has_own_plan(self) -> bool:
        """Whether a subclass overrides `plan`."""
        return type(self).plan is not Planner.plan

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
            "packing": self.strategy if type(self) is Planner else f"{self.strategy} by {type(self).__qualname__}",
            OVERSIZED: self.oversized,
            **({MAX_LENGTH: self.max_length} if self.oversized and self.goes_by_model else {}),
            **({SPARES_TEXT: True} if self.spares_text else {}),
            "packing.max_patches": self.max_patches,
            "packing version": self.packing_version,
            **({"packing.share_prefixes": f"true, in version {PREFIXES_VERSION}"} if self.share_prefixes else {}),
            **({"packing.pad_multiple": self.pad_multiple} if self.pad_multiple > 1 else {}),
            **({"assign_rows": self._probe_packer()} if self._has_own_packer else {}),
        }

    def resumed(self, saved: Mapping[str, Any]) -> "Planner":
        """A planner for the state that has these `settings`. With no `oversized` of its own, it takes the state's."""
        planner, named = copy(self), saved.get(OVERSIZED)
        if named is None:
            planner.spares_text = self.oversized is not None
            return planner
        planner.oversized = self.oversized or ("cut" if self.keep_all and named == "drop" else named)
        planner.spares_text = SPARES_TEXT in saved
        planner.max_length = None if self.max_length is None else saved.get(MAX_LENGTH)
        return planner

    @property
    def goes_by_model(self) -> bool:
        """Whether it is `max_length` that makes a chat oversized, and not the length of a row."""
        if self.max_length is None or (self.oversized == "split" and not self.spares_text):
            return False
        return self.oversized is None or self.max_length < NO_LIMIT

    @property
    def limit(self) -> int:
        """The length past which a chat or a pair is oversized."""
        return self.max_length if self.max_length and self.goes_by_model else self.seq_len

    def with_max_length(self, max_length: int | None) -> "Planner":
        """A planner under which a sample of up to this length gets a row of its own, if it needs one."""
        planner = copy(self)
        planner.max_length = max_length
        return planner

    def _probe_packer(self) -> str:
        lengths = 1 + (np.arange(1000) * 7919 % 4096 >> np.arange(1000) % 12)
        return fingerprint(self._assign_checked(lengths, 4096).tolist())

    def for_groups(self) -> "Planner":
        """A planner for data whose samples are groups, which must each stay in one row."""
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
        is_free = self.strategy != "none" and not self.share_prefixes and not self.has_own_plan
        return self.balance == "lockstep" and is_free and not self._has_own_packer

    def kept_tokens(self, metadata: Metadata) -> np.ndarray:
        """How many tokens of each sample the oversized policy keeps."""
        actions = self._oversize_actions(metadata)
        kept = np.where(actions == DROP, 0, metadata.tokens)
        if (is_cut := actions == TRUNCATE).any():
            kept[is_cut] = self._limits(metadata)[is_cut]
        return kept

    def splits(self, metadata: Metadata) -> np.ndarray:
        """Which samples the order cuts into pieces."""
        is_split = self._oversize_actions(metadata) == SPLIT
        return is_split & ~self.needs_whole(metadata) if self.spares_text else is_split

    def refuses(self, metadata: Metadata) -> np.ndarray:
        """Which samples end the run with an error. A group is judged by its whole length."""
        return self._oversize_actions(metadata) == ERROR

    def needs_whole(self, metadata: Metadata) -> np.ndarray:
        """Which samples would lose their meaning if they were split: chats, pairs, and those with media."""
        is_whole = np.full(len(metadata.tokens), self.takes_groups)
        for column in (metadata.masked, metadata.uncut, metadata.patches):
            if column is not None:
                is_whole |= column > 0
        return is_whole

    def find_refused(self, window: Window, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        """The places of the samples that `pack` would refuse, and the length by which each is judged."""
        places = np.flatnonzero(self.refuses(window.metadata))
        lengths = window.metadata.tokens[places]
        if self.takes_groups and len(places):
            prefixes = PrefixIndex(samples.read, window, places, self.share_prefixes)
            lengths = np.array([prefixes.extent(place, self.goes_by_model) for place in places.tolist()])
            return places[lengths > self.limit], lengths[lengths > self.limit]
        return places, lengths

    def refusal(self, count: str, origin: Origin, length: int) -> OversizedError:
        """The error for so many refused samples, of which the longest has this origin and length."""
        limit = min(self.limit, self.seq_len)
        if length <= (limit if self.oversized else self.limit):
            return OversizedError(
                f"packing.max_patches={self.max_patches} is too few for {count}, such as {origin}. "
                "Raise it, or set packing.oversized to drop or single."
            )
        if self.goes_by_model and length > self.limit:
            cause, whole = f"The model's context of {self.limit:,} tokens", "single, which trains past that context"
        else:
            unset = "" if self.oversized else ", or leave packing.seq_len unset"
            cause, whole = f"packing.seq_len={limit}", f"single, which gives each a longer row of its own{unset}"
        return OversizedError(
            f"{cause} is shorter than {origin} ({length} tokens), and too short for {count} in all. Set "
            "packing.oversized to cut, which keeps their beginnings; to drop, which leaves them out; or to "
            f"{whole}. A run that has begun resumes with that option. If so long a row does not fit one GPU, "
            "also set launcher.nproc=4 parallel.cp=4, or another number, to divide it among that many."
        )

    def takes_pieces(self, is_shuffled: bool) -> bool:
        """Whether the order should cut long samples. Unshuffled, `concat` cuts one run of all tokens by itself."""
        return not self.has_own_plan and (is_shuffled or self.strategy != "concat")

    def resized(self, seq_len: int) -> "Planner":
        """A planner for rows of another length."""
        planner = copy(self)
        if seq_len != self.seq_len:
            planner.seq_len, planner.max_length = seq_len, None
        return planner

    def plan(self, window: Window, samples: Samples) -> tuple[Bins, Stats]:
        """The window's rows, and the counts of what was read, cut and dropped."""
        placed = self.pack(window, samples)
        lost = self.count_lost_targets(window, placed, samples)
        return in_dataset(placed, window), count_packed(window, placed, self.seq_len, self.max_patches, lost)

    def pack(self, window: Window, samples: Samples) -> Bins:
        """The window's rows. Their indices are places in the window, and their spans lie within its pieces."""
        metadata = window.metadata
        actions = self._oversize_actions(metadata)
        prefixes = self._read_prefixes(window, actions, samples)
        self._refuse(window, actions, samples)
        pieces = _cut_samples(metadata.tokens, actions, self.seq_len, splits=self.strategy != "concat")
        if self.limit != self.seq_len and (is_cut := actions[pieces.places] == TRUNCATE).any():
            pieces.stops[is_cut] = self._limits(metadata)[pieces.places[is_cut]]
            pieces.alone[is_cut] = pieces.stops[is_cut] > self.seq_len
        if prefixes is not None and self.takes_groups:
            for at in np.flatnonzero(actions[pieces.places] == TRUNCATE).tolist():
                pieces.stops[at] = prefixes.longest_fit(int(pieces.places[at]), self.limit)
            pieces = pieces.select(pieces.stops > 0)
        if window.own_rows is not None:
            pieces = pieces._replace(alone=pieces.alone | window.own_rows[pieces.places])
        if metadata.masked is not None and not self.keep_all:
            pieces = _with_targets(pieces, window, metadata.masked, samples)

        if self.strategy == "concat":
            pieces, rows = self._concatenate(pieces, window.unsplit)
        else:
            rows = self._choose_rows(pieces.select(~pieces.alone) if pieces.alone.any() else pieces, metadata, prefixes)
        row_of = np.empty(len(pieces.alone), np.int64)
        row_of[~pieces.alone] = rows
        row_of[pieces.alone] = rows.max(initial=-1) + 1 + np.arange(len(row_of) - len(rows))
        order, row_starts = _gather_rows(row_of, pieces.stops - pieces.starts, int(row_of.max(initial=-1)) + 1)
        return self._measure_rows(pieces.select(order), row_starts, window, samples, prefixes)

    def _concatenate(self, pieces: _Pieces, unsplit: np.ndarray | None) -> tuple[_Pieces, np.ndarray]:
        """`_cut_at_row_ends`. Samples that must not be cut are packed into rows among themselves."""
        if unsplit is None:
            return _cut_at_row_ends(pieces, self.seq_len)
        cut, own_rows = _cut_at_row_ends(pieces._replace(alone=pieces.alone | unsplit[pieces.places]), self.seq_len)
        lengths = cut.stops - cut.starts
        is_packed = unsplit[cut.places] & (lengths < self.seq_len)
        rows = np.empty(len(lengths), np.int64)
        rows[~cut.alone] = own_rows
        rows[is_packed] = own_rows.max(initial=-1) + 1 + pack_lengths(lengths[is_packed], self.seq_len, "tight")
        alone = cut.alone & ~is_packed
        return cut._replace(alone=alone), rows[~alone]

    def mark_excluded(self, placed: Bins, window: Window, excluded: np.ndarray, samples: Samples) -> Bins:
        """What `pack` gave, with `Bins.exclusions` set from a mask over the window's samples."""
        is_gone = excluded[placed.indices]
        pieces = _Pieces(placed.indices, placed.starts, placed.stops, is_gone)
        sizes, gone_by_row = np.diff(placed.row_starts), sum_by_row(is_gone, placed.row_starts)
        is_beside = np.repeat(gone_by_row > 0, sizes) & ~is_gone
        prefixes = None
        if self.share_prefixes or self.takes_groups:
            wanted = np.unique(placed.indices[is_gone | is_beside])
            prefixes = PrefixIndex(samples.read, window, wanted, self.share_prefixes)

        exclusions = np.zeros((len(is_gone), 3), np.int64)
        each_alone = self._measure_rows(pieces.select(is_gone), np.arange(is_gone.sum() + 1), window, samples, prefixes)
        exclusions[is_gone, 0], exclusions[is_gone, 1] = 1, each_alone.targets
        if placed.shared is not None:
            rows = np.flatnonzero(gone_by_row)
            row_starts = np.cumsum([0, *(sizes - gone_by_row)[rows]])
            others = self._measure_rows(pieces.select(is_beside), row_starts, window, samples, prefixes)
            first_in_row = np.flatnonzero(is_gone)[np.cumsum(gone_by_row[rows]) - gone_by_row[rows]]
            exclusions[first_in_row, 2] = placed.shared[rows] - (others.tokens - others.widths)
        return placed._replace(exclusions=exclusions)

    def count_lost_targets(self, window: Window, placed: Bins, samples: Samples) -> np.ndarray | None:
        """For each sample, the targets that are in none of the rows which `pack` gave. None if no token is lost."""
        tokens = window.metadata.tokens
        if placed.tokens.sum() == tokens.sum():
            return None
        is_short = np.bincount(placed.indices, placed.stops - placed.starts, len(tokens)) < tokens
        short, lost = np.flatnonzero(is_short), np.zeros_like(tokens)
        lost[short] = samples.count_targets(*window.spans(short, np.zeros_like(short), tokens[short]))
        places, starts, stops = (own[is_short[placed.indices]] for own in (placed.indices, placed.starts, placed.stops))
        if self.takes_groups:
            prefixes = PrefixIndex(samples.read, window, places, False)
            for place, stop in zip(places.tolist(), stops.tolist(), strict=True):
                lost[place] -= sum(prefixes.targets(place, stop))
        elif len(places):
            np.subtract.at(lost, places, samples.count_targets(*window.spans(places, starts, stops)))
        return lost

    def _limits(self, metadata: Metadata) -> np.ndarray:
        """For each sample, the length past which it is oversized."""
        return np.where(self.needs_whole(metadata), self.limit, self.seq_len)

    def _oversize_actions(self, metadata: Metadata) -> np.ndarray:
        tokens, policy, limit = metadata.tokens, self.oversized or "error", self.limit
        actions = np.full(len(tokens), FITS, np.int8)
        (long,) = (tokens > min(self.seq_len, limit)).nonzero()
        if not len(long) and metadata.uncut is None and metadata.patches is None:
            return actions
        own = metadata.select(long)
        is_whole = self.needs_whole(own)
        if policy == "cut":
            chosen: Any = SPLIT if own.masked is None else np.where(own.masked, TRUNCATE, SPLIT)
            chosen = np.where(is_whole, TRUNCATE, SPLIT) if self.goes_by_model or self.spares_text else chosen
        else:
            chosen = OVERSIZED_POLICIES.index(policy)
        if self.oversized is None or self.spares_text:
            chosen = np.where(is_whole, chosen, SPLIT)
        if limit != self.seq_len:
            chosen = np.where(is_whole & (own.tokens <= limit), SINGLE, chosen)
            chosen = np.where(~is_whole & (own.tokens <= self.seq_len), FITS, chosen)
        actions[long] = chosen
        # No cut helps a sample whose media alone are too much for a row.
        uncuttable = ERROR if policy == "error" else SINGLE if policy == "single" or self.keep_all else DROP
        if metadata.uncut is not None:
            actions[metadata.uncut > limit] = uncuttable
            actions[(metadata.uncut > self.seq_len) & (actions == SPLIT)] = uncuttable
        if self.max_patches is not None and metadata.patches is not None:
            actions[metadata.patches > self.max_patches] = uncuttable
        return actions

    def _read_prefixes(self, window: Window, actions: np.ndarray, samples: Samples) -> PrefixIndex | None:
        """Read the tokens that planning needs. A group that fits once its prefixes are shared gets the action FITS."""
        metadata = window.metadata
        if self.share_prefixes and any(each is not None and each.any() for each in (metadata.uncut, metadata.patches)):
            raise ConfigError("Samples with media cannot share their beginnings. Set packing.share_prefixes=false.")
        if not self.share_prefixes and not self.takes_groups:
            return None
        is_cut, is_oversized = actions == TRUNCATE, (actions != FITS) & (actions != SINGLE)
        wanted = metadata.tokens > 0 if self.share_prefixes else is_oversized if self.goes_by_model else is_cut
        prefixes = PrefixIndex(samples.read, window, np.flatnonzero(wanted), self.share_prefixes)
        for place in np.flatnonzero(wanted & (actions != FITS)).tolist() if self.takes_groups else ():
            if prefixes.extent(place, self.goes_by_model) <= self.limit:
                actions[place] = FITS if prefixes.extent(place, False) <= self.seq_len else SINGLE
        return prefixes

    def check_concat(self, metadata: Metadata) -> None:
        """Refuse `packing=concat` for samples with masks or media."""
        if self.strategy == "concat" and any(
            column is not None and column.any() for column in (metadata.masked, metadata.uncut, metadata.patches)
        ):
            raise ConfigError(
                "packing=concat cuts samples at row ends, which would part an answer from its question or cut "
                "through media. Use packing=tight for chat and media."
            )

    def _refuse(self, window: Window, actions: np.ndarray, samples: Samples) -> None:
        metadata = window.metadata
        if len(actions) and metadata.tokens.min() < 0:
            raise DataError(f"{samples.origin(int(window.indices[metadata.tokens.argmin()]))} has a negative length.")
        self.check_concat(metadata)
        if (actions == ERROR).any():
            places, lengths = self.find_refused(window, samples)
            origin = samples.origin(int(window.indices[places[lengths.argmax()]]))
            raise self.refusal(f"{len(places):,} of the next {len(actions):,} samples", origin, int(lengths.max()))

    def _choose_rows(self, pieces: _Pieces, metadata: Metadata, prefixes: PrefixIndex | None) -> np.ndarray:
        if self.strategy == "none":  # a group may be longer than the row that it fits once its prefixes are shared
            return np.arange(len(pieces.places))
        if prefixes is not None and self.share_prefixes:
            return prefixes.rows(pieces[:3], self.seq_len, self.strategy)
        lengths, unit = pieces.stops - pieces.starts, self.pad_multiple
        sizes, room = lengths if unit == 1 else -(-lengths // unit), self.seq_len // unit
        if self.max_patches is None or metadata.patches is None or not metadata.patches.any():
            return self._assign_checked(sizes, room)
        caps: dict[str, Any] = {"weights": pieces.first_only(metadata.patches), "max_weight": self.max_patches}
        return pack_lengths(sizes, room, self.strategy, version=self.packing_version, **caps)

    def _measure_rows(
        self, pieces: _Pieces, row_starts: np.ndarray, window: Window, samples: Samples, prefixes: PrefixIndex | None
    ) -> Bins:
        """Bins of pieces that are in the order of their rows."""
        metadata, lengths = window.metadata, pieces.stops - pieces.starts
        encoder_cost = None if metadata.encoder_cost is None else pieces.first_only(metadata.encoder_cost)
        costs = np.asarray(self.cost_model(lengths, row_starts, encoder_cost), np.int64)
        if samples.counts_by_reading:
            targets = np.zeros_like(lengths)
        else:
            targets = samples.count_targets(*window.spans(*pieces[:3]))
            if prefixes is not None and self.takes_groups:  # a pair that is cut keeps a beginning of each side
                for at in np.flatnonzero(lengths < metadata.tokens[pieces.places]).tolist():
                    targets[at] = sum(prefixes.targets(int(pieces.places[at]), int(lengths[at])))
        bins = Bins(row_starts, *pieces[:3], sum_by_row(lengths, row_starts), sum_by_row(targets, row_starts), costs)
        if prefixes is not None and self.share_prefixes:
            bins = prefixes.shared(bins, self.cost_model)
        if self.repacks:
            media = metadata.patches, metadata.encoder_cost
            columns = [np.zeros_like(lengths) if each is None else pieces.first_only(each) for each in media]
            bins = bins._replace(details=np.stack([targets, *columns], axis=1, dtype=np.int64))
        return bins


def in_dataset(placed: Bins, window: Window) -> Bins:
    """What `Planner.pack` gave, with the indices and spans that the dataset takes."""
    indices, starts, stops = window.spans(placed.indices, placed.starts, placed.stops)
    return placed._replace(indices=indices, starts=starts, stops=stops)


def _cut_samples(tokens: np.ndarray, actions: np.ndarray, seq_len: int, splits: bool) -> _Pieces:
    """Apply each sample's action. Without `splits`, what is to be split stays whole, for `_cut_at_row_ends`."""
    is_kept, is_cut = (tokens > 0) & (actions != DROP), actions == TRUNCATE
    if splits and (is_split := actions == SPLIT).any():
        counts = np.where(is_split, -(-tokens // seq_len), is_kept)
        places, is_cut = np.repeat(np.arange(len(tokens)), counts), is_cut | is_split
        starts = expand_ranges(np.zeros_like(counts), counts) * seq_len
    else:
        places = np.flatnonzero(is_kept)
        starts = np.zeros_like(places)
    stops = tokens[places]
    if is_cut.any():
        np.minimum(stops, starts + seq_len, out=stops, where=is_cut[places])
    return _Pieces(places, starts, stops, (actions == SINGLE)[places])


def _cut_at_row_ends(pieces: _Pieces, seq_len: int) -> tuple[_Pieces, np.ndarray]:
    """The pieces of `packing=concat`, and the row of each that is not alone."""
    lengths = np.where(pieces.alone, 0, pieces.stops - pieces.starts)
    begins = np.cumsum(lengths) - lengths
    first_rows = begins // seq_len
    counts = np.where(pieces.alone, 1, (begins + lengths - 1) // seq_len - first_rows + 1)
    rows, parent = expand_ranges(first_rows, counts), np.repeat(np.arange(len(counts)), counts)
    places, starts, stops, alone = pieces.select(parent)
    row_begins = starts + rows * seq_len - begins[parent]
    starts = np.where(alone, starts, np.maximum(starts, row_begins))
    stops = np.where(alone, stops, np.minimum(stops, row_begins + seq_len))
    return _Pieces(places, starts, stops, alone), rows[~alone]


def _with_targets(pieces: _Pieces, window: Window, masked: np.ndarray, samples: Samples) -> _Pieces:
    """Leave out the pieces that are known to have no target."""
    uncounted = window.metadata.uncounted
    is_asked = (masked if uncounted is None else masked & ~uncounted)[pieces.places]
    is_kept = ~is_asked
    if is_asked.any():
        is_kept[is_asked] = samples.count_targets(*window.spans(*pieces.select(is_asked)[:3])) > 0
    return pieces.select(is_kept)
