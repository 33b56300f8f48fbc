"""Demo data, made offline from this Python's own standard library. The same Python always gives the same data."""

import ast
import json
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from hyper_parallel.data.cache import cached_folder
from hyper_parallel.data.errors import DataError
from hyper_parallel.data.hashing import fingerprint, shuffled_order

# Both are part of the cache key. Raise the first when the records change, and the second with the manifest's version.
_VERSION, _INDEXED_VERSION = 1, 1
_VOCAB_SIZE = 2048
END_OF_TEXT, PAD = "<|endoftext|>", "<|pad|>"
_TURN_TOKENS = ("<|im_start|>", "<|im_end|>")
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Third-party packages, tests that only some installs have, and generated tables.
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data", "__pycache__"}
_MAX_BYTES = 12_000_000
_MAX_CHAT_BYTES = 4_000_000


def demo_text(cache_dir: str | Path) -> str:
    """A JSONL file with one top-level definition of the standard library in each record's `text`."""
    return _jsonl(cache_dir, "text", lambda: ({"text": text} for text in _documents()))


def demo_chat(cache_dir: str | Path) -> str:
    """A JSONL file of `messages` that ask what a function or class does, and answer with its docstring."""
    return _jsonl(cache_dir, "chat", _conversations)


def demo_preference(cache_dir: str | Path) -> str:
    """A JSONL file of `demo_chat`'s first questions. The answer is chosen, and the same in capitals is rejected."""

    def pairs() -> Iterator[dict[str, Any]]:
        for line in Path(demo_chat(cache_dir)).read_text().splitlines():
            question, answer = json.loads(line)["messages"][:2]
            if len(text := answer["content"]) < 200 and text != text.upper():
                yield {"prompt": [question], "chosen": [answer], "rejected": [answer | {"content": text.upper()}]}

    return _jsonl(cache_dir, "preference", pairs)


def demo_tokenizer(cache_dir: str | Path) -> str:
    """A folder that AutoTokenizer loads: a small byte-level BPE with the chatml tokens and template."""

    def build(folder: Path) -> None:
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=_VOCAB_SIZE,
            special_tokens=[END_OF_TEXT, PAD, *_TURN_TOKENS],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(islice(demo_texts(cache_dir), 0, None, 12), trainer)
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": END_OF_TEXT,
            "pad_token": PAD,
            "chat_template": _CHAT_TEMPLATE,
        }
        (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1))

    return str(demo_folder(cache_dir, "tokenizer", build))


def demo_folder(cache_dir: str | Path, name: str, build: Callable[[Path], None]) -> Path:
    return cached_folder(cache_dir, "demo", f"{name}-{demo_key()}", build)


def _jsonl(cache_dir: str | Path, name: str, records: Callable[[], Iterable[dict[str, Any]]]) -> str:
    def build(folder: Path) -> None:
        lines = [json.dumps(record) + "\n" for record in records()]
        # Shuffled, so that a split's consecutive records are like the rest.
        (folder / f"{name}.jsonl").write_text("".join(lines[i] for i in shuffled_order(len(lines), _VERSION)))

    return str(demo_folder(cache_dir, name, build) / f"{name}.jsonl")


def demo_texts(cache_dir: str | Path) -> Iterator[str]:
    with open(demo_text(cache_dir)) as lines:
        yield from (json.loads(line)["text"] for line in lines)


@cache
def _modules() -> dict[str, Path]:
    root = Path(sysconfig.get_path("stdlib"))
    packages = [folder for folder in root.iterdir() if folder.is_dir() and folder.name not in _LEFT_OUT]
    paths = [*root.glob("*.py"), *(path for package in packages for path in package.rglob("*.py"))]
    modules = {
        ".".join(parts).removesuffix(".__init__"): path
        for path in sorted(paths)
        if not _LEFT_OUT.intersection(parts := path.relative_to(root).with_suffix("").parts)
        # These describe the machine that Python was built on.
        and not parts[0].startswith(("_sysconfigdata", "config-", "sitecustomize"))
    }
    if not modules:
        raise DataError(f"Demo data is made from Python's source files, and {root} has none. Set data.path.")
    return modules


@cache
def demo_key() -> str:
    return fingerprint(_VERSION, _INDEXED_VERSION, [(name, path.stat().st_size) for name, path in _modules().items()])


def _sources(most: int) -> Iterator[tuple[str, str]]:
    for name, path in _modules().items():
        source = path.read_text(encoding="utf-8", errors="replace")
        most -= len(source)
        if most < 0:
            return
        yield name, source


def _documents() -> Iterator[str]:
    for _, source in _sources(_MAX_BYTES):
        # Two blank lines part top-level definitions, which gives lengths a long tail, as web pages have.
        yield from (text for piece in source.split("\n\n\n") if len(text := piece.strip("\n")) >= 64)


def _conversations() -> Iterator[dict[str, Any]]:
    definitions = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    for module, source in _sources(_MAX_CHAT_BYTES):
        scopes: list[tuple[str, Any]] = [(module, ast.parse(source))]
        for scope, node in scopes:
            for child in (child for child in node.body if isinstance(child, definitions)):
                if isinstance(child, ast.ClassDef):
                    scopes.append((f"{scope}.{child.name}", child))
                summary, _, details = (ast.get_docstring(child) or "").partition("\n\n")
                if summary and len(summary) + len(details) < 800:
                    turns = [f"What does {scope}.{child.name} do?", summary]
                    turns += ["Tell me more.", details] if details else []
                    roles = ("user", "assistant")
                    yield {"messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(turns)]}
