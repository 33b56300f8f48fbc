from functools import partial
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hyper_parallel as hp
from benchmarks.lp_bound import lp_bound
from benchmarks.packing import clipped, generated_cases, our_rows, real_cases, smooth_shapes
from hyper_parallel.data.hashing import fingerprint, hash_integers
from hyper_parallel.distributed_data import packing
from hyper_parallel.distributed_data.packing import MAX_SEQ_LEN, PACKING_VERSION, STRATEGIES, pack_lengths
from hyper_parallel.distributed_data.packing import linear_program as packing_program
from hyper_parallel.distributed_data.packing import tight as packing_tight
from tests.corpus import Measured, make_loader


def hashed(count, least, most, key=0):
    return (hash_integers(np.arange(count), key) % np.uint64(most - least + 1)).astype(np.int64) + least


@st.composite
def problems(draw, most=400):
    """Lengths from a band of the row, which is where packing is hard, with weights under a cap."""
    seq_len = draw(st.sampled_from([1, 2, 7, 12, 150, 1000, 4096, 4097, 10_001, 131_072]))
    low, high = sorted(max(seq_len * draw(st.integers(0, 20)) // 20 // draw(st.integers(1, 3)), 1) for _ in range(2))
    count, key = draw(st.integers(1, most)), draw(st.integers(0, 2**32))
    cap = draw(st.sampled_from([1, 5, 1000, 2**31 - 1]))
    weights = hashed(count, 0, cap // draw(st.integers(1, 4)), key + 1) * (hashed(count, 0, 2, key + 2) > 0)
    return hashed(count, low, high, key), seq_len, weights, cap


def plain_best_fit(descending, seq_len):
    rooms = []
    for length in descending:
        fitting = [room for room in rooms if room >= length]
        room = min(fitting, default=seq_len)
        if fitting:
            rooms.remove(room)
        rooms.append(room - length)
    return sorted(rooms)


def plain_greedy(lengths, seq_len, weights, cap):
    rows = [[]]
    for sample in range(len(lengths)):
        joined = [*rows[-1], sample]
        if lengths[joined].sum() > seq_len or weights[joined].sum() > cap:
            rows.append([])
        rows[-1].append(sample)
    return [number for number, row in enumerate(rows) for _ in row]


def fewest_rows(lengths, seq_len):
    best = {0: (1, 0)}
    for taken in range(1, 2 ** len(lengths)):
        before = [(*best[taken ^ 1 << at], length) for at, length in enumerate(lengths) if taken >> at & 1]
        best[taken] = min((rows, used + n) if used + n <= seq_len else (rows + 1, n) for rows, used, n in before)
    return best[2 ** len(lengths) - 1][0]


def check_rows(rows, lengths, seq_len):
    assert rows.dtype == np.int64
    tokens = np.bincount(rows, lengths)
    assert 0 < tokens.min() <= tokens.max() <= seq_len
    leaders = [np.argmax(lengths * (rows == row)) for row in range(len(tokens))]
    assert leaders == sorted(leaders)
    return len(tokens)


@settings(max_examples=200)
@given(problems())
def test_rows_fit_are_numbered_by_their_longest_sample_and_tight_never_takes_more_than_best_fit(problem):
    lengths, seq_len, _, _ = problem
    counts = {name: check_rows(pack_lengths(lengths, seq_len, name), lengths, seq_len) for name in STRATEGIES}
    assert counts["tight"] <= counts["best_fit"]
    assert counts["none"] == len(lengths)


@settings(max_examples=200)
@given(problems())
def test_every_strategy_obeys_the_weight_cap_and_tight_still_never_loses(problem):
    lengths, seq_len, weights, cap = problem
    counts = {}
    for name in STRATEGIES:
        rows = pack_lengths(lengths, seq_len, name, weights=weights, max_weight=cap)
        counts[name] = check_rows(rows, lengths, seq_len)
        assert np.bincount(rows, weights).max() <= cap
    assert counts["tight"] <= counts["best_fit"]


@given(problems())
def test_best_fit_and_greedy_equal_their_plain_twins(problem):
    lengths, seq_len, weights, cap = problem
    rooms = seq_len - np.bincount(pack_lengths(lengths, seq_len, "best_fit"), lengths)
    assert sorted(rooms) == plain_best_fit(sorted(lengths.tolist(), reverse=True), seq_len)
    assert pack_lengths(lengths, seq_len, "greedy").tolist() == plain_greedy(lengths, seq_len, 0 * weights, 0)
    assert pack_lengths(lengths, seq_len, "greedy", weights=weights, max_weight=cap).tolist() == plain_greedy(*problem)


@settings(max_examples=300)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), st.integers(30, 90))
def test_a_row_is_closed_as_well_as_by_any_one_or_two_samples_that_are_left(lengths, seq_len):
    descending = np.sort(lengths)[::-1]
    rows = packing_tight.tighten(descending, seq_len, len(lengths) + 1)
    for row in range(rows.max() + 1):
        longest, *left = descending[rows >= row].tolist()
        fills = (longest + sum(pair) for pair in combinations([*left, 0, 0], 2))
        assert max(fill for fill in fills if fill <= seq_len) <= descending[rows == row].sum() <= seq_len


@given(st.lists(st.integers(1, 20), min_size=1, max_size=8), st.sampled_from([20, 21]))
def test_the_lower_bound_never_stops_a_search_that_would_save_a_row(lengths, seq_len):
    descending, optimum = np.sort(lengths)[::-1], fewest_rows(lengths, seq_len)
    found = packing_tight.tighten(descending, seq_len, len(lengths) + 1).max() + 1
    assert found >= optimum and packing_tight.tighten(descending, seq_len, found + 1) is not None
    assert packing_tight.tighten(descending, seq_len, optimum) is None


@pytest.mark.parametrize(("seq_len", "low", "high"), [(150, 30, 75), (151, 20, 100), (200, 26, 40)])
def test_the_kernels_give_the_same_rows_as_plain_python(monkeypatch, seq_len, low, high):
    """Uncompiled, they also check every index and report overflow."""
    lengths, weights = hashed(300, low, high), hashed(300, 0, 90, key=1)

    def pack():
        capped = pack_lengths(lengths, seq_len, weights=weights, max_weight=100)
        return [pack_lengths(lengths, seq_len).tolist(), capped.tolist()]

    compiled = pack()
    for module in packing, packing_tight:
        for name, value in list(vars(module).items()):
            if hasattr(value, "py_func"):
                monkeypatch.setattr(module, name, value.py_func)
    assert pack() == compiled


def check_target(case):
    tight = case.percent_over(lambda *problem: our_rows(*problem, "tight"))
    if case.target is None:
        assert tight <= case.percent_over(lambda *problem: our_rows(*problem, "best_fit")), case.name
    else:
        assert tight <= case.target, case.name


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in (1, 2))])
def test_tight_meets_its_targets_on_generated_lengths(seed):
    for case in generated_cases(seed=seed):
        check_target(case)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_tight_meets_its_targets_on_real_lengths(shared_data):
    cases = list(real_cases(shared_data))
    assert len(cases) == 4
    for case in cases:
        check_target(case)


