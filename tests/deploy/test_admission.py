"""Tests a replica's admission control, its queue timeout and its request log, over an in-process engine."""

import asyncio
import json
import logging

import pytest

from outrider.api.openai.errors import to_api_error
from outrider.api.openai.protocol import CompletionBody
from outrider.api.openai.service import Service
from outrider.core.service_options import ServerOptions
from outrider.deploy.admission import Admission
from support.local import RecordingEngine, inside


@pytest.fixture
def replica(engine, target):
    """Starts an engine with a batch of one. Returns it, and a function that gives a request's status and error."""

    def start(**options):
        llm = engine(target, max_num_seqs=1)
        options = ServerOptions(model=target, max_num_seqs=1, **options)
        admission = Admission(Service(llm._frontend, options, {}), options, "engine", {})

        async def ask(prompt="w5", **fields):
            try:
                async with admission.admit("/", CompletionBody(prompt=prompt, max_tokens=2, **fields)) as response:
                    await response.whole()
            except Exception as error:
                return to_api_error(error).status, str(error)
            return 200, None

        return llm, ask

    return start


class PausedTarget:
    """Blocks the target at the start of its next step, until `resume` is called."""

    def __init__(self, llm):
        self._llm = llm
        self._resumed = asyncio.Event()
        inside(llm).before_verify = lambda _: self._resumed.wait()

    async def until(self, running, waiting):
        frontend = self._llm._frontend
        while (stats := await frontend.ask(frontend.stats())).num_running != running or stats.num_waiting != waiting:
            await asyncio.sleep(0.01)

    def resume(self):
        self._llm._frontend._loop.call_soon_threadsafe(self._resumed.set)


def test_the_deadline_ends_a_request_that_waits_but_not_one_that_has_begun(replica):
    llm, ask = replica(queue_timeout_s=1)

    async def main():
        pause = PausedTarget(llm)
        begun = asyncio.create_task(ask(["w5", "w6"]))
        await pause.until(1, 1)
        assert await ask() == (429, "the request did not begin within queue_timeout_s=1")
        await pause.until(1, 1)
        pause.resume()
        assert await begun == (200, None)

    asyncio.run(main())


def test_the_queue_counts_prompts_and_a_lower_priority_leaves_it_first(replica):
    llm, ask = replica(max_queued_requests=2)

    async def main():
        pause = PausedTarget(llm)
        asked = [asyncio.create_task(ask(["w5", "w6"]))]
        await pause.until(1, 1)
        asked.append(asyncio.create_task(ask(["w7", "w8"], priority=-1)))
        await pause.until(1, 3)
        assert await ask() == (429, "the queue is full (max_queued_requests=2)")
        pause.resume()
        assert [*await asyncio.gather(*asked), await ask()] == [(200, None)] * 3

    asyncio.run(main())
    assert [item.chunk.token_ids[0] for [(item, _)] in inside(llm).steps if not item.chunk.start] == [5, 7, 8, 6, 5]


def test_a_finished_prompt_leaves_the_queue_before_its_request_ends(replica):
    llm, ask = replica(max_queued_requests=1)

    async def main():
        async def pause_at_the_third(batch):
            if 7 in batch.items[0].chunk.token_ids[:1] and not batch.items[0].chunk.start:
                while len(asked) < 2:
                    await asyncio.sleep(0.01)

        inside(llm).before_verify = pause_at_the_third
        asked = [asyncio.create_task(ask(["w5", "w6", "w7"]))]
        while not inside(llm).steps:
            await asyncio.sleep(0.01)
        async with asyncio.timeout(60):
            while (await ask(top_k=-5))[0] == 429:  # This invalid request gets a 400 once there is room.
                await asyncio.sleep(0.01)
        asked.append(asyncio.create_task(ask()))
        assert await asyncio.gather(*asked) == [(200, None)] * 2

    asyncio.run(main())


def test_the_deadline_spares_a_request_whose_answer_is_on_its_way(replica, monkeypatch):
    """The engine's updates are held back until the deadline has passed and the engine has been asked about it."""
    has_begun = RecordingEngine.has_begun
    next_updates = RecordingEngine.next_updates
    released = asyncio.Event()

    async def held_updates(self):
        await released.wait()
        return await next_updates(self)

    async def answer_then_release(self, request_ids):
        asyncio.get_running_loop().call_later(0.05, released.set)
        return await has_begun(self, request_ids)

    monkeypatch.setattr(RecordingEngine, "next_updates", held_updates)
    monkeypatch.setattr(RecordingEngine, "has_begun", answer_then_release)
    _, ask = replica(queue_timeout_s=0.5)
    assert asyncio.run(ask()) == (200, None)


def test_users_text_stays_on_its_line_of_the_log(replica, caplog):
    _, ask = replica(log_prompts=True)
    caplog.set_level(logging.INFO, "outrider.requests")
    hostile = "x\r\n\x1b[2J\u2028ERROR"
    assert asyncio.run(ask(hostile, model=hostile, **{hostile: 1}))[0] == 404
    warning, line = caplog.messages
    assert warning.isprintable() and line.isprintable()
    assert json.loads(line)["model"] == json.loads(line)["prompt"] == hostile
