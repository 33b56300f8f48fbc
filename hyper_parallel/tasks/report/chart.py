"""Charts in one style. They need matplotlib, from the `report` extra."""

import io
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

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
