"""These tests compare each Triton kernel with the reference, and a row's bits between small and large batches."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from outrider.core.messages import Sampling, SamplingMetadata
from outrider.core.model_spec import SILU
from outrider.model import sampler
from outrider.model.kernels.gpu import choose
from outrider.model.kernels.gpu.back_end import TritonKernels
from outrider.model.kernels.noise import gumbel, noise_key
from outrider.model.kernels.operands import NO_TOKEN, PADDING, Rows
from outrider.model.kernels.probe import find_fault
from outrider.model.kernels.reference import Kernels
from outrider.model.kernels.select import open_triton
from outrider.model.quantization.rounding import to_int8
from support.environment import DEVICE

# The interpreter's bf16 `dot` is wrong.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE == "cuda" else [])]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
REFERENCE = Kernels(torch.device("cpu"), 1)


@pytest.fixture
def kernels(device, request):
    """The Triton back end, with the tiles for the test's dtype if it has one."""
    parameters = getattr(getattr(request.node, "callspec", None), "params", {})
    return open_triton(device, parameters.get("dtype", torch.float32))


def in_each_dtype(*cases):
    """Repeats each case in each dtype. A case starts with the one dtype in which it is a quick test, or with None."""
    return [
        pytest.param(dtype, *case, marks=[] if dtype is quick_dtype else [pytest.mark.slow])
        for quick_dtype, *case in cases
        for dtype in DTYPES
    ]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def on_device(*tensors):
    return [tensor.to(DEVICE, copy=True) for tensor in tensors]


