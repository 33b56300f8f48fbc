"""Megatron's samples as a dataset: each is one row, and one more token for the row's last target."""

from typing import Any

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX
from hyper_parallel.data.dataset import MeasuredDataset, Origin, TokenSpans
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.fields import Sample
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.indexed.gpt.windows import BlendedWindows, CorpusWindows
from hyper_parallel.data.metadata import Metadata
from hyper_parallel.data.samplers import Sampler
from hyper_parallel.data.vocabulary import LargestToken, Vocabulary


def _blended_apart(first: str, second: str) -> ConfigError:
    return ConfigError(
        f"data.path blends {first} and {second}, which were prepared with different vocabularies. "
        "Prepare both with one tokenizer."
    )


class GPTDataset(MeasuredDataset):
    """`build_gpt_dataset` makes one, and checks its options. Every sample measures `seq_len` tokens."""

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
        self.declare_vocabulary(Vocabulary.merge(vocabularies, _blended_apart))

    def __len__(self) -> int:
        return len(self._source)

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
        """The last token has a target too, beyond the row."""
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
