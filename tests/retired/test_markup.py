from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.tasks.report.page import image, table, tag, write_page
from tests.markup import Parsed


@given(st.text("<>&\"'/;=# amplt字"))
def test_text_and_attributes_come_back_from_a_parser_as_they_went_in(text):
    parsed = Parsed(tag("p", [text, tag("b", text)], title=text, class_=None))
    assert (parsed.tags, parsed.text) == ([("p", {"title": text}), ("b", {})], text * 2)


def test_a_page_holds_its_pictures_and_shows_any_text_as_text(tmp_path):
    text = "</title><script>\x1b\udcff"
    write_page(tmp_path / "page.html", text, table([[text, 1]], ["a", "b"], [1]), image(b"abc", "image/png", text))
    parsed = Parsed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "script" not in dict(parsed.tags)
    assert parsed.text.count(r"</title><script>\x1b\udcff") == 3
    assert dict(parsed.tags)["img"]["src"] == "data:image/png;base64,YWJj"
    assert ("td", {"class": "number"}) in parsed.tags
