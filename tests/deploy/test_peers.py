"""Tests the limit on requests that a full replica holds for its peers. test_two_nodes.py has real replicas."""

import asyncio
from unittest import mock

from outrider.deploy import peers

STREAM = [{"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}]


def test_requests_that_wait_for_a_peer_or_are_relayed_leave_serve_room_for_the_question(monkeypatch):
    async def main():
        rooms = asyncio.Future()

        async def relayed():
            yield STREAM

        serve = mock.Mock()
        handle = serve.get_deployment_handle().options()
        handle.broadcast().results_async = lambda **_: rooms
        handle.options().remote = lambda _: relayed()
        monkeypatch.setattr(peers, "serve", serve)
        others = peers.Peers(max_requests=2)

        def hand_over():
            return asyncio.ensure_future(others.hand_over(mock.AsyncMock(scope={})))

        staying, leaving, excess = hand_over(), hand_over(), hand_over()
        assert await asyncio.wait_for(excess, 10) is None
        leaving.cancel()
        await asyncio.wait([leaving])
        rooms.set_result([peers.Room("other", 8)])
        relays = [await staying, await hand_over()]
        assert all(relays) and await hand_over() is None
        await relays[0]({"path": "/v1/completions"}, None, mock.AsyncMock())
        assert await hand_over() is not None

    asyncio.run(main())
