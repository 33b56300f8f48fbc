"""Single requests to an fsspec file system, with one client per process, retries, and errors that name the object."""

import json
import os
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from time import sleep
from typing import Any, NamedTuple, TypeVar

import fsspec
from fsspec.asyn import sync

from hyper_parallel.data.constants import MSC_PREFIX, S3_PREFIX
from hyper_parallel.data.errors import ConfigError, DataError, StoreError, UserError, suggest
from hyper_parallel.data.logger import logger
from hyper_parallel.data.storage.paths import WEB_PROTOCOLS, changed, protocol_of, redact

T = TypeVar("T")

S3_PROTOCOLS = (S3_PREFIX.removesuffix("://"), "s3a")
_EXTRAS = dict.fromkeys(S3_PROTOCOLS, "s3") | {MSC_PREFIX.removesuffix("://"): "msc"}
_VERSION_FIELDS = ("ETag", "etag", "blob_id", "LastModified", "Last-Modified", "last_modified", "mtime", "created")
_MAX_WAIT_SECONDS, _MAX_ASKED_SECONDS = 30, 300

# A forked child makes clients of its own, but keeps its parent's: dropping one would close the sockets that they share.
_CLIENTS: dict[tuple[int, str, str], Any] = {}


def stamp_of(details: Mapping[str, Any]) -> str:
    """An object's version, in the same form from a listing as from the object itself. Empty if it has none."""
    value = next((details[field] for field in _VERSION_FIELDS if details.get(field)), "")
    return str(value.timestamp() if isinstance(value, datetime) else value).strip('"')


class Client:
    """Runs requests against whichever file system a URL names. It holds only settings, so it pickles and forks."""

    def __init__(self, options: Mapping[str, Any], concurrency: int, retries: int, backoff: float) -> None:
        self.options, self.concurrency, self.retries, self.backoff = options, concurrency, retries, backoff
        self._commits: dict[str, str] = {}

    def request(self, url: str, action: Callable[[Any, str], T], verb: str = "read") -> T:
        """Return `action(file_system, path)`, retrying with back-off after any error that may be temporary."""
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
                if (permanent := permanent_error(error, url, verb)) is not None:
                    raise permanent from None
                failure = f"Cannot {verb} {redact(url)}"
                if attempt == self.retries:
                    raise StoreError(
                        f"{failure} after {attempt + 1} attempts ({describe_fault(error)}). "
                        "Check the endpoint and the network, or raise storage.retries."
                    ) from None
                logger.warning("%s (%s). Trying again.", failure, describe_fault(error))
                asked = min(HttpReply.from_error(error).retry_after(), _MAX_ASKED_SECONDS)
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
    """Return the body and the ETag of one GET. s3fs's `cat_file` takes no `IfMatch` and returns no ETag."""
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
    """The names and details of a folder's entries. s3fs's `ls` drops repeated slashes, so it would miss `a//b`."""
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


class PinnedHub:
    """The Hugging Face hub's file system, with each branch pinned to the commit that it had when first used.

    Unpinned, it caches listings but reads from the latest commit, so a push would change a file's bytes while its size
    and version seemed unchanged. `commits` maps each branch to its pinned commit.
    """

    def __init__(self, system: Any, commits: dict[str, str]) -> None:
        self._system, self._commits = system, commits

    def info(self, path: str) -> Any:
        return self._system.info(self._pinned(path), refresh=_is_bucket(path))

    def ls(self, path: str, detail: bool) -> Any:
        return self._system.ls(self._pinned(path), detail=detail, refresh=_is_bucket(path))

    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        # Its default cache adds 5 MiB to each range.
        return bytes(self._system.cat_file(self._pinned(path), start=start, end=end, cache_type="none"))

    def put_file(self, local_path: str, path: str) -> None:
        self._system.put_file(local_path, path)
        self._commits.pop(self._system.resolve_path(path).root, None)  # so that the writer finds what it wrote

    def _pinned(self, path: str) -> str:
        if _is_bucket(path):
            return path
        place = self._system.resolve_path(path)
        if place.root not in self._commits:
            found = self._system._api.repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision)
            if self._commits.setdefault(place.root, found.sha) != place.revision:
                logger.info("Reading hf://%s at commit %s.", place.root, self._commits[place.root])
        return f"{place.root.partition('@')[0]}@{self._commits[place.root]}/{place.path}".rstrip("/")


def _is_bucket(path: str) -> bool:
    """Whether a hub path is in a bucket. Buckets have no commits, so they are checked after each read instead."""
    return path.startswith("buckets/")


