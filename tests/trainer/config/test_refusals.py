import re

import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("batch_size=8", "Did you mean dataloader.global_batch_size or dataloader.micro_batch_size?"),
        ("model.name=gpt2", "an option only of model=pretrained"),
        ("data=chat data.keys.prompt=query", "needs a plus: +data.keys.prompt="),
        ("data.csv_quotes=false", "only of data=chat or data=omni or data=preference or data=stream or data=text."),
        ("+data=chat", "Leave out the plus: data=chat"),
        ("train.max_steps=many", "train.max_steps=many: Value"),
        ("data=indexd", "Did you mean indexed?"),
        ("task=trian", "Did you mean train?"),
        ("model=gpt2", "model=pretrained model.name=gpt2"),
        ("plan", "Did you mean task=plan?"),
        ("data.split=[9, 1]", "no spaces"),
    ],
)
def test_an_override_that_hydra_refuses_gets_one_line_with_its_fix(overrides, words):
    with pytest.raises(ConfigError, match=re.escape(words)) as error:
        hp.compose_config(overrides.split())
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", ["reset_attention_mask", "reset_position_ids"])
def test_megatrons_flags_are_refused_where_they_would_be_ignored(name):
    with pytest.raises(ConfigError, match=f"data.{name} is an option only of data=gpt"):
        hp.build_dataloader(hp.compose_config(["data=indexed", f"+data.{name}=false"]))
