"""One run of `outrider train --method draft_model`. It gets the answers, trains the draft, and may install it."""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from ...api.adapters.source import locate, locate_draft
from ...api.engine.identity import digest, identify_weights
from ...api.engine.resolve import Resolved, resolve
from ...api.inputs.tokenization import check_same_tokens, has_tokenizer, load_tokenizer
from ...core.errors import ConfigError, EngineError, ModelError
from ...core.files import read_json
from ...core.options import DEFAULT_SPECULATIVE_TOKENS
from ...core.train_options import TrainOptions
from ...model import hub
from ...model.host import use_device
from ..answers import adapter_digest
from ..install import check_installable, install, installed_draft, swap
from ..workspace import FORMAT_VERSION, Workspace, open_workspace, write_json
from .data import GeneratedAnswers, RecordedAnswers, digest_of
from .evaluate import Score, evaluate
from .examples import Example, split
from .fit import fit
from .student import Student, read_trainable_spec

logger = logging.getLogger(__name__)

# These options decide the fit or its report, but not the answers.
_FIT_OPTIONS = {"held_out", "epochs", "learning_rate", "seed"}


@dataclass(frozen=True, slots=True)
class DistillReport:
    """The drafts' scores on the held-out answers, and what was done with the new one."""

    num_held_out: int
    before: Score
    after: Score
    installed: Score | None = None  # This is the score of the draft that the adapter had, under `install`.
    is_installed: bool = False
    swapped: tuple[str, ...] = ()  # The server took the draft up for the adapters of these names.


@dataclass(frozen=True, slots=True)
class _StartingDraft:
    """The model that the training starts from."""

    name: str
    folder: Path
    weights: str  # This identifies its weights.
    max_positions: int


def _fetch_draft(name: str, resolved: Resolved) -> _StartingDraft:
    """Fetches and checks the draft, so that a mistake in it shows before the target has written any answer."""
    source, folder = hub.resolve(name)
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
        raise ModelError(f"{name} is a LoRA adapter, and draft_model is a whole small model; give the adapter as lora")
    spec = read_trainable_spec(folder, name)
    # The engine refuses such a model as an adapter's draft. It may lack only added tokens and padding.
    if spec.vocab_size < (needed := min(resolved.tokenizer.vocab_size, resolved.config.target.spec.vocab_size)):
        raise ModelError(f"{name} has a vocabulary size of {spec.vocab_size}, but the target has {needed} tokens")
    if has_tokenizer(folder):
        check_same_tokens(load_tokenizer(folder, name), resolved.tokenizer, name)
    else:
        logger.warning("The draft %s has no tokenizer, so it is assumed to share the target's", name)
    hub.fetch_weights(source)
    return _StartingDraft(name, folder, identify_weights(source), spec.max_positions)


def _usable(examples: list[Example], max_positions: int) -> list[Example]:
    """Returns the examples that the engine would draft for."""
    usable = [example for example in examples if len(example.answer_ids) > 1]
    fitting = [example for example in usable if len(example.input_ids) <= max_positions]
    if num_long := len(usable) - len(fitting):
        logger.warning("%d answers are left out: they end beyond the draft's %d positions", num_long, max_positions)
    return fitting


def _check_comparable(adapter: str) -> None:
    """Refuses to install over a draft that may be in use but cannot be scored, such as a speculator."""
    with installed_draft(adapter) as folder:
        try:
            if folder is None or not read_json(folder / "config.json"):
                return
        except ModelError:  # A damaged draft is replaced.
            return
        try:
            read_trainable_spec(folder, "it")
        except ModelError:
            raise ConfigError(
                f"the draft/ folder of {adapter} holds no unquantized draft model, so install cannot tell whether the "
                "new one is better; move that folder away, or train without install"
            ) from None


def _device(options: TrainOptions) -> torch.device:
    """Returns the device for the fit. An engine's GPUs may be on other nodes, so only `answers` insists on one here."""
    has_gpu = options.device != "cpu" and torch.cuda.is_available()
    if options.device == "cuda" and not has_gpu:
        if options.answers is not None:
            raise ConfigError("device is cuda, but torch finds no GPU on this machine")
        logger.warning("This machine has no GPU, so the draft is trained on its CPU")
    return use_device("cuda" if has_gpu else "cpu")


