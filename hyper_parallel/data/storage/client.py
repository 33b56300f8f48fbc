"""Single requests to an fsspec file system: a client for each process, retries, and errors that name the object."""

import os
import random
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from time import sleep
from typing import Any, TypeVar

import fsspec
from fsspec.asyn import sync

from hyper_parallel.data.constants import MSC_PREFIX, S3_PREFIX
from hyper_parallel.data.errors import ConfigError, DataError, UserError, suggest
from hyper_parallel.data.logger import logger
from hyper_parallel.data.storage.file_info import changed
from hyper_parallel.data.storage.secrets import redact

T = TypeVar("T")

S3_PROTOCOLS = (S3_PREFIX.removesuffix("://"), "s3a")
WEB_PROTOCOLS = ("http", "https")
_EXTRAS = dict.fromkeys(S3_PROTOCOLS, "s3") | {MSC_PREFIX.removesuffix("://"): "msc"}
_VERSION_FIELDS = ("ETag", "etag", "blob_id", "LastModified", "Last-Modified", "last_modified", "mtime", "created")
_MAX_WAIT_SECONDS = 30

# A forked child makes clients of its own, but keeps its parent's: dropping one would close the sockets that they share.
_CLIENTS: dict[tuple[int, str, str], Any] = {}


class MissingObjectError(DataError):
    """Nothing is at a URL."""


def protocol_of(url: str) -> str:
    return url.partition("://")[0]


def stamp_of(details: Mapping[str, Any]) -> str:
    """An object's version, spelt the same whether it comes from a listing or from the object. Empty if it has none."""
    value = next((details[field] for field in _VERSION_FIELDS if details.get(field)), "")
    return str(value.timestamp() if isinstance(value, datetime) else value).strip('"')


class Client:
    """Runs requests against whichever file system a URL names. It holds only settings, so it pickles and forks."""

    def __init__(self, options: Mapping[str, Any], concurrency: int, retries: int, backoff: float) -> None:
        self.options, self.concurrency, self.retries, self.backoff = options, concurrency, retries, backoff

    def request(self, url: str, action: Callable[[Any, str], T], verb: str = "read") -> T:
        """`action(file_system, path)`, tried again with back-off after any fault that may pass."""
        system = self._file_system(url)
        attempt = 0
        while True:
            try:
                return action(system, system._strip_protocol(url))
            except UserError:
                raise
            except Exception as error:
                # A client's own error may hold a signed URL, so it is never chained.
                if (lasting := _lasting_error(error, url, verb)) is not None:
                    raise lasting from None
                failure = f"Cannot {verb} {redact(url)}"
                if attempt == self.retries:
                    raise DataError(
                        f"{failure} after {attempt + 1} attempts ({_describe(error)}). "
                        "Check the endpoint and the network, or raise storage.retries."
                    ) from None
                logger.warning("%s (%s). Trying again.", failure, _describe(error))
            sleep(min(self.backoff * 2 ** min(attempt, 30), _MAX_WAIT_SECONDS) * random.SystemRandom().uniform(0.5, 1))
            attempt += 1

    def _file_system(self, url: str) -> Any:
        protocol = protocol_of(url)
        if "::" in url and "://" in url.rpartition("::")[2]:
            raise ConfigError(f"{redact(url)} chains file systems, which is not supported. Name the object itself.")
        system_class = _file_system_class(protocol, url)
        options = system_class._get_kwargs_from_urls(url) | self._options_for(protocol)
        key = (os.getpid(), protocol, repr(options))
        if key not in _CLIENTS:
            try:
                system = system_class(skip_instance_cache=True, **options)
            except Exception as error:
                raise ConfigError(
                    f"Cannot make a client for {redact(url)} ({_describe(error)}). Check storage.options."
                ) from None
            if protocol in S3_PROTOCOLS:
                system.retries = 1  # botocore retries below it and `request` above; a third loop would multiply both
            _CLIENTS.setdefault(key, system)
        return _CLIENTS[key]

    def _options_for(self, protocol: str) -> dict[str, Any]:
        known = fsspec.available_protocols()
        sections = {name: value for name, value in self.options.items() if name in known and isinstance(value, Mapping)}
        # The web client would send a store's options with every request, and fail.
        shared = {} if protocol in WEB_PROTOCOLS else self.options
        options = {name: value for name, value in shared.items() if name not in sections}
        options |= sections.get(protocol, {})
        if protocol in S3_PROTOCOLS:
            defaults = {"max_pool_connections": self.concurrency, "retries": {"mode": "standard"}}
            # botocore would work out its own name twice for each request, and CPU is what limits small reads.
            defaults["user_agent"] = "hyper-parallel"
            options["config_kwargs"] = defaults | dict(options.get("config_kwargs") or {})
        # A remembered listing would hide a change.
        return options | {"use_listings_cache": False}


