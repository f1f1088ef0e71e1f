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
    step_times: StepTimes = field(default_factory=StepTimes)


async def _run(contender: Contender, cases: list[Case], limits: Limits, concurrency: int) -> list[TimedAnswer]:
    semaphore = asyncio.Semaphore(concurrency)

    async def answer(case: Case) -> TimedAnswer:
        async with semaphore:
            # Each request gets a new cache salt, so that none finds its prompt in the prefix cache.
            return await contender.answer(case, limits, uuid.uuid4().hex)

    return await asyncio.gather(*map(answer, cases))


async def run_rounds(
    contenders: dict[str, Contender], cases: list[Case], num_rounds: int, limits: Limits, concurrency: int
) -> dict[str, list[Round]]:
    """Returns each contender's rounds. The contenders' order reverses at every turn, so that none is always first."""
    for contender in contenders.values():
        await contender.warm_up()
    # With one request at a time, the contenders alternate after every prompt. Otherwise a turn is all the prompts.
    turns = [[case] for case in cases] if concurrency == 1 else [cases]
    results = {name: [Round() for _ in range(num_rounds)] for name in contenders}
    with tqdm(total=num_rounds * len(cases) * len(contenders), unit="answer") as bar:
        for number in range(num_rounds):
            for contender in contenders.values():
                await contender.start_round()
            for index, turn in enumerate(turns):
                for name in reversed(contenders) if (number + index) % 2 else contenders:
                    bar.set_description(f"Round {number + 1}, {name}")
                    contender = contenders[name]
                    result = results[name][number]
                    before = contender.step_times()
                    started = time.perf_counter()
                    result.answers += await _run(contender, turn, limits, concurrency)
                    result.wall_s += time.perf_counter() - started
                    result.step_times += contender.step_times() - before
                    bar.update(len(turn))
    return results
