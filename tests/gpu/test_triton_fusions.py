"""A fused kernel gives the bits of the kernels that it replaces, and a tile on trial is used only if it does too."""

from dataclasses import replace

import pytest
import torch

from outrider.core.cache_layout import PoolSizes
from outrider.core.config import RunnerConfig
from outrider.core.messages import Chunk
from outrider.core.model_spec import SILU, Activation, GatedMlpSpec, ModelSource
from outrider.doctor import models
from outrider.model.batch import flatten
from outrider.model.decoder import Decoder
from outrider.model.kernels import select
from outrider.model.kernels.gpu import matmul
from outrider.model.kernels.probe import trials
from outrider.model.kernels.probe.layouts import LAYOUTS
from outrider.model.kernels.select import open_tried_triton, open_triton
from outrider.model.parallel import Group
from support.environment import DEVICE

HALF = torch.float16


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


@pytest.fixture
def kernels(device):
    return open_triton(device, HALF)


@pytest.mark.parametrize("layout", [None, "nvfp4"])
def test_a_gated_matmul_has_the_bits_of_its_two_steps_in_any_batch(kernels, layout):
    """The width is not a whole number of tiles, and the depth is two pieces."""
    width = 134
    depth = 384
    activation = Activation(1.7, 0.1, 1.0, 2.0)
    matrix = (normal(width, depth) * depth**-0.5).to(HALF)
    if layout:
        matrix = LAYOUTS[layout].random_matrix(width, depth, HALF, torch.Generator().manual_seed(0))
    kernels = kernels.with_tiles(replace(kernels.tiles.with_trials(), multiprocessors=132))
    operands = (kernels.pack(matrix), normal(width))
    x = normal(66, depth)
    expected = kernels.activate(kernels.unsplit().linear(x, *operands), activation).to(HALF)
    assert torch.equal(kernels.unsplit().gated_linear(x.to(HALF), *operands, activation), expected)
    for rows in (slice(65, 66), slice(0, 65)):
        assert torch.equal(kernels.gated_linear(x[rows].to(HALF), *operands, activation), expected[rows])


@pytest.mark.parametrize(
    ("width", "depth", "num_rows", "num_pieces"),
    [(4096, 14336, 1, 6), (4096, 14336, 128, 6), (4096, 14336, 512, 1), (768, 4096, 512, 16), (28672, 4096, 1, 1)],
)
def test_the_depth_is_split_while_the_tiles_are_too_few_for_the_card(kernels, width, depth, num_rows, num_pieces):
    tiles = replace(kernels.tiles.with_trials(), multiprocessors=132)
    x = torch.empty(num_rows, depth, device="meta")
    assert matmul.plan(x, width, False, matmul.tile_for(tiles.matmul, num_rows), tiles).grid[2] == num_pieces


def test_the_norm_adds_the_ranks_parts_in_order_and_rounds_once(kernels):
    parts = normal(5, 3, 100) * 10 ** normal(5, 1, 1)
    total = parts[0] + parts[1] + parts[2] + parts[3] + parts[4]
    gain = normal(100)
    x = normal(3, 100)
    expected_x = x.clone()
    expected = kernels.rms_norm(expected_x, gain, 1e-5, total)
    y = kernels.add_and_norm(x, gain, 1e-5, parts, HALF, spare_rows=2)
    assert torch.equal(kernels.sum_parts(parts), total)
    assert torch.equal(x, expected_x)
    assert y.shape == (5, 100) and y.dtype is HALF
    torch.testing.assert_close(y[:3], expected.to(HALF), atol=0, rtol=0 if DEVICE == "cpu" else 1e-3)


def test_a_gate_takes_and_writes_the_models_dtype(kernels):
    gates, values = normal(2, 3, 50).to(HALF)
    expected = kernels.gate(gates.float(), values.float(), SILU).to(HALF)
    assert torch.equal(kernels.gate(gates, values, SILU, HALF), expected)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["none", "int4"])
def test_a_layer_gives_the_same_bits_in_prefill_decoding_and_verification(device, kernels, quantization):
    """The prompt runs unsplit and in the tile on trial, and the other steps run in pieces."""
    spec = models.with_attention(models.TINY, num_heads=2, num_kv_heads=1)
    spec = models.with_ffn(replace(spec, layers=spec.layers[:1], hidden_size=384), GatedMlpSpec(384))
    config = RunnerConfig(ModelSource("tiny", is_dummy=True), spec, "float16", 80, 16, quantization)
    kernels = open_tried_triton(device, HALF) if DEVICE == "cuda" else kernels.with_tiles(kernels.tiles.with_trials())
    decoder = Decoder(config, kernels.unsplit(), Group(kernels))
    decoder.allocate_cache(PoolSizes.uniform(5))

    def forward(start, stop):
        return decoder.forward(flatten([Chunk(tuple(range(start, stop)), start, tuple(range(5)))], kernels))

    prefill = forward(0, 66)
    assert prefill.isfinite().all()
    assert torch.equal(forward(65, 66), prefill[65:])
    assert torch.equal(forward(61, 66), prefill[61:])


@pytest.fixture
def select_with_small_trials(monkeypatch):
    """Returns a function that selects the Triton kernels with only the matmul on trial, and without the probe."""
    monkeypatch.setattr(trials, "_WIDTH", 16)
    monkeypatch.setattr(trials, "_DEPTH", 128)
    monkeypatch.setattr(select, "find_fault", lambda *_: None)
    read_tiles = select.read_tiles

    def with_one_trial(*card):
        tiles = read_tiles(*card)
        return replace(tiles, on_trial={"matmul": tiles.on_trial["matmul"]})

    monkeypatch.setattr(select, "read_tiles", with_one_trial)
    return lambda: select.select_kernels(torch.device(DEVICE), HALF, 1, "triton")


@pytest.mark.skipif(DEVICE == "cuda", reason="a card may refuse the tile")
def test_a_tile_on_trial_is_adopted_if_it_gives_the_same_bits(select_with_small_trials):
    selection = select_with_small_trials()
    assert selection.kernels.tiles.matmul[-1].rows == 128
    assert selection.warnings == ()


def test_a_tile_on_trial_that_rounds_differently_is_left_out_with_a_warning(select_with_small_trials, monkeypatch):
    linear = matmul.linear

    def off_by_one_bit(x, weight, bias, activation, tiles, arrivals):
        y = linear(x, weight, bias, activation, tiles, arrivals)
        y.view(torch.int32)[-1, -1] += matmul.tile_for(tiles.matmul, len(x)).rows == 128
        return y

    monkeypatch.setattr(matmul, "linear", off_by_one_bit)
    selection = select_with_small_trials()
    assert {tile.rows for tile in selection.kernels.tiles.matmul} == {64}
    assert selection.warnings[0].startswith("The faster matmul tiles are not used")
