from hyper_parallel.data.constants import ONLINE_SOURCE_PATH_KEY
from hyper_parallel.data.errors import RecordError
from hyper_parallel.data.online.files import RecordFiles


def save(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def raw_records(files):
    return [raw for block in files.blocks for raw, _ in files.read_block(block)]


def read(path, **options):
    """Each record without its source path, or for a bad one its message with the file's bare name."""
    files, records = RecordFiles(path, **options), []
    for raw in raw_records(files):
        try:
            record = files.parse(list(raw))
            assert record.pop(ONLINE_SOURCE_PATH_KEY) == files.files[raw.file].path
            records.append(record)
        except RecordError as error:
            records.append(f"{files.where(raw).partition(' of ')[0]}: {error}")
    return records


def texts(path, **options):
    return [x if isinstance(x, str) else x["text"] for x in read(path, **{"columns": ["text"]} | options)]


def check_resumes(files):
    """Every offset gives exactly the rest of its block."""
    for block in files.blocks:
        whole = list(files.read_block(block))
        for done, (_, offset) in enumerate(whole, 1):
            assert offset > 0
            assert list(files.read_block(block, offset)) == whole[done:]
