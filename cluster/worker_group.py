"""Takes the target's ranks and the draft from new actors to workers that are ready for a step."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import RayError
from tqdm import tqdm

from ..actors.remote import root_cause
from ..actors.worker import KernelReport, KernelRequest, Location
from ..core.cache_layout import CacheLayout, PoolSizes
from ..core.config import STEP_TIMEOUT_S, EngineConfig, ModelConfig, SchedulerConfig
from ..core.errors import ConfigError, EngineError, ModelError, OutriderError, first_line
from ..core.logs import phase
from ..core.siblings import sibling_rows
from ..core.sleep import DROPS_WEIGHTS, Tag
from ..model.file_versions import WeightFiles, changed_names
from ..model.host import BFLOAT16_CAPABILITY, DeviceFacts
from ..model.hub import fetch_weights
from ..model.kernels.gpu.tiles import TENSOR_CORE_CAPABILITY
from ..scheduler.workers import WorkerKind
from . import capacity
from .placement import node_resources

logger = logging.getLogger(__name__)

_JOIN_TIMEOUT_S = 300.0  # NCCL's own timeout does not cover its start.


@dataclass(eq=False, slots=True)
class WorkerHandle:
    """One rank or the draft. A restart puts a new actor into the same handle."""

    kind: WorkerKind
    name: str
    actor: Any
    model: ModelConfig | None  # This is None for a draft actor without a shared draft.
    world_size: int
    is_placed: bool = False  # True while the actor's process is known to be up, so that it gets heartbeats.
    location: Location = field(init=False)
    facts: DeviceFacts = field(init=False)
    files: WeightFiles = field(init=False)  # These are the versions of the weights on the worker's node.

    @property
    def label(self) -> str:
        """The worker's name in a message, such as "target rank 1 on node 10.0.0.2"."""
        return f"{self.name} on node {self.location.address}" if self.is_placed else self.name


def _gather(
    workers: Sequence[WorkerHandle], calls: list[Any], timeout_s: float | None = None, goal: str = "start"
) -> list[Any]:
    """Returns the result of one Ray call to each worker. An error says that the worker failed to reach this `goal`.

    It raises as soon as any call fails, because the other workers may be waiting for that one in a collective.
    """
    pending = calls
    deadline = timeout_s and time.monotonic() + timeout_s
    while pending:
        done, pending = ray.wait(pending, timeout=deadline and max(0, deadline - time.monotonic()))
        if not done:
            raise TimeoutError(", ".join(workers[calls.index(call)].label for call in pending))
        try:
            ray.get(done)
        except RayError as error:
            label = workers[calls.index(done[0])].label
            cause = root_cause(error)
            if isinstance(cause, OutriderError):
                raise type(cause)(f"{label}: {cause}") from None
            raise EngineError(f"{label} failed to {goal}: {type(cause).__name__}: {first_line(cause)}") from error
    return list(ray.get(calls))


def _call_each(workers: Sequence[WorkerHandle], method: str, *arguments: object) -> list[Any]:
    return _gather(workers, [getattr(worker.actor, method).remote(*arguments) for worker in workers])


def _models(workers: Sequence[WorkerHandle]) -> dict[WorkerHandle, ModelConfig]:
    return {worker: worker.model for worker in workers if worker.model is not None}


def _described(config: EngineConfig) -> str:
    """Names the models that an engine loads, with the memory that their weights take."""
    target = f"{config.target.source.name} ({tqdm.format_sizeof(config.target.weight_bytes(), 'B')})"
    if config.draft is None:
        return target
    return f"{target} and the draft {config.draft.source.name} ({tqdm.format_sizeof(config.draft.model_bytes(1), 'B')})"


