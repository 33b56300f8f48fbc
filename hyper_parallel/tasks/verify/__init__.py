"""`task=verify`: reads a whole corpus, and reports what would stop or spoil a run."""

import math
from typing import Any

from omegaconf import DictConfig
from rich.console import Console
from rich.text import Text

from hyper_parallel.data.blend import limits_in
from hyper_parallel.data.blend.dataset import mixed_pairs
from hyper_parallel.data.dataset import SourceLimits
from hyper_parallel.data.errors import ConfigError, DataError, check_integer
from hyper_parallel.data.fields import Fields
from hyper_parallel.data.mixture.exclusion import read_limits, share_out
from hyper_parallel.data.mixture.sources import LONE_NAME
from hyper_parallel.data.mixture.weights import Weights, is_used, read_weight, source_option
from hyper_parallel.data.progress import ProgressDisplay
from hyper_parallel.data.vocabulary import vocab_fingerprint_of
from hyper_parallel.distributed_data.dataset_reader import DatasetReader
from hyper_parallel.distributed_data.phases import Phase, complete_phases, read_phases
from hyper_parallel.tasks.inspect.terminal import one_line
from hyper_parallel.tasks.report import percent, plural
from hyper_parallel.tasks.verify.checks import Findings, SampleChecks
from hyper_parallel.tasks.verify.rehearsal import find_refusal
from hyper_parallel.tasks.verify.sources import Vocabularies, scan_source
from hyper_parallel.trainer.build import LoaderParts
from hyper_parallel.trainer.config.data import DatasetConfig, configured_tokenizer
from hyper_parallel.trainer.models import load_model_config
from hyper_parallel.trainer.run_folder import run_folder, single_process

MAX_EXAMPLES = 10_000


@single_process
def run(args: DictConfig, examples: int = 5) -> dict[str, Any]:
    """Read every split of every source, then print and return the findings, each with up to `examples` locations.

    `fit` is false after an error, and also where the warnings together leave out over half of a source's records.
    """
    check_integer("task.examples", examples, least=0, most=MAX_EXAMPLES)
    parts, model_size = LoaderParts(args), _model_vocab_size(args)
    metadata_fn = parts.slots["metadata_fn"].build_callback(args=args) if "metadata_fn" in parts.slots else None
    measure = DatasetReader(None, None, seq_len=parts.seq_len, micro_batch_size=1, metadata_fn=metadata_fn).measure
    sources: dict[Any, DatasetConfig] = parts.sources or {None: parts.data}
    weights, limits = _recipe(parts)
    checked: list[SampleChecks] = []
    earlier: list[tuple[str, str]] = []
    with ProgressDisplay() as progress:
        for name, config in sources.items():
            checks = SampleChecks(Findings(name, examples), _shortest_planner(parts, name, weights), measure, progress)
            checks.exclude, checks.has_where = limits[name].exclude, bool(limits[name].where)
            checks.fields, checks.shares_pairs = Fields(extras=parts.fields), parts.shares_pairs
            if model_size is not None:
                checks.limits["the model"] = model_size
            _check_source(checks, parts, config, earlier)
            checked.append(checks)
    paired = {bool(checks.pairs): checks for checks in checked if checks.targets}
    if len(paired) > 1:
        paired[False].findings.add(
            "refused", 1, [mixed_pairs(*(source_option(paired[has].findings.source) for has in (True, False)))]
        )
    is_sound = not any(finding.is_error for checks in checked for finding in checks.findings)
    if is_sound and (refusal := find_refusal(args)) is not None:
        checked[0].findings.add("refused", 1, [refusal])

    findings = sorted((each for checks in checked for each in checks.findings), key=lambda each: not each.is_error)
    has_error, left_out = any(each.is_error for each in findings), max(checks.left_out for checks in checked)
    summary = {
        "fit": not has_error and left_out <= 0.5,
        "exit_code": int(has_error),
        "left_out_share": left_out,
        **{name: sum(getattr(checks, name) for checks in checked) for name in ("samples", "tokens", "targets")},
        "sources": list(map(_totals, checked)),
        "findings": [each.to_dict() for each in findings],
    }
    _print(Console(), summary)
    return summary


def _check_source(
    checks: SampleChecks, parts: LoaderParts, config: DatasetConfig, earlier: list[tuple[str, str]]
) -> None:
    """Check one source. `earlier` has each earlier source's vocabulary, and all must equal the first."""
    findings, tokenizer = checks.findings, configured_tokenizer(config, parts.cfg)
    vocabularies: Vocabularies = {}
    if tokenizer is not None:
        checks.limits["the tokenizer"] = len(tokenizer)
    try:
        scan_source(checks, parts, config, vocabularies)
    except (DataError, ConfigError) as error:
        # A wrong setting of the only source is no finding about its data.
        if isinstance(error, ConfigError) and findings.source is None:
            raise
        findings.add_unreadable(error)
    found = list(vocabularies.items())
    if tokenizer is not None:
        found.insert(0, (vocab_fingerprint_of(tokenizer), f"tokenizer.name is {tokenizer.name_or_path}"))
    if found and parts.cfg.tokenizer.get("check", True):
        earlier.append(found[0])
        for (key, one), (other_key, other) in [(found[0], earlier[0]), *((each, found[0]) for each in found[1:])]:
            findings.add("tokenizer", key != other_key, [f"{one}, but {other}. Their vocabularies differ."])
    if not checks.has_where and not any(finding.is_error for finding in findings):
        checks.check_losses()
    if not checks.targets and not any(finding.is_error for finding in findings):
        findings.add(
            "nothing_to_train", 1, [f"None of its {plural(checks.samples, 'sample')} has a target that is kept."]
        )


