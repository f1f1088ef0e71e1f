"""Sends mixed requests to `outrider serve`, watches its memory and descriptors, and then floods its queue."""

import argparse
import asyncio
import json
import os
import random
import resource
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

import support.environment  # noqa: F401

# isort: split
import aiohttp
import psutil

from support.letters import save_letters
from support.processes import actors
from support.serving import eventually, serve_command
from support.zoo import Zoo, prompt_ids

ROLES = ("ProxyActor", "ServeReplica", "SchedulerActor", "TargetActor", "DraftActor")
MODELS = ["base"] * 4 + [f"tune-{number}" for number in range(8)]
QUEUE_LIMIT = 1024
CLIENTS = 32
READINGS = 10
WARM_READINGS = 3  # Growth is measured from this reading on.
# A leak of 1 KiB a request in any one process would be more than this, over 14,000 requests.
MAX_GROWTH_MIB = 10


def random_request(rng):
    """Returns a route, a body and the expected status. No two bodies are alike, so no cache can hide a leak."""
    body = {"model": rng.choice(MODELS), "max_tokens": rng.randint(1, 24), "stream": rng.random() < 0.5}
    extras = [
        {"temperature": 0},
        {"n": 2, "seed": rng.getrandbits(32)},
        {"stop": ["a", "e!"], "top_p": 0.9, "repetition_penalty": 1.1},
        {"logit_bias": {rng.randrange(250): 5}, "priority": rng.randint(-2, 2)},
        {"cache_salt": str(rng.random()), "prediction": "to be or not to be"},
        {"structured_outputs": {"json": {"type": "integer", "maximum": rng.getrandbits(20)}}},
    ]
    body |= rng.choice(extras)
    status, fault = rng.choices([(200, {}), (400, {"top_k": -5}), (404, {"model": f"x{rng.random()}"})], [96, 2, 2])[0]
    if rng.random() < 0.5:
        prompt = prompt_ids(32, rng.randrange(4)) + prompt_ids(rng.randint(1, 40), rng.random())
        return "/v1/completions", {**body, "prompt": prompt, "logprobs": rng.choice([None, 2]), **fault}, status
    return (
        "/v1/chat/completions",
        {**body, "messages": [{"role": "user", "content": str(rng.random())}], **fault},
        status,
    )


def session(server):
    connector = aiohttp.TCPConnector(limit=0)
    timeout = aiohttp.ClientTimeout(total=1800)
    return aiohttp.ClientSession(server.url, connector=connector, timeout=timeout)


async def ask(http, route, body, status):
    async with http.post(route, json=body) as response:
        text = await response.text()
    assert response.status == status, (body, text)
    if status == 200:
        *events, done = text.strip().split("\n\n") if body["stream"] else [text, "data: [DONE]"]
        chunks = [json.loads(event.removeprefix("data: ")) for event in events if not event.startswith(":")]
        ended = [choice for chunk in chunks for choice in chunk["choices"] if choice["finish_reason"]]
        assert done == "data: [DONE]" and len(ended) == body.get("n", 1), (body, text)


async def complete(server, count, rng, counts):
    """Sends `count` requests. For every twenty of them, it starts about one more and abandons it."""
    left = iter(range(count))

    async def client(http):
        for _ in left:
            if rng.random() < 0.05:
                body = {"model": rng.choice(MODELS), "prompt": "x", "max_tokens": 200, "ignore_eos": True}
                abandoned = asyncio.create_task(
                    ask(http, "/v1/completions", body | {"stream": rng.random() < 0.5}, 200)
                )
                await asyncio.wait([abandoned], timeout=rng.random())
                counts["abandoned"] += abandoned.cancel()
            route, body, status = random_request(rng)
            await ask(http, route, body, status)
            counts[status] += 1

    async with session(server) as http:
        await asyncio.gather(*(client(http) for _ in range(CLIENTS)))


