import io
import json
import tarfile
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hyper_parallel as hp
from hyper_parallel.data.constants import ONLINE_SOURCE_PATH_KEY
from hyper_parallel.data.demo import demo_tokenizer
from hyper_parallel.data.errors import ConfigError, DataError, RecordError
from hyper_parallel.data.online.files import RecordFiles
from hyper_parallel.data.online.tar_reader import MEMBER_KEY
from tests.tasks.configs import compose


def write_shard(path, members, format=tarfile.PAX_FORMAT):
    """A member's content is bytes, text, or anything else as JSON; None makes a link."""
    with tarfile.open(path, "w", format=format) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            entry = tarfile.TarInfo(name)
            if content is None:
                entry.type, entry.linkname, content = tarfile.LNKTYPE, "other", b""
            elif not isinstance(content, bytes):
                content = (content if isinstance(content, str) else json.dumps(content)).encode()
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return str(path)


def records(path, offset=0, **options):
    """With each member's bytes in place of where they lie."""
    files, found = RecordFiles(path, **options), []
    for block in files.blocks:
        for record in files.parse_each(raw for raw, _ in files.read_block(block, offset)):
            if isinstance(record, dict):
                shard = record.pop(ONLINE_SOURCE_PATH_KEY)
                for column, value in record.items():
                    if isinstance(value, dict) and MEMBER_KEY in value:
                        start, size, *_ = value[MEMBER_KEY]
                        (record[column],) = files.storage.read_ranges([(shard, start, start + size)])
            found.append(record)
    return found


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_members_of_one_name_are_a_record_in_any_order_and_letter_case(tmp_path, format):
    long = "./" + "é" * 120
    members = [
        ("./a.JPG", b"A"),
        ("./._a.JPG", b"Finder's"),
        ("__MACOSX/a.txt", b"Finder's"),
        ("README.md", b"About"),
        (f"{long}.seg.png", b"B"),
        ("./a.TXT", b"\xef\xbb\xbfOne\r\ntwo\r\n"),
        (f"{long}.json", [{"role": "user"}]),
        ("./a.json", b'\xef\xbb\xbf{"width": 3}\r\n'),
        ("./a.JPG", b"C"),
        ("./a.question.txt", "Why?"),
        ("license.jpg", b"D"),
        ("license.txt", "A plate."),
    ]
    wanted = [
        {"jpg": b"A", "text": "One\ntwo", "width": 3},
        {"seg.png": b"B", "messages": [{"role": "user"}]},
        {"jpg": b"C", "question": "Why?"},
        {"jpg": b"D", "text": "A plate."},
    ]
    path = write_shard(tmp_path / "a.TAR", members, format)
    assert records(path) == wanted and records(path, offset=2) == wanted[2:]


def test_a_bad_member_spoils_its_own_record_only(tmp_path):
    members = {"a.txt": b"\xff", "b.json": "{", "c.jpg": None, "d.txt": "x" * 101, "e.txt": "Fine", "e.jpg": bytes(999)}
    *bad, good = records(write_shard(tmp_path / "a.tar", members), max_record_bytes=100)
    assert good == {"text": "Fine", "jpg": bytes(999)}
    causes = ("'a.txt', it is not UTF-8", "'b.json', it is not valid JSON", "'c.jpg', it is a link", "max_record_bytes")
    assert all(isinstance(error, RecordError) and cause in str(error) for error, cause in zip(bad, causes, strict=True))


def test_the_tables_that_describe_shards_are_passed_over_and_a_compressed_shard_is_refused(tmp_path, logged):
    write_shard(tmp_path / "00000.tar", {"a.txt": "One"})
    pq.write_table(pa.table({"caption": ["One"]}), tmp_path / "00000.parquet")
    (tmp_path / "00000_stats.json").write_text('{"count": 1}')
    assert records(tmp_path) == [{"text": "One"}] and "passed over 2 files" in logged[0]
    (tmp_path / "00001.tar.gz").write_bytes(b"")
    with pytest.raises(ConfigError, match=r"00001\.tar\.gz"):
        records(tmp_path)


@pytest.mark.parametrize("route", [["data=text"], ["data=text", "data.cache=false"], ["data=stream"]])
def test_shards_of_text_give_the_batches_of_the_same_json_lines(tmp_path, cache_dir, route):
    texts = [f"Text number {number}." for number in range(9)]
    write_shard(tmp_path / "a.tar", {f"{number}.txt": text for number, text in enumerate(texts)})
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    common = [*route, "sampler=single", f"cache_dir={cache_dir}", f"tokenizer.name={demo_tokenizer(cache_dir)}"]
    found = []
    for name in ("a.tar", "a.jsonl"):
        with hp.build_dataloader(compose([*common, f"data.path={tmp_path / name}"])) as loader:
            found.append([batch["input_ids"].tolist() for batch in loader])
    assert found[0] == found[1] != []


MEMBERS = {f"{'long' * 30 * (number == 1)}{number}.{end}": b"x" * 512 for number in range(3) for end in ("jpg", "txt")}


@settings(max_examples=150)
@given(data=st.data())
def test_a_cut_or_damaged_shard_is_named_and_never_read_in_part(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("shard") / "a.tar"
    wanted, content = records(write_shard(path, MEMBERS, tarfile.GNU_FORMAT)), bytearray(path.read_bytes())
    with tarfile.open(path) as archive:
        headers = [start for member in archive for start in {member.offset, member.offset_data - 512}]
    at = data.draw(st.sampled_from(sorted(headers))) + data.draw(st.just(0) | st.integers(0, 511))
    if data.draw(st.booleans()):
        del content[at + data.draw(st.sampled_from([0, 512])) :]
    else:
        damage = data.draw(st.binary(min_size=1, max_size=12) | st.just(bytes(512)))[: 512 - at % 512]
        content[at : at + len(damage)] = damage
    path.write_bytes(content)
    try:
        assert records(path) == wanted
    except DataError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize(("kind", "size"), [(tarfile.XHDTYPE, 1 << 33), (tarfile.REGTYPE, 1 << 40), (b"0", -512)])
def test_a_header_that_claims_an_absurd_size_is_refused_in_bounded_memory(tmp_path, kind, size):
    entry = tarfile.TarInfo("a.txt")
    entry.type, entry.size = kind, size
    (tmp_path / "a.tar").write_bytes(entry.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
    tracemalloc.start()
    with pytest.raises(DataError, match=r"a\.tar is not a whole"):
        records(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
