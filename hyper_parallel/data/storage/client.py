"""Single requests to an fsspec file system: a client for each process, retries, and errors that name the object."""

import os
import random
from collections.abc import Callable, Mapping
from datetime import datetime
from time import sleep
from typing import Any, TypeVar

import fsspec
from fsspec.asyn import sync

from hyper_parallel.data.constants import MSC_PREFIX, S3_PREFIX
from hyper_parallel.data.errors import ConfigError, StoreError, UserError, suggest
from hyper_parallel.data.logger import logger
from hyper_parallel.data.storage.file_info import WEB_PROTOCOLS, protocol_of
from hyper_parallel.data.storage.hub import PinnedHub
from hyper_parallel.data.storage.replies import Reply, describe_fault, lasting_error
from hyper_parallel.data.storage.secrets import redact

T = TypeVar("T")

S3_PROTOCOLS = (S3_PREFIX.removesuffix("://"), "s3a")
_EXTRAS = dict.fromkeys(S3_PROTOCOLS, "s3") | {MSC_PREFIX.removesuffix("://"): "msc"}
_VERSION_FIELDS = ("ETag", "etag", "blob_id", "LastModified", "Last-Modified", "last_modified", "mtime", "created")
_MAX_WAIT_SECONDS, _MAX_ASKED_SECONDS = 30, 300

# A forked child makes clients of its own, but keeps its parent's: dropping one would close the sockets that they share.
_CLIENTS: dict[tuple[int, str, str], Any] = {}


def stamp_of(details: Mapping[str, Any]) -> str:
    """An object's version, spelt the same whether it comes from a listing or from the object. Empty if it has none."""
    value = next((details[field] for field in _VERSION_FIELDS if details.get(field)), "")
    return str(value.timestamp() if isinstance(value, datetime) else value).strip('"')


class Client:
    """Runs requests against whichever file system a URL names. It holds only settings, so it pickles and forks."""

    def __init__(self, options: Mapping[str, Any], concurrency: int, retries: int, backoff: float) -> None:
        self.options, self.concurrency, self.retries, self.backoff = options, concurrency, retries, backoff
        self._commits: dict[str, str] = {}

    def request(self, url: str, action: Callable[[Any, str], T], verb: str = "read") -> T:
        """`action(file_system, path)`, tried again with back-off after any fault that may pass."""
        system = self._file_system(url)
        path, attempt = system._strip_protocol(url), 0
        if protocol_of(url) == "hf":
            system = PinnedHub(system, self._commits)
        while True:
            try:
                return action(system, path)
            except UserError:
                raise
            except Exception as error:
                # A client's own error may hold a signed URL, so it is never chained.
                if (lasting := lasting_error(error, url, verb)) is not None:
                    raise lasting from None
                failure = f"Cannot {verb} {redact(url)}"
                if attempt == self.retries:
                    raise StoreError(
                        f"{failure} after {attempt + 1} attempts ({describe_fault(error)}). "
                        "Check the endpoint and the network, or raise storage.retries."
                    ) from None
                logger.warning("%s (%s). Trying again.", failure, describe_fault(error))
                asked = min(Reply.behind(error).retry_after(), _MAX_ASKED_SECONDS)
            wait = min(self.backoff * 2 ** min(attempt, 30), _MAX_WAIT_SECONDS) * random.SystemRandom().uniform(0.5, 1)
            sleep(max(asked, 0) + wait)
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
                    f"Cannot make a client for {redact(url)} ({describe_fault(error)}). Check storage.options."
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


def list_s3_folder(system: Any, path: str) -> list[tuple[str, Mapping[str, Any]]]:
    """What follows `path/` in each key, up to the next slash. s3fs's `ls` drops slashes, and so misses `a//b`."""
    bucket, key, _ = system.split_path(f"{path}/.")

    async def items() -> list[tuple[str, Mapping[str, Any]]]:
        return [
            (item["name"][len(bucket) + len(key) :], item) async for item in system._iterdir(bucket, prefix=key[:-1])
        ]

    return sync(system.loop, items)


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
