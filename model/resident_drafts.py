"""The drafts on the draft actor: the shared one, and those of fine-tunes, which come and go."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from torch import Tensor

from ..core.cache_layout import PoolSizes
from ..core.config import AnyDraftConfig
from ..core.draft_pool import DraftPool, DraftRoom
from ..core.errors import ModelError
from ..core.messages import SHARED_DRAFT, DraftBatch, DraftOutput, DraftReply
from . import host
from .draft_runner import DraftRunner
from .drafts.likeness import conformed
from .drafts.own import OwnDraft
from .kernels.reference import Kernels


class ResidentDrafts:
    """One runner for each draft, all over the same KV cache tensors. The scheduler decides which drafts stay.

    An own draft has its own kernels, and with them its own threads, recordings and memory. So it can load while the
    others run, and all that it took is freed with its runner. It captures its CUDA graphs when it first needs them.
    """

    def __init__(
        self, shared: DraftRunner | None, room: DraftRoom, open_kernels: Callable[[AnyDraftConfig], Kernels]
    ) -> None:
        """`open_kernels` returns new kernels at each call."""
        self.runners: dict[str, DraftRunner] = {SHARED_DRAFT: shared} if shared else {}
        self._room = room
        self._open_kernels = open_kernels
        self._first = shared.config if shared else None  # Every later draft must be like this one.
        self._caches: Sequence[Tensor] = ()  # Without a shared draft, these outlast the draft that allocated them.
        self._step_lock = threading.Lock()  # Freeing a draft's CUDA graphs would abort a capture on another thread.

    def propose(self, batch: DraftBatch) -> DraftReply:
        """Runs each draft for its own items, one draft after another."""
        outputs: dict[int, DraftOutput] = {}
        replies = []
        with self._step_lock:
            for draft_id, indices in batch.indices_by_draft().items():
                replies.append(self.runners[draft_id].propose(batch.for_draft(draft_id, indices)))
                outputs.update(zip(indices, replies[-1].drafts, strict=True))
        drafts = tuple(outputs[index] for index in range(len(batch.items)))
        busy_s = sum(reply.busy_s for reply in replies)
        has_captured = any(reply.has_captured for reply in replies)
        return DraftReply(batch.tag, drafts, busy_s, has_captured, sum(reply.num_spared_passes for reply in replies))

    def load(self, digest: str, draft: OwnDraft, kept: Collection[str]) -> DraftPool:
        """Frees the own drafts that are not `kept`, and loads this one. Another thread may run steps meanwhile."""
        with self._step_lock:
            for old in self.runners.keys() - {SHARED_DRAFT, *kept}:
                del self.runners[old]
        config = conformed(draft.config, self._first) if self._first else draft.config
        layout = config.cache_layout()
        sizes = self._room.sizes_for(layout, config.block_size)
        kernels = self._open_kernels(config)
        self._check_room(config, kernels, 0 if self._first else layout.pool_bytes(sizes, config.block_size))
        tensors = dict(draft.tensors)
        try:
            with kernels.for_loading_thread():  # On a GPU, this keeps the copies off the steps' stream.
                runner = DraftRunner(replace(config, source=replace(config.source, tensors=tensors)), kernels)
                self._attach_cache(runner, sizes)
        finally:
            tensors.clear()  # The runner keeps its config, which would otherwise pin the checkpoint in host memory.
        self.runners[digest] = runner
        self._first = self._first or config
        return DraftPool(config.spec, layout, sizes, config.state_width)

    def sleep(self, level: int) -> None:
        """Drops the own drafts, and puts the shared one to sleep. The next step needs a new `ResidentDrafts`."""
        self.runners = {key: runner for key, runner in self.runners.items() if key == SHARED_DRAFT}
        self._caches = ()
        for runner in self.runners.values():
            runner.sleep(level)

    def _check_room(self, config: AnyDraftConfig, kernels: Kernels, pool_bytes: int) -> None:
        needed = config.model_bytes(1) + pool_bytes
        spare = max(0, host.unused_bytes(kernels.device) - self._room.working_bytes)
        if needed > spare:
            raise ModelError(
                f"too little memory for {config.source.name}: it needs {needed / 2**30:.3g} GiB, and the draft's "
                f"device can spare {spare / 2**30:.3g} GiB; lower max_drafts, or the size of the KV pools"
            )

    def _attach_cache(self, runner: DraftRunner, sizes: PoolSizes) -> None:
        """Points the runner's cache tensors at the pool. The first draft of all allocates that."""
        if self._first is None:
            runner.allocate_cache(sizes)
            self._caches = list(runner.model.caches)
            return
        runner.allocate_cache(PoolSizes.uniform(1))
        pool = self.runners[SHARED_DRAFT].model.caches if SHARED_DRAFT in self.runners else self._caches
        if _block_shapes(runner.model.caches) != _block_shapes(pool):
            raise ModelError(f"the KV cache of {runner.config.source.name} has another shape than the other drafts'")
        for own, pooled in zip(runner.model.caches, pool, strict=True):
            own.data = pooled


def _block_shapes(caches: Sequence[Tensor]) -> list[object]:
    return [(cache.shape[1:], cache.dtype) for cache in caches]
