import asyncio

from outrider.deploy import routes


def test_a_silent_stream_gets_comments_and_its_source_is_closed_with_it(monkeypatch):
    monkeypatch.setattr(routes, "KEEP_ALIVE_S", 0.001)
    sent, closed = [], []

    async def main():
        has_waited, has_left = asyncio.Event(), asyncio.Event()

        async def events():
            try:
                await has_waited.wait()
                yield "second"
                await asyncio.Event().wait()
            finally:
                closed.append(True)

        async def send(message):
            sent.append(message.get("body"))
            if sent.count(b": keep-alive\n\n") >= 2:
                (has_left if b"second" in sent else has_waited).set()

        async def receive():
            await has_left.wait()
            return {"type": "http.disconnect"}

        await routes._EventStream("first", events())({"type": "http"}, receive, send)
        assert closed

    asyncio.run(main())
    assert sent[1:4] == [b"first", b": keep-alive\n\n", b": keep-alive\n\n"] and b"second" in sent
