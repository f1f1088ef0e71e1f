"""Tests one `outrider serve` under oversized and too many requests, and after its scheduler is killed."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import openai
import psutil
import pytest

from support import reference
from support.excesses import costly, excesses
from support.letters import save_letters
from support.processes import actors, has_ended
from support.serving import KEY, eventually, serve_command
from support.zoo import prompt_ids

pytestmark = [pytest.mark.slow, pytest.mark.starts_ray]
PROMPT = prompt_ids(9)


@pytest.fixture(scope="module")
def model(zoo):
    """A model with a byte-level tokenizer, as real models have, so that a long text is as costly to encode."""
    return save_letters(zoo.copy(zoo.model(max_position_embeddings=4096)))


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("abuse")
    arguments = f"""{model} --api-key {KEY} --max-num-seqs 8 --max-queued-requests 32 --lora-root {folder}
        --served-model-name base --allow-runtime-lora-updating --enable-auto-tool-choice --tool-call-parser hermes"""
    with serve_command(arguments.split(), folder / "log") as server:
        yield server
    assert KEY not in (folder / "log").read_text()


def test_the_limits_hold_under_a_cap_on_memory_and_time(server, model):
    """The operating system enforces both caps. Exceeding the memory cap gives a 500, and the time cap kills."""
    guarded = [*chain(*actors(server.process, ("ServeReplica", "ProxyActor", "SchedulerActor")).values())]
    assert len(guarded) == 3
    unlimited = (psutil.RLIM_INFINITY,) * 2
    for process in guarded:
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 2**30, psutil.RLIM_INFINITY))
    try:
        for route, data, status, message in chain(excesses(), costly()):
            for process in guarded:
                process.rlimit(psutil.RLIMIT_CPU, (int(sum(process.cpu_times()[:2])) + 15, psutil.RLIM_INFINITY))
            response = server.send(route, data)
            print(f"{response.elapsed.total_seconds():5.2f} s  {message}")
            assert response.status_code == status and message in response.text, response.text[:300]
    finally:
        for process in guarded:
            process.rlimit(psutil.RLIMIT_CPU, unlimited)
            process.rlimit(psutil.RLIMIT_DATA, unlimited)
    assert server.complete(PROMPT, 8) == reference.greedy(model, PROMPT, 8)


def test_ten_times_the_queue_gets_answers_and_429s(server):
    with ThreadPoolExecutor(400) as threads:
        body = {"prompt": PROMPT, "max_tokens": 200, "ignore_eos": True}
        responses = [*threads.map(lambda _: server.post("/v1/completions", **body), range(400))]
    seen = Counter((response.status_code, response.headers.get("Retry-After")) for response in responses)
    assert seen.keys() == {(200, None), (429, "1")} and seen[200, None] >= 40


def test_a_dead_scheduler_is_a_503_and_serve_replaces_the_replica(server, model):
    old = actors(server.process)
    [engine] = server.engines()
    with ThreadPoolExecutor() as threads:
        body = {"model": "base", "prompt": PROMPT, "max_tokens": 4000, "extra_body": {"ignore_eos": True}}
        stream = server.client.completions.create(**body, n=2, stream=True)
        whole = threads.submit(server.client.completions.create, **body)
        eventually(lambda: server.metric("num_requests_running") == 3)
        old["SchedulerActor"][0].kill()
        with pytest.raises(openai.APIError, match="the engine has stopped"):
            list(stream)
        assert (whole.exception().status_code, whole.exception().response.headers["Retry-After"]) == (503, "1")
    assert server.request("GET", "/health").status_code == 503
    eventually(lambda: has_ended(*old["TargetActor"]))
    eventually(lambda: server.request("GET", "/health").ok, 240)
    assert server.complete(PROMPT, 8) == reference.greedy(model, PROMPT, 8) and server.engines() - {engine}
