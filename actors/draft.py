"""The draft model, on one device."""

from ..core.messages import DraftBatch, DraftReply
from .worker import Loaded, Worker


class DraftActor(Worker):
    def load(self, threads: int, fastest_kernels: str, target_vocab_size: int) -> Loaded:
        from ..model.draft_runner import DraftRunner

        loaded = self._load(threads, fastest_kernels)
        self._runner = DraftRunner(self.decoder, target_vocab_size)
        return loaded

    def propose(self, batch: DraftBatch) -> DraftReply:
        return self._runner.propose(batch)
