from concurrent.futures import ThreadPoolExecutor

import torch

from outrider.model.kernels.reference import Kernels
from outrider.model.parallel import Group, Rendezvous


def test_the_sum_is_in_rank_order_and_uneven_shares_are_joined(tmp_path):
    rendezvous = Rendezvous("127.0.0.1", tmp_path)
    assert rendezvous.address.startswith(str(tmp_path))  # on loopback, no TCP store is involved
    addends = [1e8, 1.0, -1e8, 3.0]  # in float32, most other orders keep the 1 or lose the 3

    def run(rank):
        group = Group(Kernels(torch.device("cpu"), 1), rank, 4, rendezvous.address)
        columns = torch.arange(10.0)[None, group.share(10)]
        return group.all_reduce(torch.full((5000,), addends[rank])), group.gather_columns(columns, 10)

    with ThreadPoolExecutor(4) as threads:
        sums, gathered = zip(*threads.map(run, range(4)), strict=True)
    assert torch.cat(sums).unique().tolist() == [3.0]
    assert gathered[0].tolist() == [list(range(10))] and gathered[1:] == (None, None, None)
