import logging
import re
import sys
from types import SimpleNamespace

import pytest

from hyper_parallel.data import progress
from hyper_parallel.data.logger import logger
from hyper_parallel.data.progress import ProgressDisplay


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def make_terminal(monkeypatch, stream):
    monkeypatch.setattr(stream, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")


@pytest.mark.parametrize(("on_terminal", "expected"), [(True, range(20)), (False, [5, 11, 17])])
def test_progress_is_frequent_on_a_terminal_and_rare_in_a_log(
    monkeypatch, capsys, clock, logged, on_terminal, expected
):
    if on_terminal:
        make_terminal(monkeypatch, sys.stderr)
    with ProgressDisplay() as display:
        for number in range(20):
            clock.now += 1.7
            display.show(f"[/b]\x07{number}")
    out, err = capsys.readouterr()
    shown = re.findall(r"\[/b\]\\x07(\d+)", err if on_terminal else " ".join(logged))
    assert (set(map(int, shown)), out) == (set(expected), "")


def test_output_in_a_file_has_the_first_the_kept_and_the_last_text_and_one_now_and_then(capsys, clock):
    with ProgressDisplay(9, is_output=True) as display:
        for step in range(1, 10):
            clock.now += 0.75
            display.show(f"step {step}", step, keep=step == 5)
    assert capsys.readouterr().out.splitlines() == ["step 1", "step 4", "step 5", "step 8", "step 9"]


def test_output_on_a_terminal_leaves_the_kept_texts_and_the_last_bar(monkeypatch, capsys, clock):
    make_terminal(monkeypatch, sys.stdout)
    with ProgressDisplay(9, is_output=True) as display:
        for step in range(1, 10):
            display.show(f"step {step}", step, keep=step == 5)
    kept, bar, _ = (line.rpartition("\x1b[2K")[2] for line in capsys.readouterr().out.split("\n"))
    assert kept == "step 5" and bar.startswith("step 9 ") and "━" in bar


def test_a_bar_gives_its_line_to_a_warning_and_leaves_redirected_output_alone(monkeypatch, capsys):
    make_terminal(monkeypatch, sys.stderr)
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(sys.stderr)])
    with ProgressDisplay():
        logger.warning("careful")
        print("result")
    out, err = capsys.readouterr()
    assert out == "result\n" and "\r\x1b[2Kcareful\n" in err
