import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.stream import StreamDataset
from tests.corpus import Unmeasured, join_ranks, make_loader, run_job, some_lengths, take_steps, tokens_of
from tests.ranks import run_ranks

LENGTHS = some_lengths(150)
RECORDS = [{"input_ids": Unmeasured(LENGTHS)[index]["input_ids"].tolist()} for index in range(150)]
LINES = [json.dumps(record) + "\n" for record in RECORDS]
EVERY_TOKEN = list(range(sum(LENGTHS)))


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    root = tmp_path_factory.mktemp("streams")
    (root / "one.jsonl").write_text("".join(LINES))
    (root / "one.jsonl.gz").write_bytes(gzip.compress("".join(LINES).encode()))
    (root / "bad.jsonl").write_text("".join(line + "{broken\n" * (n % 40 == 9) for n, line in enumerate(LINES)))
    (root / "mixed").mkdir()
    (root / "mixed" / "a.jsonl").write_text("".join(LINES[:50]))
    (root / "mixed" / "b.jsonl.gz").write_bytes(gzip.compress("".join(LINES[50:60]).encode()))
    pq.write_table(pa.Table.from_pylist(RECORDS[60:]), root / "mixed" / "c.parquet", row_group_size=13)
    return root


def stream(path, **options):
    return lambda: StreamDataset(RecordFiles(str(path), block_bytes=1024), None, **options)


@pytest.mark.slow
@settings(max_examples=10)
@given(
    st.sampled_from(["one.jsonl", "one.jsonl.gz", "mixed"]),
    st.sampled_from([1, 3, 16]),
    st.sampled_from([2, 17, 150, None]),
    st.integers(1, 12),
)
def test_a_shuffled_stream_gives_every_token_once_and_resumes_exactly(corpora, name, lanes, window, stop):
    make = stream(corpora / name, interleave=lanes)
    steps, state = run_job(make, window=window)
    assert tokens_of(steps) == EVERY_TOKEN
    assert run_job(make, state=state, window=window)[0] != steps
    head, state = run_job(make, 2, most=stop, window=window)
    assert head + run_job(make, 1, state, window=window)[0] == steps


def test_the_single_sampler_keeps_file_order(corpora):
    options = {"sampler_type": "single", "strategy": "greedy", "balance": "none", "window": 20}
    steps = take_steps(make_loader(stream(corpora / "mixed")(), **options))
    assert [token for step in steps for row in step for token in row] == EVERY_TOKEN


def test_a_window_draws_from_all_over_the_corpus(corpora):
    tokens = tokens_of(take_steps(make_loader(stream(corpora / "one.jsonl")(), window=24), 2))
    assert {token * 4 // len(EVERY_TOKEN) for token in tokens} == {0, 1, 2, 3}


def test_splits_are_disjoint_complete_and_independent_of_the_seed(corpora):
    def tokens(name, seed):
        return tokens_of(run_job(stream(corpora / "mixed", split=[6, 3, 1], split_name=name), seed=seed, window=16)[0])

    train, valid, test = tokens("train", 1), tokens("valid", 2), tokens("test", 3)
    assert sorted(train + valid + test) == EVERY_TOKEN
    assert len(train) > len(valid) > len(test)


def test_a_bad_record_names_its_line(corpora):
    with pytest.raises(RecordError, match=r"line 11 of .*bad.jsonl.*on_error=skip"):
        run_job(stream(corpora / "bad.jsonl"), sampler_type="single")
    with pytest.raises(RecordError, match="max_skipped=3"):
        run_job(stream(corpora / "bad.jsonl", on_error="skip", max_skipped=3), window=10)


def _train(path, state, most, workers):
    options = {"window": 20, "global_batch_size": 6, "num_workers": workers, "use_background_prefetcher": True}
    with make_loader(stream(path, on_error="skip")(), **options) as loader:
        if state:
            loader.load_state_dict(state)
        return take_steps(loader, most), loader.state_dict(), loader.stats.skipped_records


@pytest.mark.slow
@pytest.mark.parametrize(("name", "bad"), [("bad.jsonl", 4), ("one.jsonl.gz", 0)])
def test_one_file_saved_on_two_ranks_resumes_on_one_and_on_three(corpora, name, bad):
    steps, _, skipped = _train(corpora / name, None, None, 0)
    expected = join_ranks([steps])
    assert (tokens_of(expected), skipped) == (EVERY_TOKEN, bad)
    head, states, _ = zip(*run_ranks(2, _train, corpora / name, None, 8, 2), strict=True)
    tail, _, _ = zip(*run_ranks(3, _train, corpora / name, states[0], None, 0), strict=True)
    assert join_ranks(head) + join_ranks(tail) == expected
    assert join_ranks([_train(corpora / name, states[1], None, 1)[0]]) == expected[8:]
