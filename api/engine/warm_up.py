"""Has the draft actor load an adapter's own draft, for commands that go on to report a speed."""

import asyncio
import logging
import time

from ...core.lora_request import LoRARequest
from ...core.sampling_params import SamplingParams
from .frontend import Frontend

logger = logging.getLogger(__name__)

_NUM_ATTEMPTS = 12
_ATTEMPT_S = 10.0
_POLL_S = 0.02


async def make_draft_resident(frontend: Frontend, adapter: LoRARequest) -> None:
    """Returns once the adapter's draft is on the draft actor, or if it has none that can be run.

    Only a request starts a load. The ones sent here are as short as can be, since they teach the policy nothing useful.
    """
    await frontend.ask(frontend.adapters.add(adapter))
    if (digest := await frontend.ask(frontend.adapters.drafts.wait_for(adapter.lora_name))) is None:
        return
    builder = await frontend.builder_for(adapter)
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, seed=0)
    for _ in range(_NUM_ATTEMPTS):
        async for _ in frontend.outputs([builder.prepare([0], params)]):
            pass
        deadline = time.monotonic() + _ATTEMPT_S
        while time.monotonic() < deadline:
            stats = await frontend.ask(frontend.stats())
            if digest in stats.resident_drafts or digest in stats.draft_errors:
                return
            await asyncio.sleep(_POLL_S)
    logger.warning("The draft of the adapter %r was not loaded in the warm-up", adapter.lora_name)
