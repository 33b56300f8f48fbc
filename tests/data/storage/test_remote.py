"""The real s3fs and multi-storage-client, over HTTP, against a loopback server."""

import multiprocessing
import pickle
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from fsspec.registry import _registry

from hyper_parallel.data.errors import ConfigError, DataError, StoreError
from hyper_parallel.data.storage import Storage
from hyper_parallel.data.storage import remote as storage_ranges
from tests.object_store import SECRET
from tests.object_store import store as store

pytestmark = pytest.mark.slow

CONTENT = np.random.default_rng(0).bytes(300_000)
both = pytest.mark.parametrize("protocol", ["s3", "msc"])


def one_object(store, protocol, **settings):
    storage = store.storage(**settings)
    file = storage.info(store.write(f"{store.url(protocol)}/tokens.bin", CONTENT))
    store.proxy.reset()
    return storage, file


@pytest.mark.sweep(every=2)
@both
def test_paths_folders_and_globs_find_what_they_find_on_a_disk(store, protocol, tmp_path):
    for name in (
        "a.txt",
        "a[1].txt",
        "a1.txt",
        "é b+%20#.txt",
        "a",
        ".hidden",
        "sub/c.txt",
        "sub/deep/d.csv",
        "subway/e",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(name)
    url, storage = store.upload(tmp_path, protocol), store.storage()
    store.write(f"{url}/sub/", b"")  # a folder, as consoles make them
    patterns = ["", "/", "/a.txt", "/a[1].txt", "/a[0-9].txt", "/a?.txt", "/*.txt", "/sub", "/s*", "/*/*.txt", "/**"]
    for pattern in [*patterns, "/**/*.txt", "/sub/**/d.*", "/.*", "/absent", "/absent/*", "/a.txt/*"]:
        remote = [(file.path.removeprefix(url), file.size) for file in storage.find(url + pattern)]
        local = [(file.path.removeprefix(str(tmp_path)), file.size) for file in storage.find(f"{tmp_path}{pattern}")]
        assert remote == local, pattern
    assert [storage.exists(f"{url}/{name}") for name in ("a.txt", "sub", "absent")] == [True, False, False]
    assert [storage.info(file.path) for file in storage.find(url)] == storage.find(url)
    assert storage.fingerprint(storage.find(url)) == storage.fingerprint(storage.find(tmp_path))


def test_a_listing_of_more_than_a_thousand_objects_is_complete(store):
    url = store.url()
    names = [store.write(f"{url}/{number:04d}", b"x") for number in range(1010)]
    for protocol in ("s3", "msc"):
        found = store.storage().find(store.spell(url, protocol))
        assert [file.path for file in found] == [store.spell(name, protocol) for name in names]


@both
def test_only_the_wanted_ranges_are_fetched_and_neighbours_share_a_request(store, protocol):
    storage, file = one_object(store, protocol)
    spans = [(200_000, 201_000), (0, 1000), (1010, 2000), (500, 600), (7, 7), (299_999, 300_000), (0, 1000)]
    assert storage.read_ranges([(file, *span) for span in spans]) == [CONTENT[a:b] for a, b in spans]
    assert {get.range for get in store.proxy.gets(".bin")} == {
        "bytes=0-1999",
        "bytes=200000-200999",
        "bytes=299999-299999",
    }
    assert len(store.proxy.requests) == {"s3": 3, "msc": 4}[protocol]


@both
def test_requests_are_under_way_together(store, protocol):
    storage, file = one_object(store, protocol, retries=0)
    together = threading.Barrier(24, timeout=20)
    store.proxy.on_request = lambda method, path: method == "GET" and together.wait()
    starts = range(0, 240_000, 10_000)
    assert storage.read_ranges([(file, start, start + 9) for start in starts]) == [CONTENT[s : s + 9] for s in starts]


@both
def test_opening_and_seeking_does_not_download_the_object(store, protocol):
    storage, file = one_object(store, protocol)
    with storage.open(file) as stream:
        stream.seek(100_000)
        assert stream.read(10) == CONTENT[100_000:100_010]
    assert [get.size for get in store.proxy.gets(".bin")] == [1 << 16]


@both
def test_a_whole_object_named_by_its_url_takes_one_request(store, protocol):
    storage, file = one_object(store, protocol)
    assert storage.read_bytes(file.path) == CONTENT
    assert len(store.proxy.requests) == 1
    assert storage.read_bytes(storage.info(store.write(file.path + ".empty", b""))) == b""


@both
def test_download_mode_copies_an_object_once_however_many_ask(store, protocol, tmp_path, monkeypatch):
    monkeypatch.setattr(storage_ranges, "PART_BYTES", 70_000)
    storage, file = one_object(store, protocol, mode="download", cache_dir=tmp_path)
    with ThreadPoolExecutor(3) as pool:
        (path,) = set(pool.map(lambda _: pickle.loads(pickle.dumps(storage)).local_path(file), range(3)))
    assert Path(path).read_bytes() == CONTENT and Path(path).is_relative_to(tmp_path)
    assert storage.read_ranges([(file, 5, 9)]) == [CONTENT[5:9]] and not storage.is_ranged(file)
    assert sorted(get.size for get in store.proxy.gets(".bin")) == [20_000, *[70_000] * 4]
    store.write(file.path, b"a later version")
    assert storage.read_bytes(file) == CONTENT
    assert storage.read_bytes(file.path) == b"a later version"


def test_a_fingerprint_downloads_nothing_even_in_download_mode(store, tmp_path):
    storage, file = one_object(store, "s3", mode="download", cache_dir=tmp_path)
    storage.fingerprint([file])
    assert sum(get.size for get in store.proxy.gets(".bin")) == 4 * 4096


@both
def test_a_failed_download_leaves_no_copy(store, protocol, tmp_path):
    storage, file = one_object(store, protocol, cache_dir=tmp_path, retries=0)
    store.proxy.fail("cut")
    with pytest.raises(DataError):
        storage.local_path(file)
    assert not list(tmp_path.rglob("*.bin"))
    assert Path(storage.local_path(file)).read_bytes() == CONTENT


@both
def test_put_publishes_an_object_through_faults(store, protocol, tmp_path):
    (tmp_path / "file").write_bytes(CONTENT)
    storage, url = store.storage(), f"{store.url(protocol)}/new/file"
    store.proxy.fail("error", 2, "PUT")
    storage.put(tmp_path / "file", url)
    assert storage.read_bytes(url) == CONTENT
    store.proxy.fail("denied", 1, "PUT")
    with pytest.raises(DataError, match=f"denied to write {url}"):
        storage.put(tmp_path / "file", url)


@both
@pytest.mark.parametrize("fault", ["error", "gateway", "throttle", "too_many", "reset", "cut", "short"])
def test_a_passing_fault_is_retried_and_a_lasting_one_names_the_object(store, protocol, fault):
    storage, file = one_object(store, protocol, retries=1)
    store.proxy.fail(fault)
    assert storage.read_ranges([(file, 10, 5000)]) == [CONTENT[10:5000]]
    assert len(store.proxy.gets(".bin")) == 2
    store.proxy.fail(fault, 100)
    with pytest.raises(DataError, match=f"Cannot read {file.path} after 2 attempts"):
        storage.read_ranges([(file, 10, 5000)])


@both
def test_a_request_that_times_out_is_retried(store, protocol):
    storage, file = one_object(store, protocol)
    store.proxy.fail("stall")
    assert storage.read_ranges([(file, 0, 9)]) == [CONTENT[:9]]
    assert len(store.proxy.gets(".bin")) == 2


@both
def test_a_fault_in_a_listing_never_shortens_it(store, protocol):
    storage, file = one_object(store, protocol)
    for fault in ("error", "cut", "throttle"):
        store.proxy.fail(fault, containing="list-type")
    store.proxy.fail("error", method="HEAD")
    assert storage.find(file.path.rpartition("/")[0]) == [file]


def test_the_waits_between_attempts_double_up_to_a_limit(store, monkeypatch):
    storage, file = one_object(store, "s3", retries=4, backoff=8)
    waits = []
    monkeypatch.setattr("hyper_parallel.data.storage.client.sleep", waits.append)
    store.proxy.fail("error", 4)
    storage.read_ranges([(file, 0, 9)])
    assert all(most / 2 <= wait <= most for wait, most in zip(waits, [8, 16, 30, 30], strict=True))


@both
def test_the_clients_own_retries_come_first(store, protocol):
    url = store.write(f"{store.url(protocol)}/a", b"text").replace("msc://store", "msc://patient")
    store.proxy.fail("throttle")
    assert Storage({"endpoint_url": store.proxy.endpoint}, retries=0).read_bytes(url) == b"text"


@pytest.mark.parametrize("protocol", ["s3", "msc", "http"])
def test_a_missing_object_and_a_denied_one_fail_at_once_and_differently(store, protocol):
    storage, url = store.storage(), store.write(f"{store.url()}/a", b"text")
    url = store.spell(url, protocol)
    store.proxy.fail("denied")
    with pytest.raises(DataError, match=f"Access is denied to read {url}"):
        storage.read_bytes(url)
    assert len(store.proxy.requests) == 1
    store.proxy.fail("denied", 1, "HEAD")
    store.proxy.fail("denied", protocol == "http")
    with pytest.raises(DataError, match="Access is denied"):
        storage.find(url)
    if protocol != "http":  # moto denies an unsigned request for a missing object
        with pytest.raises(DataError, match=f"{url}bsent does not exist"):
            storage.info(url + "bsent")


def test_a_missing_bucket_profile_or_credential_is_named(store, monkeypatch):
    with pytest.raises(DataError, match="The bucket of s3://absent/a does not exist"):
        store.storage().read_bytes("s3://absent/a")
    endpoint = {"endpoint_url": store.proxy.endpoint}
    with pytest.raises(DataError, match=r"\(ProfileNotFound.*absent"):
        Storage(endpoint | {"profile": "absent"}).info(store.url())
    with pytest.raises(DataError, match=r"endpont.*storage\.options"):
        Storage(endpoint | {"endpont": "x"}).info(store.url())
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(DataError, match="No credentials were found"):
        Storage(endpoint | {"use_ssl": False}).info(store.url())


def test_a_missing_msc_profile_is_named(store):
    pytest.importorskip("multistorageclient")
    with pytest.raises(DataError, match=r"Cannot read msc://absent/a \(.*[Pp]rofile"):
        store.storage().info("msc://absent/a")


def test_a_profile_gives_the_credentials(store, monkeypatch, tmp_path):
    (tmp_path / "credentials").write_text(f"[team]\naws_access_key_id = TEAM\naws_secret_access_key = {SECRET}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    storage = Storage({"s3": {"endpoint_url": store.proxy.endpoint, "profile": "team"}})
    assert storage.read_bytes(store.write(f"{store.url()}/a", b"text")) == b"text"
    assert SECRET.encode() not in pickle.dumps(storage)


@pytest.mark.parametrize(("protocol", "package"), [("s3", "s3fs"), ("msc", "multistorageclient")])
def test_a_missing_extra_says_what_to_install(store, protocol, package, monkeypatch):
    monkeypatch.delitem(_registry, protocol, raising=False)
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ConfigError, match=rf"pip install 'hyper-parallel\[{protocol}\]'"):
        store.storage().find(store.url(protocol))


@pytest.mark.parametrize("protocol", ["s3", "msc", "s3 that ignores If-Match"])
@pytest.mark.parametrize("later", [CONTENT[::-1], CONTENT[:10], None], ids=["rewritten", "shrunk", "deleted"])
def test_an_object_that_changes_is_an_error_and_never_mixed_data(store, protocol, later, tmp_path):
    storage, file = one_object(store, protocol.split()[0], cache_dir=tmp_path)
    store.proxy.dropped_headers = ["if-match"] if "If-Match" in protocol else []
    store.delete(file.path) if later is None else store.write(file.path, later)
    for read in (lambda: storage.read_ranges([(file, 100, 200)]), lambda: storage.local_path(file)):
        with pytest.raises(DataError, match=f"{file.path} {'does not exist' if later is None else 'changed during'}"):
            read()


@both
def test_an_object_that_changes_half_way_through_a_download_is_not_kept(store, protocol, tmp_path, monkeypatch):
    monkeypatch.setattr(storage_ranges, "PART_BYTES", 200_000)
    storage, file = one_object(store, protocol, cache_dir=tmp_path, concurrency=1)
    store.proxy.on_request = lambda *_: store.proxy.gets(".bin") and store.write(file.path, CONTENT[::-1])
    with pytest.raises(DataError, match="changed during the run"):
        storage.local_path(file)
    assert not list(tmp_path.rglob("*.bin"))


def test_a_web_url_is_read_by_ranges_and_its_signature_reaches_no_message(store, caplog):
    storage = store.storage(retries=1)
    url = store.spell(store.write(f"{store.url()}/a.bin", CONTENT), "http")
    assert storage.read_ranges([(storage.find(url)[0], 5, 50)]) == [CONTENT[5:50]]
    store.proxy.fail("error", 2)
    with pytest.raises(DataError, match=r"a\.bin\?\*\*\* after 2 attempts") as caught:
        storage.read_bytes(f"{url}?sig={SECRET}")
    assert "Trying again" in caplog.text
    assert SECRET not in caplog.text + "".join(traceback.format_exception(caught.value))
    with pytest.raises(ConfigError, match="credential"):
        storage.find(f"{url}?sig={SECRET}")


@both
def test_a_forked_child_makes_its_own_client_and_the_parents_goes_on(store, protocol):
    storage, file = one_object(store, protocol)

    def check():
        assert storage.read_ranges([(file, 0, 9), (file, 9000, 9009)]) == [CONTENT[:9], CONTENT[9000:9009]]
        assert storage.find(file.path[:-3] + "*") == [file]

    check()
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    check()


def test_a_server_that_ignores_ranges_and_a_wildcard_bucket_are_refused_at_once(store):
    storage, file = one_object(store, "s3")
    store.proxy.dropped_headers = ["range"]
    with pytest.raises(DataError, match="ignores byte ranges"):
        storage.read_ranges([(file, 5, 9)])
    with pytest.raises(DataError, match="wildcard in its bucket"):
        storage.find("s3://corp*/a")
    assert len(store.proxy.requests) == 1


def test_keys_with_two_slashes_are_found_under_their_own_names(store):
    url, storage = store.url(), store.storage()
    contents = {f"{url}/{name}": name.encode() for name in ("/a.txt", "a.txt", "sub///b.txt")}
    for name, content in contents.items():
        store.write(name, content)
    assert {file.path: storage.read_bytes(file) for file in storage.find(url)} == contents
    assert [file.path for file in storage.find(f"{url}//*.txt")] == [f"{url}//a.txt"]
    assert [file.path for file in storage.find(f"{url}/s*/*.txt")] == [f"{url}/sub///b.txt"]


@both
def test_an_object_does_not_hide_the_folder_of_its_name(store, protocol):
    url, storage = store.url(protocol), store.storage()
    for name, content in {"empty": b"", "empty/a": b"1", "full": b"2", "full/b": b"3", "alone": b""}.items():
        store.write(f"{url}/{name}", content)

    def found(pattern):
        return [file.path.removeprefix(f"{url}/") for file in storage.find(f"{url}/{pattern}")]

    assert found("empty") == found("empty/") == found("empty/*") == ["empty/a"]
    assert found("full/") == found("full/*") == ["full/b"]
    assert found("full") == ["full", "full/b"]
    assert found("alone") == ["alone"]
    assert found("") == ["alone", "empty/a", "full", "full/b"]


@pytest.mark.parametrize("protocol", ["s3", "msc", "http"])
def test_a_store_that_asks_for_a_wait_gets_it_up_to_a_limit(store, protocol, monkeypatch):
    url, waits = store.spell(store.write(f"{store.url()}/a", b"text"), protocol), []
    monkeypatch.setattr("hyper_parallel.data.storage.client.sleep", waits.append)
    for asked in ("7", "86400", "Fri, 01 Jan 2100 00:00:00 GMT", "Sat, 01 Jan 2000 00:00:00 GMT", "soon"):
        store.proxy.fault_headers = {"Retry-After": asked}
        store.proxy.fail("too_many")
        assert store.storage().read_bytes(url) == b"text"
    assert waits == [7, 300, 300, 0, 0]


def test_a_stores_fault_ends_the_block_even_if_a_decoder_hid_it(store):
    storage, file = one_object(store, "s3", retries=0)
    store.proxy.fail("error")
    with pytest.raises(StoreError, match="HTTP 500"), storage.open(file) as stream, suppress(Exception):
        stream.read(10)
