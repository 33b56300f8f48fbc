import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.data.dataset import Origin
from hyper_parallel.tasks.inspect.page import write_step_page
from hyper_parallel.tasks.inspect.rows import ShownRow, ShownSample
from hyper_parallel.tasks.inspect.text import Stretch
from tests.markup import Parsed

PIECES = st.lists(st.sampled_from([*"<>&\"' \n字", "</title>", "<b>", "&amp;", "{{ 1 }}", "{% x %}"]), min_size=1)


def page_with(text, path):
    origin, ids = Origin(text, 1), np.arange(3)
    stretches = [Stretch(text, is_target=target, is_label=label) for target in (False, True) for label in (False, True)]
    rows = [ShownRow(1, 1, 3, 1, [ShownSample(origin, 0, 3, ids, ids > 0, stretches)])]
    write_step_page(path, text, [text], [text], rows)
    return Parsed(path.read_text(encoding="utf-8"))


@given(PIECES.map("".join))
def test_any_text_stays_text_and_a_sample_gains_no_white_space(tmp_path, text):
    page, plain = (page_with(each, tmp_path / "page.html") for each in (f"[{text}]", "Q"))
    assert [tag for tag, _ in page.tags] == [tag for tag, _ in plain.tags]
    assert "QQQQ" in plain.text and page.text == plain.text.replace("Q", f"[{text}]")
    titles = [attributes["title"] for _, attributes in page.tags if "title" in attributes]
    assert titles == [str(Origin(f"[{text}]", 1)), "padding"]
