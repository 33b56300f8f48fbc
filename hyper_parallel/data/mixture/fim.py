"""Fill-in-the-middle: a piece of a document with its middle moved to the end, behind three markers.

    PSM    <prefix> prefix <suffix> suffix <middle> middle
    SPM    <prefix> <suffix> suffix <middle> prefix middle

The order chooses the documents, and makes each of their pieces three tokens longer than the span that it names. The
planner packs those lengths, and the reader rearranges the tokens. All of it follows from a sample's id, which differs
from pass to pass.
"""

import numpy as np

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.hashing import hash_integers
from hyper_parallel.data.metadata import Metadata

MARKERS = 3
_CHOICE, _SEED, _FIRST_CUT, _SECOND_CUT, _ORDER = range(1, 6)


def _uniform(values: np.ndarray, purpose: int) -> np.ndarray:
    return (hash_integers(values, purpose) >> np.uint64(11)) / (1 << 53)


def check_plain(option: str, metadata: Metadata) -> None:
    """Refuse samples whose parts cannot change places."""
    if any(column is not None and column.any() for column in (metadata.masked, metadata.uncut, metadata.patches)):
        raise ConfigError(f"{option}.fim rearranges plain text, and this has chats, loss masks or media. Unset it.")


def choose_documents(option: str, ids: np.ndarray, metadata: Metadata, rate: float) -> np.ndarray:
    """A mask of the samples that are rearranged."""
    check_plain(option, metadata)
    return (_uniform(ids, _CHOICE) < rate) & (metadata.tokens > 0)


def piece_seeds(ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For each piece, a positive number that decides its order and where it is cut."""
    return (hash_integers(ids + starts, _SEED) >> np.uint64(1)).view(np.int64) | 1


def expected_markers(lengths: np.ndarray, seq_len: int, rate: float) -> int:
    """About how many markers are added to documents of these lengths."""
    return round(rate * MARKERS * int((-(-lengths // (seq_len - MARKERS))).sum())) if rate else 0
