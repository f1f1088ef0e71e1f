"""The engine on Ray. This file starts its parts in order, and passes each call to the part that serves it."""

from contextlib import ExitStack

import ray

from ..core.config import EngineConfig, EngineInfo
from ..core.errors import ConfigError, EngineError
from ..core.logs import phase
from ..core.requests import DraftRef, PastAnswer, Request, Update
from ..core.sleep import Tag
from ..core.stats import EngineStats
from ..model.adapters.weights import Adapter, Floats
from ..model.drafts.own import OwnDraft
from ..model.driver import explain_missing_gpu
from ..model.kernels.select import requested_back_end
from .base_weights import RemoteBaseWeights
from .connection import connected
from .engine_actors import EngineActors
from .heartbeats import watching_start
from .placement import GroupHook, Layout, choose_device, lay_out, node_resources, reserved
from .restart_budget import RestartBudget
from .scheduler_client import SchedulerClient
from .sleep import WorkerSleep
from .watchdog import Watchdog
from .worker_group import WorkerGroup


def _plan_placement(config: EngineConfig, is_private_ray: bool) -> tuple[str, Layout]:
    """Returns the kind of device, and the bundle of each worker."""
    nodes = list(node_resources().values())
    device = choose_device(config.options, nodes)
    # A private Ray is this machine alone, so the cause can be named. A cluster may have other nodes, or grow.
    if is_private_ray and device == "cuda" and not any(node.get("GPU") for node in nodes):
        raise ConfigError(f"cannot place the engine, since Ray found no GPU. {explain_missing_gpu()}")
    free_gpus = ray.available_resources().get("GPU", 0)
    return device, lay_out(config.options, config.options.speculation.runs_draft, device, nodes, free_gpus)


class RayEngine:
    """A scheduler actor, the target's ranks and a draft actor. A start that fails frees all that it had taken."""

    def __init__(self, config: EngineConfig, on_group: GroupHook | None = None) -> None:
        options = config.options
        fastest_kernels = requested_back_end()
        with ExitStack() as stack:
            is_private_ray = stack.enter_context(connected())
            device, layout = _plan_placement(config, is_private_ray)
            reservation = reserved(layout, options.placement_timeout_s, can_grow=not is_private_ray, on_group=on_group)
            with phase(f"reserving {'CPUs' if device == 'cpu' else 'GPUs'} for the engine"):
                self._actors = EngineActors(stack.enter_context(reservation), layout, device)
            stack.callback(self._actors.kill_all)

            scheduler = self._actors.spawn_scheduler(config)  # It goes first, to start while the workers load.
            ranks = self._actors.spawn_workers("target")
            draft = next(iter(self._actors.spawn_workers("draft")), None)
            self.worker_group = WorkerGroup(config, device, ranks, draft)
            self._scheduler = SchedulerClient(scheduler)
            stack.callback(self._scheduler.close)
            actors = {worker.name: worker.actor for worker in self.worker_group.workers} | {"the scheduler": scheduler}
            with watching_start(actors, options, self._actors.kill_all):
                scheduler_config, kernels = self.worker_group.start(
                    fastest_kernels, download_here=is_private_ray, draft_has_bundle=layout.draft_has_bundle
                )
                with phase("warming up"):
                    self._scheduler.start(scheduler_config, ranks, draft)

            self._restart_budget = RestartBudget(options.max_restarts, config.draft_spec)
            self._watchdog = Watchdog(options, scheduler, self.worker_group, self._actors, self._restart_budget)
            self._sleep = WorkerSleep(self.worker_group, self._watchdog)
            self._base = RemoteBaseWeights(self.worker_group.ranks[0], options.max_restarts, self._actors.stopped)
            self.info = EngineInfo.of(device, config.target.dtype, kernels, scheduler_config)
            self.weight_files = {worker.kind: worker.files for worker in self.worker_group.with_models()}
            self._teardown = stack.pop_all()

    async def watch(self) -> None:
        """Replaces lost workers until it is cancelled or the engine cannot go on. Either way, it kills every actor."""
        try:
            await self._watchdog.run()
        except EngineError as error:
            raise EngineError(f"the engine has stopped: {error}") from error
        finally:
            self._actors.kill_all()

    async def submit(self, requests: list[Request]) -> None:
        await self._scheduler.submit(requests)

    async def abort(self, request_ids: list[int]) -> None:
        await self._scheduler.abort(request_ids)

    async def set_draft(self, request_ids: list[int], draft: DraftRef | None) -> None:
        await self._scheduler.set_draft(request_ids, draft)

    async def has_begun(self, request_ids: list[int]) -> bool:
        return await self._scheduler.has_begun(request_ids)

    async def next_updates(self) -> list[Update]:
        updates = await self._scheduler.next_updates()
        for update in updates:
            self._restart_budget.observe(update)
        return updates

    async def stats(self) -> EngineStats:
        return await self._scheduler.stats()

    async def reset_memory(self, answers: list[PastAnswer]) -> None:
        await self._scheduler.reset_memory(answers)

    async def pause(self) -> None:
        await self._scheduler.pause()

    async def resume(self) -> None:
        await self._scheduler.resume()

    async def reset_prefix_cache(self, preempts: bool) -> bool:
        return await self._scheduler.reset_prefix_cache(preempts)

    async def sleep(self, level: int) -> None:
        await self._scheduler.forget_device_memory()
        await self._sleep.sleep(level)

    async def wake_up(self, tag: Tag) -> None:
        await self._sleep.wake_up(tag)

    def table_digests(self, table: str) -> list[bytes]:
        return self._base.table_digests(table)

    def merged_norms(self, adapter: Adapter) -> dict[str, Floats]:
        return self._base.merged_norms(adapter)

    def share(self, weights: Adapter | OwnDraft) -> object:
        """Puts weights into Ray's object store, where every worker can read them while the returned reference lives."""
        return ray.put(weights)

    def close(self) -> None:
        self._teardown.close()