class WorkerGroup:
    """The workers of one engine. Its methods block until the workers have done what is asked."""

    def __init__(self, config: EngineConfig, device: str, ranks: Sequence[Any], draft: Any) -> None:
        self._config = config
        self._options = config.options
        self._device = device
        self._draft_working_bytes = 0  # On a GPU, the steps of all workers on the draft's card need this much.
        self.ranks = [
            WorkerHandle("target", f"target rank {i}", actor, config.target, len(ranks))
            for i, actor in enumerate(ranks)
        ]
        has_draft = config.options.speculation.runs_draft
        self.draft = WorkerHandle("draft", "the draft", draft, config.draft, 1) if has_draft else None
        self.workers = [*self.ranks, *([self.draft] if self.draft else [])]

    def of_kind(self, kind: WorkerKind) -> list[WorkerHandle]:
        return [worker for worker in self.workers if worker.kind == kind]

    def with_models(self, workers: list[WorkerHandle] | None = None) -> list[WorkerHandle]:
        """Returns those of these workers, or of all, that load a model as they start."""
        return list(_models(workers or self.workers))

    def _layout(self, worker: WorkerHandle) -> CacheLayout:
        return worker.model.cache_layout(worker.world_size) if worker.model else capacity.draft_layout(self._config)

    def start(self, fastest_kernels: str, download_here: bool, draft_has_bundle: bool) -> tuple[SchedulerConfig, str]:
        """Checks the devices, loads the models and allocates the KV pools.

        Returns the scheduler's settings, and the name of the kernel back end that the target runs.
        """
        config = self._config
        device = self._device
        self._fastest_kernels = fastest_kernels
        with phase("starting the workers"):
            self._locate(self.workers, _call_each(self.workers, "location"))
        has_device = draft_has_bundle and self._draft_has_own_compute()
        # On GPUs the pools get what the weights and the largest step leave, which is known only after loading.
        scheduler_config = None
        if device == "cpu":
            scheduler_config = capacity.scheduler_config(config, capacity.size_cpu_pools(config), device, has_device)
        self._check_memory(scheduler_config.pool_sizes if scheduler_config else PoolSizes.uniform(0))
        if download_here:  # In this process, the user sees the download's progress bars.
            for source in {model.source for model in _models(self.workers).values()}:
                fetch_weights(source)
        with phase(f"loading {_described(config)}"):
            self._identify_weights()
            self._kernels = self._load(self.workers)
        if scheduler_config is None:
            with phase("measuring the memory of the largest step"):
                scheduler_config = capacity.scheduler_config(config, self._profile(), device, has_device)
        self._pools = scheduler_config.pool_sizes, capacity.step_limits(config, device)
        with phase("allocating the KV cache"):
            self._allocate_caches(self.workers)
        return replace(scheduler_config, sibling_rows=sibling_rows(config.target, self._kernels)), self._kernels

    def restart(self, kind: WorkerKind) -> None:
        """Loads the new actors of one kind, with the same weights, kernels and KV pools as at the start."""
        workers = self.of_kind(kind)
        timeout_s = self._options.placement_timeout_s
        try:
            locations = _gather(workers, [worker.actor.location.remote() for worker in workers], timeout_s)
        except TimeoutError as error:
            raise EngineError(f"no place for {error} within placement_timeout_s={timeout_s:g}") from None
        self._locate(workers, locations)
        self._set_files(workers, lambda worker: worker.actor.verify_weight_files.remote(worker.files))
        if (kernels := self._load(workers)) != self._kernels and kind == "target":
            raise ConfigError(
                f"the new ranks run the {kernels} kernels and not {self._kernels}, so their text would differ"
            )
        self._allocate_caches(workers)

    def sleep(self, kind: WorkerKind, level: int) -> None:
        """Has the workers of one kind give their memory back."""
        workers = self.of_kind(kind)
        try:
            _gather(workers, [worker.actor.sleep.remote(level) for worker in workers], STEP_TIMEOUT_S, "sleep")
        except TimeoutError as error:
            raise EngineError(f"{error} did not go to sleep within {STEP_TIMEOUT_S:g} s") from None

    def wake_up(self, kind: WorkerKind, tag: Tag, level: int) -> None:
        """Brings back the weights or the pools. Weights that are read again must be those of the start."""
        if tag == "kv_cache":
            self._allocate_caches(self.of_kind(kind))
        elif workers := self.with_models(self.of_kind(kind)):
            readers = workers if level == DROPS_WEIGHTS else []
            if readers:
                self._set_files(readers, lambda worker: worker.actor.verify_weight_files.remote(worker.files))
            _call_each(workers, "wake_weights")
            _gather(readers, [worker.actor.check_untouched.remote(worker.files) for worker in readers])

    def _allocate_caches(self, workers: list[WorkerHandle]) -> None:
        _call_each(self.with_models(workers), "allocate_cache", *self._pools)
        if self.draft is not None and self.draft in workers:
            room = capacity.draft_room(self._config, self._pools[0], self._device, self._draft_working_bytes)
            _call_each([self.draft], "open_for_own_drafts", room, self._kernel_request(self.draft))

    def _identify_weights(self) -> None:
        """Records the versions of the weight files, and checks that all ranks' nodes have the same."""
        models = _models(self.workers)
        self._set_files(self.workers, lambda worker: worker.actor.read_weight_files.remote(models[worker].source))
        first = self.ranks[0]
        for rank in (rank for rank in self.ranks if rank.location.node_id != first.location.node_id):
            if changed := changed_names(first.files.checksums, rank.files.checksums):
                raise ModelError(f"{first.label} and {rank.label} have different weights in {changed}")

    def _set_files(self, workers: list[WorkerHandle], call: Callable[[WorkerHandle], Any]) -> None:
        """Sets the workers' `files` by a Ray call. It reads whole files, so one worker makes it for all on its node."""
        workers = self.with_models(workers)
        readers = {(worker.location.node_id, worker.kind): worker for worker in workers}
        results = _gather([*readers.values()], [call(reader) for reader in readers.values()])
        found = dict(zip(readers, results, strict=True))
        for worker in workers:
            worker.files = found[worker.location.node_id, worker.kind]

    def _locate(self, workers: list[WorkerHandle], locations: list[Location]) -> None:
        """Records where each worker runs, sets the GPUs that it sees, and checks its device."""
        for worker, location in zip(workers, locations, strict=True):
            worker.location = location
            worker.is_placed = True
        if self.ranks[0].location.gpu_id is not None:
            _gather(workers, [worker.actor.set_visible_gpus.remote(self._visible_gpus(worker)) for worker in workers])
        self._read_devices(workers)
        self._check_dtypes(workers)

    def _visible_gpus(self, worker: WorkerHandle) -> list[str]:
        """Returns the GPUs of all ranks on a rank's node, in rank order, or the draft's own GPU."""
        group = [rank.location for rank in self.ranks] if worker in self.ranks else [worker.location]
        return [
            location.gpu_id
            for location in group
            if location.gpu_id is not None and location.node_id == worker.location.node_id
        ]

    def _read_devices(self, workers: list[WorkerHandle]) -> None:
        results = _call_each(workers, "device_facts", self._options.gpu_memory_utilization)
        for worker, facts in zip(workers, results, strict=True):
            worker.facts = facts

    def _check_dtypes(self, workers: list[WorkerHandle]) -> None:
        for worker, model in _models(workers).items():
            if model.dtype == "bfloat16" and not worker.facts.has_bfloat16:
                found, needed = (".".join(map(str, c or ())) for c in (worker.facts.capability, BFLOAT16_CAPABILITY))
                lack = (
                    f"{worker.label} has a {worker.facts.name} of compute capability {found}; bfloat16 needs {needed}"
                )
                dtype = "float32" if model.overflows_float16 else "float16"
                if worker is not self.draft:
                    raise ConfigError(f"{lack}. Set dtype={dtype!r}")
                logger.warning("%s. It runs in %s, which cannot change the text", lack, dtype)
                worker.model = replace(model, dtype=dtype)

    def _draft_has_own_compute(self) -> bool:
        """False on CPU if the draft shares a node with a rank, unless `cpus_per_rank` gives each its own cores."""
        is_alone = self.draft is not None and all(r.location.node_id != self.draft.location.node_id for r in self.ranks)
        return self._device != "cpu" or is_alone or self._options.cpus_per_rank is not None

    def _by_device(self) -> list[tuple[str, list[WorkerHandle]]]:
        """Groups the workers by the memory that they share, a node's or a GPU's, and names each for messages."""
        groups: defaultdict[tuple[str, str | None], list[WorkerHandle]] = defaultdict(list)
        for worker in self.workers:
            groups[worker.location.node_id, None if self._device == "cpu" else worker.location.gpu_id].append(worker)
        named = []
        for (_, gpu_id), group in groups.items():
            first = group[0]
            name = f"node {first.location.address}" if gpu_id is None else f"the {first.facts.name} of {first.label}"
            named.append((name, group))
        return named

    def _check_memory(self, sizes: PoolSizes) -> None:
        for where, group in self._by_device():
            capacity.check_fits(
                where,
                weights=sum(model.model_bytes(w.world_size) for w, model in _models(group).items()),
                kv=capacity.pool_bytes([self._layout(w) for w in group if w.model], sizes, self._options.block_size),
                available=min(w.facts.available_bytes for w in group),
            )

    def _threads(self, worker: WorkerHandle) -> int:
        """Returns a worker's threads. The ranks split their node's cores. The draft runs between them, and gets all."""
        num_ranks = max(1, sum(rank.location.node_id == worker.location.node_id for rank in self.ranks))
        allowed = self._options.cpus_per_rank
        node = node_resources().get(worker.location.node_id, {})  # The node may have been lost since.
        reserved = allowed * num_ranks if allowed else node.get("CPU", 1)
        cores = min(worker.facts.cores, reserved)
        return max(1, int(cores if worker is self.draft else cores / num_ranks))

    def _is_batch_invariant(self, worker: WorkerHandle) -> bool:
        """False for every rank if one has a GPU without tensor cores, since all must call the same collectives."""
        group = self.ranks if worker in self.ranks else [worker]
        has_old_card = any((w.facts.capability or TENSOR_CORE_CAPABILITY) < TENSOR_CORE_CAPABILITY for w in group)
        return self._options.batch_invariant and not has_old_card

    def _kernel_request(self, worker: WorkerHandle) -> KernelRequest:
        return KernelRequest(self._threads(worker), self._fastest_kernels, self._is_batch_invariant(worker))

    def _load(self, workers: list[WorkerHandle]) -> str:
        """Loads these workers' models, the draft's at the same time as the target's. Returns the kernels' name."""
        if not (workers := self.with_models(workers)):
            return self._kernels
        request = self._kernel_request
        target = self._config.target
        draft = self.draft if self.draft in workers else None
        ranks = [worker for worker in workers if worker is not draft]
        draft_loads = [draft.actor.load.remote(draft.model, request(draft))] if draft else []
        reports: list[KernelReport] = _gather(
            ranks, [rank.actor.choose_kernels.remote(target, request(rank)) for rank in ranks]
        )
        if ranks:
            self._join()
        rank_loads = [rank.actor.load.remote(target, self._config.draft_spec) for rank in ranks]
        reports += _gather(workers, rank_loads + draft_loads)[len(rank_loads) :]
        _gather(workers, [worker.actor.check_untouched.remote(worker.files) for worker in workers])
        for warning in dict.fromkeys(warning for report in reports for warning in report.warnings):
            logger.warning(warning)
        return reports[0].kernels

    def _join(self) -> None:
        """Makes the ranks form their process group."""
        size = len(self.ranks)
        address = None
        if size > 1:
            [address] = _gather(self.ranks, [self.ranks[0].actor.open_rendezvous.remote()])
        calls = [worker.actor.join.remote(rank, size, address) for rank, worker in enumerate(self.ranks)]
        try:
            _gather(self.ranks, calls, _JOIN_TIMEOUT_S)
        except TimeoutError as error:
            variable = "GLOO_SOCKET_IFNAME" if self._device == "cpu" else "NCCL_SOCKET_IFNAME"
            raise EngineError(
                f"the ranks did not form a group within {_JOIN_TIMEOUT_S:g} s ({error}); check that their nodes can "
                f"reach each other on any port, and set {variable} if they have several networks"
            ) from None

    def _profile(self) -> PoolSizes:
        """Runs the largest step on every GPU, and sizes the pools from what is left."""
        limits = capacity.step_limits(self._config, self._device)
        profiled = self.with_models()
        working = dict(zip(profiled, _call_each(profiled, "profile", limits), strict=True))
        if self.draft is not None:
            # A draft that is not known yet is taken to need no more for a step than rank 0.
            working.setdefault(self.draft, working[self.ranks[0]])
            [beside] = [group for _, group in self._by_device() if self.draft in group]
            self._draft_working_bytes = sum(working[worker] for worker in beside)
            working[self.draft] += capacity.reserved_draft_bytes(self._config)
        for _ in range(2):  # The first reading makes each worker give back its spare memory, and the second sees that.
            self._read_devices(self.workers)
        gpus = [
            capacity.GpuLoad(
                where,
                available_bytes=min(w.facts.available_bytes for w in group),
                working_bytes=sum(working[w] for w in group),
                layouts=[self._layout(w) for w in group],
            )
            for where, group in self._by_device()
        ]
        return capacity.size_gpu_pools(self._config, gpus)
