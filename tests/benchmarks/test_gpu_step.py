import numpy as np
import pytest

from benchmarks import gpu_step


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
