"""The order of a dataset's records: (epoch, position) to index."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hyper_parallel.data.errors import ConfigError, DataError, check_bool, check_choice, check_integer
from hyper_parallel.data.hashing import derive_seed, fingerprint
from hyper_parallel.data.logger import logger
from hyper_parallel.data.permutation import permute

SAMPLER_TYPES = ("single", "cyclic")
SHUFFLE_VERSION = 1
STRATA = 1 << 14


class Sampler:
    """`single` keeps dataset order, or a given one; `cyclic` shuffles anew in each epoch.

    A subclass may override `indices`; whatever else decides its order belongs in `settings`.
    `strata` is the number of parts that a source of over 1,024 times as many records is cut into, so that
    few pages of its index are in use at once. None shuffles it like any other.
    """

    strata: int | None = STRATA

    def __init__(
        self,
        sampler_type: str = "single",
        seed: int = 1234,
        data_rearrange_map: Any = None,
        data_sharding: bool = False,
        storage: Any = None,
        strata: int | None = STRATA,
    ) -> None:
        if strata is not None:
            check_integer("dataloader.sampler.strata", strata, most=1 << 20)
        self.strata = strata and int(strata)
        check_choice("dataloader.sampler_type", sampler_type, SAMPLER_TYPES)
        check_integer("seed", seed, least=0)
        check_bool("dataloader.data_sharding", data_sharding)
        self.sampler_type, self.seed, self.data_sharding = sampler_type, int(seed), data_sharding
        self.shuffles = sampler_type == "cyclic"
        if data_sharding and not self.shuffles:
            raise ConfigError("dataloader.data_sharding=true needs sampler=cyclic.")
        if data_rearrange_map is not None and self.shuffles:
            raise ConfigError("dataloader.data_rearrange_map fixes the order, so it needs sampler=single.")
        self.rearranged = None if data_rearrange_map is None else _read_map(data_rearrange_map, storage)

    def indices(self, positions: np.ndarray, size: int, epoch: int, source: str = "") -> np.ndarray:
        """The index at each position, among `size` records. `source` names a shuffle of its own."""
        if self.shuffles:
            return permute(positions, size, derive_seed(self.seed, source, epoch))
        return positions if self.rearranged is None else self.rearranged[positions]

    def check_size(self, size: int | None) -> None:
        """Refuse a map that does not fit the dataset. None stands for a stream or a blend."""
        if self.rearranged is None:
            return
        if size is None:
            raise ConfigError("dataloader.data_rearrange_map cannot order a stream or a blend. Unset it.")
        if len(self.rearranged) != size or self.rearranged.max() >= size:
            raise ConfigError(
                f"dataloader.data_rearrange_map has {len(self.rearranged)} positions and indices up to "
                f"{self.rearranged.max()}, but the dataset has {size} samples. Give one index below {size} for each."
            )
        if missing := size - len(np.unique(self.rearranged)):
            logger.warning("dataloader.data_rearrange_map repeats some samples and leaves out %d.", missing)

    def settings(self) -> dict[str, Any]:
        """What must be the same for a state to resume."""
        return {
            "seed": self.seed,
            "dataloader.sampler": "built-in" if type(self) is Sampler else type(self).__qualname__,
            "dataloader.sampler_type": self.sampler_type,
            "dataloader.data_rearrange_map": None if self.rearranged is None else fingerprint(self.rearranged),
            "dataloader.data_sharding": self.data_sharding,
            "shuffle version": SHUFFLE_VERSION,
            **({} if self.strata == STRATA else {"dataloader.sampler.strata": self.strata or "null"}),
        }


def _read_map(given: Any, storage: Any) -> np.ndarray:
    option = "dataloader.data_rearrange_map"
    if isinstance(given, str | Path):
        option = f"{option}={given}"
        given = _load_map(option, str(given), storage)
    if isinstance(given, Mapping):
        by_position = {str(position): index for position, index in given.items()}
        try:
            given = [by_position[str(position)] for position in range(len(given))]
        except KeyError as missing:
            raise ConfigError(f"{option} has no index for position {missing.args[0]}. Give one for each.") from None
    try:
        indices = np.asarray(given)
    except ValueError:
        indices = np.empty(0)
    if indices.ndim != 1 or indices.dtype.kind not in "iu" or not len(indices) or indices.astype(np.int64).min() < 0:
        raise ConfigError(f"{option} must hold one non-negative integer index for each position.")
    return indices.astype(np.int64)


def _load_map(option: str, path: str, storage: Any) -> Any:
    suffix = Path(path).suffix.lower()
    if suffix not in (".npy", ".json", ".pt"):
        raise ConfigError(f"{option} must be a list, a dict, or a .npy, .json or .pt file.")
    content = io.BytesIO(_read_file(option, path, storage))
    try:
        if suffix == ".npy":
            return np.load(content, allow_pickle=False)
        if suffix == ".json":
            return json.load(content)
        import torch

        return torch.load(content, map_location="cpu", weights_only=True)
    except Exception as error:  # each library has many ways to refuse a damaged file, or one that holds code
        raise ConfigError(f"{option} is damaged or holds more than plain numbers ({type(error).__name__}).") from error


def _read_file(option: str, path: str, storage: Any) -> bytes:
    """Read through the run's `Storage`, which keeps one copy of a remote file per node, or else through fsspec."""
    if storage is not None:
        return Path(storage.local_path(storage.info(path))).read_bytes()
    import fsspec

    try:
        with fsspec.open(path) as file:
            return file.read()
    except OSError as error:
        raise DataError(f"Cannot read {option}: {error.strerror or type(error).__name__}. Check the path.") from None
