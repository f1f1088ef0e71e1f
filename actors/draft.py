"""The actor that runs the shared draft and the fine-tunes' own drafts, on one device."""

from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING

import ray

from ..core import wire
from ..core.cache_layout import PoolSizes
from ..core.config import AnyDraftConfig, StepLimits
from ..core.draft_pool import DraftPool, DraftRoom
from ..core.heaps import trim_heaps
from ..core.messages import DraftBatch, DraftReply
from .channel import Endpoint, serve_calls
from .worker import LOADING, KernelReport, KernelRequest, Worker

if TYPE_CHECKING:
    from ..model.draft_runner import DraftRunner
    from ..model.drafts.own import OwnDraft
    from ..model.kernels.reference import Kernels


class DraftActor(Worker):
    """Without a shared draft, it skips `load`, `profile` and `allocate_cache`, and starts empty."""

    _shared: "DraftRunner | None" = None
    _back_end: str | None = None  # These kernels have passed the probe for the first draft.

    def load(self, config: AnyDraftConfig, request: KernelRequest) -> KernelReport:
        from ..model.draft_runner import DraftRunner

        kernels, report = self._select_kernels(config, request)
        self._back_end = kernels.name
        self._shared = DraftRunner(config, kernels)
        trim_heaps()
        return report

    def profile(self, limits: StepLimits) -> int:
        """Returns the bytes of working memory that the largest step needs."""
        from ..model.profiling import draft_working_bytes

        assert self._shared is not None
        return draft_working_bytes(self._shared, limits)

    def allocate_cache(self, sizes: PoolSizes, limits: StepLimits) -> None:
        from ..model.profiling import capture_draft_graphs

        assert self._shared is not None
        self._shared.allocate_cache(sizes)
        capture_draft_graphs(self._shared, sizes, limits)

    def open_for_own_drafts(self, room: DraftRoom, request: KernelRequest) -> None:
        from ..model.resident_drafts import ResidentDrafts

        self._drafts = ResidentDrafts(self._shared, room, partial(self._open_kernels, request))

    def sleep(self, level: int) -> None:
        from ..model.sleep import return_freed_memory

        self._drafts.sleep(level)
        return_freed_memory()

    def wake_weights(self) -> None:
        assert self._shared is not None
        self._shared.wake_weights()

    def _open_kernels(self, request: KernelRequest, config: AnyDraftConfig) -> "Kernels":
        """Returns new kernels for an own draft. All drafts are alike, so only the first waits for the probe."""
        import torch

        from ..model.host import use_device
        from ..model.kernels.reference import Kernels
        from ..model.kernels.select import candidates

        if self._back_end is None:
            kernels, _ = self._select_kernels(config, request)
            self._back_end = kernels.name
            return kernels
        device = use_device(self._device)
        dtype = getattr(torch, config.dtype)
        tuned = candidates(device, dtype, request.threads, self._back_end, request.batch_invariant)
        return tuned[self._back_end]() if self._back_end in tuned else Kernels(device, request.threads)

    @ray.method(concurrency_group=LOADING)
    def load_draft(self, digest: str, draft: "OwnDraft", kept: Collection[str]) -> DraftPool:
        pool = self._drafts.load(digest, draft, kept)
        trim_heaps()
        return pool

    def open_channel(self, max_sequences: int) -> Endpoint:
        decoder = wire.BatchDecoder(DraftBatch, max_sequences)

        def propose(message: bytes) -> bytes:
            return wire.encode(self._drafts.propose(decoder.decode(message)))

        return self._listen(partial(serve_calls, handler=propose))

    def propose(self, batch: DraftBatch, *states: object) -> DraftReply:
        """Runs a step that comes through Ray. The batch refers to the target's states by indices into `states`."""
        return self._drafts.propose(batch.with_states(states.__getitem__))
