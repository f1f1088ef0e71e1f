"""A direct connection between two processes, for the calls that every step makes. A Ray call takes many times longer.

A channel is one TCP connection on which calls and replies alternate. The server listens on a new port and hands out an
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
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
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


class _Framing:
    """Puts one connection's messages into frames, and takes them out of the bytes that arrive."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._packer = msgpack.Packer(unicode_errors="surrogatepass")
        # A size of 0 allows 2 GiB.
        self._unpacker = msgpack.Unpacker(unicode_errors="surrogatepass", max_buffer_size=0)

    def _release_buffers(self, message: bytes | str) -> None:
        """msgpack's buffers never shrink, so they are dropped after an unusually large message."""
        if len(message) > _MAX_IDLE_BUFFER_BYTES:
            self._reset()  # Calls and replies alternate, so the unpacker holds nothing of the next message.

    def frame(self, message: bytes | str) -> bytes:
        framed: bytes = self._packer.pack(message)
        self._release_buffers(message)
        return framed

    def feed(self, received: bytes) -> Any:
        """Takes the result of one `recv`. Returns the message if it is complete, and otherwise None."""
        if not received:
            raise EOFError
        self._unpacker.feed(received)
        if (message := next(self._unpacker, None)) is not None:
            self._release_buffers(message)
        return message


async def _receive(connection: socket.socket, framing: _Framing) -> bytes | str:
    loop = asyncio.get_running_loop()
    message: bytes | str | None = None
    while message is None:
        message = framing.feed(await loop.sock_recv(connection, _READ_BYTES))
    return message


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
    framing = _Framing()
    with connection, suppress(EOFError, OSError):
        while True:
            if (call := framing.feed(connection.recv(_READ_BYTES))) is None:
                continue
            reply: bytes | str
            try:
                reply = handler(call)
            except Exception as error:
                logger.exception("A step failed")
                reply = first_line(error)
            connection.sendall(framing.frame(reply))


async def serve_calls_async(connection: socket.socket, handler: Callable[[], Awaitable[bytes]]) -> None:
    """Does the same as `serve_calls` on an event loop, for calls that have no argument."""
    framing = _Framing()
    connection.setblocking(False)
    with connection, suppress(EOFError, OSError):
        while True:
            await _receive(connection, framing)
            reply: bytes | str
            try:
                reply = await handler()
            except EngineError as error:
                reply = str(error)
            await asyncio.get_running_loop().sock_sendall(connection, framing.frame(reply))


class Channel:
    """The client's end of a channel. It takes one call at a time."""

    def __init__(self, connection: socket.socket, label: str, error_prefix: str) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._label = label
        self._error_prefix = error_prefix
        self._framing = _Framing()

    async def call(self, message: bytes = b"") -> bytes:
        """Returns the server's reply. Raises EngineError if its handler failed or the connection is lost."""
        try:
            await asyncio.get_running_loop().sock_sendall(self._connection, self._framing.frame(message))
            reply = await _receive(self._connection, self._framing)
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
