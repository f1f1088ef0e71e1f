"""Reserves the engine's resources as one placement group."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..core.errors import ConfigError
from ..core.options import EngineOptions

# Ray's CPUs are only bookkeeping. A token share lets many ranks, and several engines, start on a small machine.
_NOMINAL_CPUS = 0.1


@dataclass(frozen=True, slots=True)
class Seat:
    bundle: int
    cpus: float
    gpus: float = 0.0

    def actor_options(self, group: PlacementGroup) -> dict[str, Any]:
        strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=self.bundle)
        return {"num_cpus": self.cpus, "num_gpus": self.gpus, "scheduling_strategy": strategy}


@dataclass(frozen=True, slots=True)
class Layout:
    scheduler: Seat
    ranks: tuple[Seat, ...]
    draft: Seat | None

    def bundles(self) -> list[dict[str, float]]:
        seats = [self.scheduler, *self.ranks, *([self.draft] if self.draft else [])]
        bundles = []
        for index in range(max(seat.bundle for seat in seats) + 1):
            inside = [seat for seat in seats if seat.bundle == index]
            totals = {"CPU": sum(seat.cpus for seat in inside), "GPU": sum(seat.gpus for seat in inside)}
            bundles.append({name: round(total, 4) for name, total in totals.items() if total})
        return bundles


def node_resources() -> dict[str, dict[str, float]]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def choose_device(options: EngineOptions, nodes: list[dict[str, float]]) -> str:
    if options.device != "auto":
        return options.device
    return "cuda" if any(node.get("GPU") for node in nodes) else "cpu"


def lay_out(
    options: EngineOptions, has_draft: bool, device: str, nodes: list[dict[str, float]], free_gpus: float
) -> Layout:
    size, cpus = options.tensor_parallel_size, options.cpus_per_rank or _NOMINAL_CPUS
    gpus = int(device == "cuda") if options.gpus_per_rank is None else options.gpus_per_rank
    fit_one_node = any(node.get("CPU", 0) >= size * cpus and node.get("GPU", 0) >= size * gpus for node in nodes)
    ranks = [Seat(0 if fit_one_node else rank, cpus, gpus) for rank in range(size)]
    has_spare_gpu = gpus and free_gpus >= size + 1
    draft = None
    if has_draft and (options.draft_placement == "separate" or (options.draft_placement == "auto" and has_spare_gpu)):
        draft = Seat(ranks[-1].bundle + 1, cpus, gpus)
    elif has_draft:  # it computes while the ranks wait, so it needs no CPU of its own
        ranks[0], draft = Seat(0, cpus, gpus / 2), Seat(0, 0.0, gpus / 2)
    return Layout(Seat(0, 0.0), tuple(ranks), draft)


def _describe(resources: dict[str, float], names: list[str]) -> str:
    return " and ".join(f"{resources.get(name, 0):g} {name}" for name in names)


@contextmanager
def reserved(layout: Layout, timeout_s: float, can_grow: bool) -> Iterator[PlacementGroup]:
    bundles = layout.bundles()
    needed: Counter[str] = Counter()
    for bundle in bundles:
        needed.update(bundle)
    total = ray.cluster_resources()
    hopeless = not can_grow and any(total.get(name, 0) < round(amount, 4) for name, amount in needed.items())
    group = placement_group(bundles, strategy="PACK")
    try:
        if hopeless or not group.wait(timeout_s):
            free = ray.available_resources()
            missing = {
                name: amount - free.get(name, 0) for name, amount in needed.items() if amount > free.get(name, 0)
            }
            lack = f"{_describe(missing, list(missing))} missing" if missing else "no node has room for a bundle"
            raise ConfigError(
                f"cannot place the engine{'' if hopeless else f' within placement_timeout_s={timeout_s:g}'}: {lack}. "
                f"It needs the bundles {bundles}; the cluster has {_describe(free, list(needed))} free, "
                f"of {_describe(total, list(needed))}"
            )
        yield group
    finally:
        if ray.is_initialized():
            remove_placement_group(group)