async def fill_word_caches(server):
    """Fills the tokenizer's word caches, whose growth would otherwise look like a leak.

    The tokenizer caches 10,000 words for each thread, and this one takes a whole prompt for a word. The traffic alone
    would need 20,000 requests a thread. Each body ends with an empty prompt, so it is tokenized and then refused.
    """
    left = iter(range(300 * min(32, os.cpu_count() + 4)))  # This is three times what the caches can hold.

    async def client(http):
        for _ in left:
            prompts = [f"user: {random.random()}assistant:" for _ in range(100)]
            await ask(http, "/v1/completions", {"prompt": [*prompts, ""]}, 400)

    async with session(server) as http:
        await asyncio.gather(*(client(http) for _ in range(8)))


async def flood(server):
    """Sends ten times the queue's limit at once, and counts the responses by status and Retry-After."""

    async def one(http):
        async with http.post("/v1/completions", json={"prompt": "x", "max_tokens": 64, "ignore_eos": True}) as response:
            await response.read()
            return response.status, response.headers.get("Retry-After")

    async with session(server) as http:
        return Counter(await asyncio.gather(*(one(http) for _ in range(10 * QUEUE_LIMIT))))


def read(server):
    """Waits until the server is idle, and returns each role's private memory in MiB and its number of descriptors.

    An idle engine stops if a block or a slot has leaked, so the health check covers those.
    """
    eventually(lambda: not sum(server.metric(name) for name in ("num_requests_running", "num_requests_waiting")))
    assert server.request("GET", "/health").ok and not server.metric("kv_cache_usage_perc")
    time.sleep(2)  # The last connections close meanwhile, and the replica trims its heaps.
    found = actors(server.process, ROLES)
    memory = {
        role: sum(m.rss - m.shared for m in map(psutil.Process.memory_info, found[role])) / 2**20 for role in ROLES
    }
    return memory, {role: sum(process.num_fds() for process in found[role]) for role in ROLES}


def soak(server, args):
    rng = random.Random(args.seed)
    counts = Counter()
    readings = []
    started = time.monotonic()
    engines = server.engines()
    print(f"MiB and descriptors:\n| Requests | {' | '.join(ROLES)} |")
    for number in range(1, READINGS + 1):
        asyncio.run(complete(server, args.requests // READINGS, rng, counts))
        if number == 2:
            asyncio.run(fill_word_caches(server))
        memory, descriptors = read(server)
        readings.append((memory, descriptors))
        cells = (f"{memory[role]:.1f}, {descriptors[role]}" for role in ROLES)
        print(f"| {number * args.requests // READINGS} | {' | '.join(cells)} |", flush=True)
    print(f"By status: {dict(counts)}, in {time.monotonic() - started:.0f} s")
    flooded = asyncio.run(flood(server))
    print(f"{10 * QUEUE_LIMIT} at once, by status and Retry-After: {dict(flooded)}")
    read(server)

    assert flooded.keys() == {(200, None), (429, "1")}
    assert server.engines() == engines and server.metric("spec_decode_num_accepted_tokens_total")
    warm_memory, warm_descriptors = readings[WARM_READINGS - 1]
    for role in ROLES:
        assert memory[role] - warm_memory[role] < MAX_GROWTH_MIB, f"the memory of {role} grows"
        assert descriptors[role] <= warm_descriptors[role], f"{role} leaks descriptors"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**16), most))  # The flood needs them here and in the server.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        zoo = Zoo(name)
        model, draft = (save_letters(zoo.copy(path)) for path in (zoo.model(), zoo.blurred(zoo.model())))
        for number, adapter in enumerate(MODELS[4:]):
            shutil.copytree(zoo.adapter(zoo.model(), number), folder / "root" / adapter)
        speculation = json.dumps({"model": str(draft), "adaptive": False, "num_speculative_tokens": 2})
        flags = f"""--served-model-name base --lora-root {folder}/root --max-loras 4 --max-cpu-loras 6 --max-num-seqs 32
            --num-gpu-blocks-override 96 --max-queued-requests {QUEUE_LIMIT}"""
        with serve_command([model, *flags.split(), "--speculative-config", speculation], folder / "log") as server:
            soak(server, args)


if __name__ == "__main__":
    main()
