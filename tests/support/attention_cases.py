"""Checks a back end's attention, with each of its options, against float64."""

from dataclasses import dataclass, replace

import torch

from outrider.model.kernels.operands import FP8_CACHE, AttentionOptions, Rows


@dataclass(frozen=True)
class Case:
    """One sequence of `length` random rows, and the layer that attends over it."""

    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 32
    rotary_dim: int | None = None
    pairs: int | None = None
    scale: float | None = None
    has_sinks: bool = False
    has_query_scales: bool = False
    window: int = 0
    block_size: int = 4
    length: int = 23
    is_fp8: bool = False


CASES = {
    "partial-rotary": Case(rotary_dim=8),
    "proportional": Case(pairs=3, scale=0.3),
    "no-rope": Case(pairs=0),
    "sinks-in-a-window": Case(heads=6, has_sinks=True, window=5),
    "query-scales": Case(has_query_scales=True),
    "head-256": Case(kv_heads=1, head_dim=256, rotary_dim=64, window=9),
    "head-512": Case(heads=3, kv_heads=1, head_dim=512, pairs=64, scale=0.05),
    "fp8": Case(is_fp8=True, rotary_dim=8, has_sinks=True, window=14),
    "fp8-head-256": Case(is_fp8=True, kv_heads=1, head_dim=256, block_size=16),
}


def round_to_fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(FP8_CACHE).float() * scale


def _in_fp8(heads, angles, first, second, scales):
    """Returns keys and values as an fp8 cache holds them. Rotated in float64, a few would round otherwise."""
    k, v = heads.float().chunk(2, dim=1)
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    a, b = k[..., first], k[..., second]
    k = k.index_copy(2, first, a * cos - b * sin).index_copy(2, second, b * cos + a * sin)
    return round_to_fp8(k, scales[:, :1]).double(), round_to_fp8(v, scales[:, 1:]).double()


