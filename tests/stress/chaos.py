"""Kills and freezes the draft and the ranks under mixed traffic. Every request must still get its text."""

import argparse
import asyncio
import logging
import random
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import aclosing

import support.environment  # noqa: F401

# isort: split
import psutil

from outrider import AsyncLLM, LoRARequest, SamplingParams
from support import reference
from support.local import drafted_by, greedy, last
from support.processes import actors, has_ended
from support.zoo import Zoo, prompt_ids

WORKER_TIMEOUT_S = 5
ACTORS = {"target": "TargetActor", "draft": "DraftActor"}
FAULTS = {"killed": psutil.Process.kill, "frozen": psutil.Process.suspend}


class Recoveries(logging.Handler):
    """Counts the watchdog's reports that the target or the draft is back."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def emit(self, record):
        self.counts.update(kind for kind in ACTORS if record.getMessage().startswith(f"The {kind} is back"))


async def until(condition):
    """Waits until the condition returns something true, and returns that."""
    async with asyncio.timeout(300):
        while not (result := condition()):
            await asyncio.sleep(0.1)
    return result


class Clients:
    """Clients that send known requests again and again, cancel some, and check every output."""

    def __init__(self, llm):
        self._llm = llm
        self._cases = []
        self._last_output_at = time.monotonic()
        self.counts = Counter()
        self.longest_pause_s = 0.0

    async def prepare(self, zoo, model, rng):
        """Makes the requests and runs each once, before any fault. The greedy outputs must equal peft's."""
        adapters = [None, *(zoo.adapter(model, seed) for seed in range(5))]
        for number in range(48):
            adapter = adapters[number % 6]
            prompt = prompt_ids(rng.randint(1, 120), number)
            length = rng.randint(4, 100)
            lora = adapter and LoRARequest(adapter.name, 1, adapter)
            sampled = SamplingParams(seed=number, max_tokens=length, n=rng.randint(1, 2), logprobs=1, ignore_eos=True)
            params = rng.choice([sampled, greedy(length)])
            expected = (await last(self._llm.generate(prompt, params, lora_request=lora))).outputs
            assert params is sampled or expected[0].token_ids == reference.greedy(model, prompt, length, adapter)
            self._cases.append((prompt, params, lora, expected))

    async def ask_until(self, done, rng):
        while not done.is_set():
            prompt, params, lora, expected = rng.choice(self._cases)
            asking = asyncio.create_task(self._ask(prompt, params, lora, expected))
            await asyncio.wait([asking], timeout=rng.random() if rng.random() < 0.2 else None)
            if asking.cancel():
                await asyncio.wait([asking])
                self.counts["cancelled"] += 1
            else:
                asking.result()
                self.counts["finished"] += 1

    async def _ask(self, prompt, params, lora, expected):
        async with aclosing(self._llm.generate(prompt, params, lora_request=lora)) as stream:
            async for output in stream:
                now = time.monotonic()
                self.longest_pause_s = max(self.longest_pause_s, now - self._last_output_at)
                self._last_output_at = now
                for sample, whole in zip(output.outputs, expected, strict=True):
                    assert sample.token_ids == whole.token_ids[: len(sample.token_ids)]
        assert output.outputs == expected


async def inject(num_faults, clients, recoveries, rng):
    """Returns the seconds to recover, and the clients' longest pause, for each kind of fault."""
    times = defaultdict(list)
    victims = []
    while len(victims) < num_faults:
        await asyncio.sleep(rng.uniform(0.3, 1.5))
        kind = rng.choice([*ACTORS])
        fault = rng.choice(["killed", "killed", "frozen"])
        before = recoveries.counts[kind]
        old = sorted(actors()[ACTORS[kind]], key=lambda process: process.pid)
        victims.append(old[rng.randrange(2) % len(old)])
        FAULTS[fault](victims[-1])
        started = time.monotonic()
        clients.longest_pause_s = 0.0
        if rng.random() < 0.12 and len(victims) < num_faults:
            new = await until(lambda: {*actors().get(ACTORS[kind], ())} - {*old})  # noqa: B023
            victims.append(new.pop())
            victims[-1].kill()
            fault = "lost, and killed again as it starts"
        await until(lambda: recoveries.counts[kind] > before)  # noqa: B023
        seconds = time.monotonic() - started
        finished = clients.counts["finished"]
        await until(lambda: clients.counts["finished"] > finished)  # noqa: B023
        times[f"{kind} {fault}"].append((seconds, clients.longest_pause_s))
        print(f"{len(victims):3}  {kind} {fault}: back after {seconds:.1f} s", flush=True)
    await until(lambda: all(map(has_ended, victims)))
    return times


def median_and_max(values):
    return f"{statistics.median(values):.1f} ({max(values):.1f})"


async def run(llm, zoo, model, args):
    rng = random.Random(args.seed)
    clients = Clients(llm)
    recoveries = Recoveries()
    done = asyncio.Event()
    logging.getLogger("outrider.cluster.watchdog").addHandler(recoveries)
    await clients.prepare(zoo, model, rng)
    [scheduler] = actors()["SchedulerActor"]
    descriptors = scheduler.num_fds()
    async with asyncio.TaskGroup() as tasks:
        for _ in range(8):
            tasks.create_task(clients.ask_until(done, random.Random(rng.random())))
        times = await inject(args.faults, clients, recoveries, rng)
        done.set()

    # The engine checks its blocks and slots whenever it is idle, and would have stopped on a leak.
    drafted = (await last(llm.generate(prompt_ids(9), greedy(60)))).metrics.speculation
    assert drafted.num_accepted_tokens and not (await llm.stats()).kv_cache_usage
    assert {name: len(found) for name, found in actors().items()} == {
        "SchedulerActor": 1,
        "TargetActor": 2,
        "DraftActor": 1,
    }
    print("\n| Fault | Count | Back after, s: median (most) | Longest pause, s: median (most) |\n|---|---|---|---|")
    for kind, pairs in sorted(times.items()):
        print(f"| {kind} | {len(pairs)} | {' | '.join(map(median_and_max, zip(*pairs, strict=True)))} |")
    print(f"\n{clients.counts['finished']} requests finished with their text; {clients.counts['cancelled']} cancelled.")
    print(f"The scheduler had {descriptors} descriptors before, and {scheduler.num_fds()} after.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        zoo = Zoo(folder)
        model = zoo.model()
        options = {
            "enable_lora": True,
            "max_loras": 2,
            "max_cpu_loras": 4,
            "max_num_seqs": 8,
            "max_num_batched_tokens": 64,
        }
        options |= {"speculative_config": drafted_by(zoo.blurred(model), 3), "worker_timeout_s": WORKER_TIMEOUT_S}
        with AsyncLLM(model, tensor_parallel_size=2, **options) as llm:
            asyncio.run(run(llm, zoo, model, args))


if __name__ == "__main__":
    main()
