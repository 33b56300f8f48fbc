"""What a client's exception says of the store's reply, and whether trying again could help."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from hyper_parallel.data.errors import DataError, StoreError
from hyper_parallel.data.storage.file_info import WEB_PROTOCOLS, changed, protocol_of
from hyper_parallel.data.storage.secrets import redact


class MissingObjectError(DataError):
    """Nothing is at a URL."""


class MissingBucketError(MissingObjectError, StoreError):
    """Nor could anything be: the path, the endpoint or the profile is wrong."""


class Reply(NamedTuple):
    status: int | None = None
    code: str = ""
    headers: Mapping[str, str] = {}

    @classmethod
    def behind(cls, error: BaseException) -> "Reply":
        """Clients wrap the reply in errors of their own, not always aptly. Any of them may be missing here."""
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
        """The seconds that the store asked us to wait, as a number or until a date."""
        value = self.headers.get("retry-after", "").strip()
        with suppress(ValueError):
            return float(value) if value.isdecimal() else parsedate_to_datetime(value).timestamp() - time.time()
        return 0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def describe_fault(error: BaseException) -> str:
    status, code, _ = Reply.behind(error)
    if status is not None:
        return f"HTTP {status}" if code in ("", str(status)) else f"HTTP {status} {code}"
    *_, root = _causes(error)
    return redact(f"{type(root).__name__}: {root}".splitlines()[0].rstrip(":. "))


def lasting_error(error: Exception, url: str, verb: str) -> DataError | None:
    """What to raise for a fault that no retry would mend."""
    status, code, _ = Reply.behind(error)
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
