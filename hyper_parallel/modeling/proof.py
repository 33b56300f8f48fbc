"""Finds the fastest form that is right for a model, by running its probe.

On two packed rows of text, each watched sample must give its output alone, and keep it when the other samples change
and when the row seems to have begun a million tokens earlier. The rows are short. Windows, chunks and image masks hold
for longer samples too, because each sample gets the mask that transformers makes for it alone.
"""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from hyper_parallel.data.errors import ConfigError
from hyper_parallel.modeling.attention import plain_implementation
from hyper_parallel.modeling.attention_kernels import is_flash
from hyper_parallel.modeling.auxiliary import balancing_loss, gives_router_logits
from hyper_parallel.modeling.kernel_choice import summary_of
from hyper_parallel.modeling.linear_head import LogitTransform
from hyper_parallel.modeling.packed_call import Form, fit_positions, flattened
from hyper_parallel.modeling.packed_forward import PackedForward
from hyper_parallel.modeling.patch import ForwardPatch, is_pretrained, language_model, text_configs
from hyper_parallel.modeling.probe_model import LowRankProducts, make_probe_model
from hyper_parallel.modeling.segments import Segments
from hyper_parallel.modeling.sequence_layers import is_per_token

# Two rows, whose width is unlikely to be any other size in a model. The first sample of each is changed, and the
# others are watched, as (row, start, stop).
_LENGTHS = ((9, 8, 6), (3, 17, 3))
_SHAPE = (2, 23)
_WATCHED = ((0, 17, 23), (0, 9, 17), (1, 3, 20))
# Where the last watched sample lies in a row that it shares: behind another sample, and as a branch of a branch.
_SHARED_PLACES = (*range(2, 9), *range(11, 16), *range(18, 23))
_MOST_LEAKING_CLASSES = 4
_FAR_POSITION = 1 << 24


class ProbeError(ConfigError):
    """The model does not run on plain token ids, or does not give the same output twice."""


def logits_of(output: Any) -> torch.Tensor:
    """The logits in a model's output, or the hidden states of a model that has no output layer."""
    if isinstance(output, torch.Tensor):
        return output
    return output.logits if hasattr(output, "logits") else output.last_hidden_state


def differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    tolerance = max(1e-4, 8 * torch.finfo(first.dtype).eps)
    return first.shape != second.shape or not (first - second).abs().max() <= tolerance * first.abs().max()


def _watched(tensor: torch.Tensor) -> torch.Tensor:
    return torch.cat([tensor[row, start:stop] for row, start, stop in _WATCHED])


def _hidden_states(values: Any) -> torch.Tensor | None:
    by_token = (leaf for leaf in tree_leaves(values) if is_per_token(leaf, _SHAPE))
    return next((leaf for leaf in by_token if leaf.ndim == 3 and leaf.is_floating_point()), None)


def _leaks(one: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    """Whether a module's output moved between two traces, and by far more than rounding in its input explains."""
    (_, given, gave), (_, given_then, gave_then) = one, other
    if differ(given, given_then) or not differ(gave, gave_then):
        return False
    return bool((given - given_then).abs().max() < (gave - gave_then).abs().max() / 100)


def _probe_devices(model: torch.nn.Module) -> Iterator[torch.device]:
    """The CPU, and then this process's GPU, for a model with Triton kernels such as Liger's."""
    yield torch.device("cpu")
    if torch.cuda.is_available():
        own = next((weight.device for weight in model.parameters() if weight.is_cuda), None)
        # Before the process has chosen its GPU, the current one is the first on every rank.
        local_rank = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
        yield own or torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else local_rank)


@contextmanager
def proving(model: torch.nn.Module, seed: int = 0) -> Iterator["FormProof"]:
    """Make the first probe of the model that runs. The random state is left as it was."""
    causes = []
    for device, thin in ((device, thin) for device in _probe_devices(model) for thin in (True, False)):
        with ExitStack() as stack:
            for context in (
                torch.random.fork_rng(devices=[]),
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(device.type, enabled=False),
                torch.cuda.device(device if device.type == "cuda" else -1),
                device,
            ):
                stack.enter_context(context)
            try:
                proof = FormProof(
                    model, make_probe_model(model, device, seed, thin), stack.enter_context(LowRankProducts())
                )
            except Exception as error:  # a model's own code may raise anything
                causes.append(error)
                continue
            yield proof
            return
    raise ProbeError(
        f"{type(model).__name__} could not be tried on a few token ids ({summary_of(causes[-1])})."
    ) from causes[-1]


