"""Reads `--config FILE.yaml`: a mapping from the flags' names to their values."""

from pathlib import Path
from typing import Any

import yaml

from ..core.errors import ConfigError
from ..core.files import read_text


def read_config(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        values = yaml.safe_load(text)
        node = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        # The error's own text is left out because it quotes the line, which may hold the API key.
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise ConfigError(
            f"{path}{where}: not valid YAML: {getattr(error, 'problem', 'a forbidden character')}"
        ) from None
    if values is None or node is None:
        return {}
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold a mapping, with lines such as 'port: 8000'")
    names = [str(key.value).replace("-", "_") for key, _ in node.value]
    if repeated := [name for name in names if names.count(name) > 1]:  # YAML would silently keep the last value.
        raise ConfigError(f"{path} sets {repeated[0]} more than once")
    return {str(name).replace("-", "_"): value for name, value in values.items()}
