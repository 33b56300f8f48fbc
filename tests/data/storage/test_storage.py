import io
import os
import pickle
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.storage import Storage, default_cache_dir
from hyper_parallel.data.storage.paths import check_no_credentials, is_remote, redact
from hyper_parallel.data.storage.remote import PART_BYTES, RangedFile, merge_ranges


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def found(folder, path):
    return [os.path.relpath(file.path, folder) for file in Storage().find(path)]


def test_a_folder_gives_every_visible_file_below_it_sorted(tmp_path):
    make(tmp_path, "b", "a/2", "a/1", ".hidden", ".git/x")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert found(tmp_path, tmp_path) == ["a/1", "a/2", "b"]
    assert found(tmp_path, tmp_path / "absent") == []


def test_a_path_that_exists_wins_over_its_reading_as_a_glob(tmp_path):
    make(tmp_path, "a[1].txt", "a1.txt", "b1.txt")
    assert found(tmp_path, tmp_path / "a[1].txt") == ["a[1].txt"]
    assert found(tmp_path, tmp_path / "b[1].txt") == ["b1.txt"]


def test_home_file_urls_and_relative_globs_are_local_paths(tmp_path, monkeypatch):
    make(tmp_path, "run[1]/a.txt")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("HYPER_PARALLEL_CACHE", raising=False)
    monkeypatch.chdir(tmp_path / "run[1]")
    for path in ("~/run[1]/a.txt", "~/*/a.txt", f"file://{tmp_path}/run[1]", "*.txt"):
        assert not is_remote(path)
        assert found(tmp_path, path) == ["run[1]/a.txt"]
    assert default_cache_dir() == f"{tmp_path}/.cache/hyper_parallel"


def test_a_broken_link_in_a_folder_is_an_error_and_not_a_smaller_corpus(tmp_path):
    (tmp_path / "gone.jsonl").symlink_to(tmp_path / "nowhere")
    with pytest.raises(DataError, match=r"gone\.jsonl does not exist"):
        Storage().find(tmp_path)


def test_ranges_are_exact_or_an_error(tmp_path):
    make(tmp_path, "abcdef", "xyz")
    one, other = tmp_path / "abcdef", Storage().info(tmp_path / "xyz")
    assert Storage().read_ranges([(one, 4, 6), (other, 0, 1), (one, 1, 1), (one, 0, 2)]) == [b"ef", b"x", b"", b"ab"]
    with pytest.raises(DataError, match="has 3 bytes"):
        Storage().read_ranges([(other, 2, 4)])


def test_a_local_file_that_changed_since_it_was_found_is_an_error(tmp_path):
    make(tmp_path, "a")
    file = Storage().info(tmp_path / "a")
    (tmp_path / "a").write_text("longer")
    with pytest.raises(DataError, match="changed during the run"):
        Storage().read_bytes(file)


def test_put_replaces_a_file_and_leaves_nothing_else(tmp_path):
    make(tmp_path, "new", "out/old")
    Storage().put(tmp_path / "new", tmp_path / "out" / "old")
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == {"old": "new"}
    with pytest.raises(DataError, match="Cannot write"):
        Storage().put(tmp_path / "new", tmp_path / "new" / "below")


def test_the_fingerprint_is_pinned_and_follows_content_but_not_place(tmp_path):
    content = bytes(range(256)) * 400
    for name, data in {"a": content, "b": content, "c": content[:-1] + b"!"}.items():
        (tmp_path / name).write_bytes(data)
    a, b, c = (Storage().fingerprint([file]) for file in Storage().find(tmp_path))
    assert a == b == "e303c10a01e0d754a3b9b957"
    assert c != a


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "ranges"},
        {"concurrency": 0},
        {"retries": -1},
        {"backoff": "1"},
        {"options": "x"},
        {"cache_dir": "s3://b"},
    ],
)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        Storage(**settings)


@pytest.mark.slow
def test_local_reads_import_no_client():
    code = "import sys; from hyper_parallel.data.storage import Storage; Storage().find(sys.executable); "
    code += "Storage().open(sys.executable).close(); import hyper_parallel.data.online.files; "
    subprocess.run([sys.executable, "-c", code + "assert 'fsspec' not in sys.modules"], check=True)


