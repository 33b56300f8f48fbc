"""The demo text as a prepared folder, which `data=indexed` and `data=gpt` read when no path is set."""

import json
from itertools import islice
from pathlib import Path

import numpy as np

from hyper_parallel.data.demo import END_OF_TEXT, PAD, demo_folder, demo_key, demo_text, demo_texts, demo_tokenizer
from hyper_parallel.data.indexed.formats import MANIFEST_NAME, Manifest, ManifestShard, shard_name
from hyper_parallel.data.indexed.writer import IndexedWriter, smallest_dtype
from hyper_parallel.data.vocabulary import vocab_fingerprint


def demo_indexed(cache_dir: str | Path) -> str:
    """A prepared folder that holds `demo_text`, tokenised by `demo_tokenizer`."""

    def build(folder: Path) -> None:
        from tokenizers import Tokenizer

        name = demo_tokenizer(cache_dir)
        tokenizer = Tokenizer.from_file(f"{name}/tokenizer.json")
        vocab_size, texts = tokenizer.get_vocab_size(), demo_texts(cache_dir)
        with IndexedWriter(folder / shard_name(0, 0), smallest_dtype(vocab_size - 1)) as writer:
            while batch := [text + END_OF_TEXT for text in islice(texts, 1024)]:
                documents = [encoding.ids for encoding in tokenizer.encode_batch_fast(batch)]
                writer.add_documents(np.concatenate(documents), [len(ids) for ids in documents])
        count, tokens = writer.documents, writer.tokens
        shard = ManifestShard(shard_name(0, 0), count, count, tokens, tokens - count, 0, 0, False, [[0, 1, count]])
        vocabulary = vocab_fingerprint(tokenizer.get_vocab(with_added_tokens=False))
        pad_id = tokenizer.token_to_id(PAD)
        manifest = Manifest(demo_key(), vocab_size, pad_id, name, [demo_text(cache_dir)], [], [shard], vocabulary)
        (folder / MANIFEST_NAME).write_text(json.dumps(manifest.to_dict()))

    return str(demo_folder(cache_dir, "indexed", build))
