import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hyper_parallel.data.demo import demo_text, demo_tokenizer
from hyper_parallel.data.indexed import IndexedDataset
from hyper_parallel.data.indexed.demo import demo_indexed
from hyper_parallel.data.text import build_text_transform, build_tokenizer


def test_the_demo_corpus_is_the_demo_text_and_fills_hundreds_of_steps(cache_dir):
    dataset = IndexedDataset(demo_indexed(cache_dir))
    tokenizer = build_tokenizer(dataset.tokenizer_name)
    assert (dataset.vocab_size, dataset.pad_id) == (len(tokenizer), tokenizer.pad_token_id)
    assert dataset.metadata(np.arange(len(dataset))).tokens.sum() > 200 * 24 * 512
    file, record, _ = dataset.origin(7)
    (sample,) = build_text_transform("text", tokenizer=tokenizer)(
        json.loads(Path(file).read_text().split("\n")[record - 1])
    )
    assert dataset[7]["input_ids"].tolist() == sample["input_ids"].tolist()


@pytest.mark.exhaustive
@pytest.mark.slow
def test_another_process_makes_the_same_data_without_transformers(cache_dir, tmp_path):
    script = (
        "import sys; from hyper_parallel.data.text.build_dataset import build_indexed_text_dataset as build;"
        "print(build(cache_dir=sys.argv[1]).fingerprint(), 'transformers' in sys.modules)"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True
    ).stdout
    assert printed.split() == [IndexedDataset(demo_indexed(cache_dir)).fingerprint(), "False"]
    for make in (demo_text, lambda folder: f"{demo_tokenizer(folder)}/tokenizer.json"):
        assert Path(make(tmp_path)).read_bytes() == Path(make(cache_dir)).read_bytes()
