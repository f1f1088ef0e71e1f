"""Runs the contenders in interleaved rounds, so that a change in the machine's speed affects all of them alike."""

import asyncio
import time
import uuid
from dataclasses import dataclass, field

from tqdm.auto import tqdm

from ..core.stats import StepTimes
from .contenders import Contender, TimedAnswer
from .workload import Case, Limits


@dataclass(slots=True)
class Round:
    """One contender's results for one pass over the prompts. The field names are keys of the JSON file."""

    answers: list[TimedAnswer] = field(default_factory=list)  # The answers are in the order of the cases.
    wall_s: float = 0.0
    step_times: StepTimes = field(default_factory=StepTimes)  # These steps only decoded.
    prefill_times: StepTimes = field(default_factory=StepTimes)  # These steps read a prompt too.


async def _run(contender: Contender, salts: dict[Case, str], limits: Limits, concurrency: int) -> list[TimedAnswer]:
    semaphore = asyncio.Semaphore(concurrency)

    async def answer(case: Case) -> TimedAnswer:
        async with semaphore:
            return await contender.answer(case, limits, salts[case])

    return await asyncio.gather(*map(answer, salts))


async def run_rounds(
    contenders: dict[str, Contender],
    cases: list[Case],
    num_rounds: int,
    limits: Limits,
    concurrency: int,
    decode_only: bool = False,
) -> dict[str, list[Round]]:
    """Returns each contender's rounds. The contenders' order reverses at every turn, so that none is always first.

    With `decode_only`, a turn's prompts are put in the prefix cache before the clock starts.
    """
    for contender in contenders.values():
        await contender.warm_up()
    # A turn is all the prompts if new requests are to join running ones. Otherwise it is those that start together.
    size = concurrency if concurrency == 1 or decode_only else len(cases)
    turns = [cases[start : start + size] for start in range(0, len(cases), size)]
    results = {name: [Round() for _ in range(num_rounds)] for name in contenders}
    with tqdm(total=num_rounds * len(cases) * len(contenders), unit="answer") as bar:
        for number in range(num_rounds):
            for contender in contenders.values():
                await contender.start_round()
            for index, turn in enumerate(turns):
                for name in reversed(contenders) if (number + index) % 2 else contenders:
                    bar.set_description(f"Round {number + 1}, {name}")
                    contender = contenders[name]
                    # Each request gets a new cache salt, so that none finds an earlier turn in the prefix cache.
                    salts = {case: uuid.uuid4().hex for case in turn}
                    if decode_only:
                        await _run(contender, salts, Limits(1), concurrency)
                    result = results[name][number]
                    before = contender.stats()
                    started = time.perf_counter()
                    result.answers += await _run(contender, salts, limits, concurrency)
                    result.wall_s += time.perf_counter() - started
                    after = contender.stats()
                    result.step_times += after.decode_times - before.decode_times
                    result.prefill_times += after.prefill_times - before.prefill_times
                    bar.update(len(turn))
    return results
