"""The loader's state in another trainer's checkpoint. Reading it imports and calls nothing that is named there."""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hyper_parallel.data.errors import StateError
from hyper_parallel.distributed_data.state import STATE_FORMAT
from hyper_parallel.trainer.feed import STATE_KEY

MAX_STATE_BYTES = 64 << 20
# `.metadata` lists every rank's part of every tensor, and `trainer_state.json` holds the whole log.
MAX_INDEX_BYTES = 2 << 30
_DCP_INDEX, _TRAINER_STATE = ".metadata", "trainer_state.json"
_NUMBERED = re.compile(r"(?:step|checkpoint)[-_](\d+)")


def read_trainer_checkpoint(path: Path, option: str) -> Any:
    """The state in a folder of torch.distributed.checkpoint or of transformers, or None if the folder is neither.

    Of a folder of numbered checkpoints, the latest that holds a state is read: torchtitan's last has only the model.
    """
    below = [*path.glob("*"), *path.glob("checkpoint/*"), *path.glob("checkpoints/*")]
    numbered = sorted((int(name[1]), each) for each in below if (name := _NUMBERED.fullmatch(each.name)))
    readers: dict[str, Callable[[Path], Any]] = {_TRAINER_STATE: _read_transformers, _DCP_INDEX: _read_dcp}
    folders = [*(each for _, each in reversed(numbered)), path]
    found = [(folder / name, read) for folder in folders for name, read in readers.items() if (folder / name).is_file()]
    for index, read in found:
        try:
            if index.stat().st_size > MAX_INDEX_BYTES:
                raise ValueError(f"it has over {MAX_INDEX_BYTES >> 30} GiB")
            state = read(index)
        except Exception as error:  # unpickling damaged bytes may raise anything
            raise StateError(f"{option}: cannot read the loader's state by {index}: {error}") from error
        if state is not None:
            return state
    if found:
        raise StateError(
            f"{option}={path} holds no state of this package's loader. Give a checkpoint that was saved with the "
            "loader, and not with the model alone."
        )
    return None


def _read_transformers(index: Path) -> Any:
    return (json.loads(index.read_bytes()).get("stateful_callbacks") or {}).get(STATE_KEY)


def _read_dcp(index: Path) -> dict[str, Any] | None:
    """A state is flat, so each of its values is one item, named PREFIX.KEY under whatever key the trainer chose."""
    with index.open("rb") as file:
        metadata = _InertUnpickler(file).load().fields
    values = {name for name, kind in metadata["state_dict_metadata"].items() if not kind.fields}  # all but tensors
    places = {name: at.fields for key, at in metadata["storage_data"].items() if (name := key.fields["fqn"]) in values}
    prefixes = [
        name.removesuffix("format")
        for name in sorted(places)
        if name.rpartition(".")[2] == "format" and _read_item(index.parent, places[name]) == STATE_FORMAT
    ]
    states = [
        {
            key: _read_item(index.parent, place)
            for name, place in places.items()
            if name.startswith(prefix) and "." not in (key := name.removeprefix(prefix))
        }
        for prefix in prefixes
    ]
    if any(state != states[0] for state in states):
        raise ValueError(
            f"it holds the states of several loaders ({', '.join(prefix.rstrip('.') for prefix in prefixes)}). "
            "Give the one that you mean as a JSON file."
        )
    return states[0] if states else None


def _read_item(folder: Path, place: dict[str, Any]) -> Any:
    """An item that is no tensor. `torch.save` wrote it, as a zip file around a pickle."""
    name, length = place["relative_path"], place["length"]
    if Path(name).name != name:
        raise ValueError(f"it names {name!r}, which is outside its folder")
    if transforms := place.get("transform_descriptors"):
        raise ValueError(f"its items were written through {transforms}. Save it without that extension.")
    if not 0 <= length <= MAX_STATE_BYTES:
        raise ValueError(f"a value has over {MAX_STATE_BYTES >> 20} MiB")
    with (folder / name).open("rb") as file:
        file.seek(place["offset"])
        archive = zipfile.ZipFile(io.BytesIO(file.read(length)))
    (member,) = (each for each in archive.namelist() if each.endswith("/data.pkl"))
    with archive.open(member) as pickled:
        return _InertUnpickler(io.BytesIO(pickled.read(MAX_STATE_BYTES))).load()


class _StandIn:
    """Takes the place of every class and function that a pickle names. It keeps the `fields` that it is given."""

    __slots__ = ("fields",)

    def __new__(cls, *arguments: Any, **options: Any) -> "_StandIn":
        self = super().__new__(cls)
        self.fields = None
        return self

    def __setstate__(self, fields: Any) -> None:
        self.fields: Any = fields

    def __setitem__(self, key: Any, value: Any) -> None:
        """For a subclass of dict, such as OrderedDict."""


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _StandIn

    def persistent_load(self, identifier: Any) -> Any:
        return _StandIn()
