"""Pages built from functions. A `str` is always escaped; only `Html`, which these functions return, is markup."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from markupsafe import Markup

from hyper_parallel.data.logger import printable
from hyper_parallel.tasks.report.page import data_url, write_template


class Html(str):
    """Markup that is safe as it stands."""


Content = str | int | float | Iterable["Content"]


def join(*parts: Content) -> Html:
    """Parts, and iterables of them, as one piece of markup."""
    return Html("".join(map(_markup, parts)))


def _markup(part: Content) -> str:
    if isinstance(part, Html):
        return part
    return escape(printable(str(part))) if isinstance(part, str) or not isinstance(part, Iterable) else join(*part)


def tag(name: str, /, *children: Content, **attributes: object) -> Html:
    """An element. Write `class_` for `class`; an attribute that is None is left out. Names must be your own."""
    given = "".join(
        f' {key.rstrip("_")}="{escape(printable(str(value)))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{given}>" + ("" if name in ("img", "br", "meta") else f"{join(*children)}</{name}>"))


def table(rows: Iterable[Sequence[Content]], header: Sequence[str] = (), numbers: Sequence[int] = ()) -> Html:
    """The columns listed in `numbers` are set flush right."""

    def line(kind: str, cells: Sequence[Content]) -> Html:
        return tag("tr", (tag(kind, cell, class_="number" if n in numbers else None) for n, cell in enumerate(cells)))

    return tag("table", line("th", header) if header else "", (line("td", row) for row in rows))


def image(data: bytes, media_type: str, description: str) -> Html:
    """A picture held in the page itself."""
    return tag("img", src=data_url(data, media_type), alt=description)


def write_page(path: Path, title: str, *body: Content, style: str = "") -> None:
    """The page runs no script and fetches nothing. `style` is your own CSS, and is not escaped."""
    write_template(path, "page.html", title, body=Markup(join(*body)), style=Markup(style))
