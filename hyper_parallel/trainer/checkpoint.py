"""Saves and loads checkpoints. Each is a folder of a JSON manifest and safetensors files, written atomically."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_model, save_file, save_model
from torch.distributed.tensor import DTensor

from hyper_parallel.data.disk import publish, sync
from hyper_parallel.data.errors import NewerFormatError, StateError, refuse_unknown_keys
from hyper_parallel.data.logger import global_rank
from hyper_parallel.modeling.lora import has_adapter
from hyper_parallel.trainer.launch.ranks import add_up, world_size
from hyper_parallel.trainer.sharding import is_sharded, saved_weights

CHECKPOINT_VERSION = 1
FOLDER = "checkpoints"
MANIFEST, MODEL, OPTIMIZER = "manifest.json", "model.safetensors", "optimizer.safetensors"

_KEYS = ("step", "loader", "files", "resumed_from")
_NAME = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose manifest has been checked. `resumed_from` is the `train.resume` of the run that wrote it."""

    path: Path
    step: int
    loader: dict[str, Any]
    files: dict[str, int]
    resumed_from: str | None

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            if manifest["version"] > CHECKPOINT_VERSION:
                raise StateError(
                    f"{path} has checkpoint version {manifest['version']}, and this release reads up to "
                    f"{CHECKPOINT_VERSION}. Upgrade hyper-parallel."
                )
            checkpoint = cls(path, *(manifest[key] for key in _KEYS))
            refuse_unknown_keys(path / MANIFEST, manifest, ("version", *_KEYS))
            for name, size in checkpoint.files.items():
                if (found := (path / name).stat().st_size) != size:
                    raise ValueError(f"{name} has {found:,} bytes instead of {size:,}")
        except StateError:
            raise
        except NewerFormatError as error:
            raise StateError(str(error)) from None
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise _damaged(path, error) from error
        return checkpoint

    def load_weights(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        if not self._paths("model"):
            raise StateError(f"{self.path} was saved with model=none and holds no weights. Resume with model=none.")
        try:
            if MODEL in self.files and not (is_sharded(model) or has_adapter(model)):
                load_model(model, self.path / MODEL)
            else:
                load_shards(model, self._paths("model"))
            moments = read_moments(model, self._paths("optimizer"))
        except SafetensorError as error:
            raise _damaged(self.path, error) from error
        except RuntimeError as error:
            first = [line.strip() for line in str(error).splitlines()][:2][-1]
            raise StateError(
                f"The weights in {self.path} are another model's: {first[:300]} "
                "Give the model.* settings of the run that saved them."
            ) from error
        places = {name: place for place, name in enumerate(_parameter_names(model, optimizer))}
        state = optimizer.state_dict()
        for key, tensor in moments.items():
            name, _, part = key.rpartition("/")
            if name in places:
                state["state"].setdefault(places[name], {})[part] = tensor
        optimizer.load_state_dict(state)

    def _paths(self, kind: str) -> list[Path]:
        """The model's or the optimizer's files: one, or under `train.fsdp` one for each rank."""
        return [self.path / name for name in sorted(self.files) if name.startswith(kind)]


def list_checkpoints(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    found = [(int(name[1]), path) for path in (run / FOLDER).glob("step-*") if (name := _NAME.fullmatch(path.name))]
    return [path for _, path in sorted(found)]


def named_checkpoints(path: Path) -> list[Path]:
    """The checkpoints at a path, which may be a checkpoint, a run's folder or its folder of checkpoints."""
    return [path] if (path / MANIFEST).exists() else list_checkpoints(path.parent if path.name == FOLDER else path)


def choose_checkpoint(run: Path, resume: str | None) -> Checkpoint | None:
    """The checkpoint that a run starts from, or None. The same command in the same folder continues its own work."""
    own = list_checkpoints(run)
    if resume is None:
        return Checkpoint.read(own[-1]) if own else None
    path = Path(resume)
    if own and (latest := Checkpoint.read(own[-1])).resumed_from == resume:
        return latest
    found = named_checkpoints(path)
    if not found:
        problem = "holds no checkpoint" if path.exists() else "does not exist"
        # The default folders are outputs/DATE/TIME, so the last by name is the latest.
        below = [each.parent for depth in ("*", "*/*") for each in sorted(path.glob(f"{depth}/{FOLDER}"))]
        hint = f" Did you mean {below[-1]}?" if below else ""
        raise StateError(f"train.resume={resume} {problem}. Give a run's folder, or one of its {FOLDER}/step-N.{hint}")
    if own and not own[-1].samefile(found[-1]):
        raise StateError(
            f"The run folder already holds {own[-1]}, and train.resume={resume} would mix another history into it. "
            "Choose a new hydra.run.dir, or leave train.resume out to continue from that checkpoint."
        )
    return Checkpoint.read(found[-1])


def save_checkpoint(
    run: Path,
    step: int,
    loader_state: dict[str, Any],
    model: torch.nn.Module | None,
    optimizer: torch.optim.Optimizer | None,
    *,
    resumed_from: str | None = None,
    keep: int | None = None,
) -> Path:
    """Write a checkpoint, then remove all but the last `keep`. Only one process may call it for a run.

    For a sharded model, every rank calls `save_shards` first.
    """
    path, scratch = run / FOLDER / f"step-{step:08d}", run / FOLDER / ".partial"
    try:
        if not is_sharded(model):
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(parents=True)
            if model is not None and optimizer is not None:
                if has_adapter(model):
                    save_shard(saved_weights(model), scratch / MODEL, rank=0)
                else:
                    save_model(model, str(scratch / MODEL))
                save_file(_moments(model, optimizer), scratch / OPTIMIZER)
        manifest = {
            "version": CHECKPOINT_VERSION,
            "step": step,
            "resumed_from": resumed_from,
            "files": {file.name: file.stat().st_size for file in sorted(scratch.iterdir())},
            "loader": loader_state,
        }
        (scratch / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        sync(scratch)
        publish({scratch: path})
        sync(path.parent)
        for old in list_checkpoints(run)[:-keep] if keep else ():
            if _holds_only_a_checkpoint(old):
                # Renamed first, so that a kill leaves no half of a checkpoint under a checkpoint's name.
                shutil.rmtree(old.rename(scratch))
    except (OSError, SafetensorError) as error:
        raise _unwritable(path, error) from error
    return path


def _holds_only_a_checkpoint(path: Path) -> bool:
    try:
        return not path.is_symlink() and {each.name for each in path.iterdir()} <= {
            MANIFEST,
            *Checkpoint.read(path).files,
        }
    except StateError:
        return False


def save_shards(run: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Write this rank's part of the next checkpoint. Collective."""
    scratch, rank, ranks = run / FOLDER / ".partial", global_rank(), world_size()
    try:
        if rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
        add_up()
        scratch.mkdir(parents=True, exist_ok=True)
        for kind, tensors in (("model", saved_weights(model)), ("optimizer", _moments(model, optimizer))):
            save_shard(tensors, scratch / f"{kind}-{rank:05d}-of-{ranks:05d}.safetensors", rank)
        add_up()
    except (OSError, SafetensorError) as error:
        raise _unwritable(scratch, error) from error
    if rank == 0 and len(list(scratch.glob("*.safetensors"))) != 2 * ranks:
        raise StateError(
            f"Some ranks' files are not in {scratch}. Under train.fsdp, all nodes must share hydra.run.dir."
        )


def _moments(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    names, state = _parameter_names(model, optimizer), optimizer.state_dict()["state"]
    return {f"{names[at]}/{part}": value.contiguous() for at in state for part, value in state[at].items()}


def _unwritable(path: Path, error: Exception) -> StateError:
    return StateError(f"Cannot write {path}: {error}. Free some space, or choose another hydra.run.dir.")


def _parameter_names(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> list[str]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]


def _damaged(path: Path, error: Exception) -> StateError:
    cause = f"its manifest lacks {error}" if isinstance(error, KeyError) else error
    return StateError(f"The checkpoint {path} is damaged: {cause}. Remove it, and resume from an earlier one.")


def save_shard(tensors: Mapping[str, torch.Tensor], path: Path, rank: int) -> None:
    own = {
        names[0]: (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().contiguous()
        for tensor, names in _names_of(tensors).items()
        if isinstance(tensor, DTensor) or rank == 0
    }
    save_file(own, path)
    sync(path)


@torch.no_grad()
def load_shards(model: torch.nn.Module, paths: Sequence[Path]) -> None:
    """Load weights from `paths`, which are in rank order. Raises RuntimeError if they belong to another model."""
    wanted = saved_weights(model)
    with _open(paths) as stored:
        if unexpected := stored.keys() - wanted.keys():
            raise RuntimeError(f"this one has no {min(unexpected)}.")
        for tensor, names in _names_of(wanted).items():
            parts = next((stored[name] for name in names if name in stored), None)
            if parts is None or _shape(parts) != tensor.shape:
                raise RuntimeError(f"they have no {names[0]} of shape {tuple(tensor.shape)}.")
            tensor.copy_(_read(parts, tensor))


def read_moments(model: torch.nn.Module, paths: Sequence[Path]) -> dict[str, torch.Tensor]:
    """The optimizer's state by the key PARAMETER/PART. Each tensor is sharded like its parameter."""
    parameters = dict(model.named_parameters())
    with _open(paths) as stored:
        return {key: _read(parts, parameters.get(key.rpartition("/")[0])) for key, parts in stored.items()}


def _names_of(tensors: Mapping[str, torch.Tensor]) -> dict[torch.Tensor, list[str]]:
    """The names of each tensor. A tied tensor has several."""
    names: dict[torch.Tensor, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(tensor, []).append(name)
    return names


@contextmanager
def _open(paths: Sequence[Path]) -> Iterator[dict[str, list[Any]]]:
    """Open the files, and yield each tensor's parts as lazy slices."""
    stored: dict[str, list[Any]] = {}
    with ExitStack() as files:
        for path in paths:
            file = files.enter_context(safe_open(path, "pt"))
            for name in file.offset_keys():
                stored.setdefault(name, []).append(file.get_slice(name))
        yield stored


def _shape(parts: list[Any]) -> tuple[int, ...]:
    shapes = [part.get_shape() for part in parts]
    return (sum(shape[0] for shape in shapes), *shapes[0][1:]) if shapes[0] else ()


def _read(parts: list[Any], like: torch.Tensor | None) -> torch.Tensor:
    """Read a tensor from its parts. If `like` is a DTensor of that shape, read only this rank's shard."""
    if not isinstance(like, DTensor) or _shape(parts) != like.shape:
        filled = [part[...] for part in parts if part.get_shape()[:1] != [0]] or [parts[0][...]]
        return torch.cat(filled) if len(filled) > 1 else filled[0]
    found: Any = torch.empty_like(like, requires_grad=False)
    local, mesh = found.to_local(), like.device_mesh
    first = -(-len(like) // mesh.size()) * mesh.get_local_rank()  # as torch.chunk cuts
    for part in parts:
        start, stop = max(first, 0), min(first + len(local), part.get_shape()[0])
        if start < stop:
            local[start - first : stop - first] = part[start:stop]
        first -= part.get_shape()[0]
    return found
