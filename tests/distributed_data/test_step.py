import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.distributed_data.device import version_of
from tests.corpus import Measured, Unmeasured, make_loader, rows_of, some_lengths, take_steps


def rows(step):
    return [row for batch in step for row in rows_of(batch)]


@pytest.mark.parametrize("kind", [Measured, Unmeasured])
@pytest.mark.parametrize("options", [{}, {"skip_steps": [2, 7]}, {"micro_batch_size": 8}])
def test_steps_are_the_iterations_micro_batches_even_when_they_are_kept_for_later(kind, options):
    dataset = kind(some_lengths(60))
    with make_loader(dataset, **options) as plain, make_loader(dataset, **options) as loader:
        assert [rows(step) for step in list(loader.steps())] == take_steps(plain)
        assert loader.state_dict() == plain.state_dict()
        assert [rows(step) for step in loader.steps()] == take_steps(plain)


def test_leaving_before_a_step_loses_none_of_it():
    dataset = Measured(some_lengths(60))
    expected, loader = take_steps(make_loader(dataset)), make_loader(dataset)
    found = [rows(step) for step, _ in zip(loader.steps(), range(2), strict=False)]
    assert (loader.step, loader.stats.steps, loader.state_dict()["micro_batch"]) == (2, 2, 0)
    assert found + [rows(step) for step in loader.steps()] == expected


def test_a_step_outlives_the_iterator_that_gave_it_but_not_a_later_iteration():
    dataset = Measured(some_lengths(60))
    expected, loader = take_steps(make_loader(dataset)), make_loader(dataset)
    assert [rows(next(loader.steps())) for _ in range(2)] == expected[:2]
    stale = next(loader.steps())
    assert rows(next(loader.steps())) == expected[2]
    with pytest.raises(RuntimeError, match="iteration"):
        stale[0]


def test_a_step_that_was_begun_comes_with_its_remaining_micro_batches():
    loader = make_loader(Measured(some_lengths(60)))
    next(iter(loader))
    assert [len(step) for step in loader.steps()][:2] == [7, 8]


@pytest.mark.parametrize("general", [[], ["data.data_transform={_target_:builtins.dict,_partial_:true}"]])
def test_rows_can_be_padded_to_the_longest_of_their_micro_batch(general):
    common = ["data=dummy", "data.num_samples=21", "data.max_length=90", "packing=none", *general]
    common += ["dataloader.micro_batch_size=2"]
    with (
        hp.build_dataloader(hp.compose_config(common)) as wide,
        hp.build_dataloader(hp.compose_config([*common, "packing.pad=longest"])) as narrow,
    ):
        padding = 0
        for whole, trimmed in zip(wide, narrow, strict=True):
            width = max(int(whole["packing_length"].max()), 1)
            for name in ("input_ids", "labels", "position_ids"):
                assert trimmed[name].equal(whole[name][:, :width])
            assert trimmed["cu_seq_lens"][-1] == 2 * width
            padding += int((width - trimmed["packing_length"]).sum())
    assert narrow.stats.padding == padding < wide.stats.padding / 10


def test_padding_to_the_longest_is_refused_where_it_would_have_no_effect():
    with pytest.raises(ConfigError, match=r"packing\.pad=longest needs"):
        hp.build_dataloader(hp.compose_config(["data=dummy", "packing.pad=longest", "dataloader.collate_fn=null"]))


@pytest.mark.parametrize("prefetch", [False, True])
def test_batches_taken_under_inference_mode_can_be_staged_and_trained_on(prefetch):
    with torch.inference_mode(), make_loader(Measured(some_lengths(60)), use_background_prefetcher=prefetch) as loader:
        versions = {version_of(tensor) for batch in loader for tensor in batch.values()}
        assert (versions, version_of(torch.ones(1))) == ({0}, None)
