"""Divides a cluster's CPUs between the engines and Ray Data's tasks.

An engine reserves its own placement group, which Ray Data does not see. Each of Ray Data's tasks needs a whole CPU, and
holds it while it waits for the next stage. So either side could take what the other needs, and stall the job.
"""

import logging
import math

import ray
from ray.data import DataContext

from ..cluster.placement import lay_out
from ..core.errors import ConfigError
from ..core.options import EngineOptions

logger = logging.getLogger(__name__)

# A map actor reserves this sliver of a CPU. No task can use the rest of that CPU, so it stays free for the engines.
MAP_ACTOR_CPUS = 0.01
_MAX_START_S = 3600  # An engine may have to download its model first.


def _reserved_cpus(options: EngineOptions, num_engines: int) -> float:
    """Returns the CPUs of that many engines' placement groups, which are the same on either kind of device."""
    layout = lay_out(options, options.speculation.runs_draft, "cuda", nodes=[], free_gpus=0)
    return num_engines * sum(bundle.get("CPU", 0) for bundle in layout.bundles())


def leave_a_cpu(options: EngineOptions, num_engines: int, total_cpus: float) -> EngineOptions:
    """Returns the options, with a lower `cpus_per_rank` if the engines would leave no whole CPU for tasks.

    Engines that need more than the cluster has are left as they are, because their placement makes it grow or fails.
    """
    reserved = _reserved_cpus(options, num_engines)
    available = total_cpus - 1 - num_engines * MAP_ACTOR_CPUS
    if not available < reserved <= total_cpus:
        return options
    num_shares = _reserved_cpus(options.model_copy(update={"cpus_per_rank": 1.0}), num_engines)
    if (share := math.floor(100 * available / num_shares) / 100) <= 0:
        raise ConfigError(
            f"Ray has {total_cpus:g} CPU, which is too few: Ray Data's tasks need a whole one, and the engines "
            f"reserve {reserved:g}. Start Ray with a higher num_cpus"
        )
    logger.warning("cpus_per_rank is lowered to %g, so that one of Ray's CPUs is left for Ray Data's tasks", share)
    return options.model_copy(update={"cpus_per_rank": share})


def share_cluster(context: DataContext, options: EngineOptions, num_engines: int) -> EngineOptions:
    """Makes a dataset leave room for the engines, and returns the options with which they leave room for it."""
    total = ray.cluster_resources().get("CPU", 0)
    options = leave_a_cpu(options, num_engines, total)
    # The engines are placed before any task holds a CPU, and the first one ready does not take all of a small dataset.
    if context.wait_for_min_actors_s <= 0:
        context.wait_for_min_actors_s = math.ceil(options.placement_timeout_s) + _MAX_START_S
    left = total - _reserved_cpus(options, num_engines)
    limits = context.execution_options.resource_limits
    if 1 <= left <= total - 1:  # Less than one CPU fits beside the map actors, and needs no limit.
        context.execution_options.resource_limits = limits.copy(cpu=min(limits.cpu, left))
    return options
