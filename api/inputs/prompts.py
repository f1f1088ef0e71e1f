"""Turns what a user sends into a Request that the scheduler can trust."""

import copy
import itertools
import numbers
import random
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from ...core.errors import RequestError, first_line
from ...core.limits import MAX_SALT_CHARACTERS, check_count, max_text_characters, prompt_too_long
from ...core.lora_request import LoRARequest
from ...core.messages import Sampling, ThinkingBudget
from ...core.requests import Grammar, Request, Stopping, TextOptions
from ...core.sampling_params import SamplingParams
from ...core.settings import unknown_name
from ..adapters.lease import AdapterLease
from ..engine.resolve import Resolved
from .chat import ChatOptions, ChatPrompt, Conversation, render
from .structured import Reasoning, grammar_source
from .tokenizer_info import TokenizerInfo

Prompt = str | Sequence[int] | Mapping[str, Any]

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt")
_LOWEST_TEMPERATURE = 0.01
_MAX_SHARED = 16
_MOST_CHARACTERS_PER_TOKEN = 8  # No real text has a higher average.
# Each log-probability becomes a Python object in three processes, so a long text's whole vocabulary would exhaust them.
_MANY_LOGPROBS = 128
_MAX_LOGPROB_ENTRIES = 2**22
_MAX_MASK_ENTRIES = 2**25  # An entry of a sampling mask is only an int.


@dataclass(frozen=True, slots=True)
class Prepared:
    """A checked request, ready for the frontend."""

    request: Request  # It has no adapter yet. The frontend adds the weights when it has pinned them.
    prompt: str | None
    lease: AdapterLease | None
    tokenizer_info: TokenizerInfo

    @property
    def lora_request(self) -> LoRARequest | None:
        return self.lease.lora_request if self.lease else None


