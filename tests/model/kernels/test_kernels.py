"""These tests compare each CPU back end with torch in float64, on odd shapes too."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.core.model_spec import SILU
from outrider.model.kernels.native import NativeKernels
from outrider.model.kernels.noise import gumbel, noise_key
from outrider.model.kernels.operands import NO_TOKEN, Rows
from outrider.model.kernels.probe import find_fault

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_start_up_probe_passes(kernels, dtype):
    assert find_fault(kernels, dtype) is None


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), atol=2e-4, rtol=2e-5)


@given(rows=st.integers(1, 40), width=st.integers(1, 2200), out=st.integers(1, 300), dtype=DTYPES)
def test_linear_and_embed_match_float64_in_any_batch(kernels, rows, width, out, dtype):
    # The inputs are exact in bf16, since a back end may round them to it.
    x = normal(rows, width).bfloat16().float()
    matrix = normal(out, width).to(dtype)
    weight = kernels.pack(*matrix.split(out // 3 + 1))
    stored = kernels.embed(torch.arange(out), weight)
    y = kernels.linear(x, weight)
    if weight.data.is_floating_point():
        assert torch.equal(stored, matrix.float())
        assert_close(y, x.double() @ stored.double().T)
    else:  # test_fixed_point.py checks this arithmetic's precision.
        torch.testing.assert_close(stored, matrix.float(), atol=2**-13 * float(matrix.abs().max()), rtol=0)
        torch.testing.assert_close(y.double(), x.double() @ matrix.double().T, atol=1e-3 * width**0.5, rtol=0)
    assert torch.equal(kernels.linear(x, weight, normal(out)), y + normal(out))
    for row in range(0, rows, 3):
        assert torch.equal(kernels.linear(x[row : row + 1], weight)[0], y[row])


@given(rows=st.integers(1, 9), width=st.integers(1, 200))
def test_the_norm_and_the_activation_match_float64(kernels, rows, width):
    x, addend, gain = normal(rows, width), normal(rows, width + 1)[:, 1:].contiguous(), normal(width)
    total = x + addend
    assert_close(kernels.rms_norm(x, gain, 1e-5, addend), F.rms_norm(total.double(), (width,), gain.double(), 1e-5))
    assert torch.equal(x, total)
    gate = total * 40  # The gates are large enough to overflow a careless exponential.
    assert_close(kernels.activate(torch.cat([gate, addend], dim=1), SILU), F.silu(gate.double()) * addend)


@given(rows=st.integers(1, 9), heads=st.integers(1, 5), head_dim=st.integers(1, 40))
def test_norm_heads_leaves_the_rest_of_the_row(kernels, rows, heads, head_dim):
    x, gains = normal(rows, heads + 2, head_dim), normal(heads, head_dim)
    expected = torch.cat([F.rms_norm(x[:, :heads].double(), (head_dim,), eps=1e-5) * gains, x[:, heads:]], dim=1)
    kernels.norm_heads(x.flatten(1), gains, 1e-5)
    assert_close(x, expected)


@given(width=st.integers(1, 3000), spread=st.sampled_from([0, 0.1, 3, 10, 1e4, 1e12]))
def test_choose_takes_the_argmax_with_the_noise(kernels, width, spread):
    scores = normal(12, width) * spread
    scores[::2, 1::3] = -torch.inf
    keys = [noise_key(width, 0, row) if row > 1 else None for row in range(12)]
    noisy = torch.cat([scores[:2], scores[2:] + gumbel(torch.tensor(keys[2:]), width)])
    token_ids, probabilities = zip(*kernels.choose(scores, keys), strict=True)
    assert list(token_ids) == noisy.argmax(1).tolist()
    assert probabilities == pytest.approx(noisy.softmax(1).amax(1).tolist(), abs=0.01)


def test_choose_finds_a_winner_that_the_noise_lifts_from_far_behind(kernels):
    key = noise_key(0, 0, 0)
    noise = gumbel(torch.tensor([key]), 2**21)[0]
    lucky, unlucky = int(noise.argmax()), int(noise.argmin())
    scores = torch.full((1, len(noise)), -torch.inf)
    scores[0, unlucky], scores[0, lucky] = noise[lucky] - noise[unlucky] - 0.01, 0
    assert scores.max() > 16
    assert kernels.choose(scores, [key])[0].token_id == lucky


@pytest.mark.parametrize("key", [None, (1, 2)])
@pytest.mark.parametrize("at", [0, 8, 20])
def test_choose_gives_no_token_for_a_row_without_a_finite_maximum(kernels, at, key):
    scores = normal(4, 21)
    scores[0, at], scores[1, at], scores[2] = torch.nan, torch.inf, -torch.inf
    assert [choice.token_id == NO_TOKEN for choice in kernels.choose(scores, [key] * 4)] == [True, True, True, False]


def test_a_replayed_function_gives_the_same_bits_and_corrupts_no_earlier_result(kernels):
    weight = kernels.pack(normal(100, 50))
    gain = normal(50)
    calls = []

    def function(x):
        calls.append(len(x))
        for _ in range(3):
            x = kernels.activate(kernels.linear(kernels.rms_norm(x, gain, 1e-5), weight), SILU)
        return x

    inputs = [normal(9, 50)[start : start + rows] for start, rows in enumerate([3, 4, 3, 4, 3])]
    expected = [function(x) for x in inputs]
    calls.clear()
    replayed = [kernels.run_or_replay(function, function, x) for x in inputs]
    assert all(map(torch.equal, replayed, expected)) and all(map(torch.equal, replayed, map(function, inputs)))
    assert calls[:-5] == ([3, 4] if isinstance(kernels, NativeKernels) else [3, 4, 3, 4, 3])


@settings(max_examples=50)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 3),
    head_dim=st.sampled_from([2, 6, 24, 64, 80, 128]),
    block_size=st.sampled_from([1, 5, 16, 27]),
    window=st.sampled_from([0, 1, 3, 7]),
)
def test_attention_matches_float64_in_prefill_and_decoding(
    kernels, lengths, kv_heads, group, head_dim, block_size, window
):
    heads = kv_heads * group
    half = head_dim // 2
    qkv = normal(sum(lengths), heads + 2 * kv_heads, head_dim)
    angles = normal(40, half)
    positions = torch.cat([torch.arange(length) for length in lengths])
    sequences = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    tables = normal(120).argsort().view(3, 40)
    cache = torch.full((120, kv_heads, 2, block_size, head_dim), torch.nan)
    rope = torch.stack([angles.cos(), angles.sin()], dim=1)
    y = kernels.attention(qkv.flatten(1).clone(), cache, rope, Rows(positions, sequences, tables), window)

    cache.fill_(torch.nan)
    for row in range(len(qkv)):  # Decoding gives the prefill's bits.
        alone = Rows(positions[row : row + 1], sequences[row : row + 1], tables)
        assert torch.equal(kernels.attention(qkv[row].view(1, -1).clone(), cache, rope, alone, window)[0], y[row])

    rotated = torch.complex(qkv[..., :half], qkv[..., half:]) * torch.exp(1j * angles[positions, None])
    q, k, _ = torch.cat([rotated.real, rotated.imag], -1).double().transpose(0, 1).split([heads, kv_heads, kv_heads])
    distance = positions[:, None] - positions
    mask = (sequences[:, None] == sequences) & (distance >= 0) & (distance < (window or 99))
    v = qkv[:, -kv_heads:].double().transpose(0, 1)
    assert_close(y, F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(0, 1).flatten(1))


def test_a_later_row_that_is_not_finite_corrupts_no_earlier_one(kernels):
    qkv = normal(5, 3 * 16)
    index = torch.arange(5)
    qkv[3] = torch.inf
    rows = Rows(index, index * 0, index[None, :1])
    y = kernels.attention(qkv, torch.zeros(1, 1, 2, 16, 16), normal(5, 2, 8), rows, 0)
    assert y.isfinite().all(dim=1).tolist() == [True, True, True, False, False]
