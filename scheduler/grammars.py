"""Compiles grammars beside the step loop, and keeps the latest."""

import asyncio
import threading
from concurrent.futures import Future
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ..core.errors import RequestError
from ..core.requests import Grammar
from .guide import Compiled, reason

_MAX_COMPILING = 2
# The compiler recurses once for each rule or reference in a chain, and an overflow would end the process.
_STACK_BYTES = 2**29
_LIMITS = LLParserLimits(verbose_errors=False)


class Grammars:
    def __init__(self, tokenizer_json: str) -> None:
        self._tokenizer_json = tokenizer_json
        self.index = lru_cache(8)(self._index)
        self._compiled = lru_cache(128)(self._compile)
        self._turns = asyncio.Semaphore(_MAX_COMPILING)

    def _index(self, own_json: str | None, end_token_id: int | None) -> LLTokenizer:
        """Unlike compiling, this holds Python's lock, so the model's own tokenizer is best indexed at the start."""
        try:
            return LLTokenizer(own_json or self._tokenizer_json, eos_token=end_token_id)
        except ValueError as error:
            message = f"this tokenizer cannot be used for structured output: {reason(str(error))}"
            raise RequestError(message, "structured_outputs") from None

    def _compile(self, grammar: Grammar) -> Compiled:
        tokenizer = self.index(grammar.tokenizer_json, grammar.end_token_id)
        matcher = LLMatcher(tokenizer, grammar.source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some faults show only here
        if matcher.is_error():
            raise RequestError(f"the schema or grammar is refused: {reason(matcher.get_error())}", "structured_outputs")
        return Compiled(matcher, sum(1 << token_id for token_id in tokenizer.eos_tokens))

    async def compile(self, grammar: Grammar) -> Compiled:
        result: Future[Compiled] = Future()

        def work() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(self._compiled(grammar))
                except Exception as error:
                    result.set_exception(error)

        async with self._turns:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                threading.Thread(target=work, name="outrider-grammar", daemon=True).start()
            finally:
                threading.stack_size(usual)
            return await asyncio.wrap_future(result)
