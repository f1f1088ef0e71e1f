"""The scaling suite. It measures how a step's time grows with the batch size, the context length and the queue."""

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
from ..scheduler.speculation.proposer import NoProposer
from .config import NamedEngines
from .summary import mean_step

MAX_REQUESTS = 64
_CONTEXT = 256
_LONGEST_CONTEXT = 8192
_NEW_TOKENS = 9
# A prompt is this much shorter than its context. It then ends one token past a whole block, so all but that token can
# come from the prefix cache.
_HEADROOM = 15
_QUEUES = (10, 100, 1000, 10_000)


def _step_ms(llm: LLM, prompts: list[list[int]]) -> dict[str, float] | None:
    # The prompts go into the prefix cache first, so that all the requests then start to decode within a few steps.
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
    before = llm.stats().decode_times
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True), use_tqdm=False)
    return mean_step(llm.stats().decode_times - before)


def _scheduler_us(num_waiting: int) -> float:
    """Returns the microseconds that the scheduler alone takes for a step, with this many requests waiting.

    Eight requests run. Each finishes after four steps, and a new one then joins the queue.
    """
    speculation = SpeculativeConfig(method="none")
    scheduler = Scheduler(SchedulerConfig(1024, 16, 512, 8, 2048, True, 0, speculation), NoProposer())
    numbers = count()
    seconds = []

    def arrive(how_many: int) -> None:
        for number in (next(numbers) for _ in range(how_many)):
            scheduler.add(Request(number, (number,) * _CONTEXT, Sampling(), Stopping(4)))

    arrive(num_waiting + 8)
    for _ in range(100):
        started = time.perf_counter()
        for _ in range(4):  # Four steps cover a request's admission, decoding and finish.
            plan = scheduler.plan()
            assert plan is not None
            verdicts = {scheduled: Verdict((0,)) for scheduled in plan.scheduled if scheduled.verify_item().metadata}
            arrive(sum(update.finish is not None for update in scheduler.commit(plan, {}, verdicts)))
        seconds.append((time.perf_counter() - started) / 4)
    return 1e6 * median(seconds)


def measure_scaling(engines: NamedEngines) -> dict[str, Any]:
    """Returns each engine's step times. The engines run one after the other."""
    summary = {}
    for name, options in engines.items():
        with LLM(**options) as llm:
            summary[name] = _measure_engine(llm)
    return summary


def _measure_engine(llm: LLM) -> dict[str, Any]:
    """Times one engine's steps. Each request has its own random prompt, so that no two share KV blocks."""
    rng = random.Random(0)
    vocab_size = llm.get_tokenizer().vocab_size
    limit = llm.info.max_model_len

    def prompt(context: int) -> list[int]:
        """Returns a prompt whose answer ends just short of that context length."""
        return [rng.randrange(vocab_size) for _ in range(max(1, min(context, limit) - _HEADROOM))]

    prompts = [prompt(_CONTEXT) for _ in range(MAX_REQUESTS)]
    long_prompt = prompt(_LONGEST_CONTEXT)
    sizes = [2**n for n in range(MAX_REQUESTS.bit_length())]
    contexts = [2**n for n in range(_CONTEXT.bit_length() - 1, min(_LONGEST_CONTEXT, limit).bit_length())]
    by_context = {n: [long_prompt[: n - _HEADROOM]] for n in contexts}
    return {
        "step_ms_by_requests": {str(n): _step_ms(llm, prompts[:n]) for n in tqdm(sizes, "Batch sizes")},
        "step_ms_by_context": {str(n): _step_ms(llm, by_context[n]) for n in tqdm(contexts, "Contexts")},
        "scheduler_us_by_waiting": {str(n): _scheduler_us(n) for n in _QUEUES},
    }
