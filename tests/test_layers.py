import ast
from pathlib import Path

import hyper_parallel

LAYERS = ["data", "distributed_data", "batching", "trainer", "tasks"]
PACKAGE = Path(hyper_parallel.__file__).parent


def imports():
    for layer in LAYERS:
        for path in (PACKAGE / layer).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import):
                    yield from ((layer, path.name, alias.name.split(".")) for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    assert not node.level, f"{path} has a relative import"
                    yield from ((layer, path.name, [*node.module.split("."), alias.name]) for alias in node.names)


def test_imports_point_one_way():
    allowed = {layer: LAYERS[: number + 1] for number, layer in enumerate(LAYERS)}
    ours = [(layer, file, name) for layer, file, name in imports() if name[0] == "hyper_parallel"]
    assert [(file, name) for layer, file, name in ours if name[1:2] and name[1] not in allowed[layer]] == []


def test_only_the_trainer_and_the_tasks_import_hydra():
    assert {layer for layer, _, name in imports() if name[0] in ("hydra", "omegaconf")} == {"trainer", "tasks"}
