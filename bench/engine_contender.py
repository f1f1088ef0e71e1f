"""The speed suite's contender for an Outrider engine."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from itertools import cycle

from ..api.base import frontend_of
from ..api.engine.warm_up import make_draft_resident
from ..api.inputs.chat import ChatOptions
from ..api.llm import LLM
from ..core.lora_request import LoRARequest
from ..core.messages import Sampling
from ..core.requests import AdapterRef, Request, Stopping
from ..core.sampling_params import SamplingParams
from ..core.stats import EngineStats
from .contenders import Contender, TimedAnswer
from .workload import Case, EarlierRequest, Limits


class EngineContender(Contender):
    """Measures `LLM.generate`, with one thread for each request in flight. The prompts take the adapters in turn."""

    def __init__(
        self, llm: LLM, lora_paths: list[str], cases: list[Case], concurrency: int, max_proposal: int | None = None
    ) -> None:
        self._llm = llm
        self._threads = ThreadPoolExecutor(concurrency)
        self._max_proposal = max_proposal  # Each request gets this as its num_speculative_tokens.
        self._adapters = [LoRARequest(f"bench-{number}", number, path) for number, path in enumerate(lora_paths, 1)]
        for adapter in self._adapters:
            llm.add_lora(adapter)
        # With more adapters than prompts, the prompts are spread evenly over the adapters.
        stride = max(1, len(self._adapters) // max(1, len(cases)))
        self._adapter_of = dict(zip(cases, cycle(self._adapters[::stride]), strict=False))
        self._memory: list[EarlierRequest] | None = None
        self._memory_adapter = self._adapters[0] if self._adapters else None
        self.description = f"Outrider on {llm.info.device}, {llm.info.dtype}, {llm.info.kernels} kernels"
        target = frontend_of(llm).target
        if (method := target.spec.quantization.method if target.spec.quantization else target.quantization) != "none":
            self.description += f", {method} weights"
        if target.kv_cache_dtype != "auto":
            self.description += f", {target.kv_cache_dtype} KV cache"

    def fill_in_answers(self, memory: list[EarlierRequest], limits: Limits) -> list[EarlierRequest]:
        """Returns the memory with this engine's greedy answer for each request that has none yet."""
        chats = [earlier.case.messages for earlier in memory if earlier.answer_ids is None]
        params = SamplingParams(temperature=0, max_tokens=limits.max_tokens)
        outputs = self._llm.chat(chats, params, lora_request=self._memory_adapter) if chats else []
        written = (tuple(output.outputs[0].token_ids) for output in outputs)
        return [
            earlier if earlier.answer_ids is not None else EarlierRequest(earlier.case, next(written))
            for earlier in memory
        ]

    def start_rounds_from(self, memory: list[EarlierRequest]) -> None:
        """Makes each round start with these answers in the engine's suffix memory.

        The requests then share one cache salt, so that they find these answers and each other's.
        """
        self._memory = memory
        self.description += f", memory of {len(memory)} answers"

    async def warm_up(self) -> None:
        """Also has the draft actor load the adapters' own drafts, as many as it holds."""
        await super().warm_up()
        frontend = frontend_of(self._llm)
        adapters: dict[str, LoRARequest] = {}  # Each draft's digest maps to an adapter that has it.
        for adapter in self._adapter_of.values():
            if digest := await frontend.ask(frontend.adapters.drafts.wait_for(adapter.lora_name)):
                adapters.setdefault(digest, adapter)
        if adapters and self._max_proposal != 0:
            for adapter in list(adapters.values())[: frontend.max_drafts]:
                await make_draft_resident(frontend, adapter)
            self.description += f", {len(self._llm.stats().resident_drafts)} of {len(adapters)} own drafts resident"

    async def start_round(self) -> None:
        if self._memory is not None:
            await frontend_of(self._llm).ask(self._reset_memory(self._memory))

    async def _reset_memory(self, memory: list[EarlierRequest]) -> None:
        frontend = frontend_of(self._llm)
        builder = await frontend.builder_for(self._memory_adapter)
        digest = builder.lease.registration.digest if builder.lease else None
        answers = []
        for earlier in memory:
            prompt_ids = tuple(builder.chat_prompt(earlier.case.messages, ChatOptions())["prompt_token_ids"])
            request = Request(
                0, prompt_ids, Sampling(), Stopping(1), adapter=AdapterRef(digest, None) if digest else None
            )
            answers.append((request, builder.checked_ids("answer_ids", earlier.answer_ids or ())))
        await frontend.engine.reset_memory(answers)

    async def answer(self, case: Case, limits: Limits, cache_salt: str) -> TimedAnswer:
        started = time.time()
        builder = await frontend_of(self._llm).builder_for(self._adapter_of.get(case))
        prompt = builder.chat_prompt(case.messages, ChatOptions())
        prompt["cache_salt"] = cache_salt if self._memory is None else None
        params = SamplingParams(
            temperature=0, **asdict(limits), prediction=case.prediction, num_speculative_tokens=self._max_proposal
        )
        generate = partial(self._llm.generate, prompt, params, use_tqdm=False, lora_request=self._adapter_of.get(case))
        [output] = await asyncio.get_running_loop().run_in_executor(self._threads, generate)
        [sample] = output.outputs
        first = output.metrics.first_token_time
        last = output.metrics.last_token_time
        assert first is not None and last is not None
        return TimedAnswer(
            sample.text,
            len(sample.token_ids),
            first - started,
            last - first,
            len(output.prompt_token_ids),
            output.metrics.speculation,
            str(output.lora_request.lora_path) if output.lora_request else "",
        )

    def stats(self) -> EngineStats:
        return self._llm.stats()
