"""Brings the target's ranks and the draft from fresh actors to workers that are ready for a step."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import RayError

from ..actors.remote import root_cause
from ..actors.worker import KernelChoice, Loaded, Site
from ..core.config import EngineConfig, ModelConfig, SchedulerConfig
from ..core.errors import ConfigError, EngineError, OutriderError, first_line
from ..model.host import BFLOAT16_CAPABILITY, DeviceFacts
from ..model.hub import fetch_weights
from ..model.kernels.gpu.tiles import TENSOR_CORE_CAPABILITY
from ..scheduler.workers import WorkerKind
from . import capacity
from .placement import node_resources

logger = logging.getLogger(__name__)

_JOIN_TIMEOUT_S = 300.0  # NCCL's own timeout does not cover its start


@dataclass(eq=False, slots=True)
class WorkerHandle:
    part: WorkerKind
    name: str
    actor: Any
    model: ModelConfig  # which a target's is too
    world_size: int
    is_placed: bool = False  # whether its actor's process has come up
    site: Site = field(init=False)
    facts: DeviceFacts = field(init=False)

    @property
    def role(self) -> str:
        return f"{self.name} on node {self.site.address}" if self.is_placed else self.name


def _all_answers(members: Sequence[WorkerHandle], calls: list[Any], timeout_s: float | None = None) -> list[Any]:
    """Fails as soon as any one call does, since the others may be waiting for that worker."""
    pending, deadline = calls, timeout_s and time.monotonic() + timeout_s
    while pending:
        done, pending = ray.wait(pending, timeout=deadline and max(0, deadline - time.monotonic()))
        if not done:
            raise TimeoutError(", ".join(members[calls.index(call)].role for call in pending))
        try:
            ray.get(done)
        except RayError as error:
            role, cause = members[calls.index(done[0])].role, root_cause(error)
            if isinstance(cause, OutriderError):
                raise type(cause)(f"{role}: {cause}") from None
            raise EngineError(f"{role} failed to start: {type(cause).__name__}: {first_line(cause)}") from error
    return list(ray.get(calls))


def _ask(members: Sequence[WorkerHandle], method: str, *arguments: object) -> list[Any]:
    return _all_answers(members, [getattr(member.actor, method).remote(*arguments) for member in members])


class WorkerGroup:
    def __init__(self, config: EngineConfig, device: str, ranks: Sequence[Any], draft: Any) -> None:
        self._config, self._options, self._device = config, config.options, device
        self.ranks = [
            WorkerHandle("target", f"target rank {i}", actor, config.target, len(ranks))
            for i, actor in enumerate(ranks)
        ]
        self.draft = WorkerHandle("draft", "the draft", draft, config.draft, 1) if config.draft else None
        self.members = [*self.ranks, *([self.draft] if self.draft else [])]

    def of(self, part: WorkerKind) -> list[WorkerHandle]:
        return [member for member in self.members if member.part == part]

    def start(self, fastest_kernels: str, download_here: bool, is_draft_apart: bool) -> tuple[SchedulerConfig, str]:
        """Returns the scheduler's settings, and the name of the target's kernels."""
        config, device = self._config, self._device
        self._fastest_kernels = fastest_kernels
        self._locate(self.members, _ask(self.members, "site"))
        has_device = is_draft_apart and self._is_draft_undisturbed()
        # On GPUs the pools get what the weights and the largest step leave, which is known only after loading.
        planned = None
        if device == "cpu":
            planned = capacity.scheduler_config(config, capacity.count_blocks(config), device, has_device)
        self._check_memory(planned.num_blocks if planned else 0)
        if download_here:  # where the user sees its progress
            for model in {member.model.source for member in self.members}:
                fetch_weights(model)
        self._kernels = self._load(self.members)
        planned = planned or capacity.scheduler_config(config, self._profile(), device, has_device)
        self._pools = planned.num_blocks, capacity.step_limits(config, device)
        _ask(self.members, "allocate_cache", *self._pools)
        return planned, self._kernels

    def restart(self, part: WorkerKind) -> None:
        """Takes that part's new actors to where the old ones were at the start."""
        members, timeout_s = self.of(part), self._options.placement_timeout_s
        try:
            sites = _all_answers(members, [member.actor.site.remote() for member in members], timeout_s)
        except TimeoutError as error:
            raise EngineError(f"no place for {error} within placement_timeout_s={timeout_s:g}") from None
        self._locate(members, sites)
        if (kernels := self._load(members)) != self._kernels and part == "target":
            raise ConfigError(
                f"the new ranks run the {kernels} kernels and not {self._kernels}, so their text would differ"
            )
        _ask(members, "allocate_cache", *self._pools)

    def _locate(self, members: list[WorkerHandle], sites: list[Site]) -> None:
        for member, site in zip(members, sites, strict=True):
            member.site, member.is_placed = site, True
        if self.ranks[0].site.gpu_id is not None:
            _all_answers(members, [member.actor.show_gpus.remote(self._visible_gpus(member)) for member in members])
        self._read_devices(members)
        self._check_dtypes(members)

    def _visible_gpus(self, member: WorkerHandle) -> list[str]:
        """The ranks on a node see each other's GPUs, in one order. The draft sees only its own."""
        group = [rank.site for rank in self.ranks] if member in self.ranks else [member.site]
        return [site.gpu_id for site in group if site.gpu_id is not None and site.node_id == member.site.node_id]

    def _read_devices(self, members: list[WorkerHandle]) -> None:
        answers = _ask(members, "device_facts", self._options.gpu_memory_utilization)
        for member, facts in zip(members, answers, strict=True):
            member.facts = facts

    def _check_dtypes(self, members: list[WorkerHandle]) -> None:
        for member in members:
            if member.model.dtype == "bfloat16" and not member.facts.has_bfloat16:
                own, needed = (".".join(map(str, c or ())) for c in (member.facts.capability, BFLOAT16_CAPABILITY))
                lack = f"{member.role} has a {member.facts.name} of compute capability {own}; bfloat16 needs {needed}"
                if member is not self.draft:
                    raise ConfigError(f"{lack}. Set dtype='float16'")
                logger.warning("%s. It runs in float16, which cannot change the text", lack)
                member.model = replace(member.model, dtype="float16")

    def _is_draft_undisturbed(self) -> bool:
        """On CPU, workers on one node use the same cores unless they have been given their own."""
        is_alone = self.draft is not None and all(r.site.node_id != self.draft.site.node_id for r in self.ranks)
        return self._device != "cpu" or is_alone or self._options.cpus_per_rank is not None

    def _by_device(self) -> list[tuple[str, list[WorkerHandle]]]:
        """The workers that share one memory, each group with a name for it."""
        groups: defaultdict[tuple[str, str | None], list[WorkerHandle]] = defaultdict(list)
        for member in self.members:
            groups[member.site.node_id, None if self._device == "cpu" else member.site.gpu_id].append(member)
        return [
            (f"node {own[0].site.address}" if gpu_id is None else f"the {own[0].facts.name} of {own[0].role}", own)
            for (_, gpu_id), own in groups.items()
        ]

    def _check_memory(self, num_blocks: int) -> None:
        for where, group in self._by_device():
            capacity.check_fits(
                where,
                weights=sum(m.model.model_bytes(m.world_size) for m in group),
                kv=num_blocks * sum(m.model.block_bytes(m.world_size) for m in group),
                available=min(m.facts.available_bytes for m in group),
            )

    def _threads(self, member: WorkerHandle) -> int:
        """The ranks on a node work at once and split its cores. The draft works while they wait, on all of them."""
        num_ranks = max(1, sum(rank.site.node_id == member.site.node_id for rank in self.ranks))
        allowed, node = self._options.cpus_per_rank, node_resources().get(member.site.node_id, {})  # it may be lost
        reserved = allowed * num_ranks if allowed else node.get("CPU", 1)
        cores = min(member.facts.cores, reserved)
        return max(1, int(cores if member is self.draft else cores / num_ranks))

    def _is_batch_invariant(self, member: WorkerHandle) -> bool:
        """A rank on an old card gives that up. All ranks must agree, because it decides which collectives they call."""
        group = self.ranks if member in self.ranks else [member]
        has_old_card = any((m.facts.capability or TENSOR_CORE_CAPABILITY) < TENSOR_CORE_CAPABILITY for m in group)
        return self._options.batch_invariant and not has_old_card

    def _load(self, members: list[WorkerHandle]) -> str:
        def choice(member: WorkerHandle) -> KernelChoice:
            return KernelChoice(self._threads(member), self._fastest_kernels, self._is_batch_invariant(member))

        target, draft = self._config.target, self.draft if self.draft in members else None
        ranks = [member for member in members if member is not draft]
        loading = [draft.actor.load.remote(draft.model, choice(draft), target.spec.vocab_size)] if draft else []
        chosen: list[Loaded] = _all_answers(
            ranks, [rank.actor.choose_kernels.remote(target, choice(rank)) for rank in ranks]
        )
        if ranks:
            self._join()
        loads = [rank.actor.load.remote(target, self._config.tapped_layers) for rank in ranks]
        chosen += _all_answers(members, loads + loading)[len(loads) :]
        for warning in dict.fromkeys(warning for report in chosen for warning in report.warnings):
            logger.warning(warning)
        return chosen[0].kernels

    def _join(self) -> None:
        size, address = len(self.ranks), None
        if size > 1:
            [address] = _all_answers(self.ranks, [self.ranks[0].actor.open_rendezvous.remote()])
        calls = [member.actor.join.remote(rank, size, address) for rank, member in enumerate(self.ranks)]
        try:
            _all_answers(self.ranks, calls, _JOIN_TIMEOUT_S)
        except TimeoutError as error:
            variable = "GLOO_SOCKET_IFNAME" if self._device == "cpu" else "NCCL_SOCKET_IFNAME"
            raise EngineError(
                f"the ranks did not form a group within {_JOIN_TIMEOUT_S:g} s ({error}); check that their nodes can "
                f"reach each other on any port, and set {variable} if they have several networks"
            ) from None

    def _profile(self) -> int:
        """Returns how many blocks each pool gets."""
        limits = capacity.step_limits(self._config, self._device)
        working = dict(zip(self.members, _ask(self.members, "profile", limits), strict=True))
        for _ in range(2):  # the first reading makes each worker give back its spare memory, and the second sees that
            self._read_devices(self.members)
        gpus = [
            capacity.GpuLoad(
                where,
                available_bytes=min(m.facts.available_bytes for m in group),
                working_bytes=sum(working[m] for m in group),
                block_bytes=sum(m.model.block_bytes(m.world_size) for m in group),
            )
            for where, group in self._by_device()
        ]
        return capacity.count_gpu_blocks(self._config, gpus)
