from types import SimpleNamespace

import pytest
import transformers

import hyper_parallel as hp
from hyper_parallel.data.demo import demo_chat, demo_tokenizer
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.trainer.build import build_data
from hyper_parallel.trainer.serving import keep_chat_template

# As in gpt-oss, reasoning and earlier turns end in one token, and the last answer in another.
CHANNELS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.thinking %}{{ m.thinking }}<|im_end|>{% endif %}"
    "{{ m.content }}{{ '<|endoftext|>' if loop.last and m.role == 'assistant' else '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def kept(cache_dir, dataset, template=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(demo_tokenizer(cache_dir))
    model = SimpleNamespace(generation_config=transformers.GenerationConfig(eos_token_id=77))
    keep_chat_template(model, tokenizer, dataset, template)
    return tokenizer, model.generation_config


@pytest.mark.parametrize("route", ["cached", "uncached", "stream", "prepared"])
def test_the_template_is_known_from_the_data_on_every_route(cache_dir, tmp_path, route):
    common = [f"cache_dir={cache_dir}", f"tokenizer.name={demo_tokenizer(cache_dir)}"]
    data = ["data=stream", "data.kind=chat"] if route == "stream" else ["data=chat", f"data.cache={route == 'cached'}"]
    data += [f"data.path={demo_chat(cache_dir)}", "data.model_assets.chat_template=chatml"]
    if route == "prepared":
        run_job(hp.compose_config([*common, *data, "task=prepare", f"task.output={tmp_path}/out"]), tmp_path / "run")
        data = ["data=indexed", f"data.path={tmp_path}/out"]
    tokenizer, config = kept(cache_dir, build_data(hp.compose_config([*common, *data])))
    assert "<tool_call>" in tokenizer.chat_template
    assert config.eos_token_id == [77, tokenizer.convert_tokens_to_ids("<|im_end|>")]


def test_plain_text_changes_nothing(cache_dir):
    tokenizer, config = kept(cache_dir, build_data(hp.compose_config(["data=text", f"cache_dir={cache_dir}"])))
    assert "<tool_call>" not in tokenizer.chat_template and config.eos_token_id == 77


def test_generation_goes_on_after_reasoning(cache_dir):
    tokenizer, config = kept(cache_dir, None, CHANNELS)
    assert config.eos_token_id == [77, tokenizer.convert_tokens_to_ids("<|endoftext|>")]


def test_an_end_of_turn_of_several_tokens_is_a_stop_string(cache_dir):
    _, config = kept(cache_dir, None, CHANNELS.replace("<|endoftext|>", "<|done|>"))
    assert (config.eos_token_id, config.stop_strings) == (77, ["<|done|>"])
