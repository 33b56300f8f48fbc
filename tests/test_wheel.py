import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import hydra
import pytest

from tests.docs.pages import GUIDES, first_missing, read_page
from tests.docs.stand_ins import offline_environment, write_stand_ins
from tests.runs import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in ("hyper_parallel", "conf"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def install(requirement, folder):
    """The command and the packages of a new environment. It borrows the dependencies, but not the editable install."""
    venv.create(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(str(Path(hydra.__file__).parents[1]))
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", *options, requirement], check=True)
    return folder / "bin/hyper-parallel", packages


@pytest.fixture(scope="module")
def installed(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "-wn", "-o", folder, source], check=True)
    return install(*folder.glob("*.whl"), folder / "env")


def run(program, folder, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    return subprocess.check_output([program, *arguments], cwd=folder, env=environment, text=True)


def test_the_wheel_holds_every_module_config_file_and_template(installed):
    def files(folder, pattern):
        return {path.relative_to(folder) for path in Path(folder).rglob(pattern)}

    package = installed[1] / "hyper_parallel"
    assert files(package / "conf", "*.yaml") == files(ROOT / "conf", "*.yaml")
    assert files(package, "*.html") == files(ROOT / "hyper_parallel", "*.html") != set()
    assert files(package, "*.py") >= files(ROOT / "hyper_parallel", "*.py")


@pytest.mark.exhaustive
def test_the_installed_command_composes_with_a_users_config_dir(installed, tmp_path, cache_dir):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/short.yaml").write_text("# @package _global_\ntrain:\n  max_steps: 3\n")
    overrides = ["data=indexed", "model=none", "+experiment=short", f"cache_dir={cache_dir}", "hydra.run.dir=run"]
    run(installed[0], tmp_path, "--config-dir", "mine", *overrides)
    assert json.loads((tmp_path / "run/summary.json").read_text())["step"] == 3
    assert "packing: best_fit, concat, greedy, none, tight" in run(installed[0], tmp_path, "--help")


# tests/docs follows every guide, so one of them shows that the wheel can do so too.
@pytest.mark.parametrize(
    "guide",
    [
        pytest.param(each, id=each.stem, marks=() if each.stem == "own_trainer" else pytest.mark.exhaustive)
        for each in GUIDES
    ],
)
@pytest.mark.exhaustive
def test_each_guides_first_command_runs_from_the_wheel(installed, guide, tmp_path):
    block = read_page(guide)[0]
    block.write_files(tmp_path)
    write_stand_ins(guide.read_text(), tmp_path)
    variables = offline_environment(tmp_path / "home") | {"PATH": f"{installed[0].parent}:{os.environ['PATH']}"}
    printed = run("bash", tmp_path, "-ec", "\n".join(block.commands), **variables)
    assert block.shown and first_missing(block.shown, printed) is None, printed


@pytest.mark.exhaustive
def test_a_git_url_installs_what_the_wheel_does(source, installed, tmp_path):
    def contents(packages):
        files = (path for path in (packages / "hyper_parallel").rglob("*") if "__pycache__" not in path.parts)
        return {path.relative_to(packages): path.read_bytes() for path in files if path.is_file()}

    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Source"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    command, packages = install(f"git+{source.as_uri()}", tmp_path / "env")
    assert contents(packages) == contents(installed[1])
    assert "Usage: hyper-parallel" in run(command, tmp_path, "--help")
