import itertools
import sys
from types import SimpleNamespace

import pytest

from hyper_parallel.tasks import ticker


@pytest.mark.parametrize(("on_terminal", "expected"), [(True, 20), (False, 3)])
def test_progress_is_frequent_on_a_terminal_and_rare_in_a_log(monkeypatch, capsys, on_terminal, expected):
    logged = []
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    monkeypatch.setattr(ticker, "time", SimpleNamespace(monotonic=itertools.count(step=1.7).__next__))
    monkeypatch.setattr(ticker.logger, "info", lambda _, text: logged.append(text))
    with ticker.Ticker() as progress:
        for _ in range(20):
            progress.show("a\x07")
    assert (capsys.readouterr().err if on_terminal else logged).count(r"a\x07") == expected
