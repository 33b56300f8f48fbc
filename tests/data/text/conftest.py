import pytest

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.text import build_tokenizer
from tests.data.text.tokenizers_offline import byte_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return byte_tokenizer()


def _from_hub(name):
    try:
        return build_tokenizer(name)
    except ConfigError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def gpt2():
    return _from_hub("openai-community/gpt2")


@pytest.fixture(scope="session")
def smollm():
    return _from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
