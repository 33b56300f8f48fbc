from types import SimpleNamespace

import pytest
import torch
import transformers

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.fields import MediaLayout
from hyper_parallel.modeling.limits import ModelLimits
from hyper_parallel.trainer.config.schema import TrainConfig
from hyper_parallel.trainer.models import build_pretrained_model, build_tiny_model, find_vocab_size
from tests.modeling.families import logprobs_alone, micro_batches, some_rows, tiny_model
from tests.runs import SMALL, train


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    config = transformers.GPT2Config(vocab_size=64, n_positions=32, n_embd=16, n_layer=1, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return ["model=pretrained", f"model.name={folder}", "train.max_steps=2"]


def test_the_tiny_model_follows_from_the_seed_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    first, same, other = (build_tiny_model(vocab_size=8, seed=seed).lm_head.weight for seed in (1, 1, 2))
    assert torch.equal(first, same) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_a_bare_pair_gets_a_vocabulary_that_fits(shared_data):
    cfg = hp.compose_config([f"data.path={shared_data}/megatron/meg-gpt2-openwebtext_text_document"])
    with hp.build_dataloader(cfg) as loader:
        assert find_vocab_size(loader.source, cfg) == 5120
    with pytest.raises(ConfigError, match=r"Set model.vocab_size"):
        find_vocab_size(SimpleNamespace(vocab_size=None), cfg)


def test_a_pretrained_model_trains_and_resumes_with_its_tied_weights_and_dropout(gpt2, tmp_path):
    expected = train(tmp_path / "unbroken", *gpt2)["loss"]
    train(tmp_path / "run", *gpt2, "train.max_steps=1")
    assert train(tmp_path / "run", *gpt2)["loss"] == expected
    assert hp.compose_config(gpt2).train.lr == 2e-5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["packing.seq_len=33"], "packing.seq_len=33 is beyond the model's 32 learned positions"),
        (["data.min_length=40", "data.max_length=40", "packing.oversized=single"], "row of 40 .* packing.oversized"),
        (["data.vocab_size=100"], "vocabulary has 64 ids"),
    ],
)
def test_what_a_pretrained_model_cannot_take_is_refused(gpt2, tmp_path, overrides, message):
    with pytest.raises(ConfigError, match=message):
        train(tmp_path, *gpt2, *overrides)


def test_a_folder_with_no_model_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"model.name=.* cannot be loaded"):
        build_pretrained_model(name=str(tmp_path))


def test_rotary_positions_set_no_limit():
    assert ModelLimits.of(build_tiny_model(vocab_size=8, seq_len=4)) == ModelLimits(8, None)


def reloaded(model, folder):
    model.save_pretrained(folder)
    return build_pretrained_model(name=str(folder))


def tiny_vision_model():
    images = SimpleNamespace(patch_size=2, temporal_patch_size=2, merge_size=2)
    processor = SimpleNamespace(name="Qwen2VLProcessor", images=images, token_ids={})
    return build_tiny_model(dataset=SimpleNamespace(media_layout=MediaLayout(processor=processor)), vocab_size=64)


def tiny_audio_model():
    text = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    text |= {"model_type": "qwen2", "num_attention_heads": 2, "num_key_value_heads": 2}
    audio = {"d_model": 8, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 8}
    config = transformers.Qwen2AudioConfig(audio_config=audio, text_config=text)
    return transformers.Qwen2AudioForConditionalGeneration(config)


def test_a_model_with_multi_axis_positions_keeps_packed_text_samples_apart(tmp_path):
    model = reloaded(tiny_vision_model(), tmp_path / "model")

    options = ["model=pretrained", f"model.name={tmp_path / 'model'}", "train.max_steps=1"]
    with hp.build_dataloader(hp.compose_config([*SMALL, "dataloader.micro_batch_size=6"])) as loader:
        batch = next(iter(loader))
    segments = [batch[key].flatten().split(batch["cu_seq_lens"].diff().tolist()) for key in ("input_ids", "labels")]
    samples = [ids for ids, labels in zip(*segments, strict=True) if (labels != -100).any()]
    logits = torch.cat([model(ids[None]).logits[0, :-1] for ids in samples])
    alone = torch.nn.functional.cross_entropy(logits, torch.cat([ids[1:] for ids in samples]))
    assert train(tmp_path / "run", *options)["loss"] == pytest.approx(alone.item(), abs=1e-5)


@pytest.mark.parametrize("build", [lambda: build_tiny_model(vocab_size=16), tiny_vision_model, tiny_audio_model])
def test_each_kind_of_model_is_loaded_by_its_own_class(tmp_path, build):
    model = build()
    assert type(reloaded(model, tmp_path)) is type(model)


def test_the_rate_warms_up_then_falls_to_a_tenth():
    config = TrainConfig(lr=1.0, warmup_steps=2, decay_steps=6)
    assert [config.lr_at(step) for step in (1, 2, 4, 6, 9)] == pytest.approx([0.5, 1, 0.55, 0.1, 0.1])


def test_a_model_that_ignores_position_ids_keeps_its_samples_apart_however_it_is_called(tmp_path):
    model, rows = reloaded(tiny_model("bloom"), tmp_path), some_rows()
    ((model_inputs, loss_inputs),) = micro_batches(rows, 4)
    loss = model(**model_inputs, labels=loss_inputs["labels"]).loss
    assert loss.item() == pytest.approx(-logprobs_alone(model, rows).mean().item(), abs=1e-5)


def test_flash_attention_is_refused_without_sixteen_bits(gpt2, tmp_path):
    with pytest.raises(ConfigError, match=r"Set train\.bf16=true"):
        train(tmp_path, *gpt2, "model.attn_implementation=flash_attention_2")
