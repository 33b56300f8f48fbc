import copy
import inspect
import os
import pickle
from types import MethodType, SimpleNamespace

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.modeling.prepare import form_of
from tests.modeling.families import (
    VOCAB,
    distance,
    gradient_of,
    logprobs_alone,
    micro_batches,
    on_device,
    some_rows,
    tiny_model,
)

ROWS = some_rows()


def packed_logprobs(model, size=2, **options):
    return torch.cat([hp.target_logprobs(model, *batch) for batch in micro_batches(ROWS, size, **options)])


def assert_right(model, reference=None, **options):
    expected = logprobs_alone(reference or model, ROWS)
    torch.testing.assert_close(packed_logprobs(model, **options), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "lfm2", "bloom"])
def test_a_prepared_model_generates_saves_and_loads_as_before(family, tmp_path):
    model, prompts = tiny_model(family), torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])

    def answers(model):
        options = {"attention_mask": prompts != 0, "max_new_tokens": 4, "do_sample": False}
        return [model.generate(prompts, use_cache=cache, **options).tolist() for cache in (True, False)]

    before = answers(model), model.config.to_dict(), list(model.state_dict()), inspect.signature(model.forward)
    hp.loss_share(hp.prepare_model(model), *micro_batches(ROWS, 2)[0]).backward()
    assert before == (
        answers(model),
        model.config.to_dict(),
        list(model.state_dict()),
        inspect.signature(model.forward),
    )
    model.save_pretrained(tmp_path)
    assert answers(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)) == before[0]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_prepared_and_has_weights_of_its_own(duplicate):
    model = hp.prepare_model(tiny_model("lfm2"))
    other = duplicate(model)
    model.lm_head.weight.data.zero_()
    assert form_of(other) == form_of(model)
    assert_right(other, tiny_model("lfm2"))


def test_it_says_in_one_line_what_it_chose_and_leaves_the_random_state_alone(logged):
    model = tiny_model("lfm2").train()
    state = torch.get_rng_state()
    hp.prepare_model(model)
    assert logged == [
        "Prepared Lfm2ForCausalLM: attention runs sample by sample; Lfm2ShortConv sees one sample at a time; "
        "logits are made at targets only."
    ]
    assert state.equal(torch.get_rng_state()) and model.training


@pytest.mark.slow
def test_a_large_model_is_proven_without_its_weights():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    with torch.device("meta"):
        llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128_256, **sizes))
    assert form_of(hp.prepare_model(llama))[:2] == ("samples", ())
    assert all(weight.is_meta for weight in llama.parameters())


@pytest.mark.exhaustive
def test_the_recurrent_layers_of_a_large_hybrid_are_found_without_its_weights():
    with torch.device("meta"):
        hybrid = transformers.Qwen3NextForCausalLM(transformers.Qwen3NextConfig())
    assert [kind.__name__ for kind in form_of(hp.prepare_model(hybrid)).sequence_layers] == ["Qwen3NextGatedDeltaNet"]


