"""What the tasks' reports share: number formats, charts and HTML pages."""

import base64
import io
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from hyper_parallel.data.logger import printable


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(share: float) -> str:
    """Format a share briefly. Only an exact zero is shown as "0%"."""
    if share in (0, 1):
        return f"{share:.0%}"
    if share < 0.0001:
        return "<0.01%"
    return f"{share:.2%}" if share < 0.01 else f"{share:.1%}"


INSTALL_HINT = "needs matplotlib: pip install 'hyper-parallel[report]'"
GREY = "#5b6675"

_STYLE = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#aab2bd",
    "axes.titlesize": 11,
    "axes.titlelocation": "left",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "legend.frameon": False,
    # A label may hold a user's path, in which $ is only a character.
    "text.parse_math": False,
    "svg.hashsalt": "hyper_parallel",
}


def can_draw() -> bool:
    return find_spec("matplotlib") is not None


def render(draw: Callable[[Any], None], width: float, height: float, kind: str) -> bytes:
    """The "svg" or "png" file of a figure, sized in inches, that `draw` fills. No window or global state is used."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        figure, file = Figure((width, height), layout="constrained"), io.BytesIO()
        draw(figure)
        figure.savefig(file, format=kind, dpi=130, metadata={"Date": None} if kind == "svg" else None)
    return file.getvalue()


# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")


def data_url(data: bytes, media_type: str) -> str:
    """A data: URL, which embeds a picture in the page itself."""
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
