"""Follows a page of the manual as a reader would. `python -m tests.docs.pages PAGE FOLDER` prints what it gives.

A `bash` block is run, and a `text` block shows what the one before it printed. Any other block is a file, which the
sentence before it names last.
"""

import os
import re
import runpy
import shlex
import sys
import tempfile
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import entry_points
from multiprocessing import get_context
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
GUIDES = sorted((DOCS / "guides").glob("*.md"))

_BLOCK = re.compile(r"(?:`([^`\n]+)`:\n\n)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_DECIMAL = re.compile(r"\d+\.\d{4,}")
_SLOW_IMPORTS = ("tests.preload", "matplotlib.figure", "transformers.models.auto.tokenization_auto")


@dataclass
class Block:
    """Commands, with the files that the page gave since the last ones, and the output that it shows."""

    files: dict[str, str]
    commands: list[str]
    shown: str = ""

    def write_files(self, folder):
        for name, text in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)


def read_page(page):
    blocks, files = [], {}
    for name, language, text in _BLOCK.findall(Path(page).read_text()):
        if language == "bash":
            blocks.append(Block(files, text.replace("\\\n", "").splitlines()))
            files = {}
        elif language == "text":
            blocks[-1].shown += text
        else:
            assert name, f"{page} does not name the file of this block:\n{text}"
            files[name] = text
    assert not files, f"{page} never uses {list(files)}"
    return blocks


def follow(page, folder):
    """What each block printed. Python's programs are forked from this process, which spares each its imports."""
    for name in _SLOW_IMPORTS:
        import_module(name)
    printed = []
    for block in read_page(page):
        block.write_files(folder)
        printed.append("".join(_run(command, folder) for command in block.commands))
    return printed


def _run(command, folder):
    with tempfile.TemporaryFile("w+") as output:
        process = get_context("fork").Process(target=_become, args=(command, folder, output.fileno()))
        process.start()
        process.join()
        output.seek(0)
        text = output.read()
    assert process.exitcode == 0, f"{command}\n{text}"
    return text


def _become(command, folder, output):
    os.chdir(folder)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    words = shlex.split(command, comments=True)
    if words[0].startswith("PYTHONPATH="):
        sys.path.insert(0, str(folder / words.pop(0).partition("=")[2]))
    if words[0] == "python" and words[1].endswith(".py"):
        sys.argv = words[1:]
        sys.path.insert(0, str(folder))
        runpy.run_path(words[1], run_name="__main__")
    elif words[0] in ("hyper-parallel", "torchrun"):
        sys.argv = words
        os.environ.update(
            PET_START_METHOD="fork", PET_RUN_PATH="1", PET_LOCAL_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
        )
        entry_points(group="console_scripts")[words[0]].load()()
    else:
        os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        os.execvp("bash", ["bash", "-c", command])


def first_missing(shown, printed):
    """The first shown line that was not printed in its turn. `…` is any text, and a loss (4 decimals or more) any."""
    lines = (" ".join(line.split()) for line in printed.splitlines())
    for line in shown.splitlines():
        parts = [_DECIMAL.split(part) for part in " ".join(line.split()).split("…")]
        pattern = ".*".join(r"-?\d+\.\d+".join(map(re.escape, part)) for part in parts)
        if line.strip(" …") and not any(map(re.compile(pattern).fullmatch, lines)):
            return line
    return None


if __name__ == "__main__":
    page, folder = sys.argv[1], Path(sys.argv[2]).resolve()
    folder.mkdir(parents=True)
    for block, text in zip(read_page(page), follow(page, folder), strict=True):
        print(*(f"$ {command}" for command in block.commands), text, sep="\n")
