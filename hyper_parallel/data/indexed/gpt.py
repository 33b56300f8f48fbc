"""`data=gpt`: takes Megatron's data options, and gives Megatron's samples in Megatron's order."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX, ONLINE_SPLIT_COUNT, ONLINE_SPLIT_NAMES
from hyper_parallel.data.dataset import MeasuredDataset, Origin, TokenSpans
from hyper_parallel.data.errors import ConfigError, EmptySplitError, check_bool, check_choice, check_integer
from hyper_parallel.data.fields import Sample, refuse_extras
from hyper_parallel.data.hashing import fingerprint, spread
from hyper_parallel.data.indexed.demo import demo_indexed
from hyper_parallel.data.indexed.gpt_windows import MAX_ENTRIES, BlendedWindows, CorpusWindows, GPTCorpus, normalize
from hyper_parallel.data.indexed.token_files import TokenOptions
from hyper_parallel.data.logger import logger, warn_once
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.registry import DATASET_REGISTRY
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.data.splits import SplitWeights
from hyper_parallel.data.storage import Storage, default_cache_dir
from hyper_parallel.data.vocabulary import LargestToken, Vocabulary


def _vocabulary_mismatch(first: str, second: str) -> ConfigError:
    return ConfigError(
        f"data.path blends {first} and {second}, which were prepared with different vocabularies. "
        "Prepare both with one tokenizer."
    )


class GPTDataset(MeasuredDataset):
    """Megatron's samples, each of which counts as `seq_len` tokens. Build it with `build_gpt_dataset`."""

    tokens_per_read = 1 << 19
    drop_last = True
    gives_rows = True

    def __init__(
        self,
        source: CorpusWindows | BlendedWindows,
        *,
        reset_position_ids: bool,
        reset_attention_mask: bool,
        eod_mask_loss: bool,
        eod_id: int | None,
        masked_id: int | None,
        first_position: int,
    ) -> None:
        self._source, self.seq_len, self.first_position = source, source.seq_len, first_position
        self.reset_position_ids, self.reset_attention_mask = reset_position_ids, reset_attention_mask
        self.eod_mask_loss, self.eod_id, self.masked_id = eod_mask_loss, eod_id, masked_id
        self.counts_by_reading = eod_mask_loss or masked_id is not None

        self._readers = [corpus.sequences for corpus in source.corpora]
        vocabularies = {corpus.name: Vocabulary.declared_by(corpus.sequences) for corpus in source.corpora}
        self.declare_vocabulary(Vocabulary.merge(vocabularies, _vocabulary_mismatch))

    def __len__(self) -> int:
        return len(self._source)

    def named_tokenizers(self) -> dict[str, str]:
        return {name: file for reader in self._readers for name, file in reader.named_tokenizers().items()}

    def metadata(self, indices: np.ndarray) -> Metadata:
        return Metadata(np.full(len(indices), self.seq_len, np.int64))

    def read_tokens(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> TokenSpans:
        """Each span and the token after it. Samples are read whole, so a span has `seq_len` + 1 tokens."""
        self._check_whole(starts, stops)
        windows, mask = self._read(indices)
        offsets = np.arange(len(indices) + 1) * (self.seq_len + 1)
        return TokenSpans(windows.ravel(), offsets, None if mask is None else mask.ravel())

    def read(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> list[Sample]:
        """`next_token` is the target of a sample's last token, or -100."""
        windows, mask = self._read(indices)
        ids = windows.astype(np.int64)
        labels = ids if mask is None else np.where(mask, ids, IGNORE_INDEX)
        if self.masked_id is not None:
            ids[ids == self.masked_id] = 0
        return [
            {"input_ids": ids[row, start:stop], "next_token": int(labels[row, stop])}
            | ({} if mask is None else {"labels": labels[row, start:stop]})
            for row, (start, stop) in enumerate(zip(starts, stops, strict=True))
        ]

    def count_targets(self, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The targets of each sample. Its last token has one too, the token after the row."""
        self._check_whole(starts, stops)
        mask = self._read(indices)[1] if self.counts_by_reading else None
        return stops - starts if mask is None else np.count_nonzero(mask[:, 1:], axis=1)

    def _read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        indices = np.asarray(indices, np.int64)
        if not len(indices):
            return np.empty((0, self.seq_len + 1), np.uint16), None
        if indices.min() < 0 or indices.max() >= len(self):
            raise IndexError(f"Indices {indices.min()} to {indices.max()} are not all among {len(self)} samples.")
        windows = self._source.read(indices)
        if not self.counts_by_reading:
            return windows, None
        mask = np.ones(windows.shape, bool) if self.masked_id is None else windows != self.masked_id
        if self.eod_mask_loss:
            # Megatron masks the loss where the input is the end of a document: the token after it is no target.
            mask[:, 1:] &= windows[:, :-1] != self.eod_id
        return windows, mask

    def _check_whole(self, starts: np.ndarray, stops: np.ndarray) -> None:
        if np.any(starts) or np.any(np.asarray(stops) != self.seq_len):
            raise ConfigError(f"data=gpt was built for rows of {self.seq_len} tokens. Use that as packing.seq_len.")

    def check_loader(self, sampler: Sampler, planner: Any, constructor: Any) -> None:
        """Refuse the settings under which a rank would not get the micro-batches that Megatron gives it."""
        if sampler.shuffles or sampler.rearranged is not None:
            raise ConfigError(
                "data=gpt is already shuffled, and another order would not be Megatron's. "
                "Set sampler=single, and leave dataloader.data_rearrange_map unset."
            )
        if planner.balance != "none":
            raise ConfigError(
                f"packing.balance={planner.balance} would move the rows of data=gpt away from the ranks that Megatron "
                "gives them to, and all of them are as long. Set packing.balance=none."
            )
        self._check_whole(np.zeros(1), np.array([planner.seq_len]))
        # The general constructors would lose the token beyond the row, or take it for a part of the row.
        if not constructor.takes_next_token:
            raise ConfigError(
                "Megatron's samples need hyper_parallel.batching.gpt_batch.GPTConstructor as dataloader.constructor. "
                "Choose them with data=gpt, which selects it, and not with data.type."
            )

    def origin(self, index: int) -> Origin:
        """The sequence that the sample begins in."""
        return self.documents(index)[0][0]

    def documents(self, index: int) -> list[tuple[Origin, int, int]]:
        """The sequences that a sample's `seq_len` + 1 tokens are cut from, each with the start and stop in it."""
        return self._source.documents(index)

    def fingerprint(self) -> str:
        flags = [self.reset_position_ids, self.reset_attention_mask, self.eod_mask_loss]
        return fingerprint("gpt", self._source.fingerprint, flags, self.eod_id if any(flags) else None, self.masked_id)

    def largest_token_id(self, max_tokens: int = 1 << 26) -> LargestToken:
        found = [reader.largest_token_id(max(max_tokens // len(self._readers), 1)) for reader in self._readers]
        return LargestToken(max(token.id for token in found), all(token.exact for token in found))

    def close(self) -> None:
        for reader in self._readers:
            reader.close()


# Megatron numbers corpora with an int16.
MAX_CORPORA = 32_766
_LARGEST_ID = (1 << 63) - 1


@DATASET_REGISTRY.register("gpt")
def build_gpt_dataset(
    *,
    path: Any = None,
    split: SplitWeights = None,
    num_samples: int | Sequence[int | None] | None = None,
    consumed_samples: int = 0,
    reset_position_ids: bool = False,
    reset_attention_mask: bool = False,
    eod_mask_loss: bool = False,
    eod_id: int | str | None = None,
    token_dtype: str | None = None,
    masked_id: int | None = None,
    blend_surplus: float = 0.005,
    split_name: str = "train",
    seq_len: int = 512,
    seed: int = 1234,
    storage: Storage | None = None,
    cache_dir: str | None = None,
    fields: Mapping[str, str] | None = None,
) -> GPTDataset:
    """Documents shuffled, joined and cut into windows of `seq_len` + 1 tokens, and the windows shuffled.

    These are the samples of Megatron's `GPTDataset`, in its order. `conf/data/gpt.yaml` explains the options.
    """
    refuse_extras(fields, "gpt")
    flags = {
        "reset_position_ids": reset_position_ids,
        "reset_attention_mask": reset_attention_mask,
        "eod_mask_loss": eod_mask_loss,
    }
    for name, value in flags.items():
        check_bool(f"data.{name}", value)
    options = TokenOptions(token_dtype, eod_id, eod_has_other_use=True)
    eod_id = None if isinstance(eod_id, str) else eod_id
    if masked_id is not None:
        check_integer("data.masked_id", masked_id, least=0, most=_LARGEST_ID)
    check_choice("split", split_name, ONLINE_SPLIT_NAMES)
    check_integer("packing.seq_len", seq_len)
    check_integer("seed", seed, least=0, most=2**32 - 1)
    check_integer("data.consumed_samples", consumed_samples, least=0)
    if isinstance(blend_surplus, bool) or not isinstance(blend_surplus, int | float) or not 0 <= blend_surplus <= 100:
        raise ConfigError(f"data.blend_surplus={blend_surplus!r} must be a number from 0 to 100, such as 0.005.")
    size = _size_of_split(num_samples, split_name)
    cache_dir = cache_dir or (storage.cache_dir if storage else default_cache_dir())

    path = demo_indexed(cache_dir) if path is None else path
    corpora, weights = _open_corpora(path, split, split_name, storage or Storage(cache_dir=cache_dir), options)
    if flag := next((name for name, value in flags.items() if value), None):
        if eod_id is None:
            eod_id = _find_eod_id(corpora, flag)
        elif (last := _common_last_token(corpora[:1])) not in (None, eod_id):
            warn_once(
                f"data.{flag} goes by data.eod_id={eod_id}, and the documents that were looked at in "
                f"{corpora[0].name} all end in {last}. Check data.eod_id."
            )
    if masked_id is not None and masked_id == eod_id:
        raise ConfigError("data.masked_id is data.eod_id. Unset it: Megatron ignores such a pad token too.")
    source = _open_windows(corpora, weights, size, blend_surplus, int(seq_len), int(seed), cache_dir)

    first = int(consumed_samples) if split_name == "train" else 0
    if first >= len(source):
        raise ConfigError(
            f"data.consumed_samples={first} is past the last of {len(source)} samples. "
            "Set data.num_samples to the Megatron run's --train-samples, or --train-iters x --global-batch-size."
        )
    if first and size is None:
        logger.warning("data.consumed_samples is set without data.num_samples, on which Megatron's order depends.")
    return GPTDataset(source, **flags, eod_id=eod_id, masked_id=masked_id, first_position=first)


def _size_of_split(num_samples: Any, split_name: str) -> int | None:
    sizes = (
        list(num_samples) if isinstance(num_samples, Sequence) and not isinstance(num_samples, str) else [num_samples]
    )
    if len(sizes) > ONLINE_SPLIT_COUNT:
        raise ConfigError(f"data.num_samples={sizes} must be one count, or up to three for train, valid and test.")
    for size in sizes:
        if size is not None:
            check_integer("data.num_samples", size, least=0, most=MAX_ENTRIES)
    size = dict(zip(ONLINE_SPLIT_NAMES, sizes, strict=False)).get(split_name)
    if size == 0:
        raise EmptySplitError(f"data.num_samples gives {split_name} no samples. Unset it for one epoch.")
    return None if size is None else int(size)


def parse_blend(path: Any) -> tuple[list[str], list[float] | None]:
    """The corpora and weights of `a`, `[a,b]` or `[0.3,a,0.7,b]`."""
    items = [path] if isinstance(path, str | os.PathLike) else list(path) if isinstance(path, Sequence) else []
    weights = [_as_number(item) for item in items[::2]]
    weighted = len(items) % 2 == 0 and None not in weights
    names = items[1::2] if weighted else items
    if not names or not all(isinstance(name, str | os.PathLike) and name for name in names):
        raise ConfigError(
            f"data.path={path} must be a prefix, a list of them, or a weight before each one: [0.3,a,0.7,b]."
        )
    if len(names) > MAX_CORPORA:
        raise ConfigError(f"data.path lists {len(names):,} corpora, over the limit of {MAX_CORPORA:,}. Merge some.")
    numbers = [weight for weight in weights if weight is not None]
    if weighted and not (all(weight > 0 for weight in numbers) and sum(numbers) < math.inf):
        raise ConfigError(f"The weights in data.path={path} must be finite and above 0. Leave out an unused corpus.")
    return [os.fspath(name) for name in names], numbers if weighted else None


def _as_number(item: Any) -> float | None:
    try:
        return None if isinstance(item, bool) else float(item)
    except (TypeError, ValueError):
        return None


def _open_corpora(
    path: Any, split: SplitWeights, split_name: str, storage: Storage, options: TokenOptions
) -> tuple[list[GPTCorpus], list[float] | None]:
    by_split = isinstance(path, Mapping)
    if by_split:
        from hyper_parallel.data.splits import split_paths

        path, split, split_name = split_paths(path, split, split_name)
    names, weights = parse_blend(path)
    corpora = {name: GPTCorpus(name, split, split_name, storage, options) for name in dict.fromkeys(names)}
    # Megatron ignores the weight of a split's only corpus, but makes a blend of [1.0,a] that serves all splits.
    return [corpora[name] for name in names], None if by_split and len(names) == 1 else weights


def _open_windows(
    corpora: Sequence[GPTCorpus],
    weights: Sequence[float] | None,
    size: int | None,
    surplus: float,
    seq_len: int,
    seed: int,
    cache_dir: str,
) -> CorpusWindows | BlendedWindows:
    if weights is None:
        if len(corpora) == 1:
            return CorpusWindows(corpora[0], seq_len, seed, size, cache_dir)
        parts = [CorpusWindows(corpus, seq_len, seed, None, cache_dir) for corpus in corpora]
        lengths = [len(part) for part in parts]
        return BlendedWindows(parts, lengths, None if size is None else min(size, sum(lengths)), cache_dir)
    if size is None:
        size = max(sum(corpus.windows_per_epoch(seq_len) for corpus in corpora), 1)
    shares = normalize(weights).tolist()
    wanted = [math.ceil(size * share) for share in shares]
    parts = [
        CorpusWindows(corpus, seq_len, seed, math.ceil(count * (1 + surplus)), cache_dir)
        for corpus, count in zip(corpora, wanted, strict=True)
    ]
    return BlendedWindows(parts, shares, sum(wanted), cache_dir)


def _common_last_token(corpora: Sequence[GPTCorpus]) -> int | None:
    last_tokens: set[int] = set()
    for corpus in corpora:
        indices = spread(len(corpus.sequences), 64)
        stops = corpus.sequences.metadata(indices).tokens
        last_tokens |= set(corpus.sequences.read_tokens(indices, np.maximum(stops - 1, 0), stops).tokens.tolist())
    return last_tokens.pop() if len(last_tokens) == 1 else None


def _find_eod_id(corpora: Sequence[GPTCorpus], flag: str) -> int:
    """Infer the end-of-document id from the last tokens of documents. That is trusted only for prepared folders."""
    common = _common_last_token(corpora)
    if common is not None and all(pair.manifest for corpus in corpora for pair in corpus.sequences.pairs):
        return common
    hint = "" if common is None else f" The documents that were looked at all end in {common}."
    raise ConfigError(f"data.{flag}=true needs data.eod_id, the tokenizer's end-of-document token.{hint}")
