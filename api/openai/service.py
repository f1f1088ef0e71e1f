"""Checks OpenAI requests and turns them into engine requests."""

import asyncio
from collections.abc import Callable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from ...core.errors import RequestError
from ...core.limits import MAX_PROMPT_TOKENS, check_count, prompt_too_long
from ...core.sampling_params import SamplingParams
from ...core.service_options import ServiceOptions
from ..engine.frontend import Frontend
from ..inputs.chat import ChatPrompt, Conversation, check_variables, render
from ..inputs.prompts import Prepared, Prompt, RequestBuilder
from ..inputs.template_process import TemplateProcess
from ..notices import warn_once
from .choices import ChatWriter, ChoiceWriter, CompletionWriter
from .generate import GenerateWriter, TokenCompletionBody
from .parsing import reasoning_after
from .parsing.formats.harmony import TURN_START, Channels, Harmony
from .protocol import Body, ChatBody, CompletionBody, DetokenizeBody, TemplateFields, TokenizeBody, naming_fields
from .response import ResponseBuilder
from .served_models import ServedModels
from .tools import read_tool_use, tool_grammar

T = TypeVar("T")


class Service:
    """The OpenAI endpoints of one engine. `adapter_changes` is the mapping that `ServedModels` describes."""

    def __init__(self, frontend: Frontend, options: ServiceOptions, adapter_changes: MutableMapping[str, str]) -> None:
        check_variables(options.default_chat_template_kwargs or {}, "default_chat_template_kwargs")
        self.frontend = frontend
        self.options = options
        self.served_models = ServedModels(frontend, options, adapter_changes)
        self._builder = frontend.builder
        self._max_model_len = frontend.engine.info.max_model_len
        # As in vLLM, the operator's own max_new_tokens also caps what a request asks for. The model's file does not.
        has_cap = (options.override_generation_config or {}).get("max_new_tokens") is not None
        self._max_new_tokens = self._builder.default_sampling_params().max_tokens if has_cap else None
        self._templates = TemplateProcess()
        self._template_thread = ThreadPoolExecutor(1, "outrider-template")

    async def _in_thread(self, body: Body, work: Callable[[], T]) -> T:
        """Runs `work` in a thread. Bodies with their own template share one thread, so they cannot fill the pool."""
        has_template = isinstance(body, TemplateFields) and body.chat_template is not None
        return await asyncio.get_running_loop().run_in_executor(self._template_thread if has_template else None, work)

    async def prepare(self, body: CompletionBody | ChatBody, queue_timeout_s: float | None = None) -> ResponseBuilder:
        """Checks and tokenizes a request, and returns its response unstarted. A bad grammar is found only later."""
        body.check_supported()
        builder = await self.served_models.builder_for(body.model)
        with naming_fields(body):
            params = self._sampling_params(body)
            prepared, writer = await self._in_thread(body, lambda: self._prepare_requests(builder, body, params))
        return ResponseBuilder(
            self.frontend, body.model or self.options.base_names[0], prepared, writer, queue_timeout_s
        )

    def _capped_fields(self, body: CompletionBody | ChatBody) -> dict[str, Any]:
        """Returns the sampling fields that the client set, with `max_tokens` cut to the server's cap."""
        fields = body.sampling_fields()
        if self._max_new_tokens is None or "max_tokens" not in fields:
            return fields
        asked = fields["max_tokens"]
        return fields | {"max_tokens": self._max_new_tokens if asked is None else min(asked, self._max_new_tokens)}

    def _sampling_params(self, body: CompletionBody | ChatBody) -> SamplingParams:
        defaults = self._builder.default_sampling_params().model_dump(exclude_unset=True)
        unlimited = {"max_tokens": None} if isinstance(body, ChatBody | TokenCompletionBody) else {}
        params = SamplingParams(**{**unlimited, **defaults, **self._capped_fields(body)})
        has_reasoning = isinstance(body, ChatBody) and self.options.reasoning_parser is not None
        if body.thinking_token_budget not in (None, -1) and not has_reasoning:
            raise RequestError("thinking_token_budget needs a chat and --reasoning-parser", "thinking_token_budget")
        limit = self.options.max_logprobs
        for field, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
            if count is not None and limit >= 0 and not 0 <= count <= limit:
                raise RequestError(f"{field}={count} asks for more than max_logprobs={limit}", field)
        return params

    def _render(self, builder: RequestBuilder, messages: Conversation, fields: TemplateFields) -> ChatPrompt:
        if fields.chat_template is not None and not self.options.trust_request_chat_template:
            raise RequestError("chat_template is refused, since trust_request_chat_template is off", "chat_template")
        tokenizer = builder.tokenizer_info.tokenizer
        chat_options = fields.chat_options(self.options)
        return render(tokenizer, messages, chat_options, self._templates, self.options.tool_call_parser)

    def _reasoning_parser(self, prompt: ChatPrompt) -> str | None:
        """Returns the parser's name. As in vLLM, gpt-oss needs no flag: unparsed, its channels would run together."""
        tool_parser = self.options.tool_call_parser
        is_harmony = tool_parser == "openai" or (tool_parser is None and prompt.text.rstrip().endswith(TURN_START))
        return self.options.reasoning_parser or ("openai_gptoss" if is_harmony else None)

    def _prepare_requests(
        self, builder: RequestBuilder, body: CompletionBody | ChatBody, params: SamplingParams
    ) -> tuple[list[Prepared], ChoiceWriter]:
        tokenizer = builder.tokenizer_info.tokenizer
        returns_tokens = isinstance(body, TokenCompletionBody)
        if not returns_tokens:
            builder = builder.without_sampling_masks()
        if not isinstance(body, ChatBody):
            prepared = self._prepare_prompts(builder, body, body.prompts(), builder.preparer(params, body.priority))
            return prepared, (GenerateWriter if returns_tokens else CompletionWriter)(body, tokenizer, params.logprobs)
        tools = read_tool_use(body, self.options)
        prompt = self._render(builder, body.messages, body)
        reasoning_parser = self._reasoning_parser(prompt)
        if not body.include_reasoning and reasoning_parser is None:
            warn_once("include_reasoning=false has no effect without --reasoning-parser")
        reasoning = reasoning_after(prompt.text, reasoning_parser)
        if isinstance(reasoning, Channels) and tools is not None:
            tools = replace(tools, format=Harmony())
            reasoning = replace(reasoning, is_header_in_answer=True)
        markers = (*(tools.format.markers if tools else ()), *(reasoning.markers if reasoning else ()))
        if tools is not None:
            special_ids = builder.tokenizer_info.special_ids
            params.structured_outputs = tool_grammar(tools, params.structured_outputs, special_ids)
        prepared = self._prepare_prompts(
            builder,
            body,
            [prompt],
            builder.preparer(params, body.priority, markers, reasoning, body.thinking_token_budget),
        )
        return prepared, ChatWriter(body, tokenizer, params.logprobs, reasoning, tools)

    def _prepare_prompts(
        self,
        builder: RequestBuilder,
        body: CompletionBody | ChatBody,
        prompts: list[Any],
        prepare: Callable[[Prompt], Prepared],
    ) -> list[Prepared]:
        """Tokenizes, truncates and prepares the prompts, and checks that they fit the context."""
        # A default max_tokens is cut to fit the context. One that the client asked for is refused if it does not fit.
        asked = 0 if body.max_tokens == 0 else body.sampling_fields().get("max_tokens") or 0
        asked = min(asked, self._max_new_tokens or asked)
        prepared = []
        num_tokens = 0
        for prompt in prompts:
            text = prompt.text if isinstance(prompt, ChatPrompt) else prompt if isinstance(prompt, str) else None
            token_ids = prompt if text is None else builder.encode(prompt, body.add_special_tokens)
            keep = body.truncate_prompt_tokens
            keep = max(1, self._max_model_len - max(1, asked)) if keep == -1 else keep
            if keep is not None and len(token_ids) > keep:
                text = None
                token_ids = token_ids[:keep] if body.truncation_side == "right" else token_ids[-keep:]
            given = {"prompt": text, "prompt_token_ids": token_ids, "cache_salt": body.cache_salt}
            prepared.append(prepare(given))
            num_tokens += len(token_ids) * body.n
            check_count("prompt", num_tokens, "tokens or more over all choices", MAX_PROMPT_TOKENS)
            if len(token_ids) + asked > self._max_model_len:
                detail = body.describe_overflow(len(token_ids), asked, self._max_model_len)
                raise prompt_too_long(self._max_model_len, detail, "max_tokens")
        return prepared

    async def models(self) -> dict[str, Any]:
        """Returns the body of /v1/models."""

        def card(name: str, root: str, parent: str | None) -> dict[str, Any]:
            about = {"root": root, "parent": parent, "max_model_len": None if parent else self._max_model_len}
            return {"id": name, "object": "model", "created": 0, "owned_by": "outrider", **about, "permission": []}

        base = self.options.base_names
        parents = {module.name: module.base_model_name for module in self.options.lora_modules}
        cards = [card(name, self.options.model, None) for name in base]
        adapters = await self.served_models.listed()
        for name, adapter in adapters.items():
            draft = adapter.draft if self.frontend.max_drafts else None
            versions = {
                "digest": adapter.digest,
                "draft": {"path": draft.path, "version": draft.version} if draft else None,
                "draft_path": draft.path if draft else None,
            }
            cards.append(card(name, adapter.path, parents.get(name) or base[0]) | versions)
        return {"object": "list", "data": cards}

    async def tokenize(self, body: TokenizeBody) -> dict[str, Any]:
        body.check_supported()
        builder = await self.served_models.builder_for(body.model)
        tokenizer = builder.tokenizer_info.tokenizer

        def encode() -> list[int]:
            text = body.prompt if body.messages is None else self._render(builder, body.messages, body)
            special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
            return builder.encode(text or "", special)

        tokens = await self._in_thread(body, encode)
        names = await asyncio.to_thread(tokenizer.convert_ids_to_tokens, tokens) if body.return_token_strs else None
        return {"count": len(tokens), "max_model_len": self._max_model_len, "tokens": tokens, "token_strs": names}

    async def detokenize(self, body: DetokenizeBody) -> dict[str, Any]:
        body.check_supported()
        builder = await self.served_models.builder_for(body.model)
        decode = builder.tokenizer_info.tokenizer.decode
        return {"prompt": await asyncio.to_thread(lambda: decode(list(builder.checked_ids("tokens", body.tokens))))}
