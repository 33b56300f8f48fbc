"""Paths and URLs: how a file and its version are named, and how credentials are kept out of those names."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from hyper_parallel.data.errors import ConfigError, DataError, StoreError

WEB_PROTOCOLS = ("http", "https")


class FileInfo(NamedTuple):
    """A file as it was when it was found. `stamp` is its modification time or ETag."""

    path: str
    size: int
    stamp: str


Location = str | os.PathLike[str]


File = FileInfo | Location


def is_remote(path: File) -> bool:
    return re.match(r"(?!file://)[A-Za-z][\w+.:-]*://", name_of(path)) is not None


def protocol_of(url: str) -> str:
    return url.partition("://")[0]


def changed(path: str) -> DataError:
    return StoreError(f"{redact(path)} changed during the run. Restore it, or start again; give new data a new name.")


def name_of(file: File) -> str:
    return file.path if isinstance(file, FileInfo) else os.fspath(file)


def absolute(file: File) -> str:
    return os.path.abspath(os.path.expanduser(name_of(file).removeprefix("file://")))


def full_name(path: Location) -> str:
    """As `FileInfo.path` spells it: an absolute path, or a URL with no slash at its end."""
    return name_of(path).rstrip("/") if is_remote(path) else absolute(path)


_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|token|credential|^auth(orization)?$|cookie|connection_string|key$|access_key"
)
# gcsfs takes the name of a login method where it also takes a token.
_LOGIN_METHODS = ("anon", "browser", "cache", "cloud", "google_default")
# A bare name before @ is a token on the web, but a container or a login name elsewhere.
# A password may hold slashes, and is told from a port by not being a number.
_LOGIN = re.compile(r"(https?://)[^/\s]+@|(://)[^/\s:\[]*:(?!\d*/)\S*@", re.IGNORECASE)
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"/]*=[^\s'\"]*")
_SIGNED = re.compile(r"://[^\s?]*\?(\S*&)?[\w-]*(sig|signature|token|key|secret|password|credential)=", re.IGNORECASE)
_ADVICE = (
    "It would be saved with the run's config. Remove it, and leave credentials where the client looks for them: "
    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile (+storage.options.profile=NAME), or the client's own file."
)


def redact(text: str) -> str:
    """`text` without the login and the query of any URL in it."""
    return _QUERY.sub(r"\1***", _LOGIN.sub(r"\1\2***@", text))


def check_urls(option: str, value: Any) -> None:
    """Refuse a URL that holds a password or a signature, anywhere in nested mappings and lists."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            check_urls(f"{option}.{name}".lstrip("."), item)
    elif isinstance(value, list | tuple):
        for item in value:
            check_urls(option, item)
    elif isinstance(value, str) and (_LOGIN.search(value) or _SIGNED.search(value)):
        raise ConfigError(f"{option} holds a URL with a credential ({redact(value)}). {_ADVICE}")


def check_options(options: Any, option: str = "storage.options") -> None:
    """Refuse client options that hold a credential. The message never shows the value."""
    if options is None:
        return
    if not isinstance(options, Mapping):
        raise ConfigError(f"{option} must be a mapping, such as +{option}.endpoint_url=URL.")
    for name, value in options.items():
        if isinstance(value, Mapping) and not _SECRET_NAME.search(str(name).lower()):
            check_options(value, f"{option}.{name}")
        elif _SECRET_NAME.search(str(name).lower()) and value not in (None, True, False, *_LOGIN_METHODS):
            raise ConfigError(f"{option}.{name} holds a credential. {_ADVICE}")
    check_urls(option, options)


def check_no_credentials(config: Mapping[str, Any]) -> None:
    """Check a whole config of plain values, before anything prints or saves it."""
    storage = config.get("storage")
    if isinstance(storage, Mapping):
        check_options(storage.get("options"))
    check_urls("", config)
