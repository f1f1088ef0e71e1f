"""The argument parser. It takes vLLM's spellings of flags, and raises a one-line ConfigError."""

import argparse
import re
from collections import deque
from collections.abc import Collection
from typing import Any, NoReturn

from ..core import vllm_options as vllm
from ..core.errors import ConfigError
from ..core.settings import unknown_name
from ..core.vllm_spellings import parse_json, sort_options

JSON_OPTIONS = ("speculative_config", "hf_overrides", "override_generation_config", "default_chat_template_kwargs")


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


# This maps the flags of vLLM's options to their names.
_VLLM_FLAGS = {flag_of(name): name for name in vllm.NAMES} | {flag_of(f"no_{name}"): name for name in vllm.SWITCHES}


def _take_values(words: deque[str]) -> list[str]:
    """Removes and returns the words up to the next flag."""
    values = []
    while words and not re.match(r"--|-[a-zA-Z]", words[0]):
        values.append(words.popleft())
    return values


class Parser(argparse.ArgumentParser):
    """Like vLLM's parser, it reads `--a_b` as `--a-b`, and lets `--flag.key VALUE` set one key of a JSON object.

    A command that has engine options sets `option_fields`. The flags of vLLM that it lacks are then gathered by name in
    the result's `vllm_options`, for the options class to judge. They stay out of the help.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)
        self.option_fields: Collection[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._subparsers is not None:
            return super().parse_known_args(args, namespace)
        own = self._option_string_actions
        known = {*own, *(_VLLM_FLAGS if self.option_fields else ())}
        words = []
        dotted = []
        unknown = []
        of_vllm: dict[str, Any] = {}
        remaining = deque(args)
        while remaining and remaining[0] != "--":
            word = remaining.popleft()
            flag, path, value = self._split(word, known)
            if flag is None:
                words.append(word)
            elif flag in own and not path:
                words.append(flag if value is None else f"{flag}={value}")
            elif flag in own and own[flag].dest in JSON_OPTIONS:
                dotted.append((f"{own[flag].dest}.{path}", self._one_value(flag, value, remaining)))
            elif flag in own or flag not in known:
                unknown.append(unknown_name("option", f"{flag}.{path}" if path else flag, known))
                _take_values(remaining)
            elif path:
                of_vllm[f"{_VLLM_FLAGS[flag]}.{path}"] = self._one_value(flag, value, remaining)
            else:
                of_vllm[_VLLM_FLAGS[flag]] = self._vllm_value(flag, value, remaining)
        if unknown:
            self.error("; ".join([*unknown, *sort_options(of_vllm, self.option_fields, as_flags=True).problems]))
        parsed, extras = super().parse_known_args([*words, *remaining], namespace)
        for path, text in dotted:
            self._set_key(vars(parsed), path, text)
        if self.option_fields:
            parsed.vllm_options = of_vllm
        return parsed, extras

    def _split(self, word: str, known: set[str]) -> tuple[str | None, str, str | None]:
        """Returns a word's long flag, its dotted path and the value after its `=`. Any other word has no flag."""
        if self.option_fields and re.fullmatch(r"-O\d", word):
            word = f"-O={word[2:]}"
        head, equals, value = word.partition("=")
        flag, _, path = head.partition(".")
        if self.option_fields:
            flag = vllm.SHORT_FLAGS.get(flag, flag)
        if not flag.startswith("--") or " " in head:
            return None, "", None
        flag = flag.replace("_", "-")
        # vLLM takes the start of a flag for the whole, as in `--tensor-parallel 2`. Here only the last of three
        # words or more may be left out, because `--max-seq-len` does not mean `--max-seq-len-to-capture`.
        if flag not in known and "-" in flag[2:]:
            longer = [other for other in known if other.startswith(f"{flag}-")]
            if len(longer) == 1 and longer[0].rpartition("-")[0] == flag:
                flag = longer[0]
        return flag, path, value if equals else None

    def _one_value(self, flag: str, value: str | None, remaining: deque[str]) -> str:
        if value is None and (not remaining or remaining[0].startswith("--")):
            self.error(f"argument {flag}: expected one argument")
        return remaining.popleft() if value is None else value

    def _vllm_value(self, flag: str, value: str | None, remaining: deque[str]) -> Any:
        name = _VLLM_FLAGS[flag]
        if name in vllm.SWITCHES:
            if value is not None:
                self.error(f"argument {flag}: it takes no value")
            return flag == flag_of(name)
        if name in vllm.LISTS and value is None:
            return _take_values(remaining) or True
        return self._one_value(flag, value, remaining)

    def _set_key(self, values: dict[str, Any], path: str, text: str) -> None:
        """Sets a nested key to the text's JSON value, or to the text itself. A key that ends in `+` grows a list."""
        *parents, last = path.split(".")
        for key in parents:
            if not isinstance(values := values.setdefault(key, {}), dict):
                self.error(f"cannot set {path}, because {key} is not an object")
        if not last.endswith("+"):
            values[last] = parse_json(text)
        elif isinstance(items := values.setdefault(last[:-1], []), list):
            items.extend(map(parse_json, text.split(",")))
        else:
            self.error(f"cannot add to {path[:-1]}, because it is not a list")

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message} (see {self.prog} --help)")