def test_tight_recovers_where_closing_rows_from_the_longest_strands_a_peak():
    random = np.random.RandomState(0)
    lengths = clipped(random.normal(random.choice([5900, 10_500, 12_100], 65_536), 880), 32_768)
    bound = lengths.sum() / 32_768
    assert our_rows(lengths, 32_768, "tight") < 1.005 * bound < 1.015 * bound < our_rows(lengths, 32_768, "best_fit")


@pytest.mark.parametrize(("cap", "most"), [(14, 1.02), (20, 1.04), (28, 1.01)])
def test_a_binding_cap_costs_few_rows_over_the_bound(cap, most):
    random = np.random.RandomState(0)
    tiles = random.randint(1, 14, 8192) * (random.rand(8192) < 0.6)
    lengths = clipped(random.lognormal(5.5, 1, 8192), 3000) + 64 * tiles
    bound = max(lengths.sum() / 4096, tiles.sum() / cap)
    assert pack_lengths(lengths, 4096, "best_fit", weights=tiles, max_weight=cap).max() + 1 <= most * bound


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_cap_that_never_binds_changes_nothing(strategy):
    lengths = hashed(500, 200, 500)
    for weights in np.zeros(500, int), hashed(500, 0, 9):
        capped = pack_lengths(lengths, 1000, strategy, weights=weights, max_weight=100)
        assert np.array_equal(capped, pack_lengths(lengths, 1000, strategy))


