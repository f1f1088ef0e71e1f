"""Writes the fields that a row gains. Their names, and their values in a failed row, are those of `ray.data.llm`."""

import reprlib
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ..api.outputs import Logprob, RequestOutput
from ..core.errors import OutriderError
from ..core.sampling_params import SamplingParams
from .rows import CONSUMED_FIELDS, ERROR_FIELD, Row

_MAX_FAILED_PROMPT = 500  # A failed row keeps this many characters of its prompt.


def carried(row: Row) -> Row:
    """Returns the columns of a row that go on to the output."""
    return {field: value for field, value in row.items() if field not in CONSUMED_FIELDS}


def _logprobs(tables: Sequence[dict[int, Logprob] | None] | None) -> list[Any] | None:
    if tables is None:
        return None
    return [table and {token_id: asdict(logprob) for token_id, logprob in table.items()} for table in tables]


def answered_row(row: Row, output: RequestOutput, params: SamplingParams, batch_uuid: str) -> Row:
    sample = output.outputs[0]
    metrics = output.metrics
    assert metrics.finished_time is not None
    return carried(row) | {
        "prompt": output.prompt or "",
        "prompt_token_ids": output.prompt_token_ids,
        "num_input_tokens": len(output.prompt_token_ids),
        "generated_tokens": sample.token_ids,
        "generated_text": sample.text,
        "num_generated_tokens": len(sample.token_ids),
        "embeddings": None,
        "metrics": {
            "arrival_time": metrics.arrival_time,
            "first_scheduled_time": metrics.first_scheduled_time,
            "first_token_time": metrics.first_token_time,
            "finished_time": metrics.finished_time,
            "finish_reason": sample.finish_reason,
            "num_cached_tokens": output.num_cached_tokens,
            "num_draft_tokens": metrics.speculation.num_draft_tokens,
            "num_accepted_tokens": metrics.speculation.num_accepted_tokens,
        },
        "logprobs": _logprobs(sample.logprobs),
        "prompt_logprobs": _logprobs(output.prompt_logprobs),
        "request_id": int(output.request_id),
        "batch_uuid": batch_uuid,
        "time_taken_llm": metrics.finished_time - metrics.arrival_time,
        "params": str(params),
        ERROR_FIELD: "",
    }


def _storable(value: object) -> str:
    """Returns a value as text that Arrow can store, which excludes lone surrogates."""
    return str(value).encode(errors="backslashreplace").decode()


def _is_message(given: object) -> bool:
    """True if a message's role and content have types that a good row's could have."""
    match given:
        case {"role": str(), "content": str(text)}:
            return text == _storable(text)
        case {"role": str(), **fields}:
            return isinstance(fields.get("content"), list | None)
    return False


def failed_row(row: Row, error: OutriderError, batch_uuid: str) -> Row:
    """Returns a row with its error, and with empty values in place of an answer.

    A field of the wrong type becomes text, because Arrow could not store it in one column with the good rows' values.
    """
    row = carried(row)
    prompt = row.get("prompt")
    if row.get("model") is not None:
        row["model"] = _storable(row["model"])
    messages = row.get("messages")
    if messages is not None and not (isinstance(messages, list) and all(map(_is_message, messages))):
        prompt = messages
        row["messages"] = None
    return row | {
        "prompt": "" if prompt is None else _storable(prompt)[:_MAX_FAILED_PROMPT],
        "prompt_token_ids": None,
        "num_input_tokens": 0,
        "generated_tokens": [],
        "generated_text": "",
        "num_generated_tokens": 0,
        "embeddings": None,
        "metrics": None,
        "logprobs": None,
        "prompt_logprobs": None,
        "request_id": -1,
        "batch_uuid": batch_uuid,
        "time_taken_llm": -1.0,
        "params": "",
        ERROR_FIELD: _storable(f"{type(error).__name__}: {error}"),
    }


def job_error(row: Row, error: OutriderError) -> OutriderError:
    """Returns the error with which a bad row fails the job. It shows the row, since a dataset has no line numbers."""
    brief = reprlib.Repr()
    brief.maxdict = 12
    brief.maxstring = 80
    advice = "should_continue_on_error=True would keep the job going"
    return type(error)(f"{error}. The row is {brief.repr(row)}; {advice}", error.param)
