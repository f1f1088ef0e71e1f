"""One rank of the target."""

from dataclasses import replace
from typing import TYPE_CHECKING

import ray

from ..core.config import RunnerConfig
from ..core.messages import VerifyBatch, VerifyReply
from .worker import Loaded, Worker

if TYPE_CHECKING:
    from ..model.adapter import Adapter, SavedTable
    from ..model.parallel import Address


class TargetActor(Worker):
    def open_rendezvous(self) -> "Address":
        from ..model.parallel import Rendezvous

        node = ray._private.worker.global_worker.node
        assert node is not None
        # A rank that is killed cannot clean up, so any file goes where Ray keeps its logs.
        self._rendezvous = Rendezvous(ray.util.get_node_ip_address(), node.get_session_dir_path())
        return self._rendezvous.address

    def load(
        self,
        config: RunnerConfig,
        threads: int,
        fastest_kernels: str,
        place: tuple[int, int, "Address | None"],
        tapped_layers: tuple[int, ...],
    ) -> Loaded:
        """`place` is the rank, the group's size and where it meets."""
        from ..model.decoder import Decoder
        from ..model.parallel import Group
        from ..model.target_runner import TargetRunner

        kernels, loaded = self._select_kernels(config.dtype, threads, fastest_kernels)
        self._runner = TargetRunner(Decoder(config, kernels, Group(kernels, *place)), tapped_layers)
        return loaded

    def allocate_cache(self, num_blocks: int) -> None:
        self._runner.decoder.allocate_cache(num_blocks)

    def has_table(self, table: "SavedTable") -> bool:
        return self._runner.has_table(table)

    def load_adapter(self, slot: int, adapter: "Adapter") -> None:
        self._runner.load_adapter(slot, adapter)

    def verify(self, batch: VerifyBatch) -> VerifyReply | None:
        return self._runner.verify(batch)

    def verify_and_share(self, batch: VerifyBatch) -> tuple[VerifyReply, object]:
        """On rank 0. The states are a result of their own, so that the scheduler can pass them on unopened."""
        reply = self._runner.verify(batch)
        assert reply is not None
        return replace(reply, states=None), reply.states
