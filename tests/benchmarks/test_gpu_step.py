import numpy as np
import pytest

from benchmarks import gpu_step


def test_the_fit_finds_the_ratio_that_made_the_times():
    squares = np.linspace(1e7, 32_768**2, 20).astype(int).tolist()
    points = [(each, 3e-6 * (32_768 + each / 17_000)) for each in squares]
    assert gpu_step.fit_ratio(points, 32_768) == pytest.approx((17_000, 0), abs=1e-3)
    assert gpu_step.fit_ratio([(each, 1 - each / 1e10) for each in squares], 32_768) is None
