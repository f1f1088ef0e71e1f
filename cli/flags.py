"""The command-line flags that are generated from the options classes."""

import argparse
import json
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from ..core.options import DEFAULT_MAX_DRAFTS, METHODS_WITHOUT_DRAFT, EngineOptions
from ..core.vllm_spellings import respelled, without_negations
from .config_file import read_config
from .parser import JSON_OPTIONS, Parser, flag_of

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SHORT_FLAGS = {"input_file": ["-i"], "output_file": ["-o"], "tensor_parallel_size": ["-tp"], "quantization": ["-q"]}


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def add_option_flags(parser: argparse.ArgumentParser, options: type[EngineOptions] = EngineOptions) -> None:
    """Adds `--config` and a flag for each field of `options`.

    The values stay strings here. The options class converts and checks them, as it does for every other caller.
    """
    assert isinstance(parser, Parser)
    parser.option_fields = options.model_fields
    parser.add_argument("--config", type=Path, metavar="FILE.yaml", help="values for the options below; flags win")
    engine_group = parser.add_argument_group("engine options")
    for name, field in options.model_fields.items():
        settings: dict[str, Any] = {"metavar": "VALUE"}
        if field.annotation is bool:
            settings = {"action": argparse.BooleanOptionalAction}
        elif name in JSON_OPTIONS:
            settings = {"type": json_object, "metavar": "JSON"}
        elif get_origin(field.annotation) is Literal:
            settings = {"metavar": "{" + ",".join(get_args(field.annotation)) + "}"}
        elif get_origin(field.annotation) is list:
            settings |= {"nargs": "+", "action": "extend"}
        has_default = isinstance(field.default, str | int | float) and field.default is not False
        described = f"{field.description}{f' Default: {field.default}.' if has_default else ''}"
        flags = [*_SHORT_FLAGS.get(name, ()), flag_of(name)]
        group = engine_group if name in EngineOptions.model_fields else parser
        group.add_argument(*flags, default=argparse.SUPPRESS, help=described, **settings)


def given_options(args: argparse.Namespace, options: type[EngineOptions] = EngineOptions) -> dict[str, Any]:
    """Returns the options that the user set, in the config file or by flag. A flag overrides the file."""
    from_file = {} if args.config is None else without_negations(read_config(args.config))
    from_flags = {name: value for name, value in vars(args).items() if name in options.model_fields}
    return respelled(from_file | args.vllm_options | from_flags, options.model_fields)


def with_default_models(options: dict[str, Any]) -> dict[str, Any]:
    """Fills in the default target, and gives that target the default draft unless the user chose another proposer."""
    options = {"model": DEFAULT_TARGET, **options}
    speculation = options.get("speculative_config") or {}
    if not isinstance(speculation, dict):
        return options
    names_proposer = "speculative_model" in options or "model" in speculation
    if options["model"] == DEFAULT_TARGET and not names_proposer and speculation.get("method") in (None, "draft_model"):
        options["speculative_config"] = {**speculation, "model": DEFAULT_DRAFT}
    return options


def with_own_drafts(options: dict[str, Any], lora_paths: list[str]) -> dict[str, Any]:
    """Turns own drafts on if one of the adapters has one, and they are off only for want of a shared draft."""
    if not lora_paths:
        return options
    speculation = EngineOptions(**options).speculation
    if speculation.runs_draft or speculation.max_drafts == 0 or speculation.method in METHODS_WITHOUT_DRAFT:
        return options
    from ..api.adapters.draft_files import has_draft  # This import takes seconds.

    return {**options, "max_drafts": DEFAULT_MAX_DRAFTS} if any(map(has_draft, lora_paths)) else options
