"""Prepares a model for packed rows, compiles its layers, says which kernels they got, or only checks the model."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hyper_parallel.data.errors import ConfigError, check_bool, check_choice
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.logger import logger
from hyper_parallel.modeling.attention_kernels import is_flash
from hyper_parallel.modeling.context_group import ContextGroup
from hyper_parallel.modeling.context_proof import fault_when_divided
from hyper_parallel.modeling.kernel_choice import describe_choices
from hyper_parallel.modeling.packed_call import KINDS, Form, position_axes
from hyper_parallel.modeling.packed_forward import PackedForward
from hyper_parallel.modeling.patch import decoder_layers, language_model, text_configs, unwrap
from hyper_parallel.modeling.proof import ProbeError, proving
from hyper_parallel.modeling.repack import Repack, backbone_of

Model = TypeVar("Model", bound=torch.nn.Module)
# Rounding can tip a random router's choice, so a model is refused only when a second probe fails too.
_SEEDS = (0, 1)
_UNCHECKED = "If you know that it keeps packed samples apart, call hp.prepare_model(model, form='given')."
_ONE_SCORE = "A classifier scores a whole row, so give it padded batches, after hp.prepare_model(model, repack=True)."


def prepare_model(model: Model, form: str | None = None, *, repack: bool = False, cp_group: Any = None) -> Model:
    """Prove a form of input right for this model, and use the fastest whenever it is called with packed rows.

    The same object comes back, with the same weights and names; any other call runs as before. Call it after the last
    change to the model's layers, and before DDP or FSDP. It waits for no other rank, and the weights may be on `meta`.
    The first rank's form holds for all, and each calls the model once a micro-batch, so ranks run the same collectives.

    With `form`, only that one of `samples`, `packed`, `flat` and `rows` is tried; `given` proves and changes nothing.

    With `repack`, the model's backbone also takes a padded batch, as any trainer gives it: it drops the padding,
    computes equal beginnings once, and returns its states in the padded shape, with zeros in the padding. The model may
    then have any head, such as a classifier's.

    With `cp_group`, which is `loader.cp_group`, the model takes the context slices of `parallel.cp`, and gets what it
    needs of a divided sample from the group's other ranks. They must all make the same calls and backward passes.
    """
    check_bool("repack", repack)
    if form is not None:
        check_choice("form", form, KINDS)
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"prepare_model takes a torch.nn.Module, not a {type(model).__name__}.")
    if repack and form not in (None, "samples"):
        raise ConfigError(f"repack=True needs the form samples, and saves nothing under form={form}. Leave one out.")
    if cp_group is not None and not isinstance(cp_group, dist.ProcessGroup):
        raise ConfigError(f"cp_group must be a process group such as loader.cp_group, not a {type(cp_group).__name__}.")
    if cp_group is not None and (repack or form not in (None, "samples")):
        other = "repack=True" if repack else f"the form {form}"
        raise ConfigError(f"cp_group, which parallel.cp needs, does not go with {other}. Leave one out.")
    root = unwrap(model)
    if repack:
        Repack(backbone_of(root), partial(_proven_form, kind=form), pools=_is_classifier(root))
    if not repack or _gives_logits(root):
        _attach(root, form, watches=True, cp_group=None if cp_group is None else ContextGroup(cp_group))
    return model


def prepare_for_loader(model: torch.nn.Module, loader: Any) -> None:
    """What a trainer does with a model that may be prepared already: it keeps its form, and gets `loader.cp_group`."""
    if loader.cp_size > 1:
        prepare_model(model, getattr(form_of(model), "kind", None), cp_group=loader.cp_group)
    else:
        ensure_prepared(model)


def _gives_logits(model: Any) -> bool:
    """Whether it is a language model of transformers or PEFT. Any other head is left to its trainer."""
    return hasattr(model, "get_output_embeddings") and model.get_output_embeddings() is not None


def _is_classifier(model: torch.nn.Module) -> bool:
    return any(kind.__name__.endswith("ForSequenceClassification") for kind in type(language_model(model)).__mro__)


def compile_layers(model: Model, **options: Any) -> Model:
    """Compile each decoder layer for the calls with packed rows, and repacked ones. `options` go to `torch.compile`.

    A layer whose attention has one of torch's kernels is one graph, which serves samples of any lengths. Rows of a
    second width compile once more, for all widths. On a GPU, the first micro-batch of each kind gets one more forward
    pass, which chooses the kernels. Call this after `prepare_model`, and before or after DDP or FSDP2. The same object
    comes back, with the same names of weights.
    """
    root = unwrap(model)
    if not (layers := decoder_layers(root)):
        raise ConfigError(
            f"{type(root).__name__} has no torch.nn.ModuleList of layers to compile one by one. "
            "Leave it uncompiled, or give the whole model to torch.compile."
        )
    repacks = {each for each in map(PackedForward.found_on, root.modules()) if isinstance(each, Repack)}
    for packed_forward in repacks if repacks and not _gives_logits(root) else {*repacks, ensure_prepared(root)[1]}:
        packed_forward.compile(layers, options)
    return model


def describe_kernels(model: torch.nn.Module) -> list[str]:
    """One line for each kind of layer, which says what runs in it, and which kernels failed their trial.

    A layer chooses its kernel when it is first called with packed rows, so call this after the first micro-batch.
    """
    form = form_of(model)
    lines = [] if form is None or form.kind == "samples" else [f"Attention: the model's own, since {KINDS[form.kind]}"]
    return lines + describe_choices(model)


def form_of(model: Any) -> Form | None:
    """The form that was chosen for the model, or None if it has not been prepared."""
    packed_forward = PackedForward.found_on(unwrap(model))
    return None if packed_forward is None else packed_forward.form


def cp_group_of(model: Any) -> ContextGroup | None:
    """The ranks that the model shares its micro-batches with, if it was prepared with a `cp_group`."""
    return ensure_prepared(model)[1].cp_group


def ensure_prepared(model: Any) -> tuple[Any, PackedForward]:
    """The module to call, and its `PackedForward`. A model that the user has not prepared is so for the loss alone."""
    model = model if isinstance(model, torch.nn.Module) else _as_module(model)
    root = unwrap(model)
    if (packed_forward := PackedForward.found_on(root)) is not None and packed_forward.is_in_place:
        return model, packed_forward
    # An adapter may have been put around a prepared model, or Liger may have replaced its `forward`.
    earlier = list(filter(None, map(PackedForward.found_on, root.modules())))
    cp_group = next(filter(None, (each.cp_group for each in earlier)), None)
    return model, _attach(root, None, any(each.watches for each in earlier), cp_group)


class _Function(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, **inputs: Any) -> Any:
        return self.function(**inputs)


_as_module = lru_cache(maxsize=1)(_Function)


def _attach(model: torch.nn.Module, kind: str | None, watches: bool, cp_group: ContextGroup | None) -> PackedForward:
    form = _proven_form(model, kind)
    if cp_group is not None:
        _prove_divided(model, form)
    return PackedForward(model, form, watches, cp_group=cp_group)


def _prove_divided(model: torch.nn.Module, form: Form) -> None:
    for seed in _SEEDS:
        with proving(model, seed) as proof:
            if (fault := fault_when_divided(proof, form)) is None:
                return
    raise ConfigError(
        f"{type(language_model(model) or model).__name__} cannot take context slices: {fault}. Unset parallel.cp, or "
        "if the model attends across slices itself, call hp.prepare_model(model, form='given') with no cp_group."
    )


def _proven_form(model: torch.nn.Module, kind: str | None) -> Form:
    try:
        form = Form("given") if kind == "given" else _agree(model, kind, _prove(model, kind))
    except ProbeError as error:
        raise ProbeError(f"{error} {_ONE_SCORE if _is_classifier(model) else _UNCHECKED}") from error.__cause__
    logger.info("Prepared %s: %s.", type(language_model(model) or model).__name__, form)
    return form


def _prove(model: torch.nn.Module, kind: str | None) -> Form:
    for seed in _SEEDS:
        with proving(model, seed) as proof:
            form = proof.first_right([each for each in proof.kinds() if kind in (None, each)])
        if form is not None:
            return form
    faults = "; ".join(f"{name}: {fault}" for name, fault in proof.faults.items()) or f"{kind} does not apply to it"
    raise ConfigError(
        f"No form of input gives {type(model).__name__} what each sample gives alone ({faults}). It must be causal: "
        f"a token's output may not depend on later tokens or other rows. {_UNCHECKED}"
    )


def _agree(model: torch.nn.Module, kind: str | None, form: Form) -> Form:
    """The first rank's choice holds. It is left in the job's store, so nobody waits for a rank that never comes."""
    if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
        return form
    configs = [(config.to_json_string(), config._attn_implementation) for config in text_configs(language_model(model))]
    key = fingerprint([(name, type(module).__qualname__) for name, module in model.named_modules()], configs, kind)
    store = dist.distributed_c10d._get_default_store()
    agreed = store.compare_set(f"hyper_parallel/form/{key}", "", form.kind).decode() or form.kind
    return form if agreed == form.kind else _prove(model, agreed)


def check_model(model: torch.nn.Module, model_inputs: Mapping[str, Any]) -> None:
    """Raise unless `model(**model_inputs)` gives each sample of such packed rows what it gives alone.

    For a program that calls the model itself. The model is not changed, and one call at the start is enough.
    """
    root = unwrap(model)
    if (packed_forward := PackedForward.found_on(root)) is not None and packed_forward.watches:
        return
    if (fault := _fault_of_inputs(root, model_inputs)) is None:
        with proving(root) as proof:
            if proof.rotaries:
                fault = f"{proof.rotaries[0].__name__} chooses its frequencies by the longest sample or padding"
            elif "flat" in proof.kinds() and "cu_seq_lens_q" in model_inputs and proof.try_form(Form("flat"))[0]:
                return
            elif not proof.try_form(None)[0]:
                fault = proof.faults["given"]
    if fault is not None:
        raise ConfigError(
            f"{type(root).__name__} is wrong on packed rows: {fault}. Call model = hp.prepare_model(model) first."
        )


def _fault_of_inputs(root: torch.nn.Module, inputs: Mapping[str, Any]) -> str | None:
    """A fault that the probe cannot show, since it reads only text, under plain attention."""
    model, mask, is_flat = language_model(root), inputs.get("attention_mask"), "cu_seq_lens_q" in inputs
    if "prefix_parents" in inputs:
        return "it knows nothing of shared prefixes"
    if "cp_token_index" in inputs and language_model(root) is not None:
        return "it does not see the other context slices, for which it needs cp_group=loader.cp_group"
    if model is None:
        return None
    config = text_configs(model)[0]
    if is_flash(config._attn_implementation) and len(inputs["input_ids"]) > 1 and not is_flat:
        return "flash attention finds packed samples in a micro-batch of one row only"
    if is_flat and any("_values" in name for name in inputs):
        return "the cu_seq_lens of dataloader.get_batch.flatten would reach its media encoder"
    if position_axes(root) > 1 and inputs["position_ids"].ndim == 2:
        return "it needs positions on several axes (dataloader.get_batch.position_axes)"
    if torch.is_tensor(mask) and mask.ndim == 4:
        if is_flash(config._attn_implementation) or getattr(config, "sliding_window", None):
            return "its attention does not follow a 4-D attention_mask"
        if mask.dtype != model.dtype:
            return f"the attention_mask is {mask.dtype}, and the model {model.dtype}"
    return None
