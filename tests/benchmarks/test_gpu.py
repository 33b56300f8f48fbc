"""The GPU benchmark's tiny mode. It shows that the sides of each case do the same work, and nothing of their speed."""

import itertools
import os
import re
from unittest import mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import gpu, gpu_step

pytestmark = pytest.mark.slow


def varlen_attn(query, key, value, edges, *_, scale, window_size, enable_gqa):
    """Stands in for torch's, which has no CPU kernel."""
    assert window_size == (-1, 0)
    rows = ([each[a:b].transpose(0, 1) for each in (query, key, value)] for a, b in itertools.pairwise(edges))
    outputs = [scaled_dot_product_attention(*row, is_causal=True, scale=scale, enable_gqa=enable_gqa) for row in rows]
    return torch.cat(outputs, 1).transpose(0, 1)


@pytest.fixture
def run(capsys, monkeypatch):
    def run(case):
        with mock.patch.dict(os.environ):
            gpu.main(["--device", "cpu", "--attention", "varlen", "--cases", case])
        return capsys.readouterr().out

    monkeypatch.setattr(gpu, "varlen_attn", varlen_attn)
    return run


@pytest.mark.parametrize(
    ("case", "sides"),
    [
        ("chats", [4]),
        pytest.param("documents", [4], marks=pytest.mark.exhaustive),
        ("families", [2, 2, 2, 2]),
        ("output_layer", [2]),
        ("data_wait", [1]),
    ],
)
def test_every_side_of_a_case_gets_the_same_gradient(run, case, sides):
    tables = run(case).split("\n\n")[1:]
    norms = [[float(each) for each in re.findall(r"gradient norm (\S+)", table) if each != "0"] for table in tables]
    assert list(map(len, norms)) == sides and all("the goal of" in table for table in tables)
    assert all(each == pytest.approx([each[0]] * len(each), rel=2e-3) for each in norms), tables


def test_each_way_to_pack_is_predicted_and_measured(run):
    predicted, measured = run("balance").split("Measured on the CPU")
    assert all(setting in predicted and setting in measured for setting in gpu_step.SETTINGS)
