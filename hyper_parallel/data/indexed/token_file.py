"""A token file that another tool wrote: its parts, what it says of itself, and what only the user can say."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hyper_parallel.data.errors import ConfigError, check_choice, check_integer
from hyper_parallel.data.storage.file_info import FileInfo

TOKEN_DTYPES = ("uint8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
NO_EOD = "none"
COPY_AGAIN = "Copy it again."


@dataclass(frozen=True)
class TokenOptions:
    """dtype: of files that do not settle it.  eod_id: ends the documents of files with no index, or is `NO_EOD`.

    eod_has_other_use: nothing is said of an `eod_id` that cuts no file.
    """

    dtype: str | None = None
    eod_id: int | str | None = None
    eod_has_other_use: bool = False

    def __post_init__(self) -> None:
        if self.dtype is not None:
            check_choice("data.token_dtype", self.dtype, TOKEN_DTYPES)
        if isinstance(self.eod_id, str) and self.eod_id != NO_EOD:
            raise ConfigError(f"data.eod_id={self.eod_id!r} must be an integer, such as 50256, or the word {NO_EOD}.")
        if self.eod_id not in (None, NO_EOD):
            check_integer("data.eod_id", self.eod_id, least=0, most=2**63 - 1)


class TokenFile(NamedTuple):
    """`ending` is in lower case. `ends` is the index of its documents, and `loss` has a byte for each token."""

    tokens: FileInfo
    ending: str
    ends: FileInfo | None = None
    metadata: FileInfo | None = None
    loss: FileInfo | None = None

    @property
    def paths(self) -> list[str]:
        return [file.path for file in (self.tokens, self.ends, self.metadata, self.loss) if file]


class Contents(NamedTuple):
    """What a format finds in a file's header and beside it. None stands for what it does not say.

    offset: the byte of the first token.  tokens: how many there are.  row: the tokens in a row of a matrix.
    ends: each document's end in tokens, a bounded piece at a time.
    lacks: why the width may be unknown, as the opening of a message.
    """

    offset: int = 0
    dtype: np.dtype | None = None
    tokens: int | None = None
    row: int | None = None
    ends: Iterator[np.ndarray] | None = None
    tokenizer: str | None = None
    lacks: str = ""
