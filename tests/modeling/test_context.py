"""Gloo processes that divide their rows get what each sample gives alone."""

import pytest
import torch.distributed as dist

import hyper_parallel as hp
from hyper_parallel.batching.get_batch import CP_LAYOUTS
from tests.modeling.families import (
    TEXT,
    VISION,
    distance,
    gradient_of,
    logprobs_alone,
    micro_batches,
    some_rows,
    tiny_model,
)
from tests.ranks import run_ranks

# The second row leaves a contiguous slice empty, and the last leaves them all so.
LENGTHS = ((14, 7, 9, 10), (19,), (40,), (11, 2, 8, 1, 7), (3, 10), ())
OWN_ATTENTION = {"bloom", "mpt", "falcon alibi"}


def slices(rows, size, layout, **options):
    place = {"cp_rank": dist.get_rank(), "cp_size": dist.get_world_size()}
    return micro_batches(rows, size, cp_layout=layout, **place, **options)


def summed_gradient(model, losses):
    gradient = gradient_of(model, losses)
    dist.all_reduce(gradient)
    return gradient


def _errors(families, layouts):
    errors = {}
    for family in families:
        model, rows = tiny_model(family), some_rows(family, LENGTHS)
        expected = gradient_of(model, [-logprobs_alone(model, rows).mean()])
        hp.prepare_model(model, cp_group=dist.group.WORLD)
        for number, layout in enumerate(layouts):
            losses = (hp.loss_share(model, *batch) for batch in slices(rows, 1 + number % 2, layout))
            errors[family, layout] = distance(summed_gradient(model, losses), expected)
    return errors


DIVISIBLE = [family for family in (*TEXT, *VISION) if family not in OWN_ATTENTION]
MAIN = ["llama", "gemma2", "gpt_oss", "deepseek_v3", "llama4_text", "phi3", "lfm2", "gemma3", "qwen2_vl"]


@pytest.mark.parametrize(
    ("ranks", "families"),
    [
        (3, ["mistral", "lfm2_vl"]),
        pytest.param(2, DIVISIBLE, marks=pytest.mark.exhaustive),
        pytest.param(4, MAIN, marks=pytest.mark.exhaustive),
    ],
)
def test_the_slices_gradients_add_up_to_that_of_the_samples_alone(ranks, families):
    for errors in run_ranks(ranks, _errors, families, CP_LAYOUTS, timeout=900):
        assert len(errors) == len(families) * len(CP_LAYOUTS)
        assert not {case: error for case, error in errors.items() if not error < 1e-4}
