"""Checks OpenAI requests and turns them into exchanges. Every refusal happens here, before anything is generated."""

import asyncio
from collections.abc import MutableMapping
from typing import Any

from ...core.errors import RequestError
from ...core.lora_request import LoRARequest
from ...core.sampling_params import SamplingParams
from ...core.service_options import ServiceOptions
from ..chat import render
from ..frontend import Frontend
from ..prompts import Prepared
from .catalog import Catalog
from .choices import ChatWriter, CompletionWriter
from .errors import ApiError
from .exchange import Exchange
from .protocol import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody


class Service:
    def __init__(self, frontend: Frontend, options: ServiceOptions, adapter_changes: MutableMapping[str, str]) -> None:
        self.frontend, self.options = frontend, options
        self.catalog = Catalog(frontend, options, adapter_changes)
        self._builder, self._max_model_len = frontend.builder, frontend.supervisor.info.max_model_len

    async def accept(self, body: CompletionBody | ChatBody) -> Exchange:
        body.check_supported()
        adapter = await self.catalog.resolve(body.model)
        try:
            params = self._sampling_params(body)
            prepared = await asyncio.to_thread(self._prepare, body, params, adapter)
        except RequestError as error:
            error.param = self._field_of(body, error.param)
            raise
        writer = (ChatWriter if isinstance(body, ChatBody) else CompletionWriter)(
            body, self.frontend.tokenizer, params.logprobs
        )
        return Exchange(self.frontend, body.model or self.options.base_names[0], prepared, writer)

    @staticmethod
    def _field_of(body: CompletionBody | ChatBody, param: str | None) -> str | None:
        """The body's own name for a field of the engine's."""
        if not isinstance(body, ChatBody):
            return "prompt" if param == "prompt_token_ids" else param
        if param == "max_tokens" and body.max_completion_tokens is not None:
            return "max_completion_tokens"
        return {"prompt": "messages", "prompt_token_ids": "messages", "logprobs": "top_logprobs"}.get(
            param or "", param
        )

    def _sampling_params(self, body: CompletionBody | ChatBody) -> SamplingParams:
        defaults = self._builder.default_sampling_params().model_dump(exclude_unset=True)
        unlimited = {"max_tokens": None} if isinstance(body, ChatBody) else {}
        params = SamplingParams(**{**unlimited, **defaults, **body.sampling_fields()})
        limit = self.options.max_logprobs
        for field, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
            if count is not None and limit >= 0 and not 0 <= count <= limit:
                raise RequestError(f"{field}={count} asks for more than max_logprobs={limit}", field)
        return params

    def _prepare(
        self, body: CompletionBody | ChatBody, params: SamplingParams, adapter: LoRARequest | None
    ) -> list[Prepared]:
        if isinstance(body, ChatBody):
            prompts: list[Any] = [render(self.frontend.tokenizer, body.messages, body.chat_options())]
        else:
            prompts = body.prompts()
        # A default length yields to the context. One that the client asked for is not cut in silence.
        asked = 0 if body.max_tokens == 0 else body.sampling_fields().get("max_tokens") or 0
        prepared = []
        for prompt in prompts:
            text = prompt if isinstance(prompt, str) else None
            token_ids = prompt if text is None else self._builder.encode(text, body.add_special_tokens)
            keep = body.truncate_prompt_tokens
            keep = max(1, self._max_model_len - max(1, asked)) if keep == -1 else keep
            if keep is not None and len(token_ids) > keep:
                text, token_ids = None, token_ids[-keep:]
            given = {"prompt": text, "prompt_token_ids": token_ids, "cache_salt": body.cache_salt}
            prepared.append(self._builder.prepare(given, params, adapter, body.priority))
            if len(token_ids) + asked > self._max_model_len:
                raise RequestError(
                    f"the prompt's {len(token_ids)} tokens and the {asked} asked for exceed the context of "
                    f"{self._max_model_len} (max_model_len)",
                    "max_tokens",
                )
        return prepared

    def models(self) -> dict[str, Any]:
        def card(name: str, root: str, parent: str | None) -> dict[str, Any]:
            about = {"root": root, "parent": parent, "max_model_len": None if parent else self._max_model_len}
            return {"id": name, "object": "model", "created": 0, "owned_by": "outrider", **about, "permission": []}

        base = self.options.base_names
        parents = {module.name: module.base_model_name for module in self.options.lora_modules}
        cards = [card(name, self.options.model, None) for name in base]
        cards += [card(name, a.path, parents.get(name) or base[0]) for name, a in self.catalog.adapters().items()]
        return {"object": "list", "data": cards}

    async def tokenize(self, body: TokenizeBody) -> dict[str, Any]:
        if (body.prompt is None) == (body.messages is None):
            raise ApiError(400, "give either prompt or messages", "prompt")
        await self.catalog.resolve(body.model)
        tokenizer = self.frontend.tokenizer

        def encode() -> list[int]:
            text = body.prompt if body.messages is None else render(tokenizer, body.messages, body.chat_options())
            special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
            return self._builder.encode(text or "", special)

        tokens = await asyncio.to_thread(encode)
        names = tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return {"count": len(tokens), "max_model_len": self._max_model_len, "tokens": tokens, "token_strs": names}

    async def detokenize(self, body: DetokenizeBody) -> dict[str, Any]:
        await self.catalog.resolve(body.model)
        return {"prompt": self.frontend.tokenizer.decode(list(self._builder.checked_ids("tokens", body.tokens)))}
