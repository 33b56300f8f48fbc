"""How a layer gets its kernel: the first candidate that passes a trial at the layer's first call, or the plain code."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from hyper_parallel.data.logger import warn_once

# Where the GPU's kernels are tried, and a layer without one is warned of.
DEVICES = {"cuda"}
# The relative error that a trial allows. With the CPU's flash kernel, bfloat16 gives less than 0.01.
TOLERANCE = 0.05


class WrongResult(Exception):
    """A kernel ran, and did not give what the plain code gives."""


class Choice(NamedTuple):
    """`kernel` is None for the plain code. `description` says what runs, and what failed before it."""

    kernel: str | None
    description: str


class Choices:
    """One layer's choices, by the kind of call. A copy of the layer starts without any, as it may go to another GPU."""

    def __init__(self) -> None:
        self.made: dict[Hashable, Choice] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Choices, ()


def autocast_type(device: torch.device) -> torch.dtype | None:
    """The type that autocast computes in on this device, or None if it is off."""
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def choice_of(layer: Any, kind: Hashable) -> Choice | None:
    choices = getattr(layer, "_hyper_parallel_choices", None)
    return None if choices is None else choices.made.get(kind)


def choices_in(model: torch.nn.Module) -> list[tuple[torch.nn.Module, Choice]]:
    held = ((layer, vars(layer).get("_hyper_parallel_choices")) for layer in model.modules())
    return [(layer, choice) for layer, choices in held if choices for choice in dict.fromkeys(choices.made.values())]


def choose(
    layer: torch.nn.Module,
    kind: Hashable,
    device: torch.device,
    kernels: Callable[[], Sequence[str]],
    trial: Callable[[str], None],
    plain: str,
    advice: str = "",
) -> Choice:
    """The choice for this kind of call, which is made once. `trial` raises if the named kernel must not be used.

    plain: what runs without a kernel, in words.
    """
    if (choice := choice_of(layer, kind)) is not None:
        return choice
    kernel, faults = _first_to_pass(kernels(), trial, device)
    choice = Choice(kernel, (kernel or plain) + (f" ({'; '.join(faults)})" if faults else ""))
    if kernel is None and device.type in DEVICES:
        warn_once(f"{type(layer).__name__} has no fused kernel, and runs more slowly as {choice.description}.{advice}")
    vars(layer).setdefault("_hyper_parallel_choices", Choices()).made[kind] = choice
    return choice


def _first_to_pass(
    kernels: Iterable[str], trial: Callable[[str], None], device: torch.device
) -> tuple[str | None, list[str]]:
    faults: list[str] = []
    for kernel in kernels:
        try:
            with _apart_from_the_step(device):
                trial(kernel)
            return kernel, faults
        except torch.OutOfMemoryError:
            raise  # it says nothing of the kernel, and the plain code needs more
        except ModuleNotFoundError:
            continue
        except WrongResult as error:
            faults.append(f"{kernel} gave {error}")
        except Exception as error:  # a kernel may refuse this GPU or this size of head in any way
            faults.append(f"{kernel} raised {summary_of(error)}")
    return None, faults


@contextmanager
def _apart_from_the_step(device: torch.device) -> Iterator[None]:
    """A checkpoint runs the layer again without the trial, so it must record no tensor, operation or random draw."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
    ):
        yield


def summary_of(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def compare(found: torch.Tensor, expected: torch.Tensor, what: str, tolerance: float = TOLERANCE) -> None:
    """Raise `WrongResult` unless they are equal but for rounding."""
    found, expected = found.float(), expected.float()
    if found.shape != expected.shape or not (found - expected).norm() <= tolerance * expected.norm():
        raise WrongResult(f"{what} other than the plain code's")


def describe_choices(model: torch.nn.Module) -> list[str]:
    """One line for each class of layer and each thing that runs in it."""
    counts = Counter((type(layer).__name__, choice.description) for layer, choice in choices_in(model))
    return [f"{name} ({count} layer{'s' * (count > 1)}): {text}" for (name, text), count in counts.items()]
