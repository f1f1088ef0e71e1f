"""These tests check how Triton's attention divides a step among its programs, and that this changes no bit."""

from dataclasses import replace

import pytest
import torch

from outrider.model.kernels.gpu import attention, attention_plan
from outrider.model.kernels.operands import FP8_CACHE, PADDING, AttentionOptions, HeadNorm, Rows
from outrider.model.kernels.probe.trials import adopt_trials
from outrider.model.kernels.reference import Kernels
from outrider.model.kernels.select import open_triton

REFERENCE = Kernels(torch.device("cpu"), 1)
SPLIT = 64
HEAD_DIM = 16


@pytest.fixture
def kernels(device):
    """The back end as an H100 would plan it, with splits short enough for the interpreter."""
    kernels = open_triton(device, torch.float16)
    order = replace(kernels.tiles.order, attention_split=SPLIT)
    return kernels.with_tiles(replace(kernels.tiles, order=order, multiprocessors=132))


@pytest.fixture
def plans(monkeypatch):
    """Collects the plan of each call."""
    found = []
    launch = attention.launch

    def launch_and_collect(kernel, grid, *arguments, **constants):
        launch(kernel, grid, *arguments, **constants)
        if kernel is attention._merge_splits_kernel:
            found.append(arguments[0].cpu())

    monkeypatch.setattr(attention, "launch", launch_and_collect)
    return found


