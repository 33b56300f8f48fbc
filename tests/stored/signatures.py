"""The parameters of each released function, class and public method. `python signatures.py` lists an installation's."""

import inspect
import json
from importlib import import_module
from pathlib import Path

RELEASED = json.loads(Path(__file__).with_name("released_names.json").read_text())


def parameters(function):
    """Their names: `?` after one that has a default, `=` before one that is given by keyword only."""
    marks = {
        inspect.Parameter.KEYWORD_ONLY: "=",
        inspect.Parameter.VAR_KEYWORD: "**",
        inspect.Parameter.VAR_POSITIONAL: "*",
    }
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a property or a constant
        return []
    return [marks.get(each.kind, "") + each.name + "?" * (each.default is not each.empty) for each in listed]


def signatures():
    for path, names in RELEASED.items():
        for name in names:
            value = getattr(import_module(path), name)
            if (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__ == path:
                yield f"{path}:{name}", parameters(value)
                members = [member for member in vars(value) if member[0] != "_"] if inspect.isclass(value) else ()
                yield from ((f"{path}:{name}.{member}", parameters(getattr(value, member))) for member in members)


if __name__ == "__main__":
    print("\n".join(" ".join([name, *listed]) for name, listed in signatures()))
