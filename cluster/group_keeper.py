"""Removes the placement group of an engine that an actor has started, once that actor's process has ended.

Ray ends the engine's actors then, but keeps the group until the whole job ends. A restarted actor would find its own
GPUs still reserved.
"""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, remove_placement_group

from .placement import on_callers_node

_WATCH_WITHIN_S = 60.0


class GroupKeeper:
    """An actor that outlives the groups' owners. It learns of an owner's end through an object that the owner holds."""

    def __init__(self) -> None:
        self._removed: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)  # The keys are the groups' ids.
        self._watching: set[asyncio.Task[None]] = set()

    async def wait_until_removed(self, group: PlacementGroup) -> None:
        """Returns only after the caller's process has ended, so all that its result can ever give is Ray's error."""
        await self._removed[group.id.hex()].wait()

    async def watch(self, group: PlacementGroup, results: list[Any]) -> None:
        """`results` holds the reference from `wait_until_removed`. Ray would wait for it if it were not in a list."""
        task = asyncio.create_task(self._remove_after(group, results[0]))
        self._watching.add(task)
        task.add_done_callback(self._watching.remove)

    async def _remove_after(self, group: PlacementGroup, result: Any) -> None:
        with suppress(RayError):
            await result
        remove_placement_group(group)
        self._removed.pop(group.id.hex()).set()


class OwnGroupKeeper(GroupKeeper):
    """The keeper of one group, which that group's owner starts. It is detached, so it must end itself."""

    def __init__(self, group: PlacementGroup) -> None:
        super().__init__()
        self._group = group
        self._deadline = threading.Timer(_WATCH_WITHIN_S, self._end)  # The owner may die before it calls `watch`.
        self._deadline.start()

    async def _remove_after(self, group: PlacementGroup, result: Any) -> None:
        self._deadline.cancel()
        with suppress(RayError):
            await result
        self._end()

    def _end(self) -> None:
        remove_placement_group(self._group)
        ray.kill(ray.get_runtime_context().current_actor)


@cache
def _keeper_of(node_id: str, job_id: str) -> Any:
    """The arguments tell this connection to Ray from earlier ones. The cache keeps the actor alive."""
    return ray.remote(GroupKeeper).options(max_restarts=-1, **on_callers_node()).remote()


def group_keeper() -> Any:
    """Returns the keeper that belongs to this process, which should be the job's driver. The first call starts it."""
    context = ray.get_runtime_context()
    return _keeper_of(context.get_node_id(), context.get_job_id())


@contextmanager
def remove_with_this_process(keeper: Any, group: PlacementGroup) -> Iterator[None]:
    """Has the keeper remove the group when the calling process ends, however it ends."""
    ray.get(keeper.watch.remote(group, [keeper.wait_until_removed.remote(group)]))
    yield


@contextmanager
def remove_with_this_worker(group: PlacementGroup) -> Iterator[None]:
    """Gives the group a keeper of its own for the length of the context. It is for an actor or a task of the user's."""
    keeper: Any = ray.remote(OwnGroupKeeper).options(lifetime="detached", **on_callers_node()).remote(group)
    try:
        with remove_with_this_process(keeper, group):
            yield
    finally:
        if ray.is_initialized():
            ray.kill(keeper)
