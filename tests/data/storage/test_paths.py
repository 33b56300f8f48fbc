import pytest

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.data.indexed import IndexedWriter
from hyper_parallel.data.indexed.pairs import find_pairs
from hyper_parallel.data.online.listing import find_files
from hyper_parallel.data.storage import Storage


def write(folder, *stems):
    """A raw file and a pair for each."""
    for stem in stems:
        with IndexedWriter(folder / stem, "uint8") as writer:
            writer.add_document([1, 2])
        (folder / f"{stem}.txt").write_text("a")


@pytest.fixture(params=["raw", "indexed"])
def stems(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def stems(path, **options):
        if request.param == "raw":
            files = find_files(path, Storage(), **options)
        else:
            files = [pair.bin for pair in find_pairs(path, Storage(), **options)]
        return [file.path.removeprefix(f"{tmp_path}/")[:-4] for file in files]

    return stems


@pytest.mark.parametrize("path", ["data", "data/*", "data/*/*", "data/**", "data/**/*.*", ["data"]])
def test_a_link_to_a_folder_gives_each_file_once_and_changes_no_order(tmp_path, stems, path, caplog):
    write(tmp_path / "data", "old/c", "v3/a", "v3/b")
    (tmp_path / "data/latest").symlink_to("v3")
    assert stems(path) == ["data/old/c", "data/v3/a", "data/v3/b"]
    stems(tmp_path / "data")
    assert "passed over 2 links" in caplog.text


def test_a_link_to_a_file_beside_it_is_read_once(tmp_path, stems):
    write(tmp_path, "data/v3")
    for ending in ("txt", "bin", "idx"):
        (tmp_path / f"data/latest.{ending}").symlink_to(f"v3.{ending}")
    assert stems("data") == ["data/v3"]


def test_a_link_that_is_the_only_way_to_its_data_is_followed(tmp_path, stems, caplog):
    write(tmp_path, "data/a", "elsewhere/b")
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    assert stems("data") == ["data/a", "data/more/b"]
    assert stems("data/more") == ["data/more/b"]
    assert "links" not in caplog.text


def test_a_list_that_names_a_folder_and_its_link_is_refused(tmp_path, stems):
    write(tmp_path, "v3/a")
    (tmp_path / "latest").symlink_to("v3")
    with pytest.raises(ConfigError, match=r"latest/a\S* twice.*the same as .*v3/a"):
        stems(["v3", "latest"])


def test_pairs_that_share_only_their_index_are_both_read(tmp_path):
    write(tmp_path, "a", "b")
    (tmp_path / "b.idx").unlink()
    (tmp_path / "b.idx").symlink_to("a.idx")
    assert [pair.prefix[-1] for pair in find_pairs(tmp_path, Storage())] == ["a", "b"]


def test_a_listing_that_is_told_of_faults_goes_on(tmp_path, stems):
    write(tmp_path, "data/a")
    faults = []
    assert stems(["gone", "data"], on_fault=faults.append) == ["data/a"]
    assert len(faults) == 1 and "gone matches" in str(faults[0])
