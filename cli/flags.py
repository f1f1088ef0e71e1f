"""The argument parser, and the command-line flags that are generated from the options classes."""

import argparse
import json
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from ..core.errors import ConfigError
from ..core.options import DEFAULT_MAX_DRAFTS, METHODS_WITHOUT_DRAFT, EngineOptions
from ..core.settings import unknown_name
from .config_file import read_config

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SHORT_FLAGS = {"input_file": ["-i"], "output_file": ["-o"], "tensor_parallel_size": ["-tp"], "quantization": ["-q"]}
_JSON_OPTIONS = ("speculative_config", "hf_overrides")


class Parser(argparse.ArgumentParser):
    """An argument parser that raises a one-line ConfigError.

    Like vLLM's, it reads `--a_b` as `--a-b`, and lets `--flag.key VALUE` set one key of a flag's JSON object.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        known = self._option_string_actions
        words = []
        dotted = []
        remaining = iter(args)
        for word in remaining:
            if word == "--":
                words += [word, *remaining]
                break
            flag, equals, value = word.partition("=")
            if flag.startswith("--") and " " not in flag:
                name, dot, path = flag.partition(".")
                name = name.replace("_", "-")
                flag = name + dot + path
                if self._subparsers is None and path and name in known and known[name].dest in _JSON_OPTIONS:
                    if (text := value if equals else next(remaining, None)) is None:
                        self.error(f"argument {flag}: expected one argument")
                    dotted.append(([known[name].dest, *path.split(".")], text))
                    continue
                if self._subparsers is None and flag not in known:
                    self.error(unknown_name("option", flag, known))
            words.append(flag + equals + value)
        parsed, extras = super().parse_known_args(words, namespace)
        for keys, text in dotted:
            self._set_key(vars(parsed), keys, text)
        return parsed, extras

    def _set_key(self, values: dict[str, Any], keys: list[str], text: str) -> None:
        """Sets a nested key to the text's JSON value, or to the text itself if it is not JSON."""
        for key in keys[:-1]:
            if not isinstance(values := values.setdefault(key, {}), dict):
                self.error(f"cannot set {'.'.join(keys)}, because {key} is not an object")
        try:
            values[keys[-1]] = json.loads(text)
        except ValueError:
            values[keys[-1]] = text

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message} (see {self.prog} --help)")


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
    parser.add_argument("--config", type=Path, metavar="FILE.yaml", help="values for the options below; flags win")
    engine_group = parser.add_argument_group("engine options")
    for name, field in options.model_fields.items():
        settings: dict[str, Any] = {"metavar": "VALUE"}
        if field.annotation is bool:
            settings = {"action": argparse.BooleanOptionalAction}
        elif name in _JSON_OPTIONS:
            settings = {"type": json_object, "metavar": "JSON"}
        elif get_origin(field.annotation) is Literal:
            settings = {"metavar": "{" + ",".join(get_args(field.annotation)) + "}"}
        elif get_origin(field.annotation) is list:
            settings |= {"nargs": "+", "action": "extend"}
        has_default = isinstance(field.default, str | int | float) and field.default is not False
        described = f"{field.description}{f' Default: {field.default}.' if has_default else ''}"
        flags = [*_SHORT_FLAGS.get(name, ()), f"--{name.replace('_', '-')}"]
        group = engine_group if name in EngineOptions.model_fields else parser
        group.add_argument(*flags, default=argparse.SUPPRESS, help=described, **settings)


def given_options(args: argparse.Namespace, options: type[EngineOptions] = EngineOptions) -> dict[str, Any]:
    """Returns the options that the user set, in the config file or by flag. A flag overrides the file."""
    from_file = {} if args.config is None else read_config(args.config)
    return from_file | {name: value for name, value in vars(args).items() if name in options.model_fields}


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
