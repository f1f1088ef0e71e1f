"""The draft model or speculator, on one device."""

from ..core.config import DraftConfig
from ..core.messages import DraftBatch, DraftReply
from .worker import Loaded, Worker


class DraftActor(Worker):
    def load(self, config: DraftConfig, threads: int, fastest_kernels: str, target_vocab_size: int) -> Loaded:
        from ..model.draft_runner import DraftRunner

        kernels, loaded = self._select_kernels(config.dtype, threads, fastest_kernels)
        self._runner = DraftRunner(config, kernels, target_vocab_size)
        return loaded

    def allocate_cache(self, num_blocks: int) -> None:
        self._runner.model.allocate_cache(num_blocks)

    def propose(self, batch: DraftBatch, *states: object) -> DraftReply:
        """The batch names the target's states by their places among the further arguments."""
        return self._runner.propose(batch.with_states(states.__getitem__))
