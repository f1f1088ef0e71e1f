"""One rank of the target."""

from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, ClassVar

import ray

from ..core.config import RunnerConfig, StepLimits
from ..core.messages import VerifyBatch, VerifyReply
from ..core.wire import Wire
from .channel import Endpoint
from .worker import KernelChoice, Loaded, Worker

if TYPE_CHECKING:
    from ..model.adapters.base import BaseWeights
    from ..model.adapters.weights import Adapter, Floats
    from ..model.collectives import Address

# A thread for each, so that no step waits for an adapter, and no copy into a slot for a pass over the base weights.
LOADING, READING = "loading", "reading"


@cache
def _base_weights(config: RunnerConfig) -> "BaseWeights":
    """Apart from the runner, since a new rank may be asked before it has one."""
    from ..model.adapters.base import BaseWeights

    return BaseWeights(config)


class TargetActor(Worker):
    concurrency_groups: ClassVar[dict[str, int]] = {**Worker.concurrency_groups, LOADING: 1, READING: 1}

    def open_rendezvous(self) -> "Address":
        from ..model.collectives import Rendezvous

        node = ray._private.worker.global_worker.node
        assert node is not None
        # A rank that is killed cannot clean up, so any file goes where Ray keeps its logs.
        self._rendezvous = Rendezvous(ray.util.get_node_ip_address(), node.get_session_dir_path())
        return self._rendezvous.address

    def choose_kernels(self, config: RunnerConfig, choice: KernelChoice) -> Loaded:
        self._kernels, loaded = self._select_kernels(config, choice)
        return loaded

    def join(self, rank: int, size: int, address: "Address | None") -> None:
        from ..model.parallel import Group

        self._group = Group(self._kernels, rank, size, address)

    def load(self, config: RunnerConfig, tapped_layers: tuple[int, ...]) -> None:
        from ..model.decoder import Decoder
        from ..model.target_runner import TargetRunner

        self._runner = TargetRunner(Decoder(config, self._kernels, self._group), tapped_layers)

    def profile(self, limits: StepLimits) -> int:
        from ..model.profiling import target_working_bytes

        return target_working_bytes(self._runner, limits)

    def allocate_cache(self, num_blocks: int, limits: StepLimits) -> None:
        from ..model.profiling import capture_target_graphs

        self._runner.allocate_cache(num_blocks)
        capture_target_graphs(self._runner, limits)

    def open_channel(self, max_sequences: int) -> Endpoint:
        wire = Wire(VerifyBatch, max_sequences)
        return self._invite(lambda message: self._runner.verify(wire.unpack(message)))

    @ray.method(concurrency_group=READING)
    def table_prints(self, config: RunnerConfig, table: str) -> list[bytes]:
        return _base_weights(config).table_prints(table)

    @ray.method(concurrency_group=READING)
    def merged_norms(self, config: RunnerConfig, adapter: "Adapter") -> dict[str, "Floats"]:
        return _base_weights(config).merged_norms(adapter)

    @ray.method(concurrency_group=LOADING)
    def load_adapter(self, slot: int, adapter: "Adapter") -> None:
        from ..model.host import use_device

        use_device(self._device)
        self._runner.decoder.load_adapter(slot, adapter)

    def verify(self, batch: VerifyBatch) -> VerifyReply | None:
        return self._runner.verify(batch)

    def verify_and_share(self, batch: VerifyBatch) -> tuple[VerifyReply, object]:
        """On rank 0. The states are a result of their own, so that the scheduler can pass them on unopened."""
        reply = self._runner.verify(batch)
        assert reply is not None
        return replace(reply, states=None), reply.states
