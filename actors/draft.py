"""The draft model or speculator, on one device."""

from ..core.config import AnyDraftConfig, StepLimits
from ..core.messages import DraftBatch, DraftReply
from ..core.wire import Wire
from .channel import Endpoint
from .worker import KernelChoice, Loaded, Worker


class DraftActor(Worker):
    def load(self, config: AnyDraftConfig, choice: KernelChoice, target_vocab_size: int) -> Loaded:
        from ..model.draft_runner import DraftRunner

        kernels, loaded = self._select_kernels(config, choice)
        self._runner = DraftRunner(config, kernels, target_vocab_size)
        return loaded

    def profile(self, limits: StepLimits) -> int:
        from ..model.profiling import draft_working_bytes

        return draft_working_bytes(self._runner, limits)

    def allocate_cache(self, num_blocks: int, limits: StepLimits) -> None:
        from ..model.profiling import capture_draft_graphs

        self._runner.allocate_cache(num_blocks)
        capture_draft_graphs(self._runner, num_blocks, limits)

    def open_channel(self, max_sequences: int) -> Endpoint:
        wire = Wire(DraftBatch, max_sequences)
        return self._invite(lambda message: self._runner.propose(wire.unpack(message)))

    def propose(self, batch: DraftBatch, *states: object) -> DraftReply:
        """The batch names the target's states by their places among the further arguments."""
        return self._runner.propose(batch.with_states(states.__getitem__))