def _shortest_planner(parts: LoaderParts, name: str | None, weights: Weights) -> Any:
    """The planner for the shortest rows that a source is put in by any phase."""
    phases = complete_phases(Phase(0, parts.seq_len, 1, weights), read_phases(parts.phases))
    following = [*(phase.start for phase in phases[1:]), math.inf]
    lengths = [
        phase.seq_len
        for phase, stop in zip(phases, following, strict=True)
        if phase.seq_len and phase.start < stop and is_used((phase.weights or {})[name or LONE_NAME])
    ]
    planners = map(parts.planner.resized, lengths)
    # With no policy, rows of the default length refuse fewer chats than longer ones whose length was given.
    return min(planners, key=lambda each: each.seq_len if each.oversized else each.limit, default=parts.planner)


def _recipe(parts: LoaderParts) -> tuple[Weights, dict[Any, SourceLimits]]:
    """The sources' first weights and their limits, by name."""
    if not parts.sources:
        return {LONE_NAME: None}, {None: read_limits("data", **parts.limits, storage=parts.storage)}
    weights, limits = {}, {}
    for name, options in parts.data.target.arguments["sources"].items():
        option, weight = source_option(name), options.get("weight")
        weights[name] = None if weight is None else read_weight(f"{option}.weight", weight)
        limits[name] = read_limits(option, **limits_in(options), storage=parts.storage)
    return weights, share_out(limits, list(limits))


def _model_vocab_size(args: DictConfig) -> int | None:
    """The model's vocabulary size, from the settings or its config file. No weights are read."""
    model = args.get("model") or {}
    if model.get("vocab_size") is not None:
        check_integer("model.vocab_size", model["vocab_size"])
        return model["vocab_size"]
    if model.get("name") is None:
        return None
    config = load_model_config(model["name"], model.get("trust_remote_code", False))
    return getattr(config.get_text_config(), "vocab_size", None)


def _totals(checks: SampleChecks) -> dict[str, Any]:
    counts = {name: getattr(checks, name) for name in ("samples", "tokens", "targets", "largest_id")}
    return {"source": checks.findings.source, **counts, "vocabularies": checks.compared}


def _print(console: Console, summary: dict[str, Any]) -> None:
    def line(*parts: Any) -> None:
        console.print(Text.assemble(*parts), soft_wrap=True)

    for totals in summary["sources"]:
        name = "Read" if totals["source"] is None else f"Source {one_line(totals['source'])}:"
        counts = ", ".join(plural(totals[f"{noun}s"], noun) for noun in ("sample", "token", "target"))
        line((name, "bold"), f" {counts}.")
        if totals["largest_id"] is not None:
            sizes = ", ".join(f"{owner} has {size:,} ids" for owner, size in totals["vocabularies"].items())
            unknown = "no vocabulary is known to check it against. Set tokenizer.name or model.vocab_size"
            line(f"  The largest id is {totals['largest_id']:,}; {sizes or unknown}.")
    for finding in summary["findings"]:
        severity = ("ERROR", "bold red") if finding["severity"] == "error" else ("warning", "bold yellow")
        source = "" if finding["source"] is None else f", in source {one_line(finding['source'])}"
        detail = f" ({finding['detail']})" if finding["detail"] else ""
        line("\n", severity, f"  {finding['title']}{detail}{source}: {finding['count']:,}")
        for example in finding["examples"]:
            line(f"  {one_line(example)}")
        if finding["examples"] and (left := finding["count"] - len(finding["examples"])):
            line((f"  and {left:,} more", "dim"))
    errors = sum(finding["severity"] == "error" for finding in summary["findings"])
    warnings = len(summary["findings"]) - errors
    if errors:
        line(
            "\n",
            ("The corpus is NOT fit to train on", "bold red"),
            f": {plural(errors, 'error')}, {plural(warnings, 'warning')}.",
        )
    elif not summary["fit"]:
        verdict = f"A run would start, but leave out {percent(summary['left_out_share'])} of the records"
        line("\n", (verdict, "bold yellow"), " of a source." if len(summary["sources"]) > 1 else ".")
    else:
        line("\n", ("The corpus is fit to train on.", "bold green"), " Warnings do not stop a run." * bool(warnings))
    line(f"Summary: {one_line(str(run_folder() / 'summary.json'))}")
