"""One rank of the target."""

from typing import TYPE_CHECKING

import ray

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

    def load(self, threads: int, fastest_kernels: str, rank: int, size: int, address: "Address | None") -> Loaded:
        from ..model.target_runner import TargetRunner

        loaded = self._load(threads, fastest_kernels, rank, size, address)
        self._runner = TargetRunner(self.decoder)
        return loaded

    def has_table(self, table: "SavedTable") -> bool:
        return self._runner.has_table(table)

    def load_adapter(self, slot: int, adapter: "Adapter") -> None:
        self._runner.load_adapter(slot, adapter)

    def verify(self, batch: VerifyBatch) -> VerifyReply | None:
        return self._runner.verify(batch)
