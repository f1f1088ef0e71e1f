"""Reads options as vLLM spells them, and sorts out those that have no effect or are refused."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from . import vllm_options as vllm
from .errors import ConfigError
from .settings import unknown_name

_TRUE = ("true", "1", "yes", "on")
_EMPTY = ("", "None", "[]", "{}")


def parse_json(value: Any) -> Any:
    """Returns the value of a string that is JSON, and anything else unchanged."""
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value)
    return value


def parse_size(value: Any) -> Any:
    """Expands a number with a suffix: k, m, g and t are powers of 1000, and K, M, G and T are powers of 1024."""
    if not isinstance(value, str) or not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", value.strip())):
        return value
    number, suffix = match.groups()
    base = 1000 if suffix.islower() else 1024
    return int(Decimal(number) * base ** ("kmgt".index(suffix.lower()) + 1))


def _is_on(value: Any) -> bool:
    return str(value).lower() in _TRUE


def _is_off(value: Any) -> bool:
    return str(value).lower() in ("false", "0", "no", "off")


def _set_once(values: dict[str, Any], path: str, value: Any, given_as: str) -> None:
    """Sets an option, or with a dotted path one key of its object. Another value in that place is an error."""
    *parents, last = path.split(".")
    for key in parents:
        parent = deepcopy(parse_json(values.get(key))) or {}  # The caller's own object must not change.
        if not isinstance(parent, dict):
            raise ConfigError(f"cannot set {path}, because {key} is not an object")
        values[key] = parent
        values = parent
    if values.get(last) is not None and str(values[last]) != str(value):
        raise ConfigError(f"{given_as} contradicts {path}={values[last]!r}")
    values[last] = value


def without_negations(given: Mapping[str, Any]) -> dict[str, Any]:
    """Turns `no_x: true`, which config files copy from the flag `--no-x`, into `x: false`."""
    negated = [name for name, value in given.items() if name.startswith("no_") and (_is_on(value) or _is_off(value))]
    values = {name: value for name, value in given.items() if name not in negated}
    for name in negated:
        if _is_on(given[name]):  # As in vLLM, `no_x: false` says nothing.
            _set_once(values, name.removeprefix("no_"), False, name)
    return values


def respelled(given: Mapping[str, Any], fields: Collection[str]) -> dict[str, Any]:
    """Returns the options with vLLM's other names and its dotted keys replaced by the fields that serve them."""
    values = without_negations(given)
    for name in [name for name in values if name not in fields]:
        path = vllm.NESTED.get(name) or next((own for own in vllm.RENAMED.get(name, ()) if own in fields), name)
        if (path != name or "." in name) and (value := values.pop(name)) is not None:
            _set_once(values, path, parse_json(value) if "." in path else value, name)

    structured = parse_json(values.get("structured_outputs_config"))
    if isinstance(structured, dict) and structured.get("reasoning_parser") and "reasoning_parser" in fields:
        values["structured_outputs_config"] = {**structured, "reasoning_parser": None}
        _set_once(values, "reasoning_parser", structured["reasoning_parser"], "structured_outputs_config")
    return values


@dataclass
class SortedOptions:
    served: dict[str, Any] = field(default_factory=dict)
    without_effect: list[str] = field(default_factory=list)  # Each item is an option as the log line shows it.
    problems: list[str] = field(default_factory=list)  # Each item is a clause of the error.


def _is_harmless(name: str, value: Any, given: Mapping[str, Any]) -> bool:
    """True if an option that has no field can be left out without changing a result."""
    if name == "guided_decoding_backend":  # Options after a colon, such as disable-any-whitespace, change the grammar.
        return str(value).partition(":")[2] in ("", "no-fallback")
    if name in vllm.WITHOUT_EFFECT:
        return True
    if name in vllm.REFUSED_SWITCHES:
        return _is_off(value)
    if name == "tokenizer_revision":
        return given.get("tokenizer") is None and value == (given.get("revision") or "main")
    if name == "structured_outputs_config" and isinstance(keys := parse_json(value), dict):
        return not any(setting for key, setting in keys.items() if key not in ("backend", "disable_fallback"))
    return str(value) in (*_EMPTY, *map(str, vllm.REFUSED_SETTINGS[name]))


def _shown(name: str, value: Any, as_flag: bool) -> str:
    """Returns an option for a message. It has a value only if that decided its class, and so never a secret."""
    has_served_values = name != "hf_token" and vllm.REFUSED_SETTINGS.get(name)
    shows_value = has_served_values or name in ("load_format", "guided_decoding_backend")
    if not as_flag:
        return name + (f"={value!r}" if shows_value else "")
    negation = "no-" if name in vllm.SWITCHES and _is_off(value) else ""
    return f"--{negation}{name.replace('_', '-')}" + (f" {value}" if shows_value else "")


def _with_advice(name: str, text: str) -> str:
    return f"{text} ({vllm.ADVICE[name]})" if name in vllm.ADVICE else text


def sort_options(given: Mapping[str, Any], fields: Collection[str], as_flags: bool = False) -> SortedOptions:
    """Puts each option in its class. With `as_flags`, the messages spell vLLM's options as flags."""
    result = SortedOptions()
    refused = []
    values = respelled(given, fields)
    for name, value in values.items():
        if name == "load_format" and value in vllm.LOADERS:
            result.without_effect.append(_shown(name, value, as_flags))
        elif name == "speculative_config" and isinstance(keys := parse_json(value), dict):
            unused = vllm.SPECULATIVE_KEYS_WITHOUT_EFFECT
            result.served[name] = {key: setting for key, setting in keys.items() if key not in unused}
            result.without_effect += [f"{_shown(name, value, as_flags)}.{key}" for key in keys if key in unused]
        elif name in fields:
            result.served[name] = value
        elif name not in vllm.NAMES:
            result.problems.append(unknown_name("option", name, [*fields, *vllm.NAMES]))
        elif value is None:  # None means "the default" in vLLM's signatures.
            continue
        elif not _is_harmless(name, value, values):
            refused.append(_with_advice(name, _shown(name, value, as_flags)))
        else:
            text = _shown(name, value, as_flags)
            result.without_effect.append(_with_advice(name, text) if name in vllm.WITHOUT_EFFECT else text)
    if refused:
        result.problems.append(f"Outrider does not support {', '.join(refused)}")
    return result
