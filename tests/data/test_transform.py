import json
from functools import partial

import pytest

from hyper_parallel.data.blend import BlendDataset
from hyper_parallel.data.errors import StateError
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.stream import StreamDataset
from hyper_parallel.data.online.transformed import TransformedDataset
from tests.corpus import run_job

RECORDS = [{"ids": [n] * 5} for n in range(60)]


def add(record, by, cache_dir=None):
    return {"input_ids": [token + by for token in record["ids"]]}


def multiply(record, by):
    return {"input_ids": [token * by for token in record["ids"]]}


@pytest.fixture(params=["map", "stream", "blend"])
def dataset(request, tmp_path):
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    return {
        "map": lambda transform: TransformedDataset(RECORDS, transform),
        "stream": lambda transform: StreamDataset(RecordFiles(str(path)), transform),
        "blend": lambda transform: BlendDataset({"a": TransformedDataset(RECORDS, transform)}),
    }[request.param]


@pytest.mark.parametrize("other", [partial(multiply, by=2), partial(add, by=3)])
def test_a_state_does_not_resume_under_another_bound_function(dataset, other):
    _, state = run_job(lambda: dataset(partial(add, by=2)), most=1)
    with pytest.raises(StateError, match="other data"):
        run_job(lambda: dataset(other), state=state)


def test_the_same_bound_function_resumes_wherever_the_job_runs(dataset):
    steps, _ = run_job(lambda: dataset(partial(add, by=2)))
    _, state = run_job(lambda: dataset(partial(add, by=2, cache_dir="here")), most=1)
    assert run_job(lambda: dataset(partial(add, by=2, cache_dir="there")), state=state)[0] == steps[1:]
