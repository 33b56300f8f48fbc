import pytest

from hyper_parallel.data.text import build_tokenizer
from tests.data.text.tokenizers_offline import byte_tokenizer
from tests.hub import fetched


@pytest.fixture(scope="session")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="session")
def gpt2():
    return build_tokenizer(fetched("openai-community/gpt2"))


@pytest.fixture(scope="session")
def smollm():
    return build_tokenizer(fetched("HuggingFaceTB/SmolLM2-135M-Instruct"))
