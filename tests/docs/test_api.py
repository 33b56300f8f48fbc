import inspect
import re
from importlib import import_module

import hyper_parallel as hp
from hyper_parallel.data.constants import TEXT_LAZY_EXPORTS
from hyper_parallel.data.registry import DATASET_REGISTRY
from tests.docs.pages import DOCS
from tests.runs import ROOT
from tests.versions import can_import

LISTED = dict(
    re.findall(r"^::: (\S+)(?:\n +options: \{members: \[(.*)\])?", (DOCS / "api.md").read_text(), re.MULTILINE)
)


def imported(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


def has_docstring(thing):
    """Of its own: a class without one inherits it, or has its signature put there by dataclass or NamedTuple."""
    text = vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__
    return bool(text) and not (inspect.isclass(thing) and text.startswith(f"{thing.__name__}("))


def test_every_listed_name_imports_and_has_a_docstring():
    things = {path: imported(path) for path in filter(can_import, LISTED)}
    for path, thing in list(things.items()):
        things |= {f"{path}.{name}": getattr(thing, name) for name in re.findall(r"\w+", LISTED[path])}
    assert [path for path, thing in things.items() if not has_docstring(thing)] == []


def test_the_exports_and_the_builders_are_listed():
    wanted = {f"hyper_parallel.{name}" for name in hp.__all__}
    wanted |= {f"{module}.{name}" for name, module in TEXT_LAZY_EXPORTS.items() if name != "AutoTokenizer"}
    builders = map(DATASET_REGISTRY.get, DATASET_REGISTRY)
    wanted |= {
        f"{each.__module__}.{each.__name__}" for each in builders if each.__module__.startswith("hyper_parallel")
    }
    assert wanted - LISTED.keys() == set()


def test_what_the_manual_imports_is_listed():
    text = "\n".join(page.read_text() for page in [ROOT / "README.md", *DOCS.rglob("*.md")])
    lines = re.findall(r"^from (hyper_parallel\S*) import (.*)", text, re.MULTILINE)
    paths = {f"{module}.{name}" for module, names in lines for name in names.split(", ") if can_import(module)}
    listed = [DATASET_REGISTRY, *map(imported, filter(can_import, LISTED))]
    assert paths and [path for path in paths if ".constants." not in path and imported(path) not in listed] == []
