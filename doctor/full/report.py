"""This module writes the JSON results file, and its summary for the terminal."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...core.errors import ConfigError
from ...core.files import read_json

VERSION = 1
PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"

Fields = dict[str, Any]
# A record names one of a stage's two lists, "checks" or "measurements", and holds the fields to add to it.
Record = tuple[str, Fields]

_HEADLINES = ("step_ms", "floor_ms", "device_ms", "host_ms")


def _for_json(value: Any) -> Any:
    """Rounds each float to four digits. JSON has no NaN or infinity, so those become null."""
    if isinstance(value, float):
        return float(f"{value:.4g}") if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _for_json(inner) for key, inner in value.items()}
    return [_for_json(inner) for inner in value] if isinstance(value, list | tuple) else value


def add(result: Fields, record: Record) -> Fields:
    """Adds a record to a stage's result, and returns its fields as they are stored."""
    kind = record[0]
    fields = _for_json(record[1])
    earlier = next((other for other in result[kind] if other["name"] == fields["name"]), None)
    if kind == "measurements" and earlier is not None:
        earlier |= fields
    else:
        result[kind].append(fields)
    return dict(fields)


def status_of(result: Fields) -> str:
    statuses = {check["status"] for check in result["checks"]}
    if FAILED in statuses:
        return FAILED
    return PASSED if PASSED in statuses or result["measurements"] else SKIPPED


def describe(fields: Fields) -> str:
    """Returns the progress line for one check or measurement."""
    if "status" in fields:
        status = fields["status"].upper() if fields["status"] == FAILED else fields["status"]
        return f"  {status:<9}{fields['name']}{': ' if fields['detail'] else ''}{fields['detail']}"
    figures = ", ".join(f"{key} {value:g}" for key, value in fields.items() if isinstance(value, int | float))
    return f"  {'measured':<9}{fields['name']}: {figures}"


class Report:
    """The results file. `machine` describes what the stages run on: the device, the dtype and the versions."""

    def __init__(self, path: Path, machine: Fields) -> None:
        self.path = path
        self._machine = machine
        self.stages: dict[str, Fields] = {}

    def keep_earlier_stages(self) -> None:
        """Loads the stages that the file already holds, so that repeating one loses none of the others."""
        if not self.path.exists():
            return
        earlier = read_json(self.path, ConfigError)
        if earlier.get("version") != VERSION or not isinstance(earlier.get("stages"), dict):
            raise ConfigError(f"{self.path} is not a doctor's report of version {VERSION}; name another --output")
        if differing := [key for key, value in self._machine.items() if earlier.get(key) != value]:
            raise ConfigError(
                f"{self.path} is from a run that differs in {', '.join(differing)}; name another --output"
            )
        self.stages = earlier["stages"]

    def save(self) -> None:
        """Replaces the file atomically, so that it is valid whenever the run is stopped."""
        text = json.dumps({"version": VERSION, **self._machine, "stages": self.stages}, indent=1)
        target = self.path.resolve()
        if target.exists() and not target.is_file():  # A rename would destroy a device such as /dev/null.
            raise ConfigError(f"cannot write {self.path}: it is not a regular file")
        partial = Path(f"{target}.partial")
        try:
            partial.write_text(text + "\n")
            os.replace(partial, target)
        except OSError as error:
            raise ConfigError(f"cannot write {self.path}: {error.strerror}") from None

    def summary(self, names: list[str]) -> Iterator[str]:
        """Yields the lines of a table for these stages, and then the first failure of each."""
        results = {name: self.stages[name] for name in names}
        steps = [figures for result in results.values() for figures in result["measurements"] if "step_ms" in figures]
        if steps and self._machine["measured_gpu"]:
            yield f"\n{'step':<48}" + "".join(f"{key:>11}" for key in _HEADLINES)
            for step in steps:
                yield f"{step['name']:<48}" + "".join(f"{step.get(key) or '-':>11}" for key in _HEADLINES)
        yield f"\n{'stage':<13}{'result':<9}{'seconds':>8}{PASSED:>8}{FAILED:>8}{SKIPPED:>9}{'measured':>10}"
        for name, result in results.items():
            counts = Counter(check["status"] for check in result["checks"])
            yield (
                f"{name:<13}{result['status']:<9}{result['seconds']:>8.1f}{counts[PASSED]:>8}{counts[FAILED]:>8}"
                f"{counts[SKIPPED]:>9}{len(result['measurements']):>10}"
            )
        for name, result in results.items():
            if failures := [check for check in result["checks"] if check["status"] == FAILED]:
                more = f" (and {len(failures) - 1} more)" if len(failures) > 1 else ""
                yield f"The stage {name} FAILED: {failures[0]['name']}: {failures[0]['detail']}{more}"
