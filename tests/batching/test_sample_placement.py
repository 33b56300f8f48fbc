import numpy as np
import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.batching.collate_fn import RowCollator
from hyper_parallel.batching.get_batch import GetBatch
from hyper_parallel.batching.pack_fn import FieldPacker
from hyper_parallel.trainer.build import build_loop_loader


def batch_of(*rows, seq_len=1):
    return RowCollator()([FieldPacker()([{"input_ids": np.ones(n, np.int64)} for n in row], seq_len) for row in rows])


def slices_of(batch, size, ratio=20480):
    options = {"cp_size": size, "cp_layout": "per_sample", "attention_ratio": ratio}
    return [GetBatch(cp_rank=rank, **options)(batch)[0] for rank in range(size)]


def ranks_of_samples(lengths, size, ratio=20480):
    owners = np.full(sum(lengths), -1)
    for rank, part in enumerate(slices_of(batch_of(lengths), size, ratio)):
        owners[part["cp_token_index"][part["cp_token_index"] >= 0].numpy()] = rank
    return [set(own.tolist()) for own in np.split(owners, np.cumsum(lengths)[:-1])]


@pytest.mark.parametrize(
    ("lengths", "counts"),
    [
        ([1000] * 4, [1] * 4),
        ([500, 300, 200] * 4, [1] * 12),
        ([100] * 35, [1] * 35),
        ([1900] + [50] * 42, [2] + [1] * 42),
        ([2800] + [50] * 24, [3] + [1] * 24),
        ([4000], [4]),
    ],
)
def test_only_long_samples_are_divided_and_over_as_few_ranks_as_balance_them(lengths, counts):
    assert [len(ranks) for ranks in ranks_of_samples(lengths, 4)] == counts


@pytest.mark.parametrize("ratio", [1, 600, 20480, 2**62])
def test_every_token_has_one_rank_and_the_ranks_have_even_tokens_and_work(ratio):
    random = np.random.RandomState(0)
    for size in (2, 3, 4, 8) * 3:
        lengths = [8000, *np.ceil(random.lognormal(4.5, 1.8, random.randint(60))).clip(1, 8000).astype(int)]
        slices = slices_of(batch_of(random.permutation(lengths)), size, ratio)
        places = [part["cp_token_index"][0] for part in slices]
        assert all((own.diff() > 0).all() for own in places)
        assert torch.equal(torch.cat(places).sort().values, torch.arange(sum(lengths)))
        work = [float((1 + (2 * part["position_ids"].double() + 1) / ratio).sum()) for part in slices]
        assert max(work) < 1.05 * np.mean(work) and max(map(len, places)) < 1.15 * sum(lengths) / size


def test_the_rows_of_a_micro_batch_are_evened_out_together_and_their_padding_is_left_out():
    slices = slices_of(batch_of([40, 10], [30], [], seq_len=64), 2)
    places = sorted(part["cp_token_index"].tolist() for part in slices)
    assert places == [[[*range(40)]], [[*range(40, 50), *range(64, 94)]]]


@pytest.mark.parametrize("lengths", [[], [2]])
def test_a_rank_with_no_token_gets_one_of_padding(lengths):
    empty = [part for part in slices_of(batch_of(lengths, seq_len=8), 4) if (part["cp_token_index"] < 0).any()]
    assert len(empty) == 4 - sum(lengths) and all(part["input_ids"].shape == (1, 1) for part in empty)


def own_get_batch(batch, cp_layout):
    return cp_layout


def test_it_is_the_default_of_the_built_in_loop_alone():
    def places(build, *overrides):
        cfg = hp.compose_config(["parallel.cp=2", "packing.attention_ratio=1", *overrides])
        with build(cfg, dp_rank=0, dp_size=1, cp_rank=0) as loader:
            return loader.get_batch(batch)[0]["cp_token_index"].tolist()

    batch = batch_of([300, 20], [100, 50])
    by_ratio = [slices_of(batch, 2, ratio)[0]["cp_token_index"].tolist() for ratio in (1, 20480)]
    assert places(build_loop_loader) == by_ratio[0] != by_ratio[1]
    halves = [[*range(160)], [*range(320, 480)]]
    assert places(hp.build_dataloader) == places(build_loop_loader, "parallel.cp_layout=contiguous") == halves


def test_a_get_batch_of_ones_own_keeps_contiguous_slices_in_the_loop():
    cfg = hp.compose_config(["parallel.cp=2"])
    cfg.dataloader.get_batch = {"_target_": f"{__name__}.own_get_batch"}
    with build_loop_loader(cfg, dp_rank=0, dp_size=1, cp_rank=0) as loader:
        assert loader.get_batch({}) == "contiguous"
