import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.hashing import hash_integers
from hyper_parallel.data.permutation import permute
from hyper_parallel.data.samplers import Sampler


def plain_permute(value, size, key):
    bits = max((size - 1).bit_length(), 6)
    low_bits, high_bits = bits // 2, bits - bits // 2
    keys = hash_integers(np.arange(1, 7 if bits >= 16 else 13), key).tolist()

    def mix(half, round_key, width):
        mixed = (half ^ round_key) * 0xBF58476D1CE4E5B9 % 2**64
        return (mixed ^ mixed >> 32) * 0x94D049BB133111EB % 2**64 >> 64 - width

    while True:
        high, low = divmod(value, 2**low_bits)
        for first, second in zip(keys[::2], keys[1::2], strict=True):
            high ^= mix(low, first, high_bits)
            low ^= mix(high, second, low_bits)
        value = high << low_bits | low
        if value < size:
            return value


@given(st.integers(1, 2**40), st.integers(0, 2**63 - 1))
def test_the_compiled_shuffle_equals_its_plain_twin(size, key):
    positions = [0, size // 3, size - 1]
    assert permute(np.array(positions), size, key).tolist() == [plain_permute(each, size, key) for each in positions]


@given(st.integers(1, 70_000), st.integers(0, 2**63 - 1))
def test_the_shuffle_is_one_to_one(size, key):
    assert np.array_equal(np.sort(permute(np.arange(size), size, key)), np.arange(size))


def test_the_order_is_pinned():
    sampler = Sampler("cyclic", seed=1234)
    assert sampler.indices(np.arange(8), 8, 0).tolist() == [6, 7, 3, 4, 5, 2, 0, 1]
    assert sampler.indices(np.arange(3), 2**40, 5, "web").tolist() == [632470708083, 632735409232, 718820919491]


def _is_uniform(counts):
    """Chi-squared, within five standard deviations."""
    return abs(((counts - counts.mean()) ** 2 / counts.mean()).sum() - counts.size) < 5 * (2 * counts.size) ** 0.5


def test_every_order_of_a_tiny_dataset_is_equally_likely():
    sampler = Sampler("cyclic")
    orders = np.array([sampler.indices(np.arange(4), 4, epoch) for epoch in range(4800)])
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 24 and _is_uniform(counts)


@pytest.mark.parametrize("size", [20_000, 65_537, 10**7, 2**40])
def test_neighbours_epochs_and_seeds_are_unrelated(size):
    positions = np.arange(min(size, 60_000))
    first, later, other = (
        Sampler("cyclic", seed).indices(positions, size, epoch) for seed, epoch in ((0, 0), (0, 1), (1, 0))
    )
    for one, two in ((first[1:], first[:-1]), (first[256:], first[:-256]), (first, later), (later, other)):
        assert _is_uniform(np.bincount(one * 32 // size * 32 + two * 32 // size, minlength=1024))
        assert _is_uniform(np.bincount(one % 32 * 32 + two % 32, minlength=1024))


def test_more_samples_than_the_limit_are_refused():
    with pytest.raises(DataError, match=r"2\^40"):
        permute(np.arange(1), 2**40 + 1, 0)


def test_single_keeps_dataset_order_in_every_epoch():
    assert Sampler("single").indices(np.arange(3), 3, 7).tolist() == [0, 1, 2]


def test_a_rearrange_map_comes_in_any_of_its_forms(tmp_path):
    np.save(tmp_path / "map.npy", [2, 0, 1])
    (tmp_path / "map.json").write_text(json.dumps({1: 0, 0: 2, 2: 1}), encoding="utf-8-sig")
    torch.save(torch.tensor([2, 0, 1]), tmp_path / "map.pt")
    for given_map in ([2, 0, 1], {0: 2, 1: 0, 2: 1}, *tmp_path.iterdir()):
        assert Sampler(data_rearrange_map=given_map).indices(np.arange(3), 3, 0).tolist() == [2, 0, 1]


def test_a_map_file_that_holds_objects_is_refused(tmp_path):
    np.save(tmp_path / "map.npy", np.array([{}], object))
    torch.save([Sampler()], tmp_path / "map.pt")
    for path in tmp_path.iterdir():
        with pytest.raises(ConfigError, match="more than plain numbers"):
            Sampler(data_rearrange_map=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler_type": "cylic"}, "Did you mean cyclic"),
        ({"data_sharding": True}, "needs sampler=cyclic"),
        ({"sampler_type": "cyclic", "data_rearrange_map": [0]}, "needs sampler=single"),
        ({"data_rearrange_map": {0: 1, 2: 0}}, "no index for position 1"),
        ({"data_rearrange_map": [0.5, 1, 2]}, "integer index"),
        ({"data_rearrange_map": [-1, 0, 1]}, "non-negative"),
        ({"data_rearrange_map": [0, 1]}, "has 2 positions"),
        ({"data_rearrange_map": [0, 1, 3]}, "indices up to 3"),
    ],
)
def test_a_wrong_setting_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        Sampler(**options).check_size(3)
