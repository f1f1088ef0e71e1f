"""Runs the contenders in turn, so that a machine's slow minutes fall on all of them alike."""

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
    answers: list[TimedAnswer] = field(default_factory=list)  # in the order of the cases
    wall_s: float = 0.0
    step_times: StepTimes = field(default_factory=StepTimes)


async def _run(contender: Contender, cases: list[Case], limits: Limits, concurrency: int) -> list[TimedAnswer]:
    gate = asyncio.Semaphore(concurrency)

    async def answer(case: Case) -> TimedAnswer:
        async with gate:
            # A salt of its own, so that no request finds a warm cache.
            return await contender.answer(case, limits, uuid.uuid4().hex)

    return await asyncio.gather(*map(answer, cases))


async def run_rounds(
    contenders: dict[str, Contender], cases: list[Case], num_rounds: int, limits: Limits, concurrency: int
) -> dict[str, list[Round]]:
    for contender in contenders.values():
        await _run(contender, [Case("warm-up", "Say hello.")], Limits(4), 1)
    # One at a time, the contenders alternate after every prompt. Under load, a turn is the whole set.
    turns = [[case] for case in cases] if concurrency == 1 else [cases]
    results = {name: [Round() for _ in range(num_rounds)] for name in contenders}
    with tqdm(total=num_rounds * len(cases) * len(contenders), unit="answer") as bar:
        for number in range(num_rounds):
            for contender in contenders.values():
                await contender.start_round()
            for index, turn in enumerate(turns):
                for name in reversed(contenders) if (number + index) % 2 else contenders:
                    bar.set_description(f"Round {number + 1}, {name}")
                    contender, result = contenders[name], results[name][number]
                    before, started = contender.step_times(), time.perf_counter()
                    result.answers += await _run(contender, turn, limits, concurrency)
                    result.wall_s += time.perf_counter() - started
                    result.step_times += contender.step_times() - before
                    bar.update(len(turn))
    return results
