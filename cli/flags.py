"""Command-line flags for the engine's options."""

import argparse
import json
from collections.abc import Collection
from typing import Any, Literal, NoReturn, get_args, get_origin

from ..core.errors import ConfigError
from ..core.options import EngineOptions
from ..core.settings import unknown_name

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Parser(argparse.ArgumentParser):
    """Takes --a_b for --a-b, and reports a mistake in one line."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        known, words = self._option_string_actions, []
        for index, word in enumerate(args):
            if word == "--":
                words += args[index:]
                break
            flag, equals, value = word.partition("=")
            if flag.startswith("--") and " " not in flag:
                flag = flag.replace("_", "-")
                if self._subparsers is None and flag not in known:
                    self.error(unknown_name("option", flag, known))
            words.append(flag + equals + value)
        return super().parse_known_args(words, namespace)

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


def add_engine_flags(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    """Values stay strings here: EngineOptions converts and checks them, as it does for every other caller."""
    group = parser.add_argument_group("engine options")
    for name, field in EngineOptions.model_fields.items():
        if name in without:
            continue
        settings: dict[str, Any] = {"metavar": "VALUE"}
        if field.annotation is bool:
            settings = {"action": argparse.BooleanOptionalAction}
        elif name == "speculative_config":
            settings = {"type": json_object, "metavar": "JSON"}
        elif get_origin(field.annotation) is Literal:
            settings = {"metavar": "{" + ",".join(get_args(field.annotation)) + "}"}
        has_default = not field.is_required() and field.default not in (None, False)
        described = f"{field.description}{f' Default: {field.default}.' if has_default else ''}"
        group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, help=described, **settings)


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """The options that were given."""
    return {name: value for name, value in vars(args).items() if name in EngineOptions.model_fields}


def with_default_models(options: dict[str, Any]) -> dict[str, Any]:
    """The default target comes with its draft, unless another proposer is named."""
    options = {"model": DEFAULT_TARGET, **options}
    speculation = options.get("speculative_config") or {}
    names_proposer = "speculative_model" in options or "model" in speculation
    if options["model"] == DEFAULT_TARGET and not names_proposer and speculation.get("method") in (None, "draft_model"):
        options["speculative_config"] = {**speculation, "model": DEFAULT_DRAFT}
    return options
