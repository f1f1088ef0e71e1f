"""vLLM's /inference/v1/generate, which takes and returns token ids. It is a completion in another shape."""

from typing import Any

from pydantic import Field, StrictInt, ValidationError

from ...core.limits import Items
from ...core.sampling_params import SamplingParams
from ...core.settings import unknown_name
from ..outputs import CompletionOutput, RequestOutput
from .choices import ChoiceProgress, ChoiceWriter
from .errors import ApiError, invalid_body
from .logprobs import LogprobTable, as_prompt_logprobs
from .protocol import Body, CompletionBody, StreamOptions

GENERATE_ROUTE = "/inference/v1/generate"
_VLLM_VERSION = "0.32.0"  # The route's responses have the shape of this release's.
# These fields of vLLM's SamplingParams cannot change the answer.
_IGNORED_PARAMS = ("output_kind", "skip_clone", "flat_logprobs", "extra_args")


def reported_version(version: str, returns_masks: bool) -> str:
    """Returns what /version says. TRL reads it as vLLM's, and asks a server below 0.28 for no sampling mask."""
    return f"{_VLLM_VERSION}+outrider.{version.replace('+', '.')}" if returns_masks else version


class TokenCompletionBody(CompletionBody):
    """A request to the route, as the completion that the server runs for it."""

    detokenize: bool = True

    def sampling_fields(self) -> dict[str, Any]:
        return super().sampling_fields() | {"detokenize": self.detokenize}

    def field_names(self) -> dict[str, str]:
        return super().field_names() | dict.fromkeys(("prompt", "prompt_token_ids"), "token_ids")


class GenerateBody(Body):
    _unsupported = dict.fromkeys(("features", "kv_transfer_params", "ec_transfer_params"), ({},))

    token_ids: Items[StrictInt]
    sampling_params: dict[str, Any]
    request_id: str | None = Field(default=None, max_length=256)
    cache_salt: str | None = None
    priority: int = 0
    stream: bool = False
    stream_options: StreamOptions | None = None

    def as_completion(self) -> TokenCompletionBody:
        """Checks the request, and returns it as a completion. Settings that it leaves out take the model's defaults."""
        self.check_supported()
        given = {
            name: value
            for name, value in self.sampling_params.items()
            if name not in _IGNORED_PARAMS and (value is not None or name == "max_tokens")
        }
        for name in given.keys() - SamplingParams.model_fields.keys():
            message = unknown_name("sampling parameter", name[:64], SamplingParams.model_fields)
            raise ApiError(400, message, "sampling_params")
        shared = self.model_dump(include={"model", "request_id", "cache_salt", "priority", "stream", "stream_options"})
        try:
            return TokenCompletionBody(**given, **shared, prompt=self.token_ids, return_token_ids=True)
        except ValidationError as error:
            raise invalid_body(error.errors()) from None


class GenerateWriter(ChoiceWriter):
    """Writes the route's choices."""

    id_prefix = "generate-tokens"

    def heading(self, response_id: str, is_chunk: bool) -> dict[str, Any]:
        return {"request_id": response_id}

    def top_level(self, output: RequestOutput) -> dict[str, Any]:
        scored = output.prompt_logprobs
        return {"prompt_logprobs": None if scored is None else as_prompt_logprobs(scored)}

    def _of_sample(self, sample: CompletionOutput, start: int) -> dict[str, Any]:
        return {"sampling_mask": sample.sampling_mask and sample.sampling_mask.token_ids[start:]}

    def _content(
        self, output: RequestOutput, text: str, token_ids: list[int], tables: list[LogprobTable], sent: ChoiceProgress
    ) -> dict[str, Any]:
        return {"logprobs": self._logprobs and self._logprobs.for_token_ids(token_ids, tables)}
