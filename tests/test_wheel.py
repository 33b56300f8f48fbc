import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import hydra
import pytest

from tests.runs import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A new environment with our wheel in it. It borrows the dependencies, but not the editable install."""
    folder = tmp_path_factory.mktemp("wheel")
    for name in ("hyper_parallel", "conf"):
        shutil.copytree(ROOT / name, folder / "source" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder / "source")
    subprocess.run([sys.executable, "-m", "build", "-wn", "-o", folder, folder / "source"], check=True)
    venv.create(folder / "env")
    install = ["--python", folder / "env/bin/python", "install", "--no-deps", "--no-index", *folder.glob("*.whl")]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(str(Path(hydra.__file__).parents[1]))
    return folder / "env/bin/hyper-parallel", packages


def run(program, folder, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output([program, *arguments], cwd=folder, env=environment, text=True)


def test_the_wheel_holds_every_module_config_file_and_template(installed):
    def files(folder, pattern):
        return {path.relative_to(folder) for path in Path(folder).rglob(pattern)}

    package = installed[1] / "hyper_parallel"
    assert files(package / "conf", "*.yaml") == files(ROOT / "conf", "*.yaml")
    assert files(package, "*.html") == files(ROOT / "hyper_parallel", "*.html") != set()
    assert files(package, "*.py") >= files(ROOT / "hyper_parallel", "*.py")


def test_the_installed_command_composes_with_a_users_config_dir(installed, tmp_path, cache_dir):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/short.yaml").write_text("# @package _global_\ntrain:\n  max_steps: 3\n")
    overrides = ["data=indexed", "model=none", "+experiment=short", f"cache_dir={cache_dir}", "hydra.run.dir=run"]
    run(installed[0], tmp_path, "--config-dir", "mine", *overrides)
    assert json.loads((tmp_path / "run/summary.json").read_text())["step"] == 3
    assert "packing: best_fit, concat, greedy, none, tight" in run(installed[0], tmp_path, "--help")
