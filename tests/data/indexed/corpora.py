import numpy as np

from hyper_parallel.data.indexed import IndexedWriter

EOD = 1


def write_corpus(prefix, documents, seed=0, dtype=np.uint16, first_id=2, longest=60):
    """Each token is unique but for the EOD that ends a document. Some documents are only that, and some are empty."""
    lengths = np.maximum(np.random.RandomState(seed).randint(-3, longest, documents), 0)
    lengths[2::17] = 1
    tokens = first_id + np.arange(lengths.sum())
    tokens[np.cumsum(lengths)[lengths > 0] - 1] = EOD
    with IndexedWriter(prefix, dtype) as writer:
        writer.add_documents(tokens, lengths)
    return str(prefix)
