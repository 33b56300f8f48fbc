"""On any architecture, the packed gradient is that of the samples one by one."""

import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.modeling.prepare import form_of
from tests.modeling.families import (
    TEXT,
    VISION,
    distance,
    gradient_of,
    logprobs_alone,
    micro_batches,
    some_rows,
    tiny_model,
)
from tests.versions import is_older

RECURRENT = {"qwen3_next", "qwen3_5_text", "mamba", "mamba2", "jamba", "bamba", "falcon_h1", "lfm2", "lfm2_vl"}
RECURRENT |= {"granitemoehybrid", "nemotron_h", "recurrent_gemma", "rwkv"}
WRONG_AS_GIVEN = RECURRENT | {"bloom", "mpt", "phi3", "llama dynamic", "llama4_text"}
SLOWER_FORMS = {"bloom": "rows", "mpt": "packed", "falcon alibi": "packed"}
# In older releases of transformers their attention cannot be replaced, so they get a slower form.
OWN_ATTENTION_ONCE = {"gptj", "falcon", "falcon alibi"}
QUICK = ("llama", "lfm2", "bloom", "llava")
# Each of these takes the same paths through our code as a family that is not listed.
SIMILAR = {"qwen3", "olmo2", "smollm3", "phi", "gpt_neox", "opt", "falcon", "gemma3_text", "granite", "qwen3_moe"}
SIMILAR |= {"qwen3_next", "mamba2", "jamba", "falcon_h1", "granitemoehybrid", "nemotron_h", "rwkv", "idefics3"}
FAMILIES = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.exhaustive if name in SIMILAR else pytest.mark.slow)
    for name in (*TEXT, *VISION)
]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_packed_gradient_is_that_of_the_samples_alone(family):
    model, rows = tiny_model(family), some_rows(family)
    logprobs = logprobs_alone(model, rows)
    expected = gradient_of(model, [-logprobs.mean()])

    def error(size, **options):
        batches = micro_batches(rows, size, **options)
        return distance(gradient_of(model, (hp.loss_share(model, *batch) for batch in batches)), expected)

    if family in WRONG_AS_GIVEN:
        with pytest.raises(ConfigError, match=r"wrong on packed rows.*prepare_model"):
            hp.check_model(model, micro_batches(rows, 1)[0][0])
        hp.prepare_model(model, form="given")
        assert error(1) > 1e-2
    assert hp.prepare_model(model) is model
    assert form_of(model).transform is not None
    if not (is_older("transformers", "5.27") and family in OWN_ATTENTION_ONCE):
        assert form_of(model).kind == SLOWER_FORMS.get(family, "samples")
    assert max(error(1), error(2), error(2, flatten=True)) < 1e-4

    found = torch.cat([hp.target_logprobs(model, *batch) for batch in micro_batches(rows, 2)])
    torch.testing.assert_close(found, logprobs, atol=1e-4, rtol=1e-4)
    assert distance(gradient_of(model, [-found.mean()]), expected) < 1e-4
    with torch.no_grad():  # called as any model is
        ((model_inputs, loss_inputs),) = micro_batches(rows, 4)
        targets = loss_inputs["shift_labels"]
        own = model(**model_inputs).logits.log_softmax(2)[targets != -100].gather(1, targets[targets != -100, None])
    torch.testing.assert_close(own[:, 0], logprobs, atol=1e-4, rtol=1e-4)
