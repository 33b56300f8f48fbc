import pytest

import hyper_parallel as hp
from hyper_parallel.data.errors import ConfigError
from hyper_parallel.trainer.config import CONF_DIR
from hyper_parallel.trainer.config.secrets import is_secret, move_to_environment, resolve_public, values_in


@pytest.mark.parametrize(
    "key",
    [
        "data.model_assets.tokenizer.token",
        "data.source.use_auth_token",
        "data.source.storage_options.key",
        "data.source.headers.X-Own",
        "data.sources.web.source.apiKey",
        "model.db_password",
    ],
)
def test_a_secret_is_known_by_its_name(key):
    assert is_secret(tuple(key.split(".")), "opensesame")


@pytest.mark.parametrize(
    "key", ["data.text_key", "data.source.key", "data.sources.auth.path", "fields.token", "data.pad_token"]
)
def test_other_settings_are_no_secrets(key):
    assert not is_secret(tuple(key.split(".")), "text")


def test_no_shipped_setting_is_a_secret():
    for path in (CONF_DIR / "data").glob("*.yaml"):
        config = resolve_public(hp.compose_config([f"data={path.stem}"]))
        assert not [key for key, value in values_in(config) if is_secret(key, value)]


def test_what_comes_from_the_environment_stays_unresolved_also_through_other_settings(monkeypatch):
    monkeypatch.setenv("NAME", "private")
    config = resolve_public(hp.compose_config(["model=pretrained", "model.name=${oc.env:NAME}"]))
    assert "private" not in str(config) and config["data"]["model_assets"]["tokenizer"]["trust_remote_code"] is False


def test_secrets_leave_the_command_line():
    moved, variables = move_to_environment(["+a.token=x1,'x 2'", "+b={path:x3/y,api_key:x3}", "seed=1", "-m"])
    one, two, three = (f"${{oc.env:{name}}}" for name in variables)
    assert moved == [f"+a.token={one},'{two}'", f"+b={{path:x3/y,api_key:{three}}}", "seed=1", "-m"]
    assert list(variables.values()) == ["x1", "x 2", "x3"]
    with pytest.raises(ConfigError, match="holds a secret") as error:
        move_to_environment(["+a.token=open=sesame"])
    assert "sesame" not in str(error.value)
