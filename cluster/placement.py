"""Decides which bundle each worker runs in, and reserves the bundles as one placement group."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from ..core.errors import ConfigError
from ..core.options import EngineOptions
from ..scheduler.workers import WorkerKind

# Ray's CPUs are only bookkeeping. A small share lets many ranks, and several engines, start on a small machine.
_NOMINAL_CPUS = 0.1
_TYPE_SHARE = 0.001  # A node has 1 of the resource that names its GPUs, and Ray itself asks for this much.

GroupHook = Callable[[PlacementGroup], AbstractContextManager[None]]
"""Gives a context that begins before an engine's placement group is placed, and ends once it has been removed."""


def _type_resource(gpu_type: str) -> str:
    return f"accelerator_type:{gpu_type}"


@dataclass(frozen=True, slots=True)
class BundleSlot:
    """One worker's share of one bundle."""

    bundle: int  # This is the bundle's index in the placement group.
    cpus: float
    gpus: float = 0.0
    gpu_type: str | None = None

    def actor_options(self, group: PlacementGroup) -> dict[str, Any]:
        strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=self.bundle)
        return {"num_cpus": self.cpus, "num_gpus": self.gpus, "scheduling_strategy": strategy}


@dataclass(frozen=True, slots=True)
class Layout:
    """Where each worker of an engine runs."""

    ranks: tuple[BundleSlot, ...]
    draft: BundleSlot | None

    @property
    def draft_has_bundle(self) -> bool:
        """True if the draft has a bundle of its own, and False if it shares rank 0's."""
        return self.draft is not None and self.draft.bundle != self.ranks[0].bundle

    def slots(self, kind: WorkerKind) -> tuple[BundleSlot, ...]:
        if kind == "target":
            return self.ranks
        return (self.draft,) if self.draft else ()

    def bundles(self) -> list[dict[str, float]]:
        """Returns the resources of each bundle, in the form that Ray's `placement_group` takes."""
        slots = [*self.slots("target"), *self.slots("draft")]
        bundles = []
        for index in range(max(slot.bundle for slot in slots) + 1):
            inside = [slot for slot in slots if slot.bundle == index]
            totals = {"CPU": sum(slot.cpus for slot in inside), "GPU": sum(slot.gpus for slot in inside)}
            totals |= {_type_resource(slot.gpu_type): _TYPE_SHARE for slot in inside if slot.gpu_type}
            bundles.append({name: round(total, 4) for name, total in totals.items() if total})
        return bundles


def on_callers_node() -> dict[str, Any]:
    """Returns the scheduler's actor options. Its state cannot be rebuilt, so it must not die with a worker's node."""
    # Under a soft affinity, Ray puts an actor that reserves nothing on a random node.
    strategy = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return {"num_cpus": 0, "scheduling_strategy": strategy}


def node_resources() -> dict[str, dict[str, float]]:
    """Returns the total resources of each live node, by node id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def choose_device(options: EngineOptions, nodes: list[dict[str, float]]) -> str:
    """Resolves device="auto" to "cuda" or "cpu"."""
    if options.device != "auto":
        return options.device
    is_asked_for = options.accelerator_type or options.wants_another_gpu_type
    return "cuda" if is_asked_for or any(node.get("GPU") for node in nodes) else "cpu"


def lay_out(
    options: EngineOptions, has_draft: bool, device: str, nodes: list[dict[str, float]], free_gpus: float
) -> Layout:
    """Puts the ranks into one bundle if a node can hold them all, and otherwise each into its own.

    The draft gets a bundle of its own if the options ask for one or a GPU is spare. Otherwise it shares rank 0's GPU.
    """
    size = options.tensor_parallel_size
    cpus = options.cpus_per_rank or _NOMINAL_CPUS
    gpus = int(device == "cuda") if options.gpus_per_rank is None else options.gpus_per_rank
    gpu_type = options.accelerator_type
    draft_type = options.speculation.accelerator_type
    if not gpus and (gpu_type or options.wants_another_gpu_type):
        raise ConfigError(f"accelerator_type={gpu_type or draft_type!r} names a kind of GPU, but device is 'cpu'")
    suitable = [node for node in nodes if gpu_type is None or _type_resource(gpu_type) in node]
    fit_one_node = any(node.get("CPU", 0) >= size * cpus and node.get("GPU", 0) >= size * gpus for node in suitable)
    ranks = [BundleSlot(0 if fit_one_node else rank, cpus, gpus, gpu_type) for rank in range(size)]
    if draft_type is not None:
        free_gpus = min(free_gpus, sum(node.get("GPU", 0) for node in nodes if _type_resource(draft_type) in node))
    has_spare_gpu = options.wants_another_gpu_type or (gpus and free_gpus >= size + 1)
    draft = None
    if has_draft and (options.draft_placement == "separate" or (options.draft_placement == "auto" and has_spare_gpu)):
        draft = BundleSlot(ranks[-1].bundle + 1, cpus, gpus, draft_type)
    elif has_draft:  # The draft computes while the ranks wait, so it needs no CPU of its own.
        ranks[0] = BundleSlot(0, cpus, gpus / 2, gpu_type)
        draft = BundleSlot(0, 0.0, gpus / 2)
    return Layout(tuple(ranks), draft)


def _describe(resources: dict[str, float], names: list[str]) -> str:
    return " and ".join(f"{resources.get(name, 0):g} {name}" for name in names)


@contextmanager
def reserved(
    layout: Layout, timeout_s: float, can_grow: bool, on_group: GroupHook | None = None
) -> Iterator[PlacementGroup]:
    """Holds the layout's placement group for the length of the context, or says which resources are missing.

    A cluster that is too small and cannot grow is refused at once, without waiting for the timeout.
    """
    bundles = layout.bundles()
    needed: Counter[str] = Counter()
    for bundle in bundles:
        needed.update(bundle)
    total = ray.cluster_resources()
    can_never_fit = not can_grow and any(total.get(name, 0) < round(amount, 4) for name, amount in needed.items())
    group = placement_group(bundles, strategy="PACK")
    hook = ExitStack()
    try:
        if on_group is not None:
            hook.enter_context(on_group(group))
        if can_never_fit or not group.wait(timeout_s):
            free = ray.available_resources()
            missing = {
                name: amount - free.get(name, 0) for name, amount in needed.items() if amount > free.get(name, 0)
            }
            lack = f"{_describe(missing, list(missing))} missing" if missing else "no node has room for a bundle"
            when = "" if can_never_fit else f" within placement_timeout_s={timeout_s:g}"
            raise ConfigError(
                f"cannot place the engine{when}: {lack}. "
                f"It needs the bundles {bundles}; the cluster has {_describe(free, list(needed))} free, "
                f"of {_describe(total, list(needed))}"
            )
        yield group
    finally:
        with hook:
            if ray.is_initialized():
                remove_placement_group(group)
