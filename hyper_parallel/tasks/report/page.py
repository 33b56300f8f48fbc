"""Self-contained HTML pages, from the templates beside this file. Every value in them is escaped."""

import base64
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from hyper_parallel.data.logger import printable

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")


def data_url(data: bytes, media_type: str) -> str:
    """A picture held in the page itself."""
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters.update(data_url=data_url, grouped="{:,}".format)


def write_template(path: Path, template: str, title: str, **values: Any) -> None:
    page = _TEMPLATES.get_template(template).render(title=title, **values)
    path.write_text(page, encoding="utf-8", errors="backslashreplace")
