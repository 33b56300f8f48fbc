import pytest

from hyper_parallel.data.omni.build_dataset import build_omni_dataset
from hyper_parallel.data.omni.demo import demo_processor
from hyper_parallel.data.text import build_tokenizer


@pytest.fixture(scope="session")
def vision_tokenizer(cache_dir):
    return build_tokenizer(demo_processor(cache_dir))


@pytest.fixture
def build(tmp_path, vision_tokenizer):
    def build(path, tokenizer=vision_tokenizer, **options):
        return build_omni_dataset(path=path, tokenizer=tokenizer, cache_dir=str(tmp_path / "cache"), **options)

    return build
