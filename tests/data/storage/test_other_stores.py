"""The real gcsfs and the hub's real file system, against the few routes of theirs that a reader uses, on loopback."""

import hashlib
import json
import pickle
import re
import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from hyper_parallel.data.errors import DataError, StoreError
from hyper_parallel.data.storage import Storage

pytestmark = pytest.mark.slow

CONTENT = bytes(range(256)) * 4000


def digest(value):
    return hashlib.sha1(repr(value).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        path, query = unquote(url.path), {name: values[0] for name, values in parse_qs(url.query).items()}
        route = self.google if "/storage/v1/" in path else self.hub
        status, body = server.fault or route(path, query)
        if isinstance(body, bytes) and status == 200:
            if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                status, body = 206, body[int(wanted[1]) : int(wanted[2]) + 1]
            server.sent.append(len(body))
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Error-Code", "EntryNotFound" * (status == 404))
        for name, value in server.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def hub(self, path, _):
        route = r"(?:/api)?/datasets/team/web(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        kind, revision, name = re.fullmatch(route, path).groups()
        commit = self.server.head if revision in (None, "main") else revision
        files = self.server.commits[commit]
        if kind == "resolve":
            return (200, files[name]) if name in files else (404, {})
        if kind != "tree":
            return 200, {"id": "team/web", "sha": commit}
        objects, folders = below(files, f"{name}/".lstrip("/"))
        items = [{"type": "file", "path": key, "size": len(files[key]), "oid": digest(files[key])} for key in objects]
        items += [{"type": "directory", "path": key[:-1], "oid": "0"} for key in folders]
        return (200, items) if items else (404, {})

    def google(self, path, query):
        files, name = self.server.commits[self.server.head], path.partition("/o/")[2]

        def about(key):
            return {"bucket": "web", "name": key, "size": str(len(files[key])), "etag": digest(files[key])}

        if name:
            return (200, files[name] if "alt" in query else about(name)) if name in files else (404, {})
        objects, folders = below(files, query.get("prefix", ""))
        return 200, {"kind": "storage#objects", "items": list(map(about, objects)), "prefixes": folders}


def below(files, prefix):
    names = {prefix + "".join(key[len(prefix) :].partition("/")[:2]) for key in files if key.startswith(prefix)}
    return sorted(names & set(files)), sorted(names - set(files))


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint, self.commits, self.sent, self.fault = f"http://127.0.0.1:{self.server_port}", {}, [], None
        self.headers = {}
        self.push({"data/a.bin": CONTENT, "data/deep/b.bin": b"text"})

    def push(self, files):
        self.head = digest(files)
        self.commits[self.head] = files

    def storage(self):
        options = {"hf": {"endpoint": self.endpoint, "token": False}}
        return Storage(options | {"gs": {"endpoint_url": self.endpoint, "token": "anon"}}, backoff=0)


def only_loopback(look_up, host, *args, **options):
    if host != "127.0.0.1":
        pytest.fail(f"a client tried to reach {host}")
    return look_up(host, *args, **options)


@pytest.fixture
def server(monkeypatch):
    with Server() as server:
        # Each client would otherwise ask some other address about the machine or the bucket.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(socket, "getaddrinfo", partial(only_loopback, socket.getaddrinfo))
        monkeypatch.setenv("GCSFS_NO_TELEMETRY", "true")
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.endpoint)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


HUB, GOOGLE = "hf://datasets/team/web", "gs://web"
both = pytest.mark.parametrize("root", [HUB, GOOGLE])


@both
def test_files_are_found_and_exactly_the_wanted_range_is_fetched(server, root):
    storage = server.storage()
    first, second = storage.find(f"{root}/data")
    assert (first.path, second.path) == (f"{root}/data/a.bin", f"{root}/data/deep/b.bin")
    assert storage.find(f"{root}/**/b.*") == [second] and not storage.exists(f"{root}/data/c.bin")
    assert storage.read_ranges([(first, 1000, 1100)]) == [CONTENT[1000:1100]]
    assert server.sent == [100]
    assert storage.read_bytes(second.path) == b"text"


@pytest.mark.parametrize("root", [HUB, f"{HUB}@main"])
def test_a_push_to_the_hub_does_not_reach_a_run_or_its_workers(server, root, logged):
    storage, first_commit = server.storage(), server.head
    (file,) = storage.find(f"{root}/data/*.bin")
    server.push({"data/a.bin": CONTENT[::-1]})
    for reader in (storage, pickle.loads(pickle.dumps(storage))):
        assert reader.read_ranges([(file, 0, 9)]) == [CONTENT[:9]]
    assert logged == [f"Reading {root} at commit {first_commit}."]
    later = server.storage()
    assert later.read_bytes(file.path) == CONTENT[::-1]
    assert later.read_bytes(f"{HUB}@{first_commit}/data/a.bin") == CONTENT
    with pytest.raises(StoreError, match="changed during the run"):
        later.read_ranges([(file, 0, 9)])


def test_an_object_that_changes_on_google_is_an_error(server):
    storage = server.storage()
    file = storage.info(f"{GOOGLE}/data/a.bin")
    server.push({"data/a.bin": CONTENT[::-1]})
    with pytest.raises(StoreError, match="changed during the run"):
        storage.read_ranges([(file, 0, 9)])


def test_an_empty_object_does_not_hide_the_folder_of_its_name_on_google(server):
    server.push({"data": b"", "data/a.bin": b"text"})
    assert [file.path for file in server.storage().find(f"{GOOGLE}/data")] == [f"{GOOGLE}/data/a.bin"]


@both
@pytest.mark.parametrize(("status", "said"), [(401, "denied"), (403, "denied"), (404, "not exist"), (400, "HTTP 400")])
def test_a_refusal_is_not_tried_again(server, root, status, said, logged):
    storage = server.storage()
    file = storage.info(f"{root}/data/a.bin")
    server.fault = status, {"error": {"code": status, "message": "injected"}}
    with pytest.raises(DataError, match=said) as caught:
        storage.read_ranges([(file, 0, 9)])
    assert isinstance(caught.value, StoreError) == (status != 404)
    assert not any("Trying again" in message for message in logged)