class MissingObjectError(DataError):
    """No object exists at a URL."""


class MissingBucketError(MissingObjectError, StoreError):
    """The bucket itself does not exist: the path, the endpoint or the profile is wrong."""


class HttpReply(NamedTuple):
    """The HTTP status, error code and headers of a failed request, as far as the client kept them."""

    status: int | None = None
    code: str = ""
    headers: Mapping[str, str] = {}

    @classmethod
    def from_error(cls, error: BaseException) -> "HttpReply":
        """Find the reply among an error's causes. Clients are recognised by attributes, as any may be uninstalled."""
        for cause in _causes(error):
            response: Any = getattr(cause, "response", None)
            if isinstance(response, Mapping):  # botocore
                about, code = response.get("ResponseMetadata", {}), response.get("Error", {}).get("Code", "")
                return cls(about.get("HTTPStatusCode"), code, about.get("HTTPHeaders", {}))
            if isinstance(status := getattr(response, "status_code", None), int):  # the hub's client, and requests
                return cls(status, "", response.headers)
            if isinstance(status := getattr(cause, "status", None), int):  # aiohttp
                return cls(status, "", getattr(cause, "headers", None) or {})
            if type(cause).__name__ == "HttpError" and str(code := getattr(cause, "code", "")).isdecimal():  # gcsfs
                return cls(int(code))
            if type(cause) is OSError and str(cause).startswith("Forbidden: "):  # gcsfs keeps no more of a 403
                return cls(403)
        return cls()

    def retry_after(self) -> float:
        """The seconds that the reply asks us to wait.

        Retry-After holds a number or a date. RateLimit, which the Hub sends instead, gives the requests that remain
        (`r`) and the whole seconds until they are renewed (`t`).
        """
        if resets := re.findall(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)", self.headers.get("ratelimit", "")):
            return max(map(float, resets)) + 1
        value = self.headers.get("retry-after", "").strip()
        with suppress(ValueError):
            return float(value) if value.isdecimal() else parsedate_to_datetime(value).timestamp() - time.time()
        return 0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def describe_fault(error: BaseException) -> str:
    status, code, _ = HttpReply.from_error(error)
    if status is not None:
        return f"HTTP {status}" if code in ("", str(status)) else f"HTTP {status} {code}"
    *_, root = _causes(error)
    return redact(f"{type(root).__name__}: {root}".splitlines()[0].rstrip(":. "))


def permanent_error(error: Exception, url: str, verb: str) -> DataError | None:
    """The error to raise if retrying cannot help, or None if the request should be retried."""
    status, code, _ = HttpReply.from_error(error)
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    name = redact(url)
    # On the web each link is refused or not by itself. A store that refuses one request would refuse the next.
    refusal = DataError if protocol_of(url) in WEB_PROTOCOLS else StoreError
    if status in (412, 416):  # ranges are checked against the size before they are asked for
        return changed(url)
    if status in (401, 403) or code in ("ExpiredToken", "InvalidToken") or "PermissionError" in kinds:
        return refusal(
            f"Access is denied to {verb} {name}. Check that the credentials are current and allow it. "
            "A store also says this of a missing object, where they may not list the bucket."
        )
    if kinds & {"NoCredentialsError", "PartialCredentialsError"}:
        return StoreError(
            f"No credentials were found to {verb} {name}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "+storage.options.profile=NAME, or +storage.options.anon=true for a public bucket."
        )
    # The web client calls every failure a missing file, and gives the true one as its cause.
    *_, root = _causes(error)
    if status == 404 or isinstance(root, FileNotFoundError | NotADirectoryError):
        advice = "does not exist. Check the path, and the endpoint or profile."
        if code == "NoSuchBucket" or verb == "write":
            return MissingBucketError(f"The bucket of {name} {advice}")
        return MissingObjectError(f"{name} {advice}")
    refused = status is not None and 300 <= status < 500 and status not in (408, 429) and code != "RequestTimeout"
    misuses = TypeError | ValueError | KeyError | ImportError | NotImplementedError | IsADirectoryError
    # Half a listing, or a gateway's page in its place, fails as JSON.
    misused = isinstance(error, misuses) and not isinstance(error, json.JSONDecodeError)
    if refused or misused or kinds & {"ProfileNotFound", "ParamValidationError", "NonRetryableError"}:
        return refusal(
            f"Cannot {verb} {name} ({describe_fault(error)}). Check the path, and storage.options or the profile."
        )
    return None
