"""How a step's cost grows with the batch, the context and the queue."""

import random
import time
from itertools import count
from statistics import median
from typing import Any

from tqdm.auto import tqdm

from ..api.llm import LLM
from ..core.config import SchedulerConfig
from ..core.messages import Sampling, Verdict
from ..core.options import SpeculativeConfig
from ..core.requests import Request, Stopping
from ..core.sampling_params import SamplingParams
from ..scheduler.scheduler import Scheduler
from ..scheduler.speculation.proposer import Proposer
from .summary import profile

MAX_REQUESTS = 64
_CONTEXT, _LONGEST_CONTEXT = 256, 8192
_NEW_TOKENS = 9
_HEADROOM = 15  # leaves a prompt one token past a whole block, so that just that one is not cached
_QUEUES = (10, 100, 1000, 10_000)


def _step_ms(llm: LLM, prompts: list[list[int]]) -> dict[str, float] | None:
    # The prompts go into the prefix cache first, so that all the requests then start to decode within a few steps.
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
    before = llm.stats().decode_times
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True), use_tqdm=False)
    return profile(llm.stats().decode_times - before)


def _scheduler_us(num_waiting: int) -> float:
    """The real scheduler alone, with 8 requests running. Each ends after four steps, and is replaced."""
    speculation = SpeculativeConfig(method="none")
    scheduler = Scheduler(SchedulerConfig(1024, 16, 512, 8, 2048, True, 0, speculation), Proposer())
    numbers, seconds = count(), []

    def arrive(how_many: int) -> None:
        for number in (next(numbers) for _ in range(how_many)):
            scheduler.add(Request(number, (number,) * _CONTEXT, Sampling(), Stopping(4)))

    arrive(num_waiting + 8)
    for _ in range(100):
        started = time.perf_counter()
        for _ in range(4):  # a request's whole life
            plan = scheduler.plan()
            assert plan is not None
            verdicts = {entry: Verdict((0,)) for entry in plan.entries if entry.verify_item().metadata}
            arrive(sum(update.finish is not None for update in scheduler.commit(plan, verdicts)))
        seconds.append((time.perf_counter() - started) / 4)
    return 1e6 * median(seconds)


def measure_scaling(llm: LLM) -> dict[str, Any]:
    """Prompts are random tokens, and differ between requests, so that no two read the same keys."""
    rng, vocab_size, limit = random.Random(0), llm.get_tokenizer().vocab_size, llm.info.max_model_len

    def prompt(context: int) -> list[int]:
        """So long that the answer ends just short of that context."""
        return [rng.randrange(vocab_size) for _ in range(max(1, min(context, limit) - _HEADROOM))]

    prompts, long_prompt = [prompt(_CONTEXT) for _ in range(MAX_REQUESTS)], prompt(_LONGEST_CONTEXT)
    sizes = [2**n for n in range(MAX_REQUESTS.bit_length())]
    contexts = [2**n for n in range(_CONTEXT.bit_length() - 1, min(_LONGEST_CONTEXT, limit).bit_length())]
    by_context = {n: [long_prompt[: n - _HEADROOM]] for n in contexts}
    return {
        "step_ms_by_requests": {str(n): _step_ms(llm, prompts[:n]) for n in tqdm(sizes, "Batch sizes")},
        "step_ms_by_context": {str(n): _step_ms(llm, by_context[n]) for n in tqdm(contexts, "Contexts")},
        "scheduler_us_by_waiting": {str(n): _scheduler_us(n) for n in _QUEUES},
    }
