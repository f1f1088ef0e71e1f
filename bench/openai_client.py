"""A client for any server with OpenAI's API. It streams answers, and notes when each chunk arrives."""

import json
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError

from ..core.errors import OutriderError, first_line
from .config import CHAT_ENDPOINT, ClientOptions
from .workload import Case, Limits

_OUTPUT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")
_MAX_CAUSE_LENGTH = 200


class ServerError(OutriderError):
    """A server gave no usable answer to one request. The message is the cause, without the server's address."""


@dataclass(frozen=True, slots=True)
class StreamedAnswer:
    """A complete answer. Its times are readings of the clock, and its counts are the server's own."""

    text: str
    chunk_times: list[float]  # These are the chunks with output, or else the last chunk alone.
    finished_at: float
    num_tokens: int
    num_prompt_tokens: int


def _as_cause(text: str) -> str:
    """Returns a server's text as one short line that is safe to print."""
    line = " ".join(text.split())[:_MAX_CAUSE_LENGTH]
    return "".join(character if character.isprintable() else "?" for character in line)


def _error_message(body: str) -> str:
    """Returns the message of an error body in OpenAI's form, and any other body whole."""
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body


async def read_stream(lines: AsyncIterable[bytes], clock: Callable[[], float] = time.perf_counter) -> StreamedAnswer:
    """Reads the server-sent events of either endpoint. A stream that reports an error or is cut off raises."""
    pieces: list[str] = []
    chunk_times: list[float] = []
    finished_at = None
    usage = None
    async for line in lines:
        if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"", b"[DONE]"):
            continue
        now = clock()
        event = json.loads(data)
        if event.get("error"):
            raise ServerError(_as_cause(f"error in the stream: {_error_message(data.decode())}"))
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {"content": choice.get("text")}
            if any(map(delta.get, _OUTPUT_FIELDS)):  # Some servers send the role before any token exists.
                chunk_times.append(now)
                pieces.append(delta.get("content") or "")
            if (reason := choice.get("finish_reason")) in ("abort", "error"):
                raise ServerError(f"the answer ended with the finish_reason {reason!r}")
            if reason:
                finished_at = now
    if finished_at is None:
        raise ServerError("the response ended without a streamed finish_reason")
    if usage is None:  # Chunks cannot be counted in place of tokens, since one may hold several.
        raise ServerError("the stream has no usage, although stream_options.include_usage asks for it")
    counts = (int(usage["completion_tokens"]), int(usage["prompt_tokens"]))
    return StreamedAnswer("".join(pieces), chunk_times or [finished_at], finished_at, *counts)


class OpenAIClient:
    """Each request has a connection of its own, so none waits for a pool or meets one that the server has closed."""

    def __init__(self, url: str, options: ClientOptions) -> None:
        self._root = url.rstrip("/").removesuffix("/v1")
        self._options = options
        self._headers = {"Authorization": f"Bearer {options.api_key}"} if options.api_key else {}
        self.url = self._root + "/v1"

    @asynccontextmanager
    async def _request(self, method: str, route: str, body: object = None) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a successful response. Any failure, also while the caller reads it, becomes a ServerError."""
        limit_s = self._options.request_timeout
        timeout = aiohttp.ClientTimeout(total=limit_s)
        try:
            async with aiohttp.request(
                method, self._root + route, json=body, headers=self._headers, timeout=timeout
            ) as response:
                if response.status != 200:
                    message = _error_message(await response.text(errors="replace"))
                    advice = " (see --api-key)" if response.status == 401 else ""
                    raise ServerError(_as_cause(f"HTTP {response.status}: {message}") + advice)
                yield response
        except TimeoutError:
            raise ServerError(f"no complete answer within {limit_s:g} s") from None
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            raise ServerError(_as_cause(first_line(error))) from error
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            raise ServerError(_as_cause(f"the response is not in OpenAI's form: {error!r}")) from error

    async def models(self) -> list[str]:
        """Returns the names that the server lists, of which there is at least one."""
        async with self._request("GET", "/v1/models") as response:
            if names := [card["id"] for card in (await response.json())["data"]]:
                return names
        raise ServerError("it lists no models")

    async def stream(self, model: str, case: Case, limits: Limits, cache_salt: str) -> StreamedAnswer:
        """Asks for a greedy answer to one prompt, and reads it to its end."""
        body: dict[str, Any] = {"model": model, "max_tokens": limits.max_tokens, "cache_salt": cache_salt}
        body |= {"messages": case.messages} if self._options.endpoint == CHAT_ENDPOINT else {"prompt": case.prompt}
        body |= {"temperature": 0, "repetition_penalty": 1, "stream": True, "stream_options": {"include_usage": True}}
        if limits.ignore_eos:
            body["ignore_eos"] = True
        if case.prediction is not None:
            body["prediction"] = {"type": "content", "content": case.prediction}
        body = {key: value for key, value in (body | self._options.extra_body).items() if value is not None}
        async with self._request("POST", self._options.endpoint, body) as response:
            return await read_stream(response.content)