def _install_if_better(
    options: TrainOptions, output: Path, report: DistillReport, score: Callable[[Path], Score]
) -> DistillReport:
    """Compares the new draft with the adapter's own, or if it has none that runs, with the one before training."""
    assert options.lora is not None
    with installed_draft(options.lora) as folder:
        try:
            report = replace(report, installed=score(folder) if folder else None)
        except ModelError as error:
            logger.warning("The draft of %s cannot be compared, and counts as missing: %s", options.lora, error)
    if report.after.tokens_per_step > (report.installed or report.before).tokens_per_step:
        install(output, options.lora)
        report = replace(report, is_installed=True)
    # The server is told either way, since an earlier run may have been killed between these two steps.
    if options.server_url and (report.is_installed or report.installed):
        try:
            report = replace(report, swapped=tuple(swap(options.server_url, options.lora)))
        except EngineError as error:
            if not report.is_installed:
                raise
            previous = ", and the one before it is in draft.previous/" if report.installed else ""
            raise EngineError(f"{error}. The new draft is in the draft/ folder of {options.lora}{previous}") from None
    return report


def _finished_report(workspace: Workspace, settings: str) -> DistillReport | None:
    """Returns the report of an earlier run with these settings, if the draft that it saved is still there."""
    output = workspace.folder.parent
    if not (workspace.report.exists() and (output / "config.json").exists() and any(output.glob("*.safetensors"))):
        return None
    stored = read_json(workspace.report, ConfigError)
    if stored.get("version") != FORMAT_VERSION or stored.get("settings") != settings:
        return None
    return DistillReport(stored["num_held_out"], Score(**stored["before"]), Score(**stored["after"]))


def distill(options: TrainOptions) -> DistillReport:
    """Trains a draft into `options.output`, going on from whatever an earlier run saved there."""
    assert options.draft_model is not None
    resolved = resolve(options, needs_defaults=False)
    source = GeneratedAnswers(options, resolved) if options.answers is None else RecordedAnswers(options, resolved)
    draft = _fetch_draft(options.draft_model, resolved)
    output = options.output.expanduser().absolute()
    if output.resolve() == draft.folder.resolve():
        raise ConfigError(f"training would overwrite the draft in {output} that it starts from; name another output")
    if options.install and options.lora is not None:
        if output.resolve().is_relative_to(Path(locate_draft(locate(options.lora), None).path).resolve()):
            raise ConfigError("install replaces the adapter's draft/ folder, so the output must be somewhere else")
        check_installable(options.lora, options.server_url)
        _check_comparable(options.lora)
    max_proposal = options.speculation.num_speculative_tokens or DEFAULT_SPECULATIVE_TOKENS

    with open_workspace(output, {"method": options.method, **source.identity}) as workspace:
        examples = _usable(source.examples(workspace), draft.max_positions)
        training, held_out = split(examples, options.held_out)
        device = _device(options)  # The engine has been closed by now, so its GPU is free.
        fit_options = options.model_dump_json(include=_FIT_OPTIONS)
        settings = digest(json.dumps([digest_of(examples), draft.weights, fit_options, max_proposal]))[:12]

        def score(folder: Path, label: str = "Measuring the installed draft") -> Score:
            return evaluate(Student(folder, str(folder), device), held_out, max_proposal, label)

        if (report := _finished_report(workspace, settings)) is None:
            student = Student(draft.folder, draft.name, device)
            before = evaluate(student, held_out, max_proposal, "Measuring before")
            fit(student, training, options, workspace.checkpoint(settings))
            workspace.report.unlink(missing_ok=True)
            student.remember_phrases(training)
            student.save(output, workspace.folder / "saving")
            del student
            report = DistillReport(len(held_out), before, score(output, "Measuring after"))
            scores = {"num_held_out": len(held_out), "before": asdict(before), "after": asdict(report.after)}
            write_json(workspace.report, {"version": FORMAT_VERSION, "settings": settings, **scores})
        for checkpoint in workspace.checkpoints():  # Each takes six times the space of the draft.
            checkpoint.unlink()
        # The draft does not suit other weights, and a swap would have the server load them and change its text.
        if options.install and adapter_digest(options, resolved) != source.identity["lora"]:
            raise ConfigError(f"{options.lora} has changed during the run, so the draft in {output} is not installed")
        return _install_if_better(options, output, report, score) if options.install else report
