"""Lists the public surface, one fact a line. A later release may add lines, and must keep every earlier one."""

import contextlib
import inspect
import io
import re
from typing import is_typeddict

from pydantic import BaseModel

import outrider
from outrider.cli.main import main
from outrider.core.options import EngineOptions, SpeculativeConfig
from outrider.core.service_options import ServerOptions
from outrider.deploy.metrics import Metrics
from outrider.deploy.routes import build_routes
from outrider.deploy.serve import build_app

_PLAIN = (bool, int, float, str, type(None))


def _default(value):
    return f" = {value!r}" if isinstance(value, _PLAIN) else ""


def _parameters(name, function):
    yield name
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self" and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {index}"
            yield f"{name}: {parameter.name}{_default(parameter.default)}, {place}"


def _fields(name, model):
    return [f"{name}: {key}{_default(field.default)}" for key, field in model.model_fields.items()]


def _python():
    for name in outrider.__all__:
        value = getattr(outrider, name)
        yield f"outrider.{name}"
        if issubclass(value, Exception):
            yield from (f"outrider.{name} is a {base.__name__}" for base in value.__mro__[1:-2])
            continue
        if is_typeddict(value):
            yield from (f"{name}: {key}" for key in value.__annotations__)
            continue
        is_model = issubclass(value, BaseModel)
        yield from _fields(name, value) if is_model else _parameters(f"{name}()", value)
        for key, member in inspect.getmembers_static(value):
            if not key.startswith("_") and not (is_model and hasattr(BaseModel, key)):
                yield from _parameters(f"{name}.{key}()", member) if inspect.isfunction(member) else [f"{name}.{key}"]
    yield from _fields("engine option", EngineOptions)
    yield from _fields("speculative_config", SpeculativeConfig)
    yield from _parameters("build_app()", build_app)
    yield from _fields("build_app's args", ServerOptions)


def _help(*command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return printed.getvalue()


def _commands():
    for command in [None, *re.findall(r"^ {4}([a-z][\w-]+)", _help(), re.M)]:
        words = [command] if command else []
        usage = _help(*words).partition("\n\n")[0]
        yield from (" ".join(["outrider", *words, flag]) for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage))


def _routes():
    options = ServerOptions(model="model", lora_root="adapters", allow_runtime_lora_updating=True)
    schema = build_routes(None, None, options).openapi()
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            yield (route := f"{method.upper()} {path}")
            if "requestBody" in operation:
                body = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
                yield from (f"{route}: {field}" for field in schema["components"]["schemas"][body]["properties"])


def _metrics():
    for name, kind in re.findall(r"^# TYPE (\S+) (\w+)$", Metrics("model", "engine", 1).text(), re.M):
        if not name.endswith("_created"):
            yield f"metric {name} is a {kind}"


def describe():
    """Returns the sorted facts about the Python names, the commands' flags, the routes and the metrics."""
    return sorted({*_python(), *_commands(), *_routes(), *_metrics()})
