"""Starts the engine that `LLM`, the server and the commands use. No other file in `api/` names an implementation."""

from ...cluster.ray_engine import RayEngine
from .frontend import Frontend
from .resolve import Resolved


def launch(resolved: Resolved) -> Frontend:
    """Starts an engine on Ray, and returns its frontend once it is ready. Closing the frontend closes the engine."""
    return Frontend(resolved, RayEngine(resolved.config))
