"""How one request samples and when it stops."""

from dataclasses import fields
from enum import IntEnum
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from .errors import OutriderError, RequestError
from .limits import check_sizes
from .repetition import RepetitionDetectionParams
from .settings import Settings, unknown_name
from .structured_outputs import StructuredOutputsParams

_Word = Annotated[str, Field(min_length=1)]


class RequestOutputKind(IntEnum):
    """What a stream of `AsyncLLM` yields: all the output so far, only what is new, or only the finished output."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _valid_text(text: str) -> str:
    """Replaces lone surrogates. They need no error, because a wrong prediction cannot change the answer."""
    return text.encode(errors="replace").decode()


class SamplingParams(Settings):
    """The settings of one request, which docs/sampling.md describes.

    The fields, defaults and meanings are vLLM's, except for `prediction` and `num_speculative_tokens`.
    """

    _error: ClassVar[type[OutriderError]] = RequestError
    _kind: ClassVar[str] = "sampling parameter"

    n: int = Field(default=1, ge=1, le=16384)
    max_tokens: int | None = Field(default=16, ge=1)
    min_tokens: int = Field(default=0, ge=0)

    temperature: float = Field(default=1.0, ge=0)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0.0, ge=0, le=1)

    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, gt=0)
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = Field(default=None, min_length=1)
    bad_words: list[_Word] | None = None

    structured_outputs: StructuredOutputsParams | None = None

    stop: _Word | list[_Word] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    repetition_detection: RepetitionDetectionParams | None = None

    logprobs: int | None = Field(default=None, ge=-1)
    prompt_logprobs: int | None = Field(default=None, ge=-1)
    logprob_token_ids: list[int] | None = None

    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    prediction: str | None = None
    num_speculative_tokens: int | None = Field(default=None, ge=0)

    extra_args: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_sizes(cls, given: Any) -> Any:
        if isinstance(given, dict):
            check_sizes(given)
        return given

    @field_validator("prediction", mode="before")
    @classmethod
    def _read_prediction(cls, given: Any) -> Any:
        """Takes a string or OpenAI's object, whose content is a string or a list of text parts."""
        match given:
            case str() | None:
                return given and _valid_text(given)
            case {"type": "content", "content": str(text)}:
                return _valid_text(text)
            case {"type": "content", "content": [*parts]} if all(map(_is_text_part, parts)):
                return _valid_text("".join(part["text"] for part in parts))
        raise RequestError(
            'prediction must be a string, or {"type": "content", "content": a string or a list of text parts}',
            "prediction",
        )

    @field_validator("structured_outputs", mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        """Drops unknown keys that are switched off, because a vLLM client may send all the keys that it knows."""
        if not isinstance(given, dict):
            return given
        known = [field.name for field in fields(StructuredOutputsParams)]
        for key in given.keys() - {*known, "disable_fallback"}:
            if given[key] not in (None, False):
                raise RequestError(unknown_name("structured_outputs key", str(key), known), "structured_outputs")
        return {key: value for key, value in given.items() if key in known and value is not None}

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}", "min_tokens")
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need detokenize=True", "stop")
        if self.structured_outputs and self.ignore_eos:
            raise RequestError("ignore_eos cannot be combined with structured output, which must end", "ignore_eos")
        return self
