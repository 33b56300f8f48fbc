"""Which tokens of a micro-batch each context-parallel rank takes."""

import numpy as np

CP_LAYOUTS = ("contiguous", "zigzag", "per_document")


def context_columns(
    rows: int, width: int, cu_seq_lens: np.ndarray | None, cp_rank: int, cp_size: int, layout: str
) -> np.ndarray:
    """The ascending columns of each row that a rank takes: [rows, n], with the same n on every rank.

    A column of `width` or more is padding, added so that the row divides evenly. Only `per_document` reads
    `cu_seq_lens`, the segment ends over the flattened rows.
    """
    chunks = 2 * cp_size if layout == "zigzag" else cp_size
    chunk = -(-width // chunks)
    if layout == "per_document":
        edges = np.arange(rows + 1) * width if cu_seq_lens is None else cu_seq_lens.astype(np.int64)
        owners = _document_owners(edges, cp_size).reshape(rows, width)
        # Tokens left over from the zigzag, and then the padding, are dealt in turn: the counts come out equal.
        owners = np.pad(owners, ((0, 0), (0, chunk * chunks - width)), constant_values=-1)
        spare = owners < 0
        owners[spare] = np.arange(np.count_nonzero(spare)) % cp_size
        return np.nonzero(owners == cp_rank)[1].reshape(rows, chunk)
    taken = [cp_rank, chunks - 1 - cp_rank] if layout == "zigzag" else [cp_rank]
    return np.tile(np.concatenate([np.arange(number * chunk, (number + 1) * chunk) for number in taken]), (rows, 1))


def _document_owners(edges: np.ndarray, cp_size: int) -> np.ndarray:
    """Each token's rank under a zigzag of its own segment, or -1 for one that does not divide.

    Those are a segment's first tokens, which attend to the least and so matter least to the balance.
    """
    lengths = np.diff(edges)
    chunk, spare = np.divmod(lengths, 2 * cp_size)
    offset = np.arange(edges[-1]) - np.repeat(edges[:-1] + spare, lengths)
    number = offset // np.repeat(np.maximum(chunk, 1), lengths)
    return np.where(offset < 0, -1, np.minimum(number, 2 * cp_size - 1 - number))
