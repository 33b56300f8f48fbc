"""The datasets that the first release saw are found again, from today's and the fingerprints in its states."""

import json
import pickle

import numpy as np
import pytest

from hyper_parallel.migrations.readings import as_first_read, find_old_reading
from tests.stored.cases import HERE, Case, read_stored
from tests.stored.wholeness import Pass
from tests.stored.write_readings import FIRST_WORD


def cases(*names):
    return pytest.mark.parametrize("case", [Case(f"v1_readings/{name}") for name in names], ids=names, indirect=True)


def saved_fingerprint(case):
    return json.loads(case.state["data"])["data"]


@cases("dpo", "dpo_with_a_split", "kto", "packed_rows")
def test_the_records_that_an_old_run_delivered_are_found_among_todays_samples(case):
    ids = read_stored(f"{case.name.replace('/', '/loaders/')}.json#delivered_ids")
    with case.resume(state=None) as (loader,):
        today = loader.source
        old = find_old_reading(today, saved_fingerprint(case))
        samples = [old.dataset[index]["input_ids"] for index in range(len(old.dataset))]
        assert today.fingerprint() != saved_fingerprint(case)
        delivered = [index for index, sample in enumerate(samples) if np.isin(sample, ids).any()]
        assert sorted(each for index in delivered for each in samples[index] if each >= FIRST_WORD) == ids
        to_come = np.flatnonzero(~np.isin(old.records, old.old_records[delivered]))
        tokens = sorted(each for index in to_come for each in today[index]["input_ids"])
    assert tokens == sorted(token.id for token in Pass(case.truth["passes"][0]).to_come.elements())


@cases("kto")
def test_other_data_is_not_taken_for_an_old_reading(case):
    with case.resume(state=None) as (loader,):
        assert find_old_reading(loader.source, saved_fingerprint(Case("v1_readings/dpo"))) is None
    with case.resume("data=indexed", f"data.path={HERE}/v1/prepared", state=None) as (loader,):
        assert find_old_reading(loader.source, saved_fingerprint(case)) is None


@pytest.mark.parametrize("case", [Case("v2_full/plain_labels")], indirect=True)
def test_labels_that_hide_nothing_were_a_mask(case):
    with case.resume(state=None) as (loader,):
        assert "labels" not in loader.source[0]
        assert "labels" in find_old_reading(loader.source, saved_fingerprint(case)).dataset[0]


@cases("dpo_uncached", "kto_stream")
def test_records_that_are_read_as_they_are_needed_keep_their_fingerprint(case):
    with case.resume(state=None) as (loader,):
        old = as_first_read(loader.source)
        assert old.fingerprint() == loader.source.fingerprint() == saved_fingerprint(case)
        name = "kto" if "kto" in case.name else "dpo"
        records = list(map(json.loads, (HERE / f"v1_readings/inputs/{name}.jsonl").read_text().splitlines()))
        counts = [sum(map(len, map(each.transform, records))) for each in (old, loader.source)]
    assert counts == ([40, 20] if name == "kto" else [20, 40])


@cases("dpo")
def test_a_cached_dataset_goes_to_a_worker_without_its_tokenizer(case):
    with case.resume(state=None) as (loader,):
        assert pickle.loads(pickle.dumps(loader.source)).corpus is None