def test_any_fsspec_file_system_works_and_the_storage_still_pickles(tmp_path):
    make(tmp_path, "abcdef")
    storage, url = Storage(cache_dir=tmp_path / "cache"), f"memory://{tmp_path.name}"
    storage.put(tmp_path / "abcdef", f"{url}/sub/file.txt")
    storage = pickle.loads(pickle.dumps(storage))
    (file,) = storage.find(url)
    assert file == storage.info(f"{url}/sub/file.txt")
    assert storage.read_ranges([(file, 1, 3)]) == [b"bc"]
    assert storage.local_path(file).endswith("file.txt")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("memroy://a", "Did you mean memory"),
        ("zip://a::memory://b.zip", "chains"),
        ("simplecache::memory://b", "chains"),
    ],
)
def test_a_url_that_cannot_be_served_says_why(url, message):
    with pytest.raises(ConfigError, match=message):
        Storage().find(url)


spans = st.tuples(st.sampled_from("ab"), st.integers(0, 2000), st.integers(0, 200))


@given(st.lists(spans.map(lambda span: (span[0], span[1], span[1] + span[2])), max_size=30))
def test_merged_ranges_cover_what_is_wanted_and_little_more(ranges):
    merged = merge_ranges(ranges)
    wanted = {(file, byte) for file, start, stop in ranges for byte in range(start, stop)}
    fetched = [(file, byte) for file, start, stop in merged for byte in range(start, stop)]
    assert fetched == sorted(set(fetched))
    assert len(fetched) <= 1.25 * len(wanted)
    for file, start, stop in ranges:
        assert start == stop or any(file == name and low <= start and stop <= high for name, low, high in merged)


def test_near_ranges_become_one_and_far_ones_stay_apart():
    assert merge_ranges([("a", 110, 200), ("a", 0, 100), ("a", 900, 950)]) == [("a", 0, 200), ("a", 900, 950)]


@given(st.lists(st.tuples(st.integers(0, 300_000), st.integers(-1, 100_000)), max_size=10))
def test_a_ranged_file_reads_as_a_plain_one(moves):
    content = bytes(range(251)) * 1000
    ours, plain = io.BufferedReader(RangedFile(lambda a, b: content[a:b], len(content))), io.BytesIO(content)
    assert ours.seek(-5, io.SEEK_END) == len(content) - 5
    for position, count in moves:
        assert ours.seek(position) == plain.seek(position)
        assert (ours.read(count), ours.read(9), ours.tell()) == (plain.read(count), plain.read(9), plain.tell())


def test_a_ranged_file_reads_far_ahead_only_while_it_is_read_straight_on():
    sizes = []
    file = RangedFile(lambda start, stop: sizes.append(stop - start) or bytes(stop - start), 1 << 30)
    for _ in range(400):
        file.read(1 << 16)
    assert len(sizes) == 10 and max(sizes) == PART_BYTES
    file.seek(1 << 29)
    file.read(10)
    assert sizes[-1] == 1 << 16


@pytest.mark.parametrize(
    "config",
    [
        {"storage": {"options": {"key": "hunter2"}}},
        {"storage": {"options": {"s3": {"client_kwargs": {"aws_secret_access_key": "hunter2"}}}}},
        {"storage": {"options": {"https": {"headers": {"Authorization": "Bearer hunter2"}}}}},
        {"storage": {"options": {"token": {"private": "hunter2"}}}},
        {"storage": {"options": {"endpoint_url": "http://me:hunter2@127.0.0.1"}}},
        {"data": {"path": [0.5, "s3://id:hunter2@bucket/a"]}},
        {"data": {"path": "s3://id:wJal/hunter2+K7@bucket/a"}},
        {"data": {"path": "https://hunter2@127.0.0.1/a"}},
        {"data": {"sources": {"a": {"path": "https://127.0.0.1/a?X-Amz-Date=1&X-Amz-Signature=hunter2"}}}},
    ],
)
def test_a_credential_in_the_config_is_refused_without_being_shown(config):
    with pytest.raises(ConfigError, match="AWS_SECRET_ACCESS_KEY") as caught:
        check_no_credentials(config)
    assert "hunter2" not in str(caught.value)


def test_harmless_options_and_urls_pass():
    options = {"profile": "team", "anon": True, "key": None, "gcs": {"token": "google_default"}}
    paths = ["abfs://container@account/a", "s3://bucket/part-?.jsonl", "https://127.0.0.1:80/a@2x?download=true"]
    check_no_credentials({"storage": {"options": options}, "data": {"path": paths, "text_key": "text"}})
    assert [redact(path) for path in paths[:2]] == paths[:2]