class FormProof:
    """A form is right if each watched sample gives what it gives alone, whatever the other samples hold."""

    def __init__(self, model: torch.nn.Module, probe: torch.nn.Module, low_rank: LowRankProducts) -> None:
        self.probe, self.inner, self._low_rank = probe, language_model(probe), low_rank
        self._real = language_model(model)
        self.faults: dict[str, str] = {}
        ids = self._ordinary_ids()
        generator = torch.Generator().manual_seed(0)
        draws = torch.randint(len(ids), _SHAPE, generator=generator, device="cpu").to(ids.device)
        changed = (draws + 1) % len(ids)
        for row, start, stop in _WATCHED:
            changed[row, start:stop] = draws[row, start:stop]
        positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in _LENGTHS])
        self.batches: list[dict[str, Any]] = [
            {"input_ids": ids[each], "position_ids": positions, "use_cache": False} for each in (draws, changed)
        ]
        self._needs_offsets = False
        try:
            self.rotaries = self._find_rotaries()
        except (TypeError, KeyError):
            if self.inner is not None:
                raise
            self._needs_offsets = True
            self.rotaries = self._find_rotaries()
        # The shortest first, since a dynamic rotary embedding remembers a longer one.
        self._alone = torch.cat([self._run_alone(*place) for place in _WATCHED])
        again = self._run_alone(*_WATCHED[-1])
        if differ(self._alone[-len(again) :], again):
            raise ValueError("two calls gave different outputs, or outputs that are not finite")

    def _ordinary_ids(self) -> torch.Tensor:
        tables = [each.num_embeddings for each in self.probe.modules() if isinstance(each, torch.nn.Embedding)]
        special = set()
        for config in () if self.inner is None else (self.inner.config, self.inner.config.get_text_config()):
            named = (value for name, value in vars(config).items() if name.endswith(("token_id", "token_index")))
            special |= {value for value in named if isinstance(value, int)}
        return torch.tensor(
            [token for token in range(min([64, *(size for size in tables if size > 3)])) if token not in special]
        )

    def _run_alone(self, row: int, start: int, stop: int) -> torch.Tensor:
        inputs = {"input_ids": self.batches[0]["input_ids"][row : row + 1, start:stop], "use_cache": False}
        # transformers and PEFT count positions themselves, and that is what a sample alone means to them.
        if not is_pretrained(self.probe) and not hasattr(self.probe, "peft_config"):
            inputs["position_ids"] = torch.arange(stop - start)[None]
        if self._needs_offsets and (segments := Segments.of(inputs)) is not None:
            inputs = flattened(inputs, segments)
        logits = logits_of(self.probe(**inputs))
        if logits.ndim != 3 or logits.shape[1] < stop - start:
            raise ValueError(f"its output has shape {tuple(logits.shape)}, and not a value for each token")
        return logits[0, start - stop :]

    def _find_rotaries(self) -> tuple[type, ...]:
        """The classes of weightless module whose values for a position change when a far position is beside it."""
        found: dict[type, None] = {}

        def try_far(module: Any, args: Any, kwargs: Any, output: Any) -> None:
            call = inspect.signature(module.forward).bind(*args, **kwargs)
            near = call.arguments.get("position_ids")
            if not torch.is_tensor(near):
                return
            outputs = []
            try:
                for positions in (torch.cat([near, near[..., :1] + _FAR_POSITION], -1), near * 0):
                    call.arguments["position_ids"] = positions
                    outputs.append(tree_leaves(module.forward(*call.args, **call.kwargs))[0])
            except (IndexError, RuntimeError):  # it looks positions up in a table, which is shorter
                return
            if differ(tree_leaves(output)[0], outputs[0][..., :-1, :]):
                found[type(module)] = None

        with ExitStack() as hooks:
            for module in self.probe.modules():
                second = list(inspect.signature(module.forward).parameters)[1:2]
                if second == ["position_ids"] and not module._modules and not module._parameters:
                    hooks.enter_context(module.register_forward_hook(try_far, with_kwargs=True))
            self._run_alone(*_WATCHED[0])
        return tuple(found)

    def kinds(self) -> list[str]:
        """The kinds of form that are worth trying, the fastest first."""
        if self._real is None:
            return ["flat"] if self._needs_offsets else ["packed", "flat", "rows"]
        config = text_configs(self._real)[0]
        # The probe has no flash attention, which finds packed samples in a single row only; and without a mask the
        # padding would count in a router's loss.
        by_positions = not is_flash(config._attn_implementation) and not getattr(config, "output_router_logits", False)
        by_sample = plain_implementation(self._real, config) is not None
        return ["samples"] * by_sample + ["packed"] * by_positions + ["rows"]

    def first_right(self, kinds: Sequence[str]) -> Form | None:
        for kind in kinds:
            form = Form(kind, (), self.rotaries)
            for _ in range(_MOST_LEAKING_CLASSES + 1):
                is_right, leaking = self.try_form(form)
                if is_right:
                    return form._replace(transform=self._find_transform(), shares=self._can_share(form))
                if leaking is None or leaking in form.sequence_layers or kind == "rows":
                    break
                form = form._replace(sequence_layers=(*form.sequence_layers, leaking))
        return None

    def try_form(self, form: Form | None) -> tuple[bool, type | None]:
        """Whether the form is right, and if not, the innermost class of layer that leaks. None tries the bare model."""
        packed_forward = None if form is None else PackedForward(self.probe, form, watches=True, fused=False)
        name = "given" if form is None else form.kind
        try:
            first, before = self._trace(self.batches[0], shifted=False)
            try:
                second, after = self._trace(self.batches[1], shifted=True)
            except (IndexError, RuntimeError):  # the shifted range was used as an index
                second, after = self._trace(self.batches[1], shifted=False)
        except Exception as error:  # a model's own code may raise anything
            self.faults[name] = summary_of(error)
            return False, None
        finally:
            if packed_forward is not None:
                packed_forward.release()
        if differ(first, second):
            self.faults[name] = "a sample's output changes with the samples before it"
            pairs = zip(before, after, strict=False)
            return False, next((one[0] for one, other in pairs if _leaks(one, other)), None)
        self.faults[name] = "a sample's output is not what it gives alone"
        return not differ(self._alone, first), None

    def _trace(self, inputs: dict[str, Any], shifted: bool) -> tuple[torch.Tensor, list[Any]]:
        """The watched logits, and what went into and came out of each module, in the order that they finished."""
        trace = []

        def note(module: Any, args: Any, kwargs: Any, output: Any) -> None:
            given, gave = _hidden_states((args, kwargs)), _hidden_states(output)
            if given is not None and gave is not None:
                trace.append((type(module), _watched(given), _watched(gave)))

        def shift(size: int | None, *_: Any) -> None:
            self._low_rank.shifted = size

        with ExitStack() as hooks:
            hooks.callback(shift, None)
            for module in list(self.probe.modules())[1:]:
                hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
                # A layer that counts from the row's start may show it only thousands of tokens in.
                for layer in module if shifted and isinstance(module, torch.nn.ModuleList) else ():
                    hooks.enter_context(layer.register_forward_pre_hook(partial(shift, _SHAPE[1])))
                    hooks.enter_context(layer.register_forward_hook(partial(shift, None)))
            logits = logits_of(self.probe(**fit_positions(self.probe, inputs)))
        return _watched(logits[:, -_SHAPE[1] :]), trace

    def fault_of_routers(self) -> str | None:
        """Why `balancing_loss` cannot stand in for the model's own, as slices and shared prefixes need; or None."""
        if not gives_router_logits(self.probe):
            return None
        ids = self.batches[0]["input_ids"][:1]
        output = self.probe(input_ids=ids, use_cache=False, output_router_logits=True)
        if not torch.is_tensor(own := getattr(output, "aux_loss", None)):
            return None
        ours = balancing_loss(self.inner, output.router_logits, torch.ones(ids.numel()), lambda sums: sums)
        return "its routers have an auxiliary loss of their own kind" if differ(own, ours) else None

    def _can_share(self, form: Form) -> bool:
        """Whether a sample gives the same when it shares its prefixes with others, whose tokens lie in between."""
        # Under a rotary embedding that follows a sample's length, a prefix is not the same in each of its samples.
        if form.kind != "samples" or form.rotaries:
            return False
        try:
            if self.fault_of_routers():
                return False
        except Exception:  # a model's own code may raise anything
            return False
        row, start, stop = _WATCHED[-1]
        own, ids = self.batches[0]["input_ids"][row, start:stop], self.batches[1]["input_ids"][0].clone()
        places, positions, parents = torch.tensor(_SHARED_PLACES), torch.zeros_like(ids), torch.arange(len(ids)) - 1
        ids[places], parents[places[0]], parents[places[1:]] = own, -1, places[:-1]
        for place, parent in enumerate(parents.tolist()):
            positions[place] = 0 if parent < 0 else positions[parent] + 1
        packed_forward = PackedForward(self.probe, form._replace(shares=True), watches=True, fused=False)
        try:
            output = self.probe(input_ids=ids[None], position_ids=positions[None], prefix_parents=parents[None])
            return not differ(self._alone[-len(own) :], logits_of(output)[0, places])
        except Exception:  # a model's own code may raise anything
            return False
        finally:
            packed_forward.release()

    def _find_transform(self) -> LogitTransform | None:
        """Have the output layer give known values, and see which logits the model makes of them."""
        head = None if self.inner is None else self.inner.get_output_embeddings()
        if not isinstance(head, torch.nn.Module):
            return None
        given: list[torch.Tensor] = []

        def known_values(forward: Callable[..., Any], hidden: torch.Tensor) -> torch.Tensor:
            values = forward(hidden)
            values = torch.linspace(-60, 60, values[0].numel()).view(values[:1].shape).roll(7).clone()
            values[0, -1, :2] = torch.tensor([2.0**-12, 2.0**24])
            given.append(values)
            return given[-1].clone()

        patch = ForwardPatch.on(head)
        try:
            patch.run = known_values
            logits = self._run_alone(*_WATCHED[0])
            scale, most = (logits[-1, :2].double() / torch.tensor([2.0**-12, 1.0])).tolist()
            transform = LogitTransform(1.0 if abs(scale - 1) < 1e-6 else scale, most if most < scale * 2**20 else None)
            values = given[0][0, -len(logits) :]
            is_right = len(given) == 1 and bool(transform.gives(values[:-1], logits[:-1]))
        except Exception:  # a model's own code may raise anything
            return None
        finally:
            patch.run = None
        return transform if is_right else None
