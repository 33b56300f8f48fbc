from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.data.dummy import DummyDataset
from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.metadata import Metadata, SampleInfo, SampleTable
from hyper_parallel.data.windows import Window
from hyper_parallel.distributed_data.packing import pack_lengths
from hyper_parallel.distributed_data.planner import Planner


def plan(lengths, samples=None, columns=None, **options):
    """Each row as (index, start, stop), with the bins and the counts."""
    metadata = Metadata(np.array(lengths), **{name: np.array(values) for name, values in (columns or {}).items()})
    window = Window(np.arange(len(lengths)), metadata)
    bins, stats = Planner(**{"seq_len": 10, **options}).plan(window, samples or DummyDataset())
    pieces = list(zip(bins.indices.tolist(), bins.starts.tolist(), bins.stops.tolist(), strict=True))
    return [pieces[first:stop] for first, stop in pairwise(bins.row_starts)], bins, stats


@given(st.lists(st.integers(1, 12), min_size=1, max_size=30), st.sampled_from(["tight", "best_fit", "greedy"]))
def test_rows_come_in_the_order_of_their_longest_piece(lengths, strategy):
    fitting = [sample for sample, length in enumerate(lengths) if length <= 10]
    row_of = pack_lengths(np.array(lengths)[fitting], 10, strategy).tolist()
    rows = [[sample for sample, its in zip(fitting, row_of, strict=True) if its == row] for row in set(row_of)]
    rows += [[sample] for sample, length in enumerate(lengths) if length > 10]
    rows.sort(key=lambda row: max(row, key=lengths.__getitem__))
    planned, _, _ = plan(lengths, strategy=strategy, oversized="single")
    assert [[sample for sample, _, _ in row] for row in planned] == rows


@pytest.mark.parametrize(
    ("policy", "rows", "counts"),
    [
        ("split", [[(1, 0, 10)], [(1, 10, 20)], [(0, 0, 4), (1, 20, 23)]], {"split_samples": 1, "dropped_tokens": 0}),
        ("truncate", [[(0, 0, 4)], [(1, 0, 10)]], {"truncated_tokens": 13, "dropped_tokens": 13}),
        ("drop", [[(0, 0, 4)]], {"dropped_samples": 1, "dropped_tokens": 23}),
        ("single", [[(0, 0, 4)], [(1, 0, 23)]], {"oversized_samples": 1, "dropped_tokens": 0}),
    ],
)
def test_each_oversized_policy(policy, rows, counts):
    planned, _, stats = plan([4, 23, 0], oversized=policy)
    assert sorted(planned) == sorted(rows)
    assert stats.to_dict().items() >= {"samples_read": 2, "tokens_read": 27, **counts}.items()


def test_a_masked_sample_is_truncated_and_dropped_if_no_target_is_left():
    table = SampleTable.of([SampleInfo(15, [[8, 15]]), SampleInfo(15, [[12, 15]]), SampleInfo(15)])
    samples = DummyDataset()
    samples.count_targets = table.count_targets
    rows, bins, stats = plan([15] * 3, samples, {"masked": [True, True, False]}, oversized="cut")
    assert rows == [[(0, 0, 10)], [(2, 0, 10)], [(2, 10, 15)]]
    assert (bins.targets.tolist(), stats.dropped_samples, stats.dropped_tokens) == ([2, 9, 4], 1, 20)
    assert (stats.dropped_targets, stats.truncated_targets) == (8, 5)
    assert len(plan([15] * 3, samples, {"masked": [True, True, False]}, keep_all=True, oversized="drop")[0]) == 4


def test_concat_fills_every_row_but_the_last():
    rows, _, _ = plan([4, 23, 3, 2], strategy="concat")
    assert rows == [[(0, 0, 4), (1, 0, 6)], [(1, 6, 16)], [(1, 16, 23), (2, 0, 3)], [(3, 0, 2)]]
    with pytest.raises(ConfigError, match="packing=concat"):
        plan([4], columns={"masked": [True]}, strategy="concat")


def test_media_are_never_cut_and_count_once():
    columns = {"uncut": [8, 12], "encoder_cost": [100, 100]}
    rows, bins, stats = plan([14, 14], columns=columns, attention_ratio=50, oversized="cut")
    assert (rows, bins.costs.tolist(), stats.dropped_tokens) == ([[(0, 0, 10)], [(0, 10, 14)]], [112, 4], 14)
    assert plan([14, 14], columns=columns, keep_all=True, oversized="cut")[0][-1] == [(1, 0, 14)]


def test_patches_are_capped_in_each_row():
    rows, _, stats = plan([1] * 4, columns={"patches": [6, 6, 4, 11]}, max_patches=10, oversized="drop")
    assert (sorted(map(len, rows)), stats.dropped_samples) == ([1, 2], 1)
    with pytest.raises(DataError, match="max_patches=10 is too few for 1 of"):
        plan([1] * 4, columns={"patches": [6, 6, 4, 11]}, max_patches=10)


def test_the_packers_longest_first_order_is_no_curriculum():
    lengths = np.random.default_rng(0).integers(1, 1000, 20_000)
    _, bins, _ = plan(lengths, seq_len=1024)
    longest = np.maximum.reduceat(bins.stops, bins.row_starts[:-1])
    assert abs(np.corrcoef(np.arange(bins.rows), longest)[0, 1]) < 0.1
