import re

import pytest

from tests.runs import ROOT

build = pytest.importorskip("mkdocs.commands.build").build
load_config = pytest.importorskip("mkdocs.config").load_config

PAGE = """# Page

A turn with <think>thoughts</think>.

<script>alert(1)</script>

::: hyper_parallel.distributed_data.loader.PackingDataLoader
    options: {members: [tokens_seen]}
"""


@pytest.mark.slow
def test_a_built_page_shows_tags_as_text_and_properties_as_such_and_fetches_nothing(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/index.md").write_text(PAGE)
    folders = {"docs_dir": str(tmp_path / "docs"), "site_dir": str(tmp_path / "site")}
    build(load_config(str(ROOT / "mkdocs.yml"), nav=["index.md"], strict=True, **folders))
    page = (tmp_path / "site/index.html").read_text()
    assert "&lt;think&gt;thoughts" in page and "&lt;script&gt;alert" in page
    assert "tokens_seen: dict" in re.sub(r"<[^>]*>", "", page)
    fetched = re.findall(r'<(?:script|link|img)\b[^>]*(?:src|href)="([^"]*)"', page)
    fetched += [url for file in tmp_path.rglob("*.css") for url in re.findall(r"url\(([^)]*)", file.read_text())]
    assert fetched and [url for url in fetched if re.match(r"""["']?(https?:)?//""", url)] == []