class Sequence:
    """Random rows for every position, over a cache that holds random keys and values until they are written."""

    def __init__(self, heads, length=4 * SPLIT, window=0, is_fp8=False):
        generator = torch.Generator().manual_seed(0)
        self.window = window
        self.qkv = torch.randn(length, (2 * heads + 2) * HEAD_DIM, generator=generator)  # The gates come last.
        self.rope = torch.randn(length, 2, HEAD_DIM // 2, generator=generator).tanh()
        self.table = torch.randperm(length // 8, generator=generator)[None]
        self.cache = torch.randn(length // 8, 1, 2, 8, HEAD_DIM, generator=generator)
        self.cache = self.cache.to(FP8_CACHE if is_fp8 else torch.float16)
        self.gains = 1 + torch.randn(heads + 1, HEAD_DIM, generator=generator) / 4
        self.sinks = torch.randn(heads, generator=generator)
        self.scales = torch.tensor([[0.5, 2.0]]) if is_fp8 else None

    def attend(self, kernels, positions, dtype=torch.float32, replaced_rows=None):
        def upload(tensor):
            return None if tensor is None else tensor.to(kernels.device, copy=True)

        positions = torch.tensor(positions)
        qkv = upload(self.qkv[positions])
        gate_column = (len(self.sinks) + 2) * HEAD_DIM
        rows = Rows(upload(positions), upload(positions * 0), upload(self.table))
        options = AttentionOptions(sinks=upload(self.sinks), cache_scales=upload(self.scales), model_dtype=dtype)
        replaced = () if replaced_rows is None else ((upload(self.gains.flip(0)), upload(replaced_rows)),)
        norm = HeadNorm(upload(self.gains), 1e-6, replaced)
        cache = upload(self.cache)
        y = kernels.fused_attention(qkv, cache, upload(self.rope), rows, self.window, options, norm, gate_column)
        self.cache = cache.cpu()
        return y.cpu()


@pytest.mark.parametrize(
    ("heads", "window", "is_fp8"),
    [(7, 0, False), *(pytest.param(4, 100, is_fp8, marks=pytest.mark.slow) for is_fp8 in (False, True))],
)
def test_prefill_decoding_and_verification_have_equal_bits_in_any_tile_and_any_split(
    kernels, plans, monkeypatch, heads, window, is_fp8
):
    sequence = Sequence(heads, window=window, is_fp8=is_fp8)
    prompt = range(3 * SPLIT - 10, 3 * SPLIT + 10)
    prefilled = sequence.attend(kernels.with_tiles(kernels.tiles.with_trials()).unsplit(), prompt)
    assert plans[-1][attention_plan.FIRST_SLOT.value].max() == -1
    for rows in (slice(19, 20), slice(6, 15)):
        assert torch.equal(sequence.attend(kernels, [*prompt[rows], PADDING])[:-1], prefilled[rows])
        assert plans[-1][attention_plan.FIRST_SLOT.value, :-1].min() == 0

    # This workspace has room for only the last tile's rows, and one program computes all the items.
    monkeypatch.setattr(attention, "WORKSPACE_BYTES", 20 * 4 * heads * (HEAD_DIM + 2))
    monkeypatch.setattr(attention, "_PROGRAMS_PER_MULTIPROCESSOR", 0)
    assert torch.equal(sequence.attend(kernels, prompt), prefilled)
    assert (plans[-1][attention_plan.FIRST_SLOT.value, [0, -1]] >= 0).tolist() == [False, True]
    torch.testing.assert_close(prefilled, sequence.attend(REFERENCE, prompt), atol=4e-3, rtol=0)


def test_the_result_is_rounded_once_to_the_models_dtype_and_a_row_keeps_its_own_norm(kernels):
    sequence = Sequence(heads=2)
    replaced_rows = torch.tensor([1])
    y = sequence.attend(kernels, [0, 1, 2], replaced_rows=replaced_rows)
    assert torch.equal(sequence.attend(kernels, [0, 1, 2], torch.float16, replaced_rows), y.half())
    assert torch.equal(sequence.attend(kernels, [2]), y[2:])
    torch.testing.assert_close(y, sequence.attend(REFERENCE, [0, 1, 2], replaced_rows=replaced_rows), atol=4e-3, rtol=0)


def plan_of(kernels, chunks):
    """Returns the plan for an 8B model on an H100, and its number of slots. A chunk is its start and its length."""
    positions = torch.cat([torch.arange(start, start + length) for start, length in chunks])
    sequences = torch.arange(len(chunks)).repeat_interleave(torch.tensor([length for _, length in chunks]))
    plan = torch.empty(attention_plan.NUM_FIELDS, len(positions), dtype=torch.int32, device=kernels.device)
    num_slots = attention.WORKSPACE_BYTES // (4 * 32 * 130)
    tile_rows = kernels.tiles.attention[0].queries // 4
    metadata = (positions.to(kernels.device), sequences.to(kernels.device), None, len(positions))
    attention_plan.make_plan[(1,)](plan, *metadata, 2**30, tile_rows, 512, 8, 132, num_slots)
    return plan.cpu(), num_slots


@pytest.mark.parametrize("others", [[(0, 2048)], [(30_000, 2048)], [(1000, 1)] * 255, [(1000, 9)] * 100])
@pytest.mark.parametrize("num_rows", [1, 9])
def test_only_the_long_sequence_of_a_large_step_is_split_and_its_guesses_share_one_tile(kernels, others, num_rows):
    plan, _ = plan_of(kernels, [*others, (32_700, num_rows)])
    is_split = plan[attention_plan.FIRST_SLOT.value] >= 0
    assert is_split[-num_rows:].all() and not is_split[:-num_rows].any()
    items_end = plan[attention_plan.ITEMS_END.value]
    assert items_end[-1] - items_end[-num_rows - 1] == 64


def test_the_slots_of_a_step_that_wants_too_many_are_distinct_and_inside_the_workspace(kernels):
    plan, num_slots = plan_of(kernels, [(100_000, 40), *[(60_000, 9)] * 60])
    firsts, counts = plan[[attention_plan.FIRST_SLOT.value, attention_plan.NUM_SPLITS.value]].tolist()
    ranges = [range(first, first + count) for first, count in zip(firsts, counts, strict=True) if first >= 0]
    slots = [slot for own in ranges for slot in own]
    assert -1 in firsts
    assert num_slots / 2 < len(set(slots)) == len(slots) and max(slots) < num_slots


@pytest.mark.parametrize("error", [0, 1e-6])
def test_the_prefill_tile_is_adopted_only_if_it_gives_the_same_bits(device, monkeypatch, error):
    kernels = open_triton(device, torch.float16)
    [first] = kernels.tiles.attention
    trial = kernels.tiles.on_trial["attention"]
    exact = attention.attention

    def rounds_by_tile(*arguments):
        tile, _ = arguments[-1].for_attention(len(arguments[0]), head_dim=128, is_fp8=False)
        return exact(*arguments) + error * (tile.queries != first.queries)

    monkeypatch.setattr(attention, "attention", rounds_by_tile)
    tried = adopt_trials(kernels.with_tiles(replace(kernels.tiles, on_trial={"attention": trial})), torch.float16)
    assert tried.tiles.attention == ((first,) if error else trial)
