"""The scheduler's clients for the worker actors: `Target` and `DraftWorker` of scheduler/workers.py.

A step goes over the workers' channels. It goes through Ray if they could not be opened, or if it moves many states.
"""

import asyncio
from collections.abc import Awaitable, Collection
from typing import Any, TypeVar

from ray import ObjectRef
from ray.exceptions import ObjectLostError, RayError, RayTaskError

from ..core import wire
from ..core.draft_pool import DraftPool
from ..core.errors import AdapterError, EngineError, ModelError, first_line
from ..core.messages import DraftBatch, DraftReply, VerifyBatch, VerifyReply
from ..core.requests import AdapterRef, DraftRef
from .channel import Channel, connect

T = TypeVar("T")

# Up to this many rows of the target's hidden states go through the scheduler, inside the messages. More go from rank 0
# to the draft as a Ray object.
_MAX_INLINE_STATES = 64


def root_cause(error: BaseException) -> BaseException:
    """Returns the actor's own error, without the wrapper in which Ray delivers it."""
    return root_cause(error.cause) if isinstance(error, RayTaskError) else error


async def _result(label: str, call: Awaitable[Any]) -> Any:
    """Awaits a Ray call to a worker. Any failure becomes an EngineError, which tells the scheduler that it is lost."""
    try:
        return await call
    except RayError as error:
        raise EngineError(f"{label} failed: {first_line(root_cause(error))}") from error


async def _rank_0_result(calls: list[Awaitable[T]]) -> T:
    """Waits for every rank. It raises as soon as one fails, because the others may be waiting for that rank."""
    return await calls[0] if len(calls) == 1 else (await asyncio.gather(*calls))[0]


class _RemoteWorkers:
    """Some worker actors, by the labels that errors name them with, and the channels to them."""

    def __init__(self, actors: dict[str, Any], max_sequences: int, *channel_options: object) -> None:
        self._actors = actors
        self._channel_arguments = (max_sequences, *channel_options)
        self._channels: list[Channel] = []  # There is one for each actor, or none at all.
        self._encoder = wire.BatchEncoder(max_sequences)  # Every actor gets the same bytes.

    async def connect(self) -> list[str]:
        """Opens the channels. If one cannot be opened, it closes the others and returns a warning."""
        for label, actor in self._actors.items():
            endpoint = await _result(label, actor.open_channel.remote(*self._channel_arguments))
            try:
                self._channels.append(await asyncio.to_thread(connect, endpoint, label, f"{label} failed: "))
            except OSError as error:
                while self._channels:
                    self._channels.pop().close()
                return [f"Steps take slower Ray calls: the scheduler cannot reach {label} at {endpoint.host}: {error}"]
        return []

    def shutdown(self) -> None:
        """Ends any open call with an error, since a frozen worker would leave it open for ever."""
        for channel in self._channels:
            channel.shutdown()


class RemoteTarget(_RemoteWorkers):
    """The target's ranks. Each gets every call, and rank 0's reply is the result."""

    def __init__(self, ranks: list[Any], max_sequences: int, runs_ahead: bool) -> None:
        super().__init__({f"target rank {rank}": actor for rank, actor in enumerate(ranks)}, max_sequences, runs_ahead)
        self._ray_call = asyncio.Lock()  # Ray need not keep the order of two calls to an actor that has threads.
        self._ranks = ranks
        self._verify_and_share = ranks[0].verify_and_share.options(num_returns=2)

    async def load_adapter(self, slot: int, adapter: AdapterRef) -> None:
        # Ray resolves the reference on each rank, so the weights never pass through this process.
        loads = (rank.load_adapter.remote(slot, adapter.weights) for rank in self._ranks)
        for label, error in zip(self._actors, await asyncio.gather(*loads, return_exceptions=True), strict=True):
            if isinstance(error, RayTaskError | ObjectLostError):
                raise AdapterError(f"the adapter could not be loaded: {first_line(root_cause(error))}")
            if isinstance(error, BaseException):
                raise EngineError(f"{label} failed: {first_line(error)}") from error

    async def verify(self, batch: VerifyBatch) -> VerifyReply:
        num_states = sum(len(item.chunk.token_ids) for item in batch.items if item.shares_states)
        if self._channels and num_states <= _MAX_INLINE_STATES:
            message = self._encoder.encode(batch)
            return wire.decode(await _rank_0_result([channel.call(message) for channel in self._channels]), VerifyReply)
        async with self._ray_call:
            first_call, states = self._verify_and_share.remote(batch)
            calls = [first_call, *(rank.verify.remote(batch) for rank in self._ranks[1:])]
            reply: VerifyReply = await _rank_0_result(list(map(_result, self._actors, calls)))
        return reply.replace(states=states)


class RemoteDraft(_RemoteWorkers):
    """The draft actor."""

    def __init__(self, actor: Any, max_sequences: int) -> None:
        super().__init__({"the draft": actor}, max_sequences)
        self._actor = actor

    async def load_draft(self, draft: DraftRef, kept: Collection[str]) -> DraftPool:
        try:  # Ray resolves the reference on the actor, so the weights never pass through this process.
            pool: DraftPool = await self._actor.load_draft.remote(draft.digest, draft.weights, kept)
        except (RayTaskError, ObjectLostError) as error:
            raise ModelError(f"the draft could not be loaded: {first_line(root_cause(error))}") from error
        except RayError as error:
            raise EngineError(f"the draft failed: {first_line(error)}") from error
        return pool

    async def propose(self, batch: DraftBatch) -> DraftReply:
        # Each value is the states of one target step: an array, or a Ray object that holds one.
        states = {id(part.states): part.states for item in batch.items for part in item.states}
        if self._channels and not any(isinstance(value, ObjectRef) for value in states.values()):
            message = self._encoder.encode(batch.with_own_states() if states else batch)
            return wire.decode(await self._channels[0].call(message), DraftReply)
        # Ray resolves a reference that is an argument of its own on the way, which saves the draft a round trip.
        indices = {key: index for index, key in enumerate(states)}
        batch = batch.with_states(lambda value: indices[id(value)])
        reply: DraftReply = await _result("the draft", self._actor.propose.remote(batch, *states.values()))
        return reply
