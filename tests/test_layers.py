import ast
from graphlib import TopologicalSorter
from pathlib import Path

import hyper_parallel

LAYERS = ["data", "distributed_data", "migrations", "batching", "modeling", "trainer", "tasks"]
PACKAGE = Path(hyper_parallel.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for layer in LAYERS
    for path in (PACKAGE / layer).rglob("*.py")
}


def imported_by(path):
    """Imports inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                yield inner if (inner := f"{node.module}.{alias.name}") in MODULES else node.module


IMPORTS = {module: set(imported_by(path)) for module, path in MODULES.items()}


def layer_of(module):
    return module.split(".")[1]


def test_imports_point_one_way():
    pairs = [(module, name) for module, names in IMPORTS.items() for name in names & MODULES.keys()]
    assert [pair for pair in pairs if LAYERS.index(layer_of(pair[0])) < LAYERS.index(layer_of(pair[1]))] == []


def test_no_modules_import_each_other_in_a_circle():
    order = TopologicalSorter({module: names & MODULES.keys() for module, names in IMPORTS.items()}).static_order()
    assert set(order) == MODULES.keys()


def folder_of(module):
    return ".".join(MODULES[module].parent.relative_to(PACKAGE).parts)


def test_no_folders_import_each_other_in_a_circle():
    folders = {folder_of(module): set() for module in MODULES}
    for module, names in IMPORTS.items():
        folders[folder_of(module)] |= {folder_of(name) for name in names & MODULES.keys()} - {folder_of(module)}
    assert set(TopologicalSorter(folders).static_order()) == folders.keys()


def test_modules_directly_in_data_import_none_of_its_subfolders():
    pairs = [(module, name) for module, names in IMPORTS.items() for name in names & MODULES.keys()]
    assert [pair for pair in pairs if folder_of(pair[0]) == "data" != folder_of(pair[1])] == []


def test_no_decorator_imports_the_compiler():
    assert [module for module, path in MODULES.items() if "@torch.compiler.disable" in path.read_text()] == []


def test_only_the_trainer_and_the_tasks_import_hydra():
    users = [
        module for module, names in IMPORTS.items() if {name.split(".")[0] for name in names} & {"hydra", "omegaconf"}
    ]
    assert set(map(layer_of, users)) == {"trainer", "tasks"}
