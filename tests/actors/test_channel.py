"""Channels between two threads of this process."""

import asyncio
import socket
from dataclasses import replace
from functools import partial

import msgpack
import pytest

from outrider import EngineError
from outrider.actors.channel import connect, listen, serve_calls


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
