"""The workers, as the scheduler's actor calls them: over their channels, or else through Ray."""

import asyncio
from collections.abc import Awaitable
from dataclasses import replace
from typing import Any

from ray import ObjectRef
from ray.exceptions import ObjectLostError, RayError, RayTaskError

from ..core.errors import AdapterError, EngineError, first_line
from ..core.messages import DraftBatch, DraftReply, VerifyBatch, VerifyReply
from ..core.requests import AdapterRef
from ..core.wire import Wire
from .channel import Channel, connect

# Up to here the target's states ride in the messages, unopened. More go from worker to worker, as a Ray object.
_MAX_INLINE_STATES = 64


def root_cause(error: BaseException) -> BaseException:
    """The actor's own error, without the wrapper in which Ray delivers it."""
    return root_cause(error.cause) if isinstance(error, RayTaskError) else error


async def _answer(role: str, call: Awaitable[Any]) -> Any:
    try:
        return await call
    except RayError as error:
        raise EngineError(f"{role} failed: {first_line(root_cause(error))}") from error


class _Remote:
    def __init__(self, actors: dict[str, Any], max_sequences: int) -> None:
        """The actors are given by their roles."""
        self._actors, self._max_sequences = actors, max_sequences
        self._channels: list[Channel] = []  # to all of them, or to none

    async def connect(self) -> list[str]:
        """Returns any warning."""
        for role, actor in self._actors.items():
            endpoint = await _answer(role, actor.open_channel.remote(self._max_sequences))
            try:
                self._channels.append(await asyncio.to_thread(connect, endpoint, role, f"{role} failed: "))
            except OSError as error:
                while self._channels:
                    self._channels.pop().close()
                return [f"Steps take slower Ray calls: the scheduler cannot reach {role} at {endpoint.host}: {error}"]
        return []

    def shutdown(self) -> None:
        for channel in self._channels:
            channel.shutdown()


class RemoteTarget(_Remote):
    def __init__(self, ranks: list[Any], max_sequences: int) -> None:
        super().__init__({f"target rank {rank}": actor for rank, actor in enumerate(ranks)}, max_sequences)
        self._ranks, self._wire = ranks, Wire(VerifyBatch, max_sequences)
        self._verify_and_share = ranks[0].verify_and_share.options(num_returns=2)

    async def load_adapter(self, slot: int, adapter: AdapterRef) -> None:
        # Ray opens the reference on each rank, so the weights never pass through this process.
        loads = (rank.load_adapter.remote(slot, adapter.weights) for rank in self._ranks)
        for role, error in zip(self._actors, await asyncio.gather(*loads, return_exceptions=True), strict=True):
            if isinstance(error, RayTaskError | ObjectLostError):
                raise AdapterError(f"the adapter could not be loaded: {first_line(root_cause(error))}")
            if isinstance(error, BaseException):
                raise EngineError(f"{role} failed: {first_line(error)}") from error

    async def verify(self, batch: VerifyBatch) -> VerifyReply:
        num_states = sum(len(item.chunk.token_ids) for item in batch.items if item.shares_states)
        if self._channels and num_states <= _MAX_INLINE_STATES:
            message = self._wire.pack(batch)
            return await self._first_reply([channel.call(message) for channel in self._channels])
        first, states = self._verify_and_share.remote(batch)
        calls = [first, *(rank.verify.remote(batch) for rank in self._ranks[1:])]
        return replace(await self._first_reply(list(map(_answer, self._actors, calls))), states=states)

    async def _first_reply(self, calls: list[Awaitable[VerifyReply]]) -> VerifyReply:
        """Once every rank has answered. It fails as soon as one does, since the others may be waiting for that rank."""
        return await calls[0] if len(calls) == 1 else (await asyncio.gather(*calls))[0]


class RemoteDraft(_Remote):
    def __init__(self, actor: Any, max_sequences: int) -> None:
        super().__init__({"the draft": actor}, max_sequences)
        self._actor, self._wire = actor, Wire(DraftBatch, max_sequences)

    async def propose(self, batch: DraftBatch) -> DraftReply:
        states = {id(part.states): part.states for item in batch.items for part in item.states}
        if self._channels and not any(isinstance(own, ObjectRef) for own in states.values()):
            call = self._channels[0].call(self._wire.pack(batch.with_own_states() if states else batch))
        else:  # as arguments of their own, Ray opens the references on the way, with no further round trip
            places = {key: place for place, key in enumerate(states)}
            batch = batch.with_states(lambda own: places[id(own)])
            call = _answer("the draft", self._actor.propose.remote(batch, *states.values()))
        reply: DraftReply = await call
        return reply
