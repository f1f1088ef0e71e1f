"""Writes samples as the choices of a response. A non-streamed choice is written as a single delta."""

from dataclasses import dataclass
from typing import Any

from ..inputs.messages import read_content, text_of
from ..inputs.structured import Reasoning
from ..outputs import CompletionOutput, RequestOutput
from .logprobs import LogprobTable, LogprobWriter, as_prompt_logprobs
from .parsing import MessageParser
from .parsing.formats.base import ToolUse
from .parsing.message import CallDelta, MessageDelta, TextDelta
from .protocol import ChatBody, CompletionBody, GenerationBody


@dataclass(slots=True)
class ChoiceProgress:
    """Records how much of one choice has been sent."""

    started: bool = False
    finished: bool = False
    is_cut: bool = False  # True if anything but the model itself ended the text.
    num_characters: int = 0
    num_tokens: int = 0
    text_offset: int = 0
    parser: MessageParser | None = None
    has_calls: bool = False


class ChoiceWriter:
    """The base class of the endpoints' writers, which writes the fields that they have in common."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: GenerationBody, tokenizer: Any, num_top: int | None) -> None:
        self.body = body
        self._tokenizer = tokenizer
        if body.logprob_token_ids:
            num_top = -1  # The tables hold just the tokens that were asked for.
        self._logprobs = None if num_top is None else LogprobWriter(tokenizer, num_top, body.return_tokens_as_token_ids)

    def heading(self, response_id: str, is_chunk: bool) -> dict[str, Any]:
        """Returns the fields that name a whole response, or a stream's chunk."""
        return {"id": response_id, "object": self.chunk_object if is_chunk else self.whole_object}

    def num_tokens(self, sample: CompletionOutput) -> int:
        return len(sample.token_ids)

    def count_tokens(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def top_level(self, output: RequestOutput) -> dict[str, Any]:
        """Returns the fields that stand beside `choices` in a whole response, or in a stream's first chunk."""
        return {}

    def write(
        self, index: int, output: RequestOutput, sample: CompletionOutput, sent: ChoiceProgress
    ) -> dict[str, Any] | None:
        """Returns the part of the choice that is new since `sent`, or None if there is none, and advances `sent`."""
        if sent.finished or (len(sample.token_ids) == sent.num_tokens and not sample.finished()):
            return None
        token_ids = sample.token_ids[sent.num_tokens : self.num_tokens(sample)]
        tables = (sample.logprobs or [])[sent.num_tokens : self.num_tokens(sample)]
        choice: dict[str, Any] = {
            "index": index,
            "finish_reason": sample.finish_reason,
            "stop_reason": sample.stop_reason,
            **self._of_sample(sample, sent.num_tokens),
        }
        if self.body.return_token_ids:
            choice["token_ids"] = token_ids
        sent.finished = sample.finished()
        sent.is_cut = sent.finished and (sample.finish_reason != "stop" or isinstance(sample.stop_reason, str))
        choice |= self._content(output, sample.text[sent.num_characters :], token_ids, tables, sent)
        if choice["finish_reason"] == "stop" and sent.has_calls:
            choice["finish_reason"] = "tool_calls"
        sent.started = True
        sent.num_characters = len(sample.text)
        sent.num_tokens = len(sample.token_ids)
        return choice

    def _of_sample(self, sample: CompletionOutput, start: int) -> dict[str, Any]:
        """Returns the endpoint's own fields for the sample's tokens from `start` on."""
        return {}

    def _content(
        self, output: RequestOutput, text: str, token_ids: list[int], tables: list[LogprobTable], sent: ChoiceProgress
    ) -> dict[str, Any]:
        """Returns the endpoint's own fields for the new text and tokens."""
        raise NotImplementedError

    def _about_prompt(self, output: RequestOutput) -> dict[str, Any]:
        fields: dict[str, Any] = {"prompt_token_ids": output.prompt_token_ids} if self.body.return_token_ids else {}
        if self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = as_prompt_logprobs(output.prompt_logprobs or [])
        return fields


class CompletionWriter(ChoiceWriter):
    """Writes the choices of /v1/completions."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    body: CompletionBody

    def num_tokens(self, sample: CompletionOutput) -> int:
        return 0 if self.body.echoes_only else len(sample.token_ids)

    def _content(
        self, output: RequestOutput, text: str, token_ids: list[int], tables: list[LogprobTable], sent: ChoiceProgress
    ) -> dict[str, Any]:
        content: dict[str, Any] = {"logprobs": None} | ({} if sent.started else self._about_prompt(output))
        scored: list[LogprobTable | None] = [*tables]
        if self.body.echoes_only:
            text = ""
            content = content | {"finish_reason": "length", "stop_reason": None}
        if self.body.echo and not sent.started:
            text = (self._tokenizer.decode(output.prompt_token_ids) if output.prompt is None else output.prompt) + text
            token_ids = output.prompt_token_ids + token_ids
            scored = [*(output.prompt_logprobs or []), *tables]
        if self._logprobs is not None:
            content["logprobs"], sent.text_offset = self._logprobs.for_completion(token_ids, scored, sent.text_offset)
        return {"text": text, **content}


class ChatWriter(ChoiceWriter):
    """Writes the choices of /v1/chat/completions."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatBody

    def __init__(
        self, body: ChatBody, tokenizer: Any, num_top: int | None, reasoning: Reasoning | None, tools: ToolUse | None
    ) -> None:
        super().__init__(body, tokenizer, num_top)
        self._reasoning = reasoning
        self._tools = tools

    def _parsed(self, text: str, sent: ChoiceProgress) -> MessageDelta:
        if self._reasoning is None and self._tools is None:
            return MessageDelta([TextDelta("text", text)] if text else [])
        parser = sent.parser = sent.parser or MessageParser(self._reasoning, self._tools)
        return parser.feed(text, sent.finished, sent.is_cut)

    def _in_order(self, delta: MessageDelta) -> list[TextDelta | dict[str, Any]]:
        return [
            self._call(part) if isinstance(part, CallDelta) else part
            for part in delta.parts
            if isinstance(part, CallDelta) or part.kind == "text" or self.body.include_reasoning
        ]

    def _parts(self, text: str, sent: ChoiceProgress) -> dict[str, Any]:
        """Returns what the new text adds to the message's content, reasoning and tool calls."""
        if self._reasoning is None and self._tools is None and not self.body.is_read_as_blocks:
            return {"content": text}
        delta = self._parsed(text, sent)
        sent.has_calls = sent.has_calls or bool(delta.calls)
        if self.body.is_read_as_blocks:
            return {"parts": self._in_order(delta)}
        parts: dict[str, Any] = {"content": delta.content}
        if self.body.include_reasoning and (reasoning := delta.reasoning):
            parts |= {"reasoning": reasoning, "reasoning_content": reasoning}  # vLLM has used both names.
        if delta.calls:
            parts["tool_calls"] = [self._call(call) for call in delta.calls]
        return parts | {"content": None} if len(parts) > 1 and not parts["content"] else parts

    def _call(self, call: CallDelta) -> dict[str, Any]:
        """Returns a new tool call in full, or an earlier one's further arguments."""
        place = {"index": call.index} if self.body.stream else {}
        if not call.name:
            return {**place, "function": {"arguments": call.arguments}}
        assert self._tools is not None
        function = {"name": call.name, "arguments": call.arguments}
        return {**place, "id": self._tools.format.new_id(), "type": "function", "function": function}

    def top_level(self, output: RequestOutput) -> dict[str, Any]:
        return self._about_prompt(output) | ({"prompt_text": output.prompt} if self.body.return_prompt_text else {})

    def _content(
        self, output: RequestOutput, text: str, token_ids: list[int], tables: list[LogprobTable], sent: ChoiceProgress
    ) -> dict[str, Any]:
        message = self._parts(text, sent)
        if not sent.started:
            final = self.body.messages[-1]
            role = "assistant" if self.body.add_generation_prompt else final["role"]
            is_echoed = self.body.echo and final["role"] == role
            echoed = text_of({"content": read_content(final.get("content"))}) if is_echoed else ""
            message = {"role": role, **message} | ({"content": echoed + (message["content"] or "")} if echoed else {})
        content = {"delta" if self.body.stream else "message": message, "logprobs": None}
        if self._reasoning is not None and not self.body.include_reasoning:  # The tokens would spell the reasoning.
            return content | ({"token_ids": None} if self.body.return_token_ids else {})
        return content | ({} if self._logprobs is None else {"logprobs": self._logprobs.for_chat(token_ids, tables)})