@pytest.mark.parametrize("strategy", ["tight", "best_fit"])
@pytest.mark.parametrize("capped", [False, True])
@pytest.mark.parametrize("choices", [[700, 300, 300, 300], [1000, 250], [600, 400, 400, 350, 250, 200]])
def test_each_part_of_a_window_gets_the_same_mix_of_rows(strategy, capped, choices):
    lengths = np.array(choices)[hashed(40_000, 0, len(choices) - 1)]
    caps = {"weights": np.ones_like(lengths), "max_weight": 2} if capped else {}
    squares = np.bincount(pack_lengths(lengths, 1000, strategy, **caps), lengths**2)
    for quarter in np.array_split(squares, 4):
        assert quarter.mean() == pytest.approx(squares.mean(), rel=0.03)


def test_samples_of_one_length_keep_their_order():
    assert pack_lengths([5] * 11, 16).tolist() == [sample // 3 for sample in range(11)]


def test_version_two_comes_close_to_the_linear_programs_bound_where_version_one_does_not():
    shapes = list(smooth_shapes(11))
    for lengths in shapes[4], shapes[10]:
        first, second = (pack_lengths(lengths, 4096, version=version).max() + 1 for version in (1, 2))
        assert lp_bound(lengths, 4096) <= second <= 1.003 * lp_bound(lengths, 4096) < first


def peaks(count, seq_len, centres, spread, key=0):
    centre = np.array(centres)[hashed(count, 0, len(centres) - 1, key)] * seq_len // 100
    return np.clip(centre + hashed(count, 0, seq_len * spread // 100, key + 1), 1, seq_len)


@settings(max_examples=25)
@given(
    st.sampled_from([3, 50, 257, 4096, 99_999]), st.lists(st.integers(0, 99), min_size=1, max_size=3), st.integers(0, 9)
)
def test_version_two_gives_rows_that_fit_and_never_more_than_version_one(seq_len, centres, spread):
    lengths = peaks(2100, seq_len, centres, spread)
    rows = pack_lengths(lengths, seq_len, version=2)
    check_rows(rows, lengths, seq_len)
    assert rows.max() <= pack_lengths(lengths, seq_len).max()


def test_the_programs_kernels_give_the_same_rows_as_plain_python(monkeypatch):
    counts = np.bincount(peaks(600, 300, [19, 37], 6), minlength=301)
    compiled = packing_program.linear_program_rows(counts)
    for name in "_solve", "_make_rows":
        monkeypatch.setattr(packing_program, name, getattr(packing_program, name).py_func)
    assert all(map(np.array_equal, packing_program.linear_program_rows(counts), compiled))
    assert compiled[1] @ compiled[2] > 500


def test_version_two_keeps_its_rows_and_is_the_default_and_what_a_loader_packs_with():
    lengths = list(smooth_shapes(11))[10][:4000]
    first, second = (pack_lengths(lengths, 4096, version=version) for version in (1, 2))
    assert second.max() < first.max() and fingerprint(second.tolist()) == "e74cbd57d3f38852f018e9b1"
    assert PACKING_VERSION == 2 and np.array_equal(hp.pack_lengths(lengths, 4096), second)
    assert len(make_loader(Measured(lengths), seq_len=4096, global_batch_size=1)) == second.max() + 1


def test_version_one_keeps_its_rows():
    assert hp.pack_lengths([5, 4, 3, 3, 3, 2], 10, "best_fit").tolist() == [0, 0, 1, 1, 1, 2]
    assert hp.pack_lengths([5, 4, 3, 3, 3, 2], 10).tolist() == [0, 1, 0, 1, 1, 0]
    inputs = [
        (hashed(5000, 820, 2048), 4096),
        (hashed(5000, 1, 4096), 4096),
        (hashed(5000, 20_000, 50_000), 131_072),
        (hashed(5000, 500, 900) + hashed(5000, 0, 500, key=1), 4096),
        (hashed(100, 30, 75), 150),
    ]
    found, pack = {}, partial(pack_lengths, version=1)
    for name in "tight", "best_fit", "greedy":
        found[name] = fingerprint([pack(*problem, name) for problem in inputs])
        capped = [pack(n, size, name, weights=hashed(len(n), 0, 700, 2), max_weight=1000) for n, size in inputs]
        found[f"{name}, capped"] = fingerprint(capped)
    assert found == {
        "tight": "dd0394451f583f37ff224e8b",
        "tight, capped": "319c939bf85906be0b051368",
        "best_fit": "741ff3a0d69b710c6ccf7d6d",
        "best_fit, capped": "cc673eaf28bdf225b8e97a59",
        "greedy": "287f8a2bc68aca7254d9f80a",
        "greedy, capped": "fa99c2c1752b24db6d97d6e2",
    }


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_any_flat_sequence_of_integers_is_accepted_and_left_unchanged(strategy):
    lengths = hashed(50, 40, 120)
    expected = pack_lengths(lengths, 300, strategy)
    assert np.array_equal(lengths, hashed(50, 40, 120))
    frozen = np.frombuffer(lengths.tobytes(), np.int64)
    others = [lengths.astype(dtype) for dtype in ("u1", "u8", ">i4")]
    for same in lengths.tolist(), tuple(lengths), frozen, np.repeat(lengths, 2)[::2], *others:
        assert np.array_equal(pack_lengths(same, np.int16(300), strategy), expected)
    empty = pack_lengths([], 8, strategy, weights=[], max_weight=1)
    assert (empty.shape, empty.dtype) == ((0,), np.int64)


def test_the_longest_allowed_row_is_packed():
    lengths = np.array([5, 4, 3, 3, 3, 2, 10]) * (MAX_SEQ_LEN // 10) - 10_000
    assert check_rows(pack_lengths(lengths, MAX_SEQ_LEN), lengths, MAX_SEQ_LEN) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": [3, 0]}, r"lengths\[1\] is 0, and must be at least 1"),
        ({"lengths": [-2]}, r"lengths\[0\] is -2"),
        ({"lengths": [3, 9]}, r"lengths\[1\] is 9, over seq_len=8"),
        ({"lengths": np.array([2**63], np.uint64)}, "over seq_len=8"),
        ({"lengths": [1.0]}, "must be integers, not float64"),
        ({"lengths": [True]}, "must be integers, not bool"),
        ({"lengths": ["3"]}, "must be integers"),
        ({"lengths": [[1, 2]]}, "flat sequence"),
        ({"lengths": 3}, "flat sequence"),
        ({"lengths": np.broadcast_to(1, 2**31)}, "over the limit"),
        ({"seq_len": 0}, "seq_len=0"),
        ({"seq_len": 8.0}, "seq_len=8.0"),
        ({"seq_len": MAX_SEQ_LEN + 1}, "limit of 16,777,216"),
        ({"strategy": "bestfit"}, "Did you mean best_fit"),
        ({"strategy": "concat"}, "cuts samples"),
        ({"weights": [1]}, "both or neither"),
        ({"max_weight": 1}, "both or neither"),
        ({"weights": [1], "max_weight": 0}, "max_weight=0"),
        ({"weights": [5], "max_weight": 4}, r"weights\[0\] is 5, over max_weight=4"),
        ({"weights": [-1], "max_weight": 4}, r"weights\[0\] is -1"),
        ({"weights": [1, 1], "max_weight": 4}, "2 weights for 1 lengths"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        pack_lengths(**{"lengths": [3], "seq_len": 8, **arguments})