class RequestBuilder:
    """Tokenizes and checks requests for the base model or for one leased adapter. Any thread may use it."""

    def __init__(self, resolved: Resolved, tokenizer_info: TokenizerInfo, max_model_len: int) -> None:
        self.tokenizer_info = tokenizer_info
        self._defaults = resolved.defaults
        self.lease: AdapterLease | None = None
        self._max_model_len = max_model_len
        self._seeds = random.Random(resolved.config.options.seed)
        self._returns_masks = resolved.config.options.return_sampling_mask
        self._ids = itertools.count()
        # This returns an earlier value that is equal, so that prompts with settings of their own share the large parts.
        self._shared: Callable[[Any], Any] = lru_cache(_MAX_SHARED)(lambda value: value)

    def for_adapter(self, lease: AdapterLease) -> "RequestBuilder":
        """Returns a builder for the leased adapter. It draws request ids and seeds from the same series as this one."""
        builder = copy.copy(self)
        builder.lease = lease
        builder.tokenizer_info = lease.tokenizer_info
        return builder

    def without_sampling_masks(self) -> "RequestBuilder":
        """Returns a builder for a caller that has no place for the masks, so that it does not pay for them."""
        builder = copy.copy(self)
        builder._returns_masks = False
        return builder

    def default_sampling_params(self) -> SamplingParams:
        self._defaults.check_served()
        return SamplingParams(**self._defaults.sampling)

    def chat_prompt(self, messages: Conversation, options: ChatOptions) -> dict[str, Any]:
        """Renders and tokenizes a conversation, and returns it as a prompt for `prepare`."""
        prompt = render(self.tokenizer_info.tokenizer, messages, options)
        token_ids = self.encode(prompt, add_special_tokens=False)  # The template has written them.
        return {"prompt": prompt.text, "prompt_token_ids": token_ids}

    def encode(self, prompt: str | ChatPrompt, add_special_tokens: bool) -> list[int]:
        text, marked = (prompt, None) if isinstance(prompt, str) else (prompt.text, prompt.marked)
        if len(text) > (limit := max_text_characters(self._max_model_len)):
            raise prompt_too_long(self._max_model_len, f"it has {len(text)} characters; the limit is {limit}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"the text is not valid Unicode: {error.reason} at character {error.start}", "prompt"
            ) from None
        encode = partial(self.tokenizer_info.tokenizer.encode, add_special_tokens=add_special_tokens, verbose=False)
        if marked in (None, text):
            return list(encode(text))
        try:
            return list(encode(marked, sanitize_control_tokens=True))
        except NotImplementedError:
            message = "add_special_tokens cannot be combined with the tokenizer's sanitize_control_tokens"
            raise RequestError(message, "add_special_tokens") from None
        except ValueError as error:  # The tokenizer has no other way to spell a control token.
            raise RequestError(first_line(error), "messages") from None

    def prepare(self, prompt: Prompt, params: SamplingParams | None, priority: int = 0) -> Prepared:
        """Checks one prompt and its settings, and returns the request. It raises RequestError for a bad one."""
        return self.preparer(params, priority)(prompt)

    def preparer(
        self,
        params: SamplingParams | None,
        priority: int = 0,
        markers: tuple[str, ...] = (),
        reasoning: Reasoning | None = None,
        thinking_token_budget: int | None = None,
    ) -> Callable[[Prompt], Prepared]:
        """Returns a function that prepares prompts, all of which share one checked copy of the settings.

        `markers` stay in the output text even if they are special tokens. With `reasoning`, a grammar applies only
        after the reasoning has ended, and `thinking_token_budget` limits the reasoning's length.
        """
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"sampling_params must be a SamplingParams, not {type(params).__name__}")
        if not isinstance(priority, numbers.Integral):
            raise RequestError(f"priority must be an integer, not {priority!r}")
        # The settings are validated again, because the caller may have assigned to their fields.
        params = self.default_sampling_params() if params is None else SamplingParams(**vars(params))
        stop_token_ids = frozenset(self.checked_ids("stop_token_ids", params.stop_token_ids or ()))
        end_token_ids = self.tokenizer_info.end_token_ids
        stopping = Stopping(
            max_tokens=params.max_tokens or self._max_model_len,
            min_tokens=params.min_tokens,
            end_token_ids=frozenset() if params.ignore_eos else end_token_ids,
            stop_token_ids=stop_token_ids,
            stop_strings=(params.stop,) if isinstance(params.stop, str) else tuple(params.stop or ()),
            include_stop=params.include_stop_str_in_output,
            repetition=params.repetition_detection,
        )
        text_options = TextOptions(
            params.skip_special_tokens, params.spaces_between_special_tokens, self.tokenizer_info.own_tokens, markers
        )
        shared = Request(
            request_id=-1,
            prompt_ids=(),
            sampling=self._sampling(
                params, end_token_ids | stop_token_ids, self._budget(reasoning, thinking_token_budget)
            ),
            stopping=stopping,
            text=text_options if params.detokenize else None,
            n=params.n,
            prompt_logprobs=params.prompt_logprobs,
            priority=int(priority),
            adapter_name=self.lease.lora_request.lora_name if self.lease else "",
            prediction_ids=self._prediction_ids(params.prediction),
            max_proposal=params.num_speculative_tokens,
            grammar=self._shared(self._grammar(params, reasoning)),
        )
        return partial(self._with_prompt, shared, None if params.seed == -1 else params.seed)

    def _with_prompt(self, shared: Request, seed: int | None, prompt: Prompt) -> Prepared:
        """Completes the shared settings with one prompt, a request id and, if none was given, a random seed."""
        text, prompt_ids, cache_salt = self._read_prompt(prompt)
        room = self._max_model_len - len(prompt_ids)
        if room < 1:
            raise prompt_too_long(self._max_model_len, f"its {len(prompt_ids)} tokens leave no room for output")
        max_tokens = min(shared.stopping.max_tokens, room)
        self._check_logprobs("logprobs", shared.sampling.logprobs, shared.n * max_tokens)
        self._check_logprobs("prompt_logprobs", shared.prompt_logprobs, len(prompt_ids))
        if shared.sampling.returns_mask:
            self._check_mask_size(shared.sampling.top_k, shared.n * max_tokens)
        fits = max_tokens == shared.stopping.max_tokens
        request = replace(
            shared,
            request_id=next(self._ids),
            prompt_ids=prompt_ids,
            sampling=shared.sampling.replace(seed=self._seeds.getrandbits(63) if seed is None else seed),
            stopping=shared.stopping if fits else replace(shared.stopping, max_tokens=max_tokens),
            cache_salt=cache_salt,
        )
        return Prepared(request, text, self.lease, self.tokenizer_info)

    def _grammar(self, params: SamplingParams, reasoning: Reasoning | None) -> Grammar | None:
        if params.structured_outputs is None:
            return None
        info = self.tokenizer_info
        source = grammar_source(params.structured_outputs, reasoning, info.special_ids)
        return Grammar(source, info.vocab_size, info.tokenizer.eos_token_id, info.own_json)

    def _prediction_ids(self, prediction: str | None) -> tuple[int, ...]:
        """Tokenizes a prediction. Two contexts' worth is kept, because an answer may leave parts of it out."""
        if not prediction:
            return ()
        limit = 2 * self._max_model_len
        token_ids = self.encode(prediction[: limit * _MOST_CHARACTERS_PER_TOKEN], add_special_tokens=False)
        return tuple(token_id for token_id in token_ids[:limit] if token_id < self.tokenizer_info.vocab_size)

    def _check_logprobs(self, field: str, count: int | None, num_positions: int) -> None:
        per_position = (
            self.tokenizer_info.vocab_size if count == -1 else min(count or 0, self.tokenizer_info.vocab_size)
        )
        if per_position > _MANY_LOGPROBS and per_position * num_positions > _MAX_LOGPROB_ENTRIES:
            raise RequestError(
                f"{field}={count} at {num_positions} positions is more than {_MAX_LOGPROB_ENTRIES} entries", field
            )

    def _check_mask_size(self, top_k: int, num_positions: int) -> None:
        if min(top_k, self.tokenizer_info.vocab_size) * num_positions > _MAX_MASK_ENTRIES:
            raise RequestError(
                f"the sampling masks of top_k={top_k} at {num_positions} positions may hold more than "
                f"{_MAX_MASK_ENTRIES} ids; lower top_k, max_tokens or n",
                "top_k",
            )

    def _returns_mask(self, params: SamplingParams) -> bool:
        """True if the request gets sampling masks. A greedy one has none, nor has one that truncates nothing."""
        if not (self._returns_masks and params.temperature):
            return False
        if params.top_k <= 0 and (params.top_p < 1 or params.min_p):
            raise RequestError("with return_sampling_mask, top_p and min_p need a top_k, which bounds a mask", "top_k")
        return params.top_k > 0

    def _read_prompt(self, prompt: Prompt) -> tuple[str | None, tuple[int, ...], str | None]:
        """Returns the text, the token ids and the cache salt of a prompt in any of its forms."""
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        for key in prompt:
            if key not in _PROMPT_KEYS:
                raise RequestError(unknown_name("prompt key", str(key), _PROMPT_KEYS))
        text, token_ids, cache_salt = (prompt.get(key) for key in _PROMPT_KEYS)
        for key, value in (("prompt", text), ("cache_salt", cache_salt)):
            if not isinstance(value, str | None):
                raise RequestError(f"{key} must be a string, not {reprlib.repr(value)}")
        check_count("cache_salt", len(cache_salt or ""), "characters", MAX_SALT_CHARACTERS)
        if token_ids is None:
            token_ids = [] if text is None else self.encode(text, add_special_tokens=True)
        if not isinstance(token_ids, Iterable) or isinstance(token_ids, str | bytes):
            raise RequestError(f"a prompt is a string or a list of token ids, not {reprlib.repr(token_ids)}")
        if not (prompt_ids := self.checked_ids("prompt_token_ids", token_ids)):
            raise RequestError("the prompt is empty", "prompt")
        return text, prompt_ids, cache_salt

    def checked_ids(self, field: str, token_ids: Iterable[Any]) -> tuple[int, ...]:
        """Returns the ids as ints. It raises RequestError, naming `field`, if one is outside the vocabulary."""
        checked = []
        last = self.tokenizer_info.vocab_size - 1
        for token_id in token_ids:
            is_integer = type(token_id) is int or isinstance(token_id, numbers.Integral)  # The second test is slow.
            if not is_integer or not 0 <= int(token_id) <= last:
                raise RequestError(f"{field} holds {reprlib.repr(token_id)}, but token ids run from 0 to {last}", field)
            checked.append(int(token_id))
        return tuple(checked)

    def _budget(self, reasoning: Reasoning | None, num_tokens: int | None) -> ThinkingBudget | None:
        if reasoning is None or num_tokens is None or not 0 <= num_tokens < self._max_model_len:
            return None
        # A marker of several tokens can be spelled in other ways too, so its end could be missed and forced again.
        match [self.encode(marker, add_special_tokens=False) for marker in (reasoning.opener, reasoning.closer)]:
            case [[opener_id], [closer_id]] if max(opener_id, closer_id) < self.tokenizer_info.vocab_size:
                return ThinkingBudget(num_tokens, None if reasoning.is_open else opener_id, closer_id)
        raise RequestError(
            f"thinking_token_budget needs {reasoning.opener} and {reasoning.closer} to be single tokens",
            "thinking_token_budget",
        )

    def _sampling(
        self, params: SamplingParams, held_token_ids: frozenset[int], budget: ThinkingBudget | None
    ) -> Sampling:
        biases = params.logit_bias or {}
        allowed_ids = self.checked_ids("allowed_token_ids", dict.fromkeys(params.allowed_token_ids or ()))
        listed_ids = self.checked_ids("logprob_token_ids", dict.fromkeys(params.logprob_token_ids or ()))
        return Sampling(
            temperature=params.temperature and max(params.temperature, _LOWEST_TEMPERATURE),
            top_k=params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=self._shared(tuple(zip(self.checked_ids("logit_bias", biases), biases.values(), strict=True))),
            allowed_token_ids=self._shared(allowed_ids),
            bad_words=self.tokenizer_info.spell_bad_words(tuple(params.bad_words or ())),
            min_tokens=params.min_tokens,
            held_token_ids=tuple(held_token_ids) if params.min_tokens else (),
            logprobs=len(listed_ids) or params.logprobs,
            logprob_token_ids=listed_ids,
            thinking_budget=budget,
            returns_mask=self._returns_mask(params),
        )
