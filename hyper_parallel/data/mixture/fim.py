"""Fill-in-the-middle: a piece of a document with its middle moved to the end, behind three markers.

    PSM    <prefix> prefix <suffix> suffix <middle> middle
    SPM    <prefix> <suffix> suffix <middle> prefix middle

The order chooses the documents, and makes each of their pieces three tokens longer than the span that it names. The
planner packs those lengths, and the reader rearranges the tokens. All of it follows from a sample's id, which differs
from pass to pass.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from hyper_parallel.data.dataset import TokenSpans
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.hashing import hash_integers
from hyper_parallel.data.kernel import kernel
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.mixture.position import Fim
from hyper_parallel.data.windows import source_slots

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


def rearrange(spans: TokenSpans, indices: np.ndarray, seeds: np.ndarray, by_slot: Mapping[int, Fim]) -> TokenSpans:
    """The spans, with those that have a seed rearranged by the `fim` of their source."""
    table = np.zeros((max(by_slot) + 1, len(Fim._fields)))
    table[list(by_slot)] = list(by_slot.values())
    is_chosen = seeds > 0
    options = table[source_slots(indices) * is_chosen]
    cuts = np.sort([_uniform(seeds, _FIRST_CUT), _uniform(seeds, _SECOND_CUT)], axis=0)
    cuts[0, _uniform(seeds, _ORDER) < options[:, 1]] = 0
    ids, offsets = options[:, 2:].astype(np.int64), spans.offsets + MARKERS * np.cumsum([0, *is_chosen.tolist()])
    fits = ids.max(initial=0) <= np.iinfo(spans.tokens.dtype).max
    tokens = np.empty(offsets[-1], spans.tokens.dtype if fits else np.int64)
    _move_middles(spans.tokens, spans.offsets, is_chosen, cuts, ids, tokens)
    mask = None if spans.mask is None else np.insert(spans.mask, spans.offsets[:-1][is_chosen].repeat(MARKERS), True)
    return TokenSpans(tokens, offsets, mask)


def rearrange_samples(
    samples: Sequence[Any], indices: np.ndarray, seeds: np.ndarray, by_slot: Mapping[int, Fim]
) -> list[Any]:
    """`rearrange`, for samples that are mappings. One that is None has failed, and stays so."""
    samples = list(samples)
    if chosen := [at for at in np.flatnonzero(seeds).tolist() if samples[at] is not None]:
        ids = [np.asarray(samples[at]["input_ids"], np.int64) for at in chosen]
        spans = TokenSpans(np.concatenate(ids), np.cumsum([0, *map(len, ids)]))
        tokens, offsets, _ = rearrange(spans, indices[chosen], seeds[chosen], by_slot)
        for at, (start, stop) in zip(chosen, pairwise(offsets.tolist()), strict=True):
            samples[at] = {**samples[at], "input_ids": tokens[start:stop]}
    return samples


@kernel
def _move_middles(
    tokens: np.ndarray, offsets: np.ndarray, is_chosen: np.ndarray, cuts: np.ndarray, ids: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` with the spans. SPM is PSM with an empty prefix, so its first cut is 0.

    cuts: where each middle begins and ends, as fractions, in [2, spans].
    ids: the last five fields of each span's `Fim`, as [spans, 5].
    """
    to = 0
    for span in range(len(is_chosen)):
        start, stop = offsets[span], offsets[span + 1]
        first = begin = end = last = stop
        if is_chosen[span]:
            last = stop - (stop > start and tokens[stop - 1] == ids[span, 4])
            first = start + (last > start and tokens[start] == ids[span, 3])
            begin = first + int(cuts[0, span] * (last - first + 1))
            end = first + int(cuts[1, span] * (last - first + 1))
        for low, high, marker in (
            (start, first, ids[span, 0]),
            (first, begin, ids[span, 2]),
            (end, last, ids[span, 1]),
            (begin, end, np.int64(-1)),
            (last, stop, np.int64(-1)),
        ):
            part, place = tokens[low:high], out[to : to + high - low]
            for at in range(len(part)):
                place[at] = part[at]
            to += len(part)
            if is_chosen[span] and marker >= 0:
                out[to] = marker
                to += 1
