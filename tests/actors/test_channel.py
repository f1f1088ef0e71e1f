"""Channels between two threads of this process."""

import asyncio
import socket
import threading
from dataclasses import replace
from functools import partial

import msgpack
import pytest

from outrider import EngineError
from outrider.actors.channel import connect, listen, serve_calls, serve_overlapping_calls


def doubled(message):
    if message == b"fail":
        raise ValueError("no good\nat all")
    return message * 2


@pytest.fixture
def endpoint():
    return listen("127.0.0.1", partial(serve_calls, handler=doubled))


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_calls_of_any_size_are_answered_and_a_failure_leaves_the_channel_open(endpoint, loop):
    run = pytest.importorskip(loop).run
    channel = connect(endpoint, "the peer", "it said: ")
    assert run(channel.call(b"x" * (2**23 + 1))) == b"x" * (2**24 + 2)  # A reply this large frees the buffers.
    with pytest.raises(EngineError, match=r"^it said: no good$"):
        run(channel.call(b"fail"))
    assert run(channel.call(b"")) == b""
    channel.close()


def test_calls_overlap_and_each_gets_its_own_reply():
    """No reply is sent until the last call has started. The large call shares a read with the one after it."""
    messages = [b"a", b"x" * (2**24 + 1), b"fail", b"refuse", b"last"]
    has_last_started = threading.Event()

    def start(message):
        if message == b"refuse":
            raise ValueError("refused")
        if message == b"last":
            has_last_started.set()
        return lambda: doubled(message) if has_last_started.wait(60) else b"alone"

    channel = connect(listen("127.0.0.1", partial(serve_overlapping_calls, start=start)), "the peer")

    async def main():
        return await asyncio.gather(*map(channel.call, messages), return_exceptions=True)

    replies = [str(reply) if isinstance(reply, EngineError) else reply for reply in asyncio.run(main())]
    assert replies == [b"aa", messages[1] * 2, "no good", "refused", b"lastlast"]
    channel.close()


def test_only_the_key_opens_a_channel_and_only_once(endpoint):
    with pytest.raises(OSError, match="handshake failed"):
        connect(replace(endpoint, key=b"guess"), "the peer")
    with socket.create_connection((endpoint.host, endpoint.port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
    channel = connect(endpoint, "the peer")
    assert asyncio.run(channel.call(b"a")) == b"aa" and repr(endpoint.key) not in repr(endpoint)
    with pytest.raises(ConnectionRefusedError):
        connect(endpoint, "the peer")
    channel.close()


def test_a_peer_that_has_gone_is_an_error():
    channel = connect(listen("127.0.0.1", lambda connection: connection.close()), "the peer")
    with pytest.raises(EngineError, match="the peer failed: its process has ended"):
        asyncio.run(channel.call(b"a"))


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
@pytest.mark.parametrize(
    ("message", "half_reply"), [(b"x" * 2**25, b""), (b"x", msgpack.packb(b"a reply")[:-3])], ids=["call", "reply"]
)
def test_a_peer_that_freezes_in_the_middle_of_a_message_does_not_block_the_loop(loop, message, half_reply):
    frozen = []

    def freeze(connection):
        frozen.append(connection)  # This keeps the connection open.
        connection.sendall(half_reply)

    channel = connect(listen("127.0.0.1", freeze), "the peer")

    async def main():
        call = asyncio.ensure_future(channel.call(message))
        assert not (await asyncio.wait([call], timeout=0.05))[0]
        channel.shutdown()
        await call

    with pytest.raises(EngineError, match="the peer failed"):
        pytest.importorskip(loop).run(main())
