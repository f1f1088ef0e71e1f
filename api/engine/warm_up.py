"""Has the draft actor load an adapter's own draft, for commands that go on to report a speed."""

import asyncio
import logging

from ...core.lora_request import LoRARequest
from ...core.sampling_params import SamplingParams
from ...core.stats import EngineStats
from .frontend import Frontend

logger = logging.getLogger(__name__)

_POLL_S = 0.02


async def make_draft_resident(frontend: Frontend, adapter: LoRARequest) -> None:
    """Returns once the adapter's draft is on the draft actor, or if it has none, or the engine does not load it.

    Only a request starts a load. The one sent here ends before any guess is made, since the policy would learn a
    wrong acceptance from its meaningless prompt.
    """
    await frontend.ask(frontend.adapters.add(adapter))
    if (digest := await frontend.ask(frontend.adapters.drafts.wait_for(adapter.lora_name))) is None:
        return
    await _stats_after_loads(frontend)  # A draft that is still being loaded could not be evicted for this one.
    builder = await frontend.builder_for(adapter)
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, seed=0)
    async for _ in frontend.outputs([builder.prepare([0], params)]):
        pass
    stats = await _stats_after_loads(frontend)
    if digest not in stats.resident_drafts:
        cause = stats.draft_errors.get(digest, "the engine has not given it a slot")
        logger.warning("The draft of the adapter %r was not loaded in the warm-up: %s", adapter.lora_name, cause)


async def _stats_after_loads(frontend: Frontend) -> EngineStats:
    """Waits until no draft is being loaded. The scheduler limits the time of each load."""
    while (stats := await frontend.ask(frontend.stats())).loading_drafts:
        await asyncio.sleep(_POLL_S)
    return stats
