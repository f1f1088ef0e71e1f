"""Starts the actors, owns them, and frees everything when it is closed."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup

from ..actors.draft import DraftActor
from ..actors.scheduler import SchedulerActor, root_cause
from ..actors.target import TargetActor
from ..actors.worker import Loaded, Site
from ..core.config import DraftConfig, EngineConfig, EngineInfo, SchedulerConfig
from ..core.errors import EngineError, OutriderError, first_line
from ..core.requests import Answered, Request, Update
from ..core.stats import EngineStats
from ..model.adapter import Adapter, SavedTable
from ..model.hub import fetch_weights
from ..model.kernels.select import requested_back_end
from . import capacity
from .connection import connected
from .placement import Seat, choose_device, lay_out, node_resources, reserved

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Member:
    role: str
    actor: Any
    model: DraftConfig  # which a target's is too
    world_size: int


def _all_answers(members: Sequence[_Member], calls: list[Any]) -> list[Any]:
    """Fails as soon as any one call does, since the others may be waiting for that worker."""
    pending = calls
    while pending:
        [done], pending = ray.wait(pending)
        try:
            ray.get(done)
        except RayError as error:
            role, cause = members[calls.index(done)].role, root_cause(error)
            if isinstance(cause, OutriderError):
                raise type(cause)(f"{role}: {cause}") from None
            raise EngineError(f"{role} failed to start: {type(cause).__name__}: {first_line(cause)}") from error
    return list(ray.get(calls))


class Supervisor:
    def __init__(self, config: EngineConfig) -> None:
        self._config, self._options = config, config.options
        fastest_kernels = requested_back_end()
        with ExitStack() as stack:
            is_private = stack.enter_context(connected())
            nodes = node_resources()
            self._device = choose_device(self._options, list(nodes.values()))
            free_gpus = ray.available_resources().get("GPU", 0)
            layout = lay_out(self._options, config.draft is not None, self._device, list(nodes.values()), free_gpus)
            group = stack.enter_context(reserved(layout, self._options.placement_timeout_s, can_grow=not is_private))

            self._scheduler = self._spawn(stack, group, layout.scheduler, SchedulerActor)
            self._ranks = [
                _Member(
                    f"target rank {rank}",
                    self._spawn(stack, group, seat, TargetActor, self._device),
                    config.target,
                    len(layout.ranks),
                )
                for rank, seat in enumerate(layout.ranks)
            ]
            self._draft = None
            if config.draft is not None and layout.draft is not None:
                actor = self._spawn(stack, group, layout.draft, DraftActor, self._device)
                self._draft = _Member("the draft", actor, config.draft, 1)
            self._members = [*self._ranks, *([self._draft] if self._draft else [])]

            self.info = self._start(fastest_kernels, download_here=is_private)
            self._teardown = stack.pop_all()

    @staticmethod
    def _spawn(stack: ExitStack, group: PlacementGroup, seat: Seat, actor_class: type, *arguments: object) -> Any:
        actor: Any = ray.remote(actor_class).options(**seat.actor_options(group)).remote(*arguments)
        stack.callback(lambda: ray.is_initialized() and ray.kill(actor))
        return actor

    def _start(self, fastest_kernels: str, download_here: bool) -> EngineInfo:
        sites = self._sites()
        for member, site in zip(self._members, sites, strict=True):
            member.role += f" on node {site.address}"
        on_cpu = self._device == "cpu"
        # On GPUs the pools get what the weights leave, which is known only after loading.
        planned = (
            capacity.scheduler_config(self._config, capacity.count_blocks(self._config), "cpu") if on_cpu else None
        )
        self._check_memory(sites, planned.num_blocks if planned else 0)
        if download_here:  # where the user sees its progress
            for model in {member.model.source for member in self._members}:
                fetch_weights(model)

        loaded = self._load(sites, fastest_kernels)
        for warning in dict.fromkeys(warning for report in loaded for warning in report.warnings):
            logger.warning(warning)
        if planned is None:
            planned = self._plan_on_gpus()
        _all_answers(self._members, [m.actor.allocate_cache.remote(planned.num_blocks) for m in self._members])

        ranks, draft = [rank.actor for rank in self._ranks], self._draft and self._draft.actor
        try:
            ray.get(self._scheduler.start.remote(planned, ranks, draft, self._config.tokenizer_json))
        except RayError as error:
            raise EngineError(f"the scheduler failed to start: {first_line(root_cause(error))}") from error
        return EngineInfo(self._device, self._config.target.dtype, loaded[0].kernels, planned.max_model_len)

    def _plan_on_gpus(self) -> SchedulerConfig:
        budget = min(site.available_bytes for site in self._sites()) - capacity.GPU_WORKING_BYTES
        num_blocks = capacity.count_blocks(self._config, budget)
        largest_block = max(capacity.block_bytes(member.model, member.world_size) for member in self._members)
        capacity.check_fits("a GPU, after loading", weights=0, kv=num_blocks * largest_block, available=budget)
        return capacity.scheduler_config(self._config, num_blocks, "cuda")

    def _sites(self) -> list[Site]:
        utilization = self._options.gpu_memory_utilization
        return _all_answers(self._members, [member.actor.site.remote(utilization) for member in self._members])

    def _check_memory(self, sites: list[Site], num_blocks: int) -> None:
        for member, site in zip(self._members, sites, strict=True):
            on_node = [m for m, s in zip(self._members, sites, strict=True) if s.node_id == site.node_id]
            sharing = on_node if self._device == "cpu" else [member]
            capacity.check_fits(
                f"node {site.address}" if self._device == "cpu" else f"the GPU of {member.role}",
                weights=sum(capacity.model_bytes(m.model, m.world_size) for m in sharing),
                kv=num_blocks * sum(capacity.block_bytes(m.model, m.world_size) for m in sharing),
                available=site.available_bytes,
            )

    def _load(self, sites: list[Site], fastest_kernels: str) -> list[Loaded]:
        size, nodes = len(self._ranks), node_resources()

        def threads(site: Site, is_draft: bool) -> int:
            """The ranks on a node work at once and split its cores. The draft works while they wait, on all of them."""
            num_ranks = max(1, sum(other.node_id == site.node_id for other in sites[:size]))
            allowed = self._options.cpus_per_rank
            cores = min(site.cores, allowed * num_ranks if allowed else nodes[site.node_id].get("CPU", 1))
            return max(1, int(cores if is_draft else cores / num_ranks))

        address = None
        if size > 1:
            [address] = _all_answers(self._ranks, [self._ranks[0].actor.open_rendezvous.remote()])
        target, taps = self._config.target, self._config.tapped_layers
        calls = [
            member.actor.load.remote(target, threads(sites[rank], False), fastest_kernels, (rank, size, address), taps)
            for rank, member in enumerate(self._ranks)
        ]
        if self._draft is not None:
            draft, vocab_size = self._draft, target.spec.vocab_size
            calls.append(draft.actor.load.remote(draft.model, threads(sites[-1], True), fastest_kernels, vocab_size))
        return _all_answers(self._members, calls)

    @staticmethod
    async def _answer(call: Any) -> Any:
        try:
            return await call
        except RayError as error:
            cause = root_cause(error)
            if isinstance(cause, OutriderError):
                raise cause from error
            raise EngineError(f"the engine has stopped: {first_line(cause)}") from error

    async def submit(self, requests: list[Request]) -> None:
        await self._answer(self._scheduler.submit.remote(requests))

    async def abort(self, request_ids: list[int]) -> None:
        await self._answer(self._scheduler.abort.remote(request_ids))

    async def next_updates(self) -> list[Update]:
        updates: list[Update] = await self._answer(self._scheduler.next_updates.remote())
        return updates

    async def stats(self) -> EngineStats:
        stats: EngineStats = await self._answer(self._scheduler.stats.remote())
        return stats

    async def reset_memory(self, answers: list[Answered]) -> None:
        await self._answer(self._scheduler.reset_memory.remote(answers))

    async def has_table(self, table: SavedTable) -> bool:
        return bool(await self._answer(self._ranks[0].actor.has_table.remote(table)))

    def share(self, adapter: Adapter) -> object:
        """Puts an adapter where every rank can reach it, for as long as the returned reference lives."""
        return ray.put(adapter)

    def close(self) -> None:
        self._teardown.close()
