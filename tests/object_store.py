"""A real S3 server (moto) on loopback, behind a proxy that records requests and adds delay and faults.

from tests.object_store import store as store  # the fixture

def test_something(store, tmp_path):
    url = store.upload(tmp_path, "msc")          # or "s3"; store.url("s3") is an empty folder
    store.storage().find(url)                    # or compose_config([f"data.path={url}", *store.overrides])
"""

import http.client
import json
import logging
import os
import socket
import tempfile
import threading
import time
import uuid
from collections import namedtuple
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

from hyper_parallel.data.storage import Storage

BUCKET = "corpora"
KEY_ID, SECRET = "DUMMYKEYID", "dummy-secret-for-tests"
STATUSES = {
    "error": (500, "InternalError"),
    "gateway": (502, "BadGateway"),
    "throttle": (503, "SlowDown"),
    "too_many": (429, "TooManyRequests"),
    "denied": (403, "AccessDenied"),
}
# `size` is the bytes of the reply's body.
Request = namedtuple("Request", "method path range size")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def relay(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = proxy.take_fault(self.command, unquote(self.path))
        proxy.on_request(self.command, unquote(self.path))
        time.sleep(proxy.delay)
        if fault in STATUSES:
            status, code = STATUSES[fault]
            content = f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()
            headers = {"content-length": str(len(content)), **proxy.fault_headers}
        else:
            status, headers, content = proxy.forward(self.command, self.path, self.headers, body)
        content = b"" if self.command == "HEAD" else content
        proxy.requests.append(Request(self.command, unquote(self.path), self.headers.get("Range"), len(content)))
        if fault in ("stall", "reset"):
            if fault == "stall":
                self.rfile.read(1)  # until the client gives up
            self.close_connection = True
            return
        if fault in ("cut", "short"):
            content = content[: len(content) // 2]
            self.close_connection = fault == "cut"
            if fault == "short":
                headers["content-length"] = str(len(content))
        self.send_response_only(status)
        for name, value in headers.items():
            if name not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Proxy(ThreadingHTTPServer):
    """Faults: those of STATUSES; `stall` (no reply); `reset`; `cut` (half a body); `short` (half, declared as such)."""

    request_queue_size = socket.SOMAXCONN

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port, self.endpoint = upstream_port, f"http://127.0.0.1:{self.server_port}"
        self._lock = threading.Lock()
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.requests, self._faults, self.delay, self.dropped_headers = [], [], 0, ()
        self.fault_headers = {}
        self.on_request = lambda method, path: None

    def fail(self, fault, times=1, method="GET", containing=""):
        self._faults += [(fault, method, containing)] * times

    def take_fault(self, method, path):
        with self._lock:
            for position, (_, wanted, containing) in enumerate(self._faults):
                if method == wanted and containing in path:
                    return self._faults.pop(position)[0]
        return None

    def forward(self, method, path, headers, body):
        kept = {name: value for name, value in headers.items() if name.lower() not in ("expect", *self.dropped_headers)}
        connection = http.client.HTTPConnection("127.0.0.1", self.upstream_port)
        try:
            connection.request(method, path, body or None, kept)
            reply = connection.getresponse()
            return reply.status, {name.lower(): value for name, value in reply.getheaders()}, reply.read()
        finally:
            connection.close()

    def gets(self, ending):
        return [request for request in self.requests if request.method == "GET" and request.path.endswith(ending)]


def client_environment(folder, endpoint):
    """Variables under which s3fs and multi-storage-client look nowhere but `endpoint`. None means unset."""

    def profile(attempts):
        options = {"base_path": BUCKET, "endpoint_url": endpoint, "region_name": "us-east-1", "read_timeout": 2}
        options |= {"retries": {"mode": "standard", "total_max_attempts": 1}}
        return {"storage_provider": {"type": "s3", "options": options}, "retry": {"attempts": attempts, "delay": 0.01}}

    # With no `opentelemetry` section, multi-storage-client starts no telemetry.
    config = Path(folder, "msc.json")
    config.write_text(json.dumps({"profiles": {"store": profile(1), "patient": profile(2)}}))
    inherited = [name for name in os.environ if name.startswith(("AWS_", "MSC_", "FSSPEC_"))]
    return dict.fromkeys(inherited) | {
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "MSC_CONFIG": str(config),
        "OTEL_SDK_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def start_moto():
    """Its port."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    return server.get_host_and_port()[1]


class Store:
    """One bucket, also known as the msc profiles `store` and `patient` (which retries by itself)."""

    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        self.proxy = Proxy(start_moto())
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._backend.create_bucket(BUCKET, "us-east-1")
        self._folder = tempfile.TemporaryDirectory()
        self.environment = client_environment(self._folder.name, self.proxy.endpoint)
        self.overrides = [f"+storage.options.endpoint_url={self.proxy.endpoint}", "storage.backoff=0"]

    def storage(self, **settings):
        """botocore's own attempts are off, because their back-off cannot be shortened."""
        config = {"retries": {"mode": "standard", "total_max_attempts": 1}, "read_timeout": 2}
        options = {"endpoint_url": self.proxy.endpoint, "config_kwargs": config}
        return Storage(**{"options": options, "backoff": 0, "cache_dir": self._folder.name, **settings})

    def url(self, protocol="s3"):
        """A new, empty folder."""
        return self.spell(f"s3://{BUCKET}/{uuid.uuid4().hex}", protocol)

    def spell(self, url, protocol):
        """The same object under another protocol."""
        if protocol == "msc":
            pytest.importorskip("multistorageclient", reason="it needs a newer filelock than `make test-oldest` has")
        root = {"s3": f"s3://{BUCKET}", "msc": "msc://store", "http": f"{self.proxy.endpoint}/{BUCKET}"}[protocol]
        return f"{root}/{url.split('/', 3)[3]}"

    def write(self, url, content):
        """Straight into the server, which is quick and leaves no trace in the proxy."""
        from moto.s3.models import get_canned_acl

        self._backend.put_object(BUCKET, url.split("/", 3)[3], content).set_acl(get_canned_acl("public-read"))
        return url

    def delete(self, url):
        self._backend.delete_object(BUCKET, url.split("/", 3)[3])

    def upload(self, folder, protocol="s3"):
        """The URL of a copy of a local folder."""
        url = self.url(protocol)
        for file in Path(folder).rglob("*"):
            if file.is_file():
                self.write(f"{url}/{file.relative_to(folder)}", file.read_bytes())
        return url


_shared_store = cache(Store)


@pytest.fixture
def store(monkeypatch):
    """One server for the whole process, as multi-storage-client reads its profiles once."""
    shared = _shared_store()
    for name, value in shared.environment.items():
        if value is None:
            monkeypatch.delenv(name, raising=False)
        else:
            monkeypatch.setenv(name, value)
    shared.proxy.reset()
    return shared
