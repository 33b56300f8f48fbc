"""The dtype of a token file: from its header, from its size over its token count, or from the user. Never a guess."""

import numpy as np

from hyper_parallel.data.errors import DataError
from hyper_parallel.data.indexed.token_file import Contents, TokenFile

# No vocabulary comes near this, and two narrower ids read as one mostly pass it.
_HUGE_ID = 1 << 21
# The upper half of an id stays under this.
_SMALL_HALF = 16
_ENOUGH_TOKENS = 32


def settle_dtype(file: TokenFile, contents: Contents, head: bytes, given: str | None) -> np.dtype:
    """`contents.tokens` is the count by the header, the metadata or the index. The file must have just that size."""
    path, size, count = file.tokens.path, file.tokens.size - contents.offset, contents.tokens
    witness = file.ends or file.metadata
    source = witness.path if witness else "its header"
    dtype: np.dtype | None = contents.dtype
    if dtype is not None and given is not None and np.dtype(given).itemsize != dtype.itemsize:
        raise DataError(f"{path} says that it holds {dtype}, and data.token_dtype={given}. Unset that.")
    if dtype is None and given is not None:
        dtype = np.dtype(given)
    if count is None:
        if dtype is None:
            raise DataError(
                f"{contents.lacks}. To read it as bare tokens, whose width it does not settle, set data.token_dtype "
                "(uint16 or uint32, as it was written) and data.eod_id."
            )
        if size % dtype.itemsize:
            raise DataError(f"{path} is truncated, or does not hold {dtype}: it has {size:,} bytes. Check both.")
        if misfit := _misfit(head, dtype):
            raise DataError(f"{path} does not hold {dtype}: read so, {misfit}. Check data.token_dtype.")
        return dtype

    choices: list[np.dtype] = [np.dtype("uint16"), np.dtype("uint32")] if dtype is None else [dtype]
    fitting = next((choice for choice in choices if count * choice.itemsize == size), None)
    if fitting is None:
        hint = "" if contents.dtype else " If they have another width, set data.token_dtype to it."
        raise DataError(
            f"{path} has {size:,} bytes of tokens, and {source} promises {count:,} tokens of "
            f"{' or '.join(map(str, choices))}. A file is truncated or damaged: copy it again.{hint}"
        )
    # A file of uint32 that is cut in half has the size of one of uint16, and the reverse goes for its index.
    if dtype is None and (misfit := _misfit(head, fitting)):
        raise DataError(
            f"{path} has the size of {fitting} by {source}, but read so, {misfit}. One of the two is truncated: "
            f"copy it again. If the ids are right, set data.token_dtype={fitting}."
        )
    return fitting


def _misfit(head: bytes, dtype: np.dtype) -> str | None:
    """What shows that the first tokens were written with another width."""
    ids = np.frombuffer(head, f"<u{dtype.itemsize}", len(head) // dtype.itemsize)
    if len(ids) < _ENOUGH_TOKENS:
        return None
    if dtype.itemsize > 2 and np.count_nonzero(ids >= _HUGE_ID) > len(ids) / 2:
        return f"most ids are over {_HUGE_ID:,}"
    lower, upper = int(ids[::2].max()), int(ids[1::2].max())
    if (upper == 0 < lower) or (upper < _SMALL_HALF and lower > 255):
        return f"every second id is {upper}{' or less' * (upper > 0)}"
    return None
