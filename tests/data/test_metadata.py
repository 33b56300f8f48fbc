import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.data.errors import ConfigError, EmptySplitError, RecordError
from hyper_parallel.data.metadata import SampleTable, measure_sample
from hyper_parallel.data.splits import split_range


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=12), min_size=2, max_size=6), st.data())
def test_a_table_counts_the_targets_in_any_span(masks, data):
    infos = [measure_sample({"input_ids": [1] * len(mask), "loss_mask": mask}) for mask in masks]
    table = SampleTable.concatenate([SampleTable.of(infos[:1]), SampleTable.of(infos[1:])])
    spans = [sorted(data.draw(st.tuples(*[st.integers(0, len(mask))] * 2))) for mask in masks[1:]]
    expected = [sum(mask[start + 1 : stop]) for mask, (start, stop) in zip(masks[1:], spans, strict=True)]
    assert table.count_targets(np.arange(1, len(masks)), *np.array(spans).T).tolist() == expected


def test_placeholders_are_no_targets_and_are_not_to_be_cut():
    info = measure_sample({"input_ids": [5, -200, -200, 6, 7]})
    assert (info.tokens, info.target_spans.tolist(), info.uncut) == (5, [[0, 1], [3, 5]], 3)


@pytest.mark.parametrize("sample", ["text", {"text": "a"}, {"input_ids": [[1]]}, {"input_ids": [1], "labels": [1, 2]}])
def test_what_is_not_a_sample_is_a_bad_record(sample):
    with pytest.raises(RecordError):
        measure_sample(sample)


def test_splits_are_consecutive_and_take_megatrons_spelling():
    for split in ([969, 30, 1], "969,30,1", "96.9/3/0.1"):
        ranges = [split_range(split, name, 1000) for name in ("train", "valid", "test")]
        assert ranges == [range(969), range(969, 999), range(999, 1000)]
    with pytest.raises(EmptySplitError):
        split_range(None, "valid", 1000)
    for split in ([1, 1, 1, 1], [-1, 2], [0], "train", 5):
        with pytest.raises(ConfigError, match="up to three weights"):
            split_range(split, "train", 1000)
