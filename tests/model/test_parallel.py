"""The ranks of a group add in rank order, whether through shared memory or through the process group."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from outrider import EngineError
from outrider.core.cache_layout import PoolSizes
from outrider.core.config import RunnerConfig
from outrider.core.messages import Chunk
from outrider.core.model_spec import ModelSource
from outrider.doctor.models import TINY
from outrider.model.adapters.weights import Adapter
from outrider.model.batch import flatten
from outrider.model.collectives import Rendezvous
from outrider.model.decoder import Decoder
from outrider.model.kernels.select import runnable_native_back_ends, select_kernels
from outrider.model.parallel import Group

needs_native = pytest.mark.skipif(not runnable_native_back_ends(), reason="the processor has no AVX2")


def on_ranks(back_ends, folder, function):
    rendezvous = Rendezvous("127.0.0.1", folder)
    assert rendezvous.address.startswith(str(folder))  # On loopback, the store is a file.

    def run(rank):
        kernels = select_kernels(torch.device("cpu"), torch.float32, 1, back_ends[rank]).kernels
        return function(Group(kernels, rank, len(back_ends), rendezvous.address))

    with ThreadPoolExecutor(len(back_ends)) as threads:
        return list(threads.map(run, range(len(back_ends))))


@pytest.mark.parametrize(
    ("back_ends", "shares_memory"),
    [
        pytest.param(["avx2"] * 4, True, marks=needs_native),
        (["reference"] * 4, False),
        (["avx2", "avx2", "reference", "avx2"], False),
    ],
)
def test_the_sum_is_in_rank_order_and_uneven_shares_are_joined(tmp_path, back_ends, shares_memory):
    addends = [1e8, 1.0, -1e8, 3.0]  # In float32, most other orders keep the 1 or lose the 3.

    def run(group):
        assert group.reduces_in_kernels == shares_memory
        columns = torch.arange(10.0)[None, group.share(10)]
        return group.all_reduce(torch.full((5000,), addends[group.rank])), group.gather_columns(columns, 10)

    sums, gathered = zip(*on_ranks(back_ends, tmp_path, run), strict=True)
    assert torch.cat(sums).unique().tolist() == [3.0]
    assert gathered[0].tolist() == [list(range(10))] and gathered[1:] == (None, None, None)


def test_a_large_sum_in_slices_has_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.model.parallel._MAX_GATHERED", 100)
    parts = torch.randn(3, 31, 7, generator=torch.Generator().manual_seed(0))
    for total in on_ranks(["reference"] * 3, tmp_path, lambda group: group.all_reduce(parts[group.rank].clone())):
        assert torch.equal(total, parts[0] + parts[1] + parts[2])


def test_ranks_that_normalize_their_own_rows_give_the_same_states(tmp_path, monkeypatch):
    """The 11 rows do not divide among the ranks, and some have an adapter that replaces a norm's weight."""
    config = RunnerConfig(ModelSource("tiny", is_dummy=True), TINY, "float32", 32, 16, max_loras=1, max_lora_rank=1)
    gains = torch.linspace(0.5, 2, TINY.hidden_size).view(torch.int32).numpy()
    adapter = Adapter({}, "norm", tensors={"model.layers.1.post_attention_layernorm.weight": gains})
    chunks = [Chunk((1, 2, 3, 4), 0, (0,)), Chunk(tuple(range(7)), 0, (1,))]

    def run(group):
        decoder = Decoder(config, group._kernels, group)
        decoder.allocate_cache(PoolSizes.uniform(2))
        decoder.load_adapter(0, adapter)

        def forward(chunks, slots):
            batch = flatten(chunks, decoder.kernels, slots, layout=config.cache_layout())
            hidden, taps = decoder.forward_tapped(batch, (1, 2))
            return torch.cat([hidden, *taps], dim=1)

        return forward(chunks, [None, 0]), torch.cat([forward(chunks[:1], [None]), forward(chunks[1:], [0])])

    # Alone, each chunk is small enough for every rank to add all its rows.
    monkeypatch.setattr("outrider.model.parallel._MAX_GATHERED", 7 * TINY.hidden_size)
    for together, alone in on_ranks(["reference"] * 4, tmp_path, run):
        assert torch.equal(together, alone)


def test_without_batch_invariance_the_librarys_all_reduce_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.model.kernels.reference.Kernels.is_batch_invariant", False)

    def run(group):
        group._collectives.all_gather = None
        return group.all_reduce(torch.tensor([group.rank + 1.0])).item()

    assert on_ranks(["reference"] * 3, tmp_path, run) == [6] * 3


@needs_native
def test_many_sums_of_any_length_never_mix(tmp_path):
    def run(group):
        for length in [1, 2**16, 2**16 + 1, 200_001, *range(1, 300)]:
            x = torch.arange(length) + float(length)
            assert torch.equal(group.all_reduce(x * (group.rank + 1)), x * 6)

    on_ranks(["avx2"] * 3, tmp_path, run)


@needs_native
def test_ranks_on_other_nodes_use_the_process_group(tmp_path, monkeypatch):
    # On another node, rank 0's process id belongs to some other process.
    monkeypatch.setattr("outrider.model.shared_memory_reduce.os.getpid", os.getppid)
    results = on_ranks(
        ["avx2"] * 2, tmp_path, lambda group: (group.reduces_in_kernels, group.all_reduce(torch.ones(1)))
    )
    assert results == [(False, 2), (False, 2)]


@needs_native
def test_a_rank_that_never_comes_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.model.parallel.STEP_TIMEOUT_S", 0.5)
    present, _ = on_ranks(["avx2"] * 2, tmp_path, lambda group: group)
    present.all_reduce(torch.ones(4))
    with pytest.raises(EngineError, match=r"waiting for more than 0\.5 s"):
        present.check()
