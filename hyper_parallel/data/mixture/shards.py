"""A source's shards, known by their content, and what has become of them since a state was saved."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from hyper_parallel.data.dataset import Dataset, Shards
from hyper_parallel.data.errors import StateError
from hyper_parallel.data.hashing import derive_seed, derive_seeds, fingerprint
from hyper_parallel.data.mixture.encoding import pack, unpack_integers
from hyper_parallel.data.mixture.position import SelectionRule, ShardRanges, SourceIdentity, from_ranges, to_ranges
from hyper_parallel.data.online.stream import StreamDataset

_SIZE, _CONTENT, _NAME, _FOLDER = range(4)


class ShardListing:
    """The shards that a dataset has now. Their content is probed only when a state is saved or loaded.

    is_whole: the dataset counts as one shard, because it lists none.
    """

    def __init__(self, dataset: Dataset, size: int) -> None:
        shards = dataset.shards()
        self.dataset, self.is_whole = dataset, shards is None or not shards.names
        if shards is None or self.is_whole:
            shards = Shards([""], [size], lambda: [self.fingerprint])
        self.names, self.sizes, self._identify = shards.names, np.array(shards.sizes, np.int64), shards.identify

    @cached_property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint()

    @cached_property
    def columns(self) -> np.ndarray:
        """Each shard's size and the hashes of its content, its name and its folder's name, as [4, shards]."""
        contents, paths = self._identify(), [name.rpartition("/") for name in self.names]
        names = derive_seeds(name for _, _, name in paths)
        folders = {folder: derive_seed(folder.rpartition("/")[2]) >> 47 for folder in {path[0] for path in paths}}
        return np.array([self.sizes, derive_seeds(contents) >> 15, names >> 31, [folders[path[0]] for path in paths]])

    def shares_content_with(self, saved: SourceIdentity) -> bool:
        known = unpack_integers(saved.table, 4)[_CONTENT]
        return saved.fingerprint == self.fingerprint or bool(np.isin(self.columns[_CONTENT], known).any())


class ShardTable:
    """Every shard that a source has had in a run, each with a number that never changes.

    sizes: each shard's records, or a stream's blocks.
    present: the shards that it has now, in the order of its listing.
    firsts: where each shard begins in today's dataset, or -1 if its content is not there.
    appended, removed: the shards that have come and gone since the state that it was resumed from.
    selections: `SourceIdentity.selections`, with those of the rules that have been used since.
    """

    def __init__(self, listing: ShardListing, option: str) -> None:
        self.listing, self.option, self.sizes = listing, option, listing.sizes
        self.present: ShardRanges = ((0, len(self.sizes)),)
        self.firsts = np.cumsum(self.sizes) - self.sizes
        self.appended: list[int] = []
        self.removed: list[int] = []
        self.selections: dict[str, str] = {}
        self._checked: set[SelectionRule] = set()
        self._columns: np.ndarray | None = None
        # A stream asks these once for each block, and each answer takes a pass over the shards.
        self.size_of = lru_cache(64)(self._size_of)
        self.numbers_of = lru_cache(64)(lambda shards: np.array(from_ranges(shards)))
        self._layout = lru_cache(64)(self._lay_out)

    @property
    def columns(self) -> np.ndarray:
        """`ShardListing.columns`, for all shards of the table."""
        return self.listing.columns if self._columns is None else self._columns

    @cached_property
    def identity(self) -> SourceIdentity:
        """What a state keeps of the source. The caller fills in its name."""
        dataset = self.listing.dataset
        archives = dataset.archives() if isinstance(dataset, StreamDataset) else np.empty((2, 0))
        packed = pack(archives) if archives.shape[1] else None
        reading = self.listing.dataset.reading
        return SourceIdentity("", self.listing.fingerprint, self.present, pack(self.columns), packed, None, reading)

    @property
    def is_by_file(self) -> bool:
        """Whether the present shards are the dataset's files. A run that began by knowing it as a whole goes on so."""
        return not self.listing.is_whole and len(self.numbers_of(self.present)) == len(self.listing.names)

    def _size_of(self, shards: ShardRanges) -> int:
        return sum(int(self.sizes[first:stop].sum()) for first, stop in shards)

    def _lay_out(self, shards: ShardRanges, present: ShardRanges) -> tuple[np.ndarray, ...]:
        numbers = self.numbers_of(shards)
        sizes, firsts = self.sizes[numbers], self.firsts[numbers]
        is_present = np.ones(len(numbers), bool) if shards == present else np.isin(numbers, self.numbers_of(present))
        if (is_present & (firsts < 0)).any():
            raise StateError(f"At that step {self.option} had shards that it lacks now. Give its path as it was then.")
        starts = np.cumsum(sizes) - sizes
        return numbers, starts, firsts - starts, is_present

    def locate(self, shards: ShardRanges, present: ShardRanges, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For records or blocks that are numbered across `shards`: each one's shard, and its number in the dataset.

        That number is -1 where the shard is not `present`.
        """
        numbers, starts, shifts, is_present = self._layout(shards, present)
        which = starts.searchsorted(units, "right") - 1 if len(numbers) > 1 else np.zeros(len(units), np.int64)
        return numbers[which], np.where(is_present[which], units + shifts[which], -1)

    def units_of(self, shards: ShardRanges, present: ShardRanges, found: np.ndarray) -> np.ndarray:
        """What `locate` was given for these numbers in the dataset, or -1 for those of other shards."""
        numbers, starts, shifts, is_present = self._layout(shards, present)
        own = np.flatnonzero(is_present & (self.sizes[numbers] > 0))
        if not len(own):
            return np.full(len(found), -1)
        own = own[np.argsort((starts + shifts)[own])]
        which = own[(starts + shifts)[own].searchsorted(found, "right") - 1]
        offsets = found - (starts + shifts)[which]
        return np.where((offsets >= 0) & (offsets < self.sizes[numbers][which]), starts[which] + offsets, -1)

    def knows(self, rule: SelectionRule) -> bool:
        """Whether the run has used a rule."""
        return fingerprint(rule) in self.selections

    def check_selection(self, rule: SelectionRule, fingerprints: Sequence[str]) -> None:
        """Note what a rule chooses in each of today's shards, or refuse if a state says that it chose otherwise."""
        if rule in self._checked:
            return
        present, key = self.numbers_of(self.present), fingerprint(rule)
        if len(fingerprints) != len(present):
            fingerprints = [fingerprint(list(fingerprints))] * len(present)
        now, known = derive_seeds(fingerprints) >> 23 | 1, np.zeros_like(self.sizes)
        if key in self.selections:
            (saved,) = unpack_integers(self.selections[key], 1)
            known[: len(saved)] = saved
        for place in np.flatnonzero((known[present] > 0) & (known[present] != now))[:1]:
            shard = self.listing.names[place] if len(self.listing.names) == len(present) else ""
            raise StateError(
                f"The state was saved with other attributes: {rule} now chooses other documents of "
                f"{shard and f'{shard} in '}{self.option}, so what was trained on cannot be told from what was not. "
                "Restore them. To go on with new scores, add them as another column, and name that in where."
            )
        known[present] = now
        self.selections[key] = pack(known)
        self._checked.add(rule)

    def same_content(self, numbers: list[int], others: list[int]) -> np.ndarray:
        """Which of the shards `numbers` have the content of one of the `others`."""
        return np.isin(self.columns[_CONTENT, numbers], self.columns[_CONTENT, others])

    def describe_changes(self, unit: str) -> list[str]:
        return [
            f"{self.option} has {len(numbers):,} {'shard' if len(numbers) == 1 else 'shards'} {change}, "
            f"with {int(self.sizes[numbers].sum()):,} {unit}"
            for change, numbers in (("removed", self.removed), ("appended", self.appended))
            if numbers
        ]

    def resumed(self, saved: SourceIdentity) -> "ShardTable":
        """A state's table, brought up to today's shards.

        A shard that comes back gets a new number. An archive that was cut short, and is whole now, keeps its own.
        """
        listing, former = self.listing, None
        if saved.archives and isinstance(listing.dataset, StreamDataset):
            former = listing.dataset.before_mending(unpack_integers(saved.archives, 2))
        if former is None:
            table = _match_shards(listing, saved, self.option)
        else:
            table = _match_shards(ShardListing(former, int(listing.sizes.sum())), saved, self.option)
            table.columns[:, from_ranges(table.present)] = listing.columns
            table.listing = listing
        table.selections = dict(saved.selections)
        return table


def _match_shards(listing: ShardListing, saved: SourceIdentity, option: str) -> ShardTable:
    table, now = ShardTable(listing, option), listing.columns
    known, before = unpack_integers(saved.table, 4).copy(), from_ranges(saved.present)
    is_same = saved.fingerprint == listing.fingerprint
    # Earlier releases knew a source with a transform, or with over 20,000 shards, only as a whole.
    was_whole = known[_CONTENT].tolist() == [derive_seed(saved.fingerprint) >> 15]
    if is_same and was_whole and len(listing.names) == 1:
        known = now.copy()
    if is_same and np.array_equal(known, now) and saved.present == table.present:
        return table
    unmatched, contents = defaultdict(list), known[_CONTENT].tolist()
    for number in reversed(before):
        unmatched[contents[number]].append(number)
    numbers = np.array([unmatched[content].pop() if unmatched[content] else -1 for content in now[_CONTENT].tolist()])
    new, gone = np.flatnonzero(numbers < 0), sorted(number for left in unmatched.values() for number in left)

    if is_same and len(new) and (listing.is_whole or sorted(known[_SIZE, before]) != sorted(now[_SIZE])):
        # The same records lie in other files, as after a merge. The run goes on by the shards that it knew.
        table._columns, table.sizes, table.present = known, known[_SIZE], saved.present
        table.firsts = np.full(known.shape[1], -1)
        table.firsts[before] = np.cumsum(table.sizes[before]) - table.sizes[before]
        return table
    if len(new) == len(numbers) or (not is_same and numbers.tolist() == before):
        raise other_data(option, saved.fingerprint, listing.fingerprint, _why_whole(listing, was_whole))
    for shard in _find_edited(known[:, before], known[:, gone], now, new)[:1]:
        raise StateError(
            f"The state was saved with other data: {listing.names[shard]} of {option} was edited, so what was "
            "trained on cannot be told from what was not. Restore it, or leave it out."
        )

    numbers[new] = known.shape[1] + np.arange(len(new))
    known = np.concatenate([known, now[:, new]], axis=1)
    known[:, numbers] = now
    by_content = dict(zip(now[_CONTENT].tolist(), table.firsts.tolist(), strict=True))
    firsts = np.array([by_content.get(content, -1) for content in known[_CONTENT].tolist()])
    firsts[numbers] = table.firsts
    table._columns, table.sizes, table.firsts = known, known[_SIZE], firsts
    table.present, table.appended, table.removed = to_ranges(numbers.tolist()), numbers[new].tolist(), gone
    return table


def _why_whole(listing: ShardListing, was_whole: bool) -> str:
    if not listing.is_whole:
        return " The state knows it only as a whole, so give new shards a source of their own." * was_whole
    return (
        " It is known only as a whole: shards cannot come and go under data.split_by=position, under data=omni, in a "
        "dataset of your own, or where exclude numbers the records of token files with a transform."
    ) * (not listing.dataset.gives_rows)


def other_data(option: str, saved: str, current: str, hint: str = "") -> StateError:
    return StateError(
        f"The state was saved with other data: the fingerprint of {option} was {saved} and is {current}. "
        f"Check its path, split, tokenizer, transform and other options.{hint}"
    )


def _find_edited(before: np.ndarray, gone: np.ndarray, now: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The new shards that have the name of one that is gone. Where names repeat, the folder's name counts too."""
    names_repeat = any(len(np.unique(columns[_NAME])) < columns.shape[1] for columns in (before, now))
    old_names, names = (columns[_NAME] << 16 | columns[_FOLDER] * names_repeat for columns in (gone, now[:, new]))
    return new[np.isin(names, old_names)]
