import pytest

from hyper_parallel.modeling.limits import ModelLimits
from tests.modeling.families import VOCAB, tiny_model


@pytest.mark.parametrize("family", ["gpt2", "opt", "gptj"])
def test_a_table_of_positions_is_a_limit(family):
    assert ModelLimits.of(tiny_model(family)) == ModelLimits(VOCAB, 128)


@pytest.mark.parametrize("family", ["nemotron_h", "rwkv", "jamba", "llama"])
@pytest.mark.parametrize("trained_length", [128, VOCAB])
def test_recurrent_and_rotary_models_have_no_limit_on_positions(family, trained_length):
    model = tiny_model(family, max_position_embeddings=trained_length)
    assert model.config.max_position_embeddings == trained_length
    assert ModelLimits.of(model) == ModelLimits(VOCAB, None)
