import sys
from importlib import import_module

import pytest

from tests.ranks import run_ranks
from tests.runs import ROOT


def weights_after_training():
    sys.path.insert(0, str(ROOT / "examples"))
    sources = ",".join(
        f"{name}:{{type:dummy,vocab_size:{size},weight:1}}" for name, size in (("easy", 4), ("hard", 256))
    )
    overrides = [f"+data.sources={{{sources}}}", "packing.seq_len=32", "dataloader.global_batch_size=2"]
    return import_module("reweigh_by_loss").train(6, 2, overrides).weights


@pytest.mark.slow
def test_the_source_with_the_higher_loss_gains_weight_on_every_rank():
    first, second = run_ranks(2, weights_after_training)
    assert first == second and first["hard"] > 0.55
