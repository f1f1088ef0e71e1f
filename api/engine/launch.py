"""Starts the engine that `LLM`, the server and the commands use. No other file in `api/` names an implementation."""

from ...cluster import ray_internals
from ...cluster.group_keeper import remove_with_this_worker
from ...cluster.ray_engine import RayEngine
from .frontend import Frontend
from .resolve import Resolved
from .summary import log_summary


def launch(resolved: Resolved, logs_summary: bool = True) -> Frontend:
    """Starts an engine on Ray, and returns its frontend once it is ready. Closing the frontend closes the engine."""
    engine = RayEngine(resolved.config)
    if logs_summary:
        log_summary(resolved.config, engine.info)
    return Frontend(resolved, engine)


def launch_for_client(resolved: Resolved) -> Frontend:
    """Starts the engine of an `LLM` or `AsyncLLM`, whose process may be a user's actor that is killed and restarted."""
    if not ray_internals.is_worker():  # A driver's placement groups end with its job.
        return launch(resolved)
    engine = RayEngine(resolved.config, on_group=remove_with_this_worker)
    log_summary(resolved.config, engine.info)
    return Frontend(resolved, engine)
