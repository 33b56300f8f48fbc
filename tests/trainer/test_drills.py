import subprocess
import sys

import pytest

from tests.runs import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


@pytest.mark.parametrize(
    ("script", "words"), [("fault_drill.py", "steps with other rows"), ("soak.py", "1,200 shards")]
)
def test_the_short_drill_passes(script, words):
    command = [sys.executable, str(ROOT / "benchmarks" / script), "--quick"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0 and words in result.stdout, result.stdout + result.stderr


def test_one_fault_of_each_kind_on_several_ranks_changes_no_step():
    command = [sys.executable, str(ROOT / "benchmarks" / "fault_drill.py"), "--faults=6"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0 and "has not answered" in result.stdout, result.stdout + result.stderr
