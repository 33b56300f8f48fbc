import logging
import re

from hyper_parallel.data.logger import DatasetFormatter, logger


def test_info_comes_from_rank_0_and_warnings_from_every_rank(monkeypatch):
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(DatasetFormatter().format(record))
    monkeypatch.setattr(logger, "handlers", [handler])
    level = logger.level
    logger.setLevel(logging.INFO)
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        logger.info("news")
        logger.warning("trouble")
    logger.setLevel(level)
    assert [line.split("[rank:")[1] for line in lines] == ["0] \t> news", "0] \t> trouble", "1] \t> trouble"]
    assert re.match(r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}\] \[INFO\] \[test_logger.py:\d+\]", lines[0])


def test_escape_codes_reach_no_handler(logged):
    logger.warning("Skipping %s: 100%%", "\x1b]0;title\x07\x9b2Ja.jsonl")
    assert logged == [r"Skipping \x1b]0;title\x07\x9b2Ja.jsonl: 100%"]
