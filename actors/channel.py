"""A direct line between two processes, for the calls that every step makes. A Ray call takes many times longer.

It is one TCP connection, opened with `multiprocessing`'s handshake. The key travels through Ray, and the port closes
once the invited caller has come in. On an event loop it never blocks, since the other end may freeze at any moment.
"""

import asyncio
import logging
import pickle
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

from ..core.errors import EngineError, first_line

logger = logging.getLogger(__name__)

_HANDSHAKE_S, _OPEN_S = 10, 120
_LENGTH = struct.Struct("!Q")  # goes before each message
_READ_BYTES = 2**16
# A node that vanishes closes no connection. These make that an error after half a minute, where the system has them.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}


@dataclass(frozen=True, slots=True)
class Endpoint:
    host: str
    port: int
    key: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class _Failure:
    reason: str


def _shake_hands(peer: socket.socket, key: bytes, *steps: Callable[[Any, bytes], None]) -> socket.socket:
    """It closes the socket, and returns another for the same connection."""
    with peer, Connection(peer.dup().detach()) as greeting:
        peer.setblocking(True)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in {"TCP_NODELAY": 1, **_KEEP_ALIVE}.items():
            if hasattr(socket, name):
                peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _HANDSHAKE_S, 0))
        for step in steps:
            step(greeting, key)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))
        return peer.dup()


def listen(host: str, serve: Callable[[socket.socket], object]) -> Endpoint:
    """`serve` runs on a thread of its own, once the holder of the endpoint has connected."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.settimeout(_OPEN_S)
    endpoint = Endpoint(host, listener.getsockname()[1], secrets.token_bytes(32))

    def admit() -> None:
        connection = None
        with listener, suppress(OSError):  # no one came, so the calls go through Ray
            while connection is None:
                peer, _ = listener.accept()
                with suppress(OSError, EOFError, AuthenticationError):
                    connection = _shake_hands(peer, endpoint.key, deliver_challenge, answer_challenge)
        if connection is not None:
            serve(connection)

    threading.Thread(target=admit, name="outrider-channel", daemon=True).start()
    return endpoint


def _framed(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


def _is_whole(received: bytearray, more: bytes) -> bool:
    """Adds to what was received. Calls and replies alternate, so nothing follows a message."""
    if not more:
        raise EOFError
    received += more
    return len(received) >= _LENGTH.size and len(received) == _LENGTH.size + _LENGTH.unpack_from(received)[0]


async def _receive(line: socket.socket) -> bytes:
    loop, received = asyncio.get_running_loop(), bytearray()
    while not _is_whole(received, await loop.sock_recv(line, _READ_BYTES)):
        pass
    return bytes(received[_LENGTH.size :])


def answer_calls(line: socket.socket, answer: Callable[[bytes], object]) -> None:
    with line, suppress(EOFError, OSError):  # the caller has gone
        while True:
            received = bytearray()
            while not _is_whole(received, line.recv(_READ_BYTES)):
                pass
            try:
                reply = answer(bytes(received[_LENGTH.size :]))
            except Exception as error:
                logger.exception("A step failed")
                reply = _Failure(first_line(error))
            line.sendall(_framed(pickle.dumps(reply, pickle.HIGHEST_PROTOCOL)))


async def answer_calls_async(line: socket.socket, answer: Callable[[], Awaitable[object]]) -> None:
    line.setblocking(False)
    with line, suppress(EOFError, OSError):
        while True:
            await _receive(line)
            try:
                reply = await answer()
            except EngineError as error:
                reply = _Failure(str(error))
            await asyncio.get_running_loop().sock_sendall(line, _framed(pickle.dumps(reply, pickle.HIGHEST_PROTOCOL)))


class Channel:
    """The calling end. It takes one call at a time."""

    def __init__(self, line: socket.socket, role: str, blame: str) -> None:
        line.setblocking(False)
        self._line, self._role, self._blame = line, role, blame

    async def call(self, message: bytes = b"") -> Any:
        try:
            await asyncio.get_running_loop().sock_sendall(self._line, _framed(message))
            reply = pickle.loads(await _receive(self._line))
        except (EOFError, OSError) as error:
            raise EngineError(f"{self._role} failed: its process has ended, or its node cannot be reached") from error
        if isinstance(reply, _Failure):
            raise EngineError(self._blame + reply.reason)
        return reply

    def shutdown(self) -> None:
        """Ends an open call with an error, and leaves the descriptor valid for the loop that is watching it."""
        with suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._line.close()


def connect(endpoint: Endpoint, role: str, blame: str = "") -> Channel:
    """`blame` goes before the other end's own errors. Raises OSError if that end cannot be reached."""
    peer = socket.create_connection((endpoint.host, endpoint.port), _HANDSHAKE_S)
    try:
        return Channel(_shake_hands(peer, endpoint.key, answer_challenge, deliver_challenge), role, blame)
    except (EOFError, AuthenticationError) as error:
        raise OSError(f"the handshake failed: {first_line(error)}") from error
