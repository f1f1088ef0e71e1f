"""Draws the requests of a run, and the times at which they arrive."""

import math
import random
from dataclasses import dataclass
from itertools import accumulate

from .config import Traffic


@dataclass(frozen=True, slots=True)
class Arrival:
    """One request of a run, before it is sent."""

    at_s: float  # The time counts from the start of the run.
    case: int  # This is an index into the traffic's cases.
    adapter: str | None


def draw_arrivals(traffic: Traffic, rate: float, round_number: int) -> list[Arrival]:
    """Returns a run's requests in order. The seed and the round decide them, and the rate only scales their times.

    The gaps follow a gamma distribution, which a burstiness of 1 makes a Poisson process. They are scaled to add up to
    `num_prompts / rate`, so that a short run has the rate that it is reported under.
    """

    def generator(purpose: str) -> random.Random:
        """Each purpose has its own, so that adding adapters changes neither the times nor the prompts."""
        return random.Random(f"{traffic.seed} {round_number} {purpose}")

    count = traffic.num_prompts
    timing = generator("gaps")
    shape = traffic.burstiness
    gaps = [1.0 if math.isinf(shape) else timing.gammavariate(shape, 1) for _ in range(count)]
    times = list(accumulate(gaps))
    total = times[-1] or 1.0  # A tiny burstiness can round every gap to zero.

    order = generator("prompts").sample(range(len(traffic.cases)), len(traffic.cases))
    adapters: list[str | None] = [None] * count
    if traffic.lora_modules:
        weights = [place**-traffic.lora_zipf for place in range(1, len(traffic.lora_modules) + 1)]
        adapters = [*generator("adapters").choices(traffic.lora_modules, weights, k=count)]
    return [Arrival(times[i] / total * count / rate, order[i % len(order)], adapters[i]) for i in range(count)]
