"""Reads the request in a batch line, which may have been written for OpenAI or for another provider."""

import math
import re
from typing import Any
from urllib.parse import unquote

from ...api.openai.errors import ApiError
from ...api.openai.protocol import ChatBody, CompletionBody
from ...api.responses.protocol import ResponsesBody
from ...core.errors import name_some

CustomId = str | int | float
LineBody = ChatBody | CompletionBody | ResponsesBody

_ID_KEYS = ("custom_id", "recordId")  # The second is Bedrock's.
# The last three keys are Bedrock's, Anthropic's and Vertex's. They hold a request in the fields of the model's maker.
_BODY_KEYS = ("body", "modelInput", "params", "request")
_LABELS = ("metadata", "service_tier")  # These fields of a maker's request do not change the answer.
# Providers differ in what precedes the endpoint. Mistral's agents and fill-in-the-middle are other endpoints.
_ENDPOINT = re.compile(r"(?:^|/)(?P<chat>chat/)?(?<!agents/)(?<!fim/)completions/*$")
_RESPONSES = re.compile(r"(?:^|/)responses/*$")
_DEPLOYMENT = re.compile(r"(?:^|/)deployments/([^/]+)/")
_SYNONYMS = {"random_seed": "seed", "max_gen_len": "max_tokens", "stop_sequences": "stop"}
# These fields of other providers would change the answer, unless they are empty or false.
_UNSUPPORTED = (
    *("data_sources", "dataSources"),  # These are Azure's.
    *("agent_id", "guardrails", "prompt_mode", "safe_prompt"),  # These are Mistral's.
    *("compound_custom", "reasoning_format", "search_settings"),  # These are Groq's.
    *("mirostat_target", "prompt_truncate_len", "typical_p"),  # These are Fireworks'.
    "safety_model",  # This is Together's.
)


def read_id(fields: dict[str, Any]) -> CustomId | None:
    """Returns the line's id, which is a number or a string that is not empty, or None if it has none."""
    given = next((fields[key] for key in _ID_KEYS if fields.get(key) is not None), None)
    is_number = type(given) is int or (isinstance(given, float) and math.isfinite(given))
    return given if is_number or (isinstance(given, str) and given) else None


def read_model(fields: dict[str, Any]) -> str | None:
    """Returns the model that the line names, even if its request is invalid."""
    body = next((fields[key] for key in _BODY_KEYS if key in fields), None)
    model = (body.get("model") if isinstance(body, dict) else None) or read_deployment(fields)
    return model if isinstance(model, str) else None


def _path(fields: dict[str, Any]) -> str:
    return re.split("[?#]", str(fields.get("url") or ""))[0].strip()


def read_deployment(fields: dict[str, Any]) -> str | None:
    """Returns the deployment in the line's url, which is how Azure names a model."""
    found = _DEPLOYMENT.search(_path(fields))
    return unquote(found[1]) if found else None


def _body_type(fields: dict[str, Any], body: dict[str, Any]) -> type[LineBody]:
    if path := _path(fields):
        if _RESPONSES.search(path):
            return ResponsesBody
        if (endpoint := _ENDPOINT.search(path)) is None:
            routes = "/v1/chat/completions, /v1/completions or /v1/responses"
            raise ApiError(400, f"url must be {routes}, not {path[:200]!r}", "url")
        return ChatBody if endpoint["chat"] else CompletionBody
    if ("messages" in body) == ("prompt" in body):
        found = name_some((name[:64] for name in body), 8) or "no field"
        raise ApiError(400, f"a request without a url needs either messages or prompt; this has {found}", "url")
    return ChatBody if "messages" in body else CompletionBody


def _in_openais_fields(body: dict[str, Any], is_anthropics: bool) -> dict[str, Any]:
    """Returns the body with other providers' fields translated, and refuses those that have no translation."""
    body = dict(body)
    if body.get("typical_p") == 1:  # This value keeps every token.
        del body["typical_p"]
    if body.get("tool_choice") == "any":  # This is Mistral's and Fireworks' word.
        body["tool_choice"] = "required"
    for name in _UNSUPPORTED:
        if body.pop(name, None):
            raise ApiError(400, f"{name} is not supported", name)
    for name, own_name in _SYNONYMS.items():
        if (value := body.pop(name, None)) is not None:
            if body.get(own_name) not in (None, value):
                raise ApiError(400, f"{name} and {own_name} differ", name)
            body[own_name] = value
    if isinstance(messages := body.get("messages"), list):
        if system := body.pop("system", None):
            body["messages"] = [{"role": "system", "content": system}, *messages]
        match messages:
            # Anthropic always continues a last assistant turn. Mistral asks for it with prefix, and Qwen with partial.
            case [*_, {"role": "assistant"} as last] if is_anthropics or last.get("prefix") or last.get("partial"):
                body |= {"continue_final_message": True, "add_generation_prompt": False}
    body.pop("anthropic_version", None)
    return body


def read_request(fields: dict[str, Any]) -> LineBody:
    """Returns the line's request, or raises the error that goes into its output line."""
    if (method := str(fields.get("method") or "POST")).strip().upper() != "POST":
        raise ApiError(400, f"method must be POST, not {method[:64]!r}", "method")
    if (key := next((key for key in _BODY_KEYS if key in fields), None)) is None:
        raise ApiError(400, "the line has no body", "body")
    if not isinstance(given := fields[key], dict):
        raise ApiError(400, f"the {key} must be a JSON object")
    body = _in_openais_fields(given, is_anthropics=key == "params" or "anthropic_version" in given)
    request = _body_type(fields, body).model_validate(body)
    # In a maker's own request, an unknown field is a setting that we would miss, so a warning is not enough.
    unknown = [name for name, value in (request.model_extra or {}).items() if value is not None and name not in _LABELS]
    if key != "body" and unknown:
        raise ApiError(400, f"{unknown[0][:64]} is not supported in {key}", unknown[0][:64])
    if request.stream:
        raise ApiError(400, "a batch cannot be streamed", "stream")
    for name in ("previous_response_id", "background") if isinstance(request, ResponsesBody) else ():
        if getattr(request, name):
            raise ApiError(400, f"{name} is not supported in a batch, which stores no responses", name)
    return request
