import pytest
import transformers
from safetensors.torch import load_file

import hyper_parallel as hp
from hyper_parallel.data.demo import demo_tokenizer
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.trainer.models import build_tiny_model

SHORT = ["model=pretrained", "dataloader.global_batch_size=1", "train.max_steps=1"]


def train(folder, cache_dir, *overrides):
    cfg = hp.compose_config([*SHORT, f"model.name={folder}/base", f"cache_dir={cache_dir}", *overrides])
    run_job(cfg, folder / "run")
    return folder / "run/model"


@pytest.mark.slow
def test_a_run_leaves_its_latest_weights_with_the_template_that_it_trained_on(tmp_path, cache_dir):
    tokenizer = transformers.AutoTokenizer.from_pretrained(demo_tokenizer(cache_dir))
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path / "base")
    build_tiny_model(vocab_size=len(tokenizer), hidden_size=8, layers=1).save_pretrained(tmp_path / "base")
    chat = ["data=chat", "data.model_assets.chat_template=chatml", "packing.seq_len=256", "packing.oversized=cut"]
    train(tmp_path, cache_dir, *chat)
    folder = train(tmp_path, cache_dir, *chat, "train.max_steps=2")

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    trained = load_file(tmp_path / "run/checkpoints/step-00000002/model.safetensors")
    assert all(model.state_dict()[name].equal(weight) for name, weight in trained.items())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], tokenize=False, add_generation_prompt=True
    )
    assert prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in model.generation_config.eos_token_id
    assert sorted(path.name for path in folder.parent.glob("*model*")) == ["model"]


@pytest.mark.slow
def test_sources_with_different_templates_are_refused_before_training_unless_one_is_named(tmp_path, cache_dir, logged):
    tokenizer = transformers.AutoTokenizer.from_pretrained(demo_tokenizer(cache_dir))
    tokenizer.save_pretrained(tmp_path / "base")
    build_tiny_model(vocab_size=len(tokenizer), hidden_size=8, layers=1).save_pretrained(tmp_path / "base")
    sources = "{own:{type:chat},other:{type:chat,model_assets:{chat_template:plain}}}"
    blend = ["data=blend", f"+data.sources={sources}", "packing.seq_len=256", "packing.oversized=cut"]
    with pytest.raises(ConfigError, match=r"2 different chat templates.*train\.export_template"):
        train(tmp_path, cache_dir, *blend)
    with pytest.raises(ConfigError, match="neither a built-in template"):
        train(tmp_path, cache_dir, *blend, "train.export_template=plian")
    assert not (tmp_path / "run/checkpoints").exists()

    folder = train(tmp_path, cache_dir, *blend, "train.export_template=tokenizer")
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == tokenizer.chat_template
    stops = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    assert stops == [tokenizer.convert_tokens_to_ids("<|im_end|>")]

    with pytest.raises(ConfigError, match="2 different chat templates"):
        train(tmp_path, cache_dir, *blend, "train.max_steps=2", "train.export_template=null")
    assert (tmp_path / "run/checkpoints/step-00000002").exists() and any("but no model" in line for line in logged)


@pytest.mark.slow
def test_a_vision_model_is_left_with_its_processor(tmp_path, cache_dir):
    with hp.build_dataloader(hp.compose_config(["data=omni", f"cache_dir={cache_dir}"])) as loader:
        build_tiny_model(dataset=loader.source).save_pretrained(tmp_path / "base")
        name = loader.source.tokenizer_name
    folder = train(tmp_path, cache_dir, "data=omni", f"tokenizer.name={name}")
    assert transformers.AutoModelForImageTextToText.from_pretrained(folder).config.vision_config
    with hp.build_dataloader(
        hp.compose_config(["data=omni", f"cache_dir={cache_dir}", f"tokenizer.name={folder}"])
    ) as again:
        assert again.source.chat_templates == [loader.source.chat_templates[0]]
        assert again.source.media_token_ids == loader.source.media_token_ids
        assert again.source[0]["pixel_values"].tolist() == loader.source[0]["pixel_values"].tolist()
