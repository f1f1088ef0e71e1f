"""Tests the stream of server-sent events through its ASGI interface."""

import asyncio

from outrider.deploy import events


def test_a_silent_stream_gets_comments_and_its_source_is_closed_with_it(monkeypatch):
    monkeypatch.setattr(events, "KEEP_ALIVE_S", 0.001)
    sent = []
    closed = []

    async def main():
        has_waited = asyncio.Event()
        has_left = asyncio.Event()

        async def source():
            try:
                await has_waited.wait()
                yield 2
                await asyncio.Event().wait()
            finally:
                closed.append(True)

        async def send(message):
            sent.append(message.get("body"))
            if sent.count(b": keep-alive\n\n") >= 2:
                (has_left if b"data: 2\n\n" in sent else has_waited).set()

        async def receive():
            await has_left.wait()
            return {"type": "http.disconnect"}

        await events.EventStream(1, source())({"type": "http"}, receive, send)
        assert closed

    asyncio.run(main())
    assert sent[1:4] == [b"data: 1\n\n", b": keep-alive\n\n", b": keep-alive\n\n"] and b"data: 2\n\n" in sent