def _exact(case, qkv, angles, options):
    heads = qkv.double().view(case.length, -1, case.head_dim)
    first = torch.arange(angles.shape[1])
    second = first + (case.rotary_dim or case.head_dim) // 2
    turned = torch.complex(heads[..., first], heads[..., second]) * torch.exp(1j * angles.double()[:, None])
    rotated = heads.index_copy(2, first, turned.real).index_copy(2, second, turned.imag)
    q, k, _ = rotated.split([case.heads, case.kv_heads, case.kv_heads], dim=1)
    v = heads[:, -case.kv_heads :]
    if case.is_fp8:
        k, v = _in_fp8(heads[:, case.heads :], angles, first, second, options.cache_scales.cpu())
    k, v = (x.repeat_interleave(case.heads // case.kv_heads, dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (case.scale or case.head_dim**-0.5)
    if case.has_query_scales:
        scores *= options.query_scales.cpu()[:, None]
    distance = torch.arange(case.length)[:, None] - torch.arange(case.length)
    scores[:, (distance < 0) | (distance >= (case.window or case.length))] = -torch.inf
    sinks = options.sinks.cpu().double() if case.has_sinks else torch.full((case.heads,), -torch.inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(-1, case.length, 1)], dim=2).softmax(dim=2)
    return torch.einsum("hqk,khd->qhd", weights[..., :-1], v).flatten(1)


def check_attention(kernels, case, dtype=torch.float32, tolerance=2e-5):
    """Checks a prefill against float64, and that later steps and a layer that shares the cache get the same bits."""
    device = kernels.device
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    width = (case.heads + 2 * case.kv_heads) * case.head_dim
    wider = normal(case.length, width + 16)  # An output gate's columns follow those of qkv.
    angles = normal(case.length, (case.rotary_dim or case.head_dim) // 2)[:, : case.pairs]
    rope = torch.stack([angles.cos(), angles.sin()], dim=1).to(device)
    options = AttentionOptions(
        scale=case.scale,
        rotary_dim=case.rotary_dim,
        query_scales=(1 + 0.3 * normal(case.length)).to(device) if case.has_query_scales else None,
        sinks=(2 * normal(case.heads)).to(device) if case.has_sinks else None,
        # With the smallest of these scales, values saturate. With the largest, many are subnormal.
        cache_scales=torch.logspace(-2.4, 1.5, 2 * case.kv_heads).view(-1, 2).to(device) if case.is_fp8 else None,
        model_dtype=dtype,
    )
    num_blocks = case.length // case.block_size + 1
    table = torch.randperm(num_blocks, generator=generator)[None]
    shape = (num_blocks + 1, case.kv_heads, 2, case.block_size, case.head_dim)  # The spare block stays NaN.
    cache = torch.full(shape, torch.nan, dtype=FP8_CACHE if case.is_fp8 else dtype, device=device)

    def attend(start, stop, columns=width, options=options):
        stale = table.clone()
        if case.window:
            stale[:, : max(0, start + 1 - case.window) // case.block_size] = num_blocks
        positions = torch.arange(start, stop, device=device)
        rows = Rows(positions, positions * 0, stale.to(device))
        qkv = wider[start:stop].to(device, copy=True)[:, :columns]
        return kernels.attention(qkv, cache, rope, rows, case.window, options).cpu()

    y = attend(0, case.length)
    torch.testing.assert_close(y.double(), _exact(case, wider[:, :width], angles, options), atol=tolerance, rtol=0)
    tail = max(0, case.length - 5)
    for start in (tail, case.length - 1):
        assert torch.equal(attend(start, case.length), y[start:])
    cached = cache.clone()
    borrowed = attend(tail, case.length, case.heads * case.head_dim, replace(options, writes_cache=False))
    assert torch.equal(borrowed, y[tail:])
    torch.testing.assert_close(cache.float(), cached.float(), atol=0, rtol=0, equal_nan=True)


def check_block_attention(kernels, dtype=torch.float32, tolerance=2e-5):
    """Caches a text without queries. Blocks that attend within spans must match float64, and one block alone."""
    device = kernels.device
    generator = torch.Generator().manual_seed(0)
    text_length, length, head_dim = 13, 19, 16
    qkv = torch.randn(length, 8 * head_dim, generator=generator)
    angles = torch.randn(length, head_dim // 2, generator=generator)
    rope = torch.stack([angles.cos(), angles.sin()], dim=1).to(device)
    tables = torch.randperm(10, generator=generator).view(2, 5).to(device)
    cache = torch.full((10, 2, 2, 4, head_dim), torch.nan, dtype=dtype, device=device)
    block = torch.arange(text_length, length)
    # The first sequence's block sees everything, and the second's sees 3 positions to either side.
    spans = [torch.tensor([0, length - 1]).expand(len(block), 2), torch.stack([block - 3, block + 3], dim=1)]
    spans = torch.cat(spans).clamp(max=length - 1)

    def attend(positions, num_sequences, first_column=0, spans=None):
        sequences = torch.arange(num_sequences).repeat_interleave(len(positions))
        positions = positions.repeat(num_sequences)
        rows = Rows(positions.to(device), sequences.to(device), tables, None if spans is None else spans.to(device))
        return kernels.attention(qkv[positions, first_column:].to(device), cache, rope, rows, 0).cpu()

    assert attend(torch.arange(text_length), 2, first_column=4 * head_dim).shape == (2 * text_length, 0)
    y = attend(block, 2, spans=spans)
    heads = qkv.double().view(length, 8, head_dim)
    turned = torch.complex(*heads.chunk(2, dim=2)) * torch.exp(1j * angles.double()[:, None])
    q, k, _ = torch.cat([turned.real, turned.imag], dim=2).split([4, 2, 2], dim=1)
    k, v = (x.repeat_interleave(2, dim=1) for x in (k, heads[:, 6:]))
    scores = torch.einsum("qhd,khd->hqk", q[block.repeat(2)], k) * head_dim**-0.5
    scores[:, (torch.arange(length) < spans[:, :1]) | (torch.arange(length) > spans[:, 1:])] = -torch.inf
    exact = torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), v).flatten(1)
    torch.testing.assert_close(y.double(), exact, atol=tolerance, rtol=0)
    assert torch.equal(attend(block, 1, spans=spans[: len(block)]), y[: len(block)])


def check_fp8_rounding(kernels):
    """Checks every e4m3 number, every tie between two, their neighbours in float32, and what lies beyond the range.

    A sequence of one token attends only to itself, so its output is its value as it was cached.
    """
    numbers = torch.arange(127, dtype=torch.uint8).view(FP8_CACHE).float()
    points = torch.cat([numbers, (numbers[1:] + numbers[:-1]) / 2, torch.tensor([464, 1e30, torch.inf])])
    points = torch.cat([points, points.nextafter(points * 2), points.nextafter(-points)])
    values = torch.cat([points, -points]).view(-1, 128)
    qkv = torch.cat([torch.zeros(len(values), 256), values], dim=1)
    qkv = torch.cat([qkv, torch.zeros(2, 384)])
    qkv[-2, 130] = qkv[-1, 260] = torch.nan  # One row has a NaN in its key, and one in its value.
    device = kernels.device
    index = torch.arange(len(qkv), device=device)
    cache = torch.zeros(len(qkv), 1, 2, 1, 128, dtype=FP8_CACHE, device=device)
    options = AttentionOptions(cache_scales=torch.ones(1, 2, device=device))
    rope = torch.zeros(1, 2, 0, device=device)
    y = kernels.attention(qkv.to(device), cache, rope, Rows(index * 0, index, index[:, None]), 0, options).cpu()
    assert torch.equal(y[:-2], round_to_fp8(values, 1.0))
    assert y[-2:].isnan().any(dim=1).all()