def get_s3_object(system: Any, path: str, **conditions: str) -> tuple[bytes, str]:
    """One GET and the ETag that came with it. s3fs's `cat_file` takes no `IfMatch` and gives no ETag."""
    bucket, key, version = system.split_path(path)
    if version:
        conditions["VersionId"] = version

    async def get() -> tuple[bytes, str]:
        reply = await system._call_s3("get_object", system.req_kw, Bucket=bucket, Key=key, **conditions)
        try:
            return await reply["Body"].read(), stamp_of(reply)
        finally:
            reply["Body"].close()

    return sync(system.loop, get)


def _file_system_class(protocol: str, url: str) -> Any:
    try:
        return fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        if protocol in _EXTRAS:
            fix = f"Install it with: pip install 'hyper-parallel[{_EXTRAS[protocol]}]'"
        elif isinstance(error, ImportError):
            fix = str(error)
        else:
            fix = f"fsspec knows no such protocol.{suggest(protocol, fsspec.available_protocols())}"
        raise ConfigError(f"{redact(url)} needs a client for {protocol}://, and none is installed. {fix}") from None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _reply(error: BaseException) -> tuple[int | None, str]:
    """The HTTP status and the store's error code. Clients wrap these in errors of their own, not always aptly."""
    for cause in _causes(error):
        if isinstance(response := getattr(cause, "response", None), Mapping):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode"), response.get("Error", {}).get("Code", "")
        if isinstance(status := getattr(cause, "status", None), int):
            return status, ""
    return None, ""


def _describe(error: BaseException) -> str:
    status, code = _reply(error)
    if status is not None:
        return f"HTTP {status}" if code in ("", str(status)) else f"HTTP {status} {code}"
    *_, root = _causes(error)
    return redact(f"{type(root).__name__}: {root}".splitlines()[0].rstrip(":. "))


def _lasting_error(error: Exception, url: str, verb: str) -> UserError | None:
    """What to raise for a fault that no retry would mend."""
    status, code = _reply(error)
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    name = redact(url)
    if status in (412, 416):  # ranges are checked against the size before they are asked for
        return changed(url)
    if status in (401, 403) or code in ("ExpiredToken", "InvalidToken") or "PermissionError" in kinds:
        return DataError(
            f"Access is denied to {verb} {name}. Check that the credentials are current and allow it. "
            "A store also says this of a missing object, where they may not list the bucket."
        )
    if kinds & {"NoCredentialsError", "PartialCredentialsError"}:
        return DataError(
            f"No credentials were found to {verb} {name}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "+storage.options.profile=NAME, or +storage.options.anon=true for a public bucket."
        )
    # The web client calls every failure a missing file, and gives the true one as its cause.
    *_, root = _causes(error)
    if status == 404 or isinstance(root, FileNotFoundError | NotADirectoryError):
        what = f"The bucket of {name}" if code == "NoSuchBucket" or verb == "write" else name
        return MissingObjectError(f"{what} does not exist. Check the path, and the endpoint or profile.")
    refused = status is not None and 300 <= status < 500 and status not in (408, 429) and code != "RequestTimeout"
    misused = isinstance(
        error, TypeError | ValueError | KeyError | ImportError | NotImplementedError | IsADirectoryError
    )
    if refused or misused or kinds & {"ProfileNotFound", "ParamValidationError"}:
        return DataError(
            f"Cannot {verb} {name} ({_describe(error)}). Check the path, and storage.options or the profile."
        )
    return None