def assert_close(actual, expected, dtype=torch.float32):
    torch.testing.assert_close(actual.cpu(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_the_start_up_probe_passes(kernels, dtype):
    assert find_fault(kernels, dtype, ["int8"]) is None


def test_the_probe_uses_every_tile_of_the_table(device, monkeypatch):
    kernels = open_triton(device, torch.float16)
    first, last = kernels.tiles.matmul
    tiles = replace(kernels.tiles, matmul=(first, replace(first, max_rows=80), last))
    three_tiles = TritonKernels(kernels.device, tiles)
    linear = TritonKernels.linear
    monkeypatch.setattr(TritonKernels, "linear", lambda k, x, *rest: linear(k, x, *rest) + 1e-4 * (64 < len(x) <= 80))
    assert find_fault(three_tiles, torch.float16) == "matmul gives a row another result in another batch"


def test_an_embedding_leaves_out_the_weights_padding(kernels):
    matrix = normal(9, 21)
    [indices] = on_device(torch.tensor([8, 0]))
    assert torch.equal(kernels.embed(indices, kernels.pack(matrix)).cpu(), matrix[[8, 0]])


@pytest.mark.parametrize(
    ("dtype", "depth", "width", "int8"),
    in_each_dtype(
        (torch.float32, 7, 3, False),
        (torch.float16, 600, 130, False),
        (torch.float32, 512, 32, False),
        (torch.float16, 300, 40, True),
    ),
    ids=str,
)
def test_linear_matches_the_reference_in_any_batch(kernels, dtype, depth, width, int8):
    x = normal(70, depth)
    matrix = (normal(width, depth) * depth**-0.5).to(dtype)
    bias = normal(width)
    operand = to_int8(matrix) if int8 else matrix
    weight = kernels.pack(operand)
    device_x, device_bias = on_device(x, bias)
    y = kernels.linear(device_x, weight, device_bias)
    assert_close(y, REFERENCE.linear(x, REFERENCE.pack(operand), bias), dtype)
    for rows in (slice(69, 70), slice(3, 67)):
        assert torch.equal(kernels.linear(device_x[rows].clone(), weight, device_bias), y[rows])


def test_without_batch_invariance_the_matmul_is_torchs(device, monkeypatch):
    monkeypatch.delattr("outrider.model.kernels.gpu.matmul.linear")
    kernels = open_triton(device, torch.float32, batch_invariant=False)
    x, matrix, bias = normal(5, 40), normal(9, 40), normal(9)
    device_x, device_bias = on_device(x, bias)
    assert_close(kernels.linear(device_x, kernels.pack(matrix), device_bias), x @ matrix.T + bias)


@pytest.mark.parametrize("width", [1, 100, 1500])
def test_the_norms_and_the_activation_match_the_reference(kernels, width):
    x, addend, gain = normal(3, width), normal(3, width, seed=1), normal(width)
    device_x, device_addend, device_gain = on_device(x, addend, gain)
    assert_close(
        kernels.rms_norm(device_x, device_gain, 1e-5, device_addend), REFERENCE.rms_norm(x, gain, 1e-5, addend)
    )
    assert torch.equal(device_x.cpu(), x)

    gate_up = torch.cat([x * 40, addend], dim=1)
    gains = normal(2, -(-width // 3))
    device_gate_up, device_gains = on_device(gate_up, gains)
    assert_close(kernels.activate(device_gate_up, SILU), REFERENCE.activate(gate_up, SILU))
    kernels.norm_heads(device_gate_up, device_gains, 1e-5)
    REFERENCE.norm_heads(gate_up, gains, 1e-5)
    assert_close(device_gate_up, gate_up)


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_dim", "block_size", "window", "start"),
    in_each_dtype(
        (torch.float16, 3, 1, 24, 5, 0, 0),
        (torch.float16, 2, 2, 16, 16, 7, 100),
        (None, 10, 1, 64, 16, 0, 560),
        (torch.float32, 4, 1, 128, 1, 150, 200),
    ),
    ids=str,
)
def test_attention_matches_the_reference_in_prefill_and_decoding(
    kernels, dtype, heads, kv_heads, head_dim, block_size, window, start
):
    """One sequence continues from `start` cached tokens, and two more begin."""
    positions = torch.cat([torch.arange(start, start + 60), torch.arange(1), torch.arange(9)])
    sequences = torch.tensor([0] * 60 + [1] + [2] * 9)
    qkv = normal(70, (heads + 2 * kv_heads) * head_dim)
    angles = normal(start + 60, head_dim // 2)
    rope = torch.stack([angles.cos(), angles.sin()], dim=1)
    width = (start + 60) // block_size + 1
    tables = normal(3 * width).argsort().view(3, width)
    cache = torch.full((3 * width, kv_heads, 2, block_size, head_dim), torch.nan, dtype=dtype)
    old = torch.arange(start)
    cache[tables[0, old // block_size], :, :, old % block_size] = normal(start, kv_heads, 2, head_dim).to(dtype)

    device_cache, device_rope, device_tables = on_device(cache, rope, tables)

    def attend(rows, padding=0):
        device_qkv, *columns = on_device(*(t[[*rows, *[0] * padding]] for t in (qkv, positions, sequences)))
        metadata = Rows(*columns, device_tables)
        metadata.positions[len(rows) :] = PADDING
        return kernels.attention(device_qkv, device_cache, device_rope, metadata, window)[: len(rows)]

    y = attend(range(70))
    assert_close(y, REFERENCE.attention(qkv.clone(), cache, rope, Rows(positions, sequences, tables), window), dtype)
    assert torch.equal(device_cache.isnan().cpu(), cache.isnan())
    for rows in ([59], [30, 31, 32, 33, 60, 65]):  # Decoding and verification give the prefill's bits.
        assert torch.equal(attend(rows, padding=1), y[rows])


def test_attention_with_more_heads_in_a_group_than_a_tile_holds(kernels):
    index = torch.arange(3)
    cache = torch.zeros(1, 2, 2, 16, 16)
    qkv = normal(3, (80 + 4) * 16)
    rope = normal(3, 2, 8).tanh()
    row_tensors = (index, index * 0, index[None, :1])
    y = kernels.attention(*on_device(qkv, cache, rope), Rows(*on_device(*row_tensors)), 0)
    assert_close(y, REFERENCE.attention(qkv, cache, rope, Rows(*row_tensors), 0))


@pytest.mark.parametrize("columns", [slice(0, 48), slice(40, 41)])
def test_a_later_row_that_is_not_finite_corrupts_no_earlier_one(kernels, columns):
    qkv = normal(5, 3 * 16)
    index = torch.arange(5)
    qkv[3, columns] = torch.inf
    operands = on_device(qkv, torch.zeros(1, 1, 2, 16, 16), normal(5, 2, 8))
    y = kernels.attention(*operands, Rows(*on_device(index, index * 0, index[None, :1])), 0)
    assert y.isfinite().all(dim=1).tolist() == [True, True, True, False, False]


@pytest.mark.parametrize(("width", "spread"), [(1, 1), (300, 0), (5000, 3), (5000, 1e12)])
def test_choose_matches_the_reference(kernels, width, spread):
    scores = normal(6, width) * spread
    scores[::2, 1:2100] = -torch.inf
    keys = [noise_key(width, 0, row) if row > 1 else None for row in range(6)]
    actual, expected = kernels.choose(*on_device(scores), keys), REFERENCE.choose(scores, keys)
    assert [choice.token_id for choice in actual] == [choice.token_id for choice in expected]
    assert [choice.probability for choice in actual] == pytest.approx(
        [choice.probability for choice in expected], abs=1e-4
    )


@pytest.mark.parametrize("offset", [30, *(pytest.param(offset, marks=pytest.mark.slow) for offset in (0, 3000))])
@pytest.mark.parametrize("num_close", [2, 5000])
def test_a_near_tie_is_decided_by_the_exact_noise(kernels, offset, num_close):
    """The scores of some tokens cancel their noise, so they differ by less than its float32 estimate can tell."""
    keys = [noise_key(offset, num_close, row) for row in range(24)]
    noise = gumbel(torch.tensor(keys), 5000)
    scores = torch.full((24, 5000), offset - 30.0)
    for row in range(24):
        close = normal(5000, seed=row).topk(num_close).indices
        scores[row, close] = offset - noise[row, close] + 3e-7 * normal(num_close, seed=row)
    chosen = [choice.token_id for choice in kernels.choose(*on_device(scores), keys)]
    assert chosen == (scores + noise).argmax(dim=1).tolist()


@triton.jit
def estimate_noise(words, estimates, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(estimates + at, choose._estimate_noise(tl.load(words + at).to(tl.uint32)))


def test_the_noises_estimate_is_far_within_its_margin():
    ends = (2 ** torch.linspace(0, 32, 2048, dtype=torch.float64)).long() - 1
    [words] = on_device(torch.cat([ends, 2**32 - 1 - ends]))
    estimate_noise[(1,)](words, estimates := torch.empty(4096, device=DEVICE), 4096)
    exact = -(-((words.double() + 0.5) / 2**32).log()).log()
    assert (estimates - exact).abs().max() < choose._NOISE_MARGIN.value / 10


@pytest.mark.parametrize("key", [None, (1, 2)])
def test_choose_gives_no_token_for_a_row_without_a_finite_maximum(kernels, key):
    scores = normal(4, 2100)
    scores[0, 5], scores[1, 2099], scores[2] = torch.nan, torch.inf, -torch.inf
    assert [c.token_id == NO_TOKEN for c in kernels.choose(*on_device(scores), [key] * 4)] == [True, True, True, False]


def test_the_sampler_keeps_the_same_tokens_as_the_reference(kernels):
    settings = [{}, {"top_k": 5}, {"top_k": -1}, {"top_k": 10**6}, {"top_p": 0.6}, {"min_p": 0.1}, {"top_p": 1e-9}]
    settings += [{"top_k": 40, "top_p": 0.9, "min_p": 0.01}, {"logit_bias": ((3, 9.0),), "frequency_penalty": 1.0}]
    metadata = [SamplingMetadata(Sampling(t, 7, **cut), 0, 2, (), (3, 3)) for cut in settings for t in (0.0, 0.5)]
    logits = (normal(len(metadata), 500) * 8).round() / 4  # The rounding makes ties.
    [device_logits] = on_device(logits)
    choices, expected = sampler.choose(device_logits, metadata, kernels), sampler.choose(logits, metadata, REFERENCE)
    assert torch.equal(device_logits.cpu(), logits) and len(logits.isfinite().sum(dim=1).unique()) > 4
    assert [choice.token_id for choice in choices] == [choice.token_id for choice in expected]
