import subprocess
import sys

import pytest

from hyper_parallel.data import text
from hyper_parallel.data.constants import TEXT_LAZY_EXPORTS
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.text.build_tokenizer import build_tokenizer, tokenizer_fingerprint
from tests.data.text.tokenizers_offline import byte_tokenizer

EVERY_ORDER = """
import itertools, sys, types
imports = [
    "import hyper_parallel.data.text.build_tokenizer",
    "from hyper_parallel.data.text import build_tokenizer",
    "from hyper_parallel.data.text.build_tokenizer import tokenizer_fingerprint",
    "from hyper_parallel.data.text import PlaintextTransform",
]
for order in itertools.permutations(imports):
    for name in [name for name in sys.modules if name.startswith("hyper_parallel.data.text")]:
        del sys.modules[name]
    for line in order:
        exec(line, {})
        package = sys.modules["hyper_parallel.data.text"]
        if line != order[0]:
            assert isinstance(package.build_tokenizer, types.FunctionType), order
assert not {"transformers", "tokenizers", "torch"} & set(sys.modules)
"""


@pytest.mark.slow
def test_build_tokenizer_stays_the_function_in_every_order_of_imports_and_none_loads_transformers():
    subprocess.run([sys.executable, "-c", EVERY_ORDER], check=True)


@pytest.mark.parametrize("name", TEXT_LAZY_EXPORTS)
def test_a_lazy_export_is_its_modules_own(name):
    assert getattr(text, name) is getattr(sys.modules[TEXT_LAZY_EXPORTS[name]], name)
    assert name in dir(text)


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(text, "build_tokeniser")


def test_no_name_gives_no_tokenizer():
    assert build_tokenizer() is None


@pytest.mark.parametrize(
    "files", [{}, {"tokenizer.json": "{not json"}, {"config.json": '{"model_type": "gpt2"}'}], ids=str
)
def test_a_folder_with_no_usable_tokenizer_is_a_short_error(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(ConfigError, match=r"tokenizer\.name=.*save_pretrained") as caught:
        build_tokenizer(tmp_path)
    assert len(str(caught.value)) < 500


def test_a_missing_folder_and_a_file_are_named(tmp_path):
    with pytest.raises(ConfigError, match="no such folder"):
        build_tokenizer(tmp_path / "missing")
    (tmp_path / "tokenizer.json").touch()
    with pytest.raises(ConfigError, match="is a file"):
        build_tokenizer(tmp_path / "tokenizer.json")


def test_the_fingerprint_follows_the_ids_and_not_the_folder_or_truncation(tmp_path):
    tokenizer = byte_tokenizer(adds="<s> $A")
    tokenizer.save_pretrained(tmp_path / "a")
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.save_pretrained(tmp_path / "b")
    first, second = (build_tokenizer(tmp_path / name) for name in "ab")
    assert tokenizer_fingerprint(first) == tokenizer_fingerprint(second)
    second.add_tokens(["brand-new"])
    others = [second, build_tokenizer(tmp_path / "a", eos_token="<|im_end|>"), byte_tokenizer()]
    assert len({tokenizer_fingerprint(each) for each in [first, *others]}) == 4
