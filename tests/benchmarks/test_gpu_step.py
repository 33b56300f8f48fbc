import numpy as np
import pytest
import torch

from benchmarks import gpu_step


@pytest.fixture(scope="module")
def options():
    return gpu_step.read_options(["--device", "cpu"])


def first_inputs(options):
    with gpu_step.make_loader(gpu_step.Corpus(options), options, "greedy") as loader:
        return loader.get_batch(next(iter(loader)))[0]


def test_a_packed_row_gives_the_logits_of_each_sample_alone_under_stock_attention(options):
    model, inputs = gpu_step.build_model(options, torch.device("cpu")), first_inputs(options)
    packed = model(**inputs).logits
    model.set_attn_implementation("eager")
    samples = inputs["input_ids"].split(inputs["cu_seq_lens_q"].diff().tolist(), dim=1)
    assert len(samples) > 2
    torch.testing.assert_close(packed, torch.cat([model(sample).logits for sample in samples], dim=1))
    assert not torch.allclose(packed, model(inputs["input_ids"]).logits, atol=1e-3)


def test_off_the_cpu_the_model_goes_forward_and_backward_through_torchs_causal_kernel(options, monkeypatch):
    if torch.__version__ < "2.13":
        pytest.skip("varlen_attn takes other arguments before torch 2.13")
    from torch.nn.attention import varlen

    calls, kernel = [], varlen.varlen_attn
    monkeypatch.setattr(varlen, "varlen_attn", lambda *given, **named: calls.append(named) or kernel(*given, **named))
    # The meta device checks arguments and shapes without computing.
    model = gpu_step.build_model(options, torch.device("meta"))
    inputs = {
        name: value.to("meta") if torch.is_tensor(value) else value for name, value in first_inputs(options).items()
    }
    model(**inputs).logits.sum().backward()
    assert calls == [{"scale": 0.25, "window_size": (-1, 0)}]
    assert all(parameter.grad.dtype == torch.bfloat16 for parameter in model.parameters())


@pytest.mark.slow
def test_the_whole_script_runs_on_the_cpu(capsys):
    gpu_step.main(["--device", "cpu", "--steps", "1", "--seq-len", "128", "--samples", "512"])
    predicted, measured = capsys.readouterr().out.split("Measured on the CPU")
    assert all(setting in predicted and setting in measured for setting in gpu_step.SETTINGS)


def test_the_fit_finds_the_ratio_that_made_the_times():
    squares = np.linspace(1e7, 32_768**2, 20).astype(int).tolist()
    points = [(each, 3e-6 * (32_768 + each / 17_000)) for each in squares]
    assert gpu_step.fit_ratio(points, 32_768) == pytest.approx((17_000, 0), abs=1e-3)
    assert gpu_step.fit_ratio([(each, 1 - each / 1e10) for each in squares], 32_768) is None
