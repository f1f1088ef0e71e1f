"""Reads the fields of a row into a request for the engine."""

import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar, Literal

from pydantic import PositiveInt

from ..api import storage
from ..api.inputs.chat import ChatOptions
from ..api.inputs.prompts import Prepared, RequestBuilder
from ..core.errors import AdapterError, OutriderError, RequestError
from ..core.lora_request import LoRARequest
from ..core.sampling_params import SamplingParams
from ..core.settings import Settings
from .config import RowSettings
from .rows import MULTIMODAL_FIELDS, Row


class _Tokenization(Settings):
    """The keys of a row's `tokenization_kwargs`."""

    _error: ClassVar[type[OutriderError]] = RequestError
    _kind: ClassVar[str] = "tokenization_kwargs key"

    truncation: bool = False
    max_length: PositiveInt | None = None
    truncation_side: Literal["left", "right"] = "left"

    def apply(self, token_ids: list[Any]) -> list[Any]:
        if self.truncation != (self.max_length is not None):
            raise RequestError("tokenization_kwargs needs truncation=True and max_length together")
        if self.max_length is None:
            return token_ids
        return token_ids[-self.max_length :] if self.truncation_side == "left" else token_ids[: self.max_length]


def _keys(field: str, given: object) -> dict[str, Any]:
    if not (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
        raise RequestError(f"{field} must be a dict of settings, not {reprlib.repr(given)}", field)
    return dict(given)


def adapter_of(row: Row, settings: RowSettings) -> LoRARequest | None:
    """Returns the adapter that the row's `model` names, or None for the base model."""
    name = row.get("model")
    if not isinstance(name, str | None):
        raise AdapterError(f"model must be a string, not {reprlib.repr(name)}", "model")
    if not name or name == settings.base_name:
        return None
    if settings.adapter_root is None:
        return LoRARequest(name, 1, name)
    if name.startswith("/") or storage.is_url(name) or ".." in name.split("/"):
        raise AdapterError(f"model={name!r} is outside dynamic_lora_loading_path", "model")
    return LoRARequest(name, 1, f"{settings.adapter_root}/{name}")


def _sampling_params(row: Row, builder: RequestBuilder, settings: RowSettings) -> SamplingParams:
    given = row.get("sampling_params")
    if given is None:
        given = builder.default_sampling_params()
    keys = _keys("sampling_params", vars(given) if isinstance(given, SamplingParams) else given)
    # None means the default, except that max_tokens=None means no limit.
    keys = {key: value for key, value in keys.items() if value is not None or key == "max_tokens"}
    if isinstance(pairs := keys.get("logit_bias"), list):  # A column of Arrow's map type gives a list of pairs.
        with suppress(TypeError, ValueError):  # SamplingParams refuses any other list.
            keys["logit_bias"] = dict(pairs)
    if settings.detokenizes:  # Ray's examples turn it off in the engine, and count on the stage for the text.
        keys["detokenize"] = True
    params = SamplingParams(**keys)
    if params.n > 1:
        raise RequestError(f"n={params.n} is not supported, since a row holds one answer; repeat the row instead", "n")
    return params


def _chat_prompt(row: Row, builder: RequestBuilder, settings: RowSettings) -> dict[str, Any]:
    if (messages := row.get("messages")) is None:
        raise RequestError("the row has no messages; to give a prompt instead, set chat_template_stage=False")
    match messages:
        case [*_, {"role": "assistant"}]:
            is_prefill = True
        case _:
            is_prefill = False
    variables = dict(settings.chat_template_kwargs)
    options = ChatOptions(
        settings.chat_template,
        add_generation_prompt=not is_prefill,
        continue_final_message=is_prefill,
        tools=variables.pop("tools", None),
        chat_template_kwargs=variables,
    )
    return builder.chat_prompt(messages, options)


def _token_ids(given: object) -> list[Any]:
    """Returns a `tokenized_prompt`, whose ids numpy or pandas may have turned into floats."""
    if not isinstance(given, list):
        raise RequestError(f"tokenized_prompt must be a list of token ids, not {reprlib.repr(given)}")
    return [int(item) if isinstance(item, float) and item.is_integer() else item for item in given]


def _prompt(row: Row, builder: RequestBuilder, settings: RowSettings) -> dict[str, Any]:
    """Returns the prompt with its token ids. As in ray.data.llm, an enabled stage replaces the field it writes."""
    prompt = _chat_prompt(row, builder, settings) if settings.applies_template else {"prompt": row.get("prompt")}
    text = prompt["prompt"]
    if not isinstance(text, str | None):
        raise RequestError(f"prompt must be a string, not {reprlib.repr(text)}", "prompt")
    if row.get("tokenized_prompt") is not None and not (settings.tokenizes and text):
        token_ids = _token_ids(row["tokenized_prompt"])
    elif text is None:
        raise RequestError("the row has neither a prompt nor a tokenized_prompt", "prompt")
    elif settings.applies_template:
        token_ids = _token_ids(prompt["prompt_token_ids"])
    else:
        token_ids = builder.encode(text, add_special_tokens=True)
    tokenization = _Tokenization(**_keys("tokenization_kwargs", row.get("tokenization_kwargs") or {}))
    return {"prompt": text, "prompt_token_ids": tokenization.apply(token_ids)}


def prepare(row: Row, builder: RequestBuilder, settings: RowSettings) -> tuple[Prepared, SamplingParams]:
    """Returns the row's request and the sampling settings in it. It raises RequestError for a bad row."""
    for field in MULTIMODAL_FIELDS:
        if row.get(field) is not None and row[field] != {}:
            raise RequestError(f"the row has {field}, but only text is supported", field)
    params = _sampling_params(row, builder, settings)
    return builder.prepare(_prompt(row, builder, settings), params), params