class Smear(torch.nn.Module):
    """Adds earlier tokens to each, by a gate that starts shut."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.gate = inner, torch.nn.Parameter(torch.zeros(()))

    def forward(self, hidden):
        return self.inner(hidden) + self.gate * hidden.cumsum(1)


def test_a_leak_is_found_in_a_layer_of_the_users_even_while_its_weights_hide_it():
    model = tiny_model("llama", num_hidden_layers=12)
    smear = model.model.layers[10].mlp = Smear(model.model.layers[10].mlp)
    assert form_of(hp.prepare_model(model)).sequence_layers == (Smear,)
    smear.gate.data += 1
    assert_right(model)


def test_a_leak_is_found_in_a_hook():
    model = tiny_model("llama")
    model.model.norm.register_forward_hook(lambda module, args, output: output.cumsum(1))
    assert_right(model)


class Own(torch.nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.table, self.out = mix, torch.nn.Embedding(VOCAB, 8), torch.nn.Linear(8, VOCAB)

    def forward(self, input_ids, **inputs):
        return SimpleNamespace(logits=self.out(self.mix(self.table(input_ids), inputs)))


def by_offsets(hidden, inputs):
    lengths = inputs["cu_seq_lens_q"].diff().tolist() if "position_ids" in inputs else [hidden.shape[1]]
    return torch.cat([part.cumsum(1) for part in hidden.split(lengths, 1)], 1)


@pytest.mark.parametrize(
    ("mix", "kind"),
    [(lambda hidden, _: hidden, "packed"), (lambda hidden, _: hidden.cumsum(1), "rows"), (by_offsets, "flat")],
)
@pytest.mark.parametrize("flatten", [False, True])
def test_a_model_of_the_users_own_is_right_unprepared(mix, kind, flatten):
    model = Own(mix)
    assert_right(model, flatten=flatten)
    assert form_of(model).kind == kind


def test_a_function_is_proven_as_a_model_is():
    model = tiny_model("lfm2")
    assert_right(lambda **inputs: model(**inputs), model)


def test_a_model_that_reads_ahead_is_refused():
    model = Own(lambda hidden, _: hidden + hidden.mean(1, keepdim=True))
    with pytest.raises(ConfigError, match=r"No form of input gives Own.*causal"):
        packed_logprobs(model)


def test_a_model_that_cannot_be_tried_is_refused_until_its_user_vouches_for_it():
    model = Own(lambda hidden, inputs: hidden * inputs["gain"])
    model_inputs, loss_inputs = micro_batches(ROWS, 1)[0]
    batch = model_inputs | {"gain": 1}, loss_inputs
    for call in (hp.prepare_model, lambda model: hp.loss_share(model, *batch)):
        with pytest.raises(ConfigError, match=r"could not be tried.*gain.*form='given'"):
            call(model)
    assert hp.loss_share(hp.prepare_model(model, form="given"), *batch) > 0


def test_a_context_slice_reaches_a_model_of_the_users_own_only_if_they_vouch_for_it():
    model, (batch, _) = Own(lambda hidden, _: hidden), micro_batches(ROWS, 2, cp_size=2)
    with pytest.raises(ConfigError, match=r"one context slice of parallel\.cp.*form='given'"):
        hp.loss_share(model, *batch)
    assert hp.loss_share(hp.prepare_model(model, form="given"), *batch) > 0


def with_adapter(model, method):
    import peft

    virtual = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
    config = {
        "lora": lambda: peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"], init_lora_weights=False
        ),
        "prefix": lambda: peft.PrefixTuningConfig(**virtual),
        "prompt": lambda: peft.PromptTuningConfig(**virtual),
    }[method]()
    return peft.get_peft_model(model, config).eval()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("prepared_first", [False, True])
@pytest.mark.parametrize(("method", "kind"), [("lora", "samples"), ("prefix", "rows"), ("prompt", "rows")])
def test_adapters_learn_what_they_would_from_each_sample_alone(method, kind, prepared_first):
    model = with_adapter(hp.prepare_model(tiny_model("llama")) if prepared_first else tiny_model("llama"), method)
    expected = gradient_of(model, [-logprobs_alone(model, ROWS).mean()])
    assert (
        distance(gradient_of(model, (hp.loss_share(model, *each) for each in micro_batches(ROWS, 2))), expected) < 1e-4
    )
    assert form_of(model).kind == kind


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
def test_qlora_learns_what_it_would_from_each_sample_alone(storage, device, tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny_model("llama", hidden_size=64, intermediate_size=64).save_pretrained(tmp_path)
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": storage}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.BitsAndBytesConfig(**settings), device_map={"": device}
    )
    assert model.model.layers[0].mlp.up_proj.weight.dtype == storage
    model = hp.prepare_model(with_adapter(model, "lora")).train()
    expected = gradient_of(model, [-logprobs_alone(model, ROWS).mean()])
    losses = (hp.loss_share(model, *batch) for batch in on_device(micro_batches(ROWS, 2), device))
    assert distance(gradient_of(model, losses), expected) < 1e-3 and form_of(model).kind == "samples"


def test_a_method_that_takes_the_place_of_forward_is_proven_at_the_next_call():
    def forward(self, **inputs):
        return SimpleNamespace(logits=self.lm_head(self.model(**inputs).last_hidden_state) / 2)

    model = hp.prepare_model(tiny_model("lfm2"))
    model.forward = MethodType(forward, model)  # as Liger does, when the Trainer starts to train
    assert_right(model)
    assert form_of(model).transform.scale == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("prepared_first", [False, True])
def test_ligers_layers_learn_what_they_would_from_each_sample_alone(device, prepared_first, monkeypatch):
    if device.type == "cpu" and not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("Liger runs on the CPU only under TRITON_INTERPRET=1")
    liger = pytest.importorskip("liger_kernel.transformers")
    if device.type == "cpu":  # Triton's interpreter lacks CUDA's functions, and cannot run Liger's SwiGLU
        language = pytest.importorskip("triton.language")
        monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda values: language.rsqrt(values))
    model = tiny_model("llama").to(device).train()
    expected = gradient_of(model, [-logprobs_alone(model, ROWS).mean()])
    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):  # Liger replaces them for the whole process
        monkeypatch.setattr(modeling_llama, name, getattr(modeling_llama, name))
    liger.apply_liger_kernel_to_llama(
        model=hp.prepare_model(model) if prepared_first else model, swiglu=device.type != "cpu"
    )
    losses = (hp.loss_share(model, *batch) for batch in on_device(micro_batches(ROWS, 2), device))
    assert distance(gradient_of(model, losses), expected) < 1e-3
    assert form_of(model).kind == "samples" and form_of(model).transform is not None


def test_check_model_passes_a_model_that_is_right_and_changes_nothing():
    model, ((inputs, _), _) = tiny_model("llama"), micro_batches(ROWS, 2)
    hp.check_model(model, inputs)
    assert form_of(model) is None
    hp.check_model(hp.prepare_model(tiny_model("lfm2")), inputs)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        (
            "llama",
            lambda model, _: vars(model.config).update(_attn_implementation_internal="flash_attention_2"),
            "one row",
        ),
        ("llava", lambda _, inputs: inputs.update(cu_seq_lens_q=None), "media encoder"),
        ("qwen2_vl", lambda _, inputs: inputs.update(position_ids=inputs["position_ids"][0]), "several axes"),
        ("llama", lambda model, inputs: inputs.update(attention_mask=torch.zeros(2, 1, 40, 40).half()), "float16"),
    ],
)
def test_check_model_refuses_inputs_that_the_model_would_misread(family, change, message):
    model, ((inputs, _), _) = tiny_model(family), micro_batches(some_rows(family), 2)
    change(model, inputs)
    with pytest.raises(ConfigError, match=message):
        hp.check_model(model, inputs)


def test_a_model_and_its_decoder_can_both_be_prepared_and_called():
    model = tiny_model("lfm2")
    hp.prepare_model(model.model)
    assert_right(hp.prepare_model(model))
    ((model_inputs, _),) = micro_batches(ROWS[:1], 1)
    last = torch.tensor(ROWS[0][-1]["input_ids"])[None]
    found = model.model(**model_inputs).last_hidden_state[:, -last.shape[1] :]
    torch.testing.assert_close(found, model.model(last).last_hidden_state, atol=1e-4, rtol=1e-4)


def test_a_model_whose_routers_have_another_loss_shares_no_prefix(monkeypatch):
    from transformers.models.mixtral import modeling_mixtral

    assert form_of(hp.prepare_model(tiny_model("mixtral"))).shares
    monkeypatch.setattr(modeling_mixtral, "load_balancing_loss_func", lambda logits, *_: logits[0].square().mean() + 9)
    assert not form_of(hp.prepare_model(tiny_model("mixtral", router_aux_loss_coef=0.25))).shares
