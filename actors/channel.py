"""A direct connection between two processes, for the calls that every step makes. A Ray call takes many times longer.

A channel is one TCP connection on which calls are answered in order. The server listens on a new port and hands out an
Endpoint through Ray. Both ends prove that they have its key, with `multiprocessing`'s handshake, and then the port
closes. msgpack frames the messages: each is one `bin` value, or a `str` value for a reply that reports a failure.
Nothing here blocks an event loop, because the other end may freeze at any moment.
"""

import asyncio
import logging
import secrets
import socket
import struct
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

import msgpack

from ..core.errors import EngineError, first_line

logger = logging.getLogger(__name__)

_HANDSHAKE_TIMEOUT_S = 10
_LISTEN_TIMEOUT_S = 120
_READ_BYTES = 2**16
_MAX_IDLE_BUFFER_BYTES = 2**24
# A node that vanishes closes no connection. These options make that an error after half a minute, where they exist.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}


@dataclass(frozen=True, slots=True)
class Endpoint:
    """The address of a channel's server, and the key that lets one client in."""

    host: str
    port: int
    key: bytes = field(repr=False)


def _handshake(peer: socket.socket, key: bytes, *steps: Callable[[Any, bytes], None]) -> socket.socket:
    """Authenticates a new connection. It closes the socket, and on success returns another for the same connection."""
    with peer, Connection(peer.dup().detach()) as connection:
        peer.setblocking(True)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in {"TCP_NODELAY": 1, **_KEEP_ALIVE}.items():
            if hasattr(socket, name):
                peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _HANDSHAKE_TIMEOUT_S, 0))
        for step in steps:
            step(connection, key)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))
        return peer.dup()


def _frame(message: bytes | str) -> bytes:
    framed: bytes = msgpack.packb(message, unicode_errors="surrogatepass")
    return framed


class _Inbox:
    """Takes one connection's messages out of the bytes that arrive."""

    def __init__(self) -> None:
        self._unpacker = self._new_unpacker()

    @staticmethod
    def _new_unpacker() -> msgpack.Unpacker:
        return msgpack.Unpacker(unicode_errors="surrogatepass", max_buffer_size=0)  # A size of 0 allows 2 GiB.

    def feed(self, received: bytes) -> None:
        """Takes the result of one `recv`."""
        if not received:
            raise EOFError
        self._unpacker.feed(received)

    def take(self) -> bytes | str | None:
        """Returns the next message if it is complete, and otherwise None."""
        message: bytes | str | None = next(self._unpacker, None)
        if message is not None and len(message) > _MAX_IDLE_BUFFER_BYTES:  # msgpack's buffer never shrinks.
            rest = self._unpacker.read_bytes(_READ_BYTES)  # The last `recv` may have brought some of the next message.
            self._unpacker = self._new_unpacker()
            self._unpacker.feed(rest)
        return message


async def _receive(connection: socket.socket, inbox: _Inbox) -> bytes | str:
    loop = asyncio.get_running_loop()
    while (message := inbox.take()) is None:
        inbox.feed(await loop.sock_recv(connection, _READ_BYTES))
    return message


def _calls(connection: socket.socket) -> Iterator[bytes]:
    """Yields each call that arrives. It raises EOFError or OSError once the client has gone."""
    inbox = _Inbox()
    while True:
        while (call := inbox.take()) is None:
            inbox.feed(connection.recv(_READ_BYTES))
        assert isinstance(call, bytes)
        yield call


def _reply(connection: socket.socket, result: Callable[[], bytes]) -> None:
    """Sends the function's result, or its error."""
    reply: bytes | str
    try:
        reply = result()
    except Exception as error:
        logger.exception("A step failed")
        reply = first_line(error)
    connection.sendall(_frame(reply))


def listen(host: str, serve: Callable[[socket.socket], object]) -> Endpoint:
    """Opens a port for one client. Once a client has shown the key, `serve` runs on a thread of its own."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.settimeout(_LISTEN_TIMEOUT_S)
    endpoint = Endpoint(host, listener.getsockname()[1], secrets.token_bytes(32))

    def wait_and_serve() -> None:
        connection = None
        with listener, suppress(OSError):  # If no client comes, its calls go through Ray.
            while connection is None:
                peer, _ = listener.accept()
                with suppress(OSError, EOFError, AuthenticationError):
                    connection = _handshake(peer, endpoint.key, deliver_challenge, answer_challenge)
        if connection is not None:
            serve(connection)

    threading.Thread(target=wait_and_serve, name="outrider-channel", daemon=True).start()
    return endpoint


def serve_calls(connection: socket.socket, handler: Callable[[bytes], bytes]) -> None:
    """Replies to each call with the handler's result, or with its error, until the client has gone."""
    with connection, suppress(EOFError, OSError):
        for call in _calls(connection):
            _reply(connection, partial(handler, call))


def serve_overlapping_calls(connection: socket.socket, start: Callable[[bytes], Callable[[], bytes]]) -> None:
    """Does the same as `serve_calls`, but starts each call without waiting for the replies to earlier ones.

    `start` returns a function that waits for the call's result. Those functions run in order, on a second thread.
    """
    with connection, ThreadPoolExecutor(1, "outrider-replies") as replies, suppress(EOFError, OSError):
        for call in _calls(connection):
            try:
                result = start(call)
            except Exception as error:
                result = partial(_raise, error)
            replies.submit(_reply, connection, result)


def _raise(error: Exception) -> bytes:
    raise error


async def serve_calls_async(connection: socket.socket, handler: Callable[[], Awaitable[bytes]]) -> None:
    """Does the same as `serve_calls` on an event loop, for calls that have no argument."""
    inbox = _Inbox()
    connection.setblocking(False)
    with connection, suppress(EOFError, OSError):
        while True:
            await _receive(connection, inbox)
            reply: bytes | str
            try:
                reply = await handler()
            except EngineError as error:
                reply = str(error)
            await asyncio.get_running_loop().sock_sendall(connection, _frame(reply))


class Channel:
    """The client's end of a channel. A call may be sent before earlier ones have their replies."""

    def __init__(self, connection: socket.socket, label: str, error_prefix: str) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._label = label
        self._error_prefix = error_prefix
        self._inbox = _Inbox()
        # asyncio's locks are fair, so the calls take their replies in the order in which they were sent.
        self._sending = asyncio.Lock()
        self._receiving = asyncio.Lock()

    async def call(self, message: bytes = b"") -> bytes:
        """Returns the server's reply. Raises EngineError if its handler failed or the connection is lost."""
        try:
            async with self._sending:
                await asyncio.get_running_loop().sock_sendall(self._connection, _frame(message))
            async with self._receiving:
                reply = await _receive(self._connection, self._inbox)
        except (EOFError, OSError) as error:
            raise EngineError(f"{self._label} failed: its process has ended, or its node cannot be reached") from error
        if isinstance(reply, str):
            raise EngineError(self._error_prefix + reply)
        return reply

    def shutdown(self) -> None:
        """Ends an open call with an error. Unlike `close`, it is safe while an event loop watches the socket."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()


def connect(endpoint: Endpoint, label: str, error_prefix: str = "") -> Channel:
    """Connects to a server, or raises OSError.

    `label` names the server when the connection is lost, and `error_prefix` goes before its handler's errors.
    """
    peer = socket.create_connection((endpoint.host, endpoint.port), _HANDSHAKE_TIMEOUT_S)
    try:
        return Channel(_handshake(peer, endpoint.key, answer_challenge, deliver_challenge), label, error_prefix)
    except (EOFError, AuthenticationError) as error:
        raise OSError(f"the handshake failed: {first_line(error)}") from error
