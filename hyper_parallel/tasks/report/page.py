"""Self-contained HTML pages. A `str` is always escaped; only `Html`, which these functions return, is markup."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from hyper_parallel.data.logger import printable

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 960px; margin: 32px auto;
       padding: 0 20px; overflow-wrap: break-word }
h1 { font-size: 26px; margin: 0 0 4px }
h2 { font-size: 18px; margin: 36px 0 4px }
p { margin: 4px 0 12px }
img { max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 4px 24px 4px 0; text-align: left; vertical-align: top; border-bottom: 1px solid #e3e7ec }
.number { text-align: right }
.quiet { color: #5b6675 }
.note { background: #fff7e3; border-left: 4px solid #e69f00; padding: 8px 12px }
"""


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
    return tag("img", src=f"data:{media_type};base64,{base64.b64encode(data).decode()}", alt=description)


def write_page(path: Path, title: str, *body: Content, style: str = "") -> None:
    """The page runs no script and fetches nothing. `style` is your own CSS, and is not escaped."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", **{"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        tag("title", title),
        tag("style", Html(_STYLE + style)),
    )
    page = tag("html", head, tag("body", tag("h1", title), *body), lang="en")
    path.write_text(f"<!DOCTYPE html>\n{page}\n", encoding="utf-8", errors="backslashreplace")
