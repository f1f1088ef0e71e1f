"""Each back end against float64 torch, on odd shapes too."""

import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.model.kernels.native import NativeKernels
from outrider.model.kernels.operands import LoraStack, Rows
from outrider.model.kernels.probe import find_fault
from outrider.model.kernels.reference import Kernels
from outrider.model.kernels.select import open_native, runnable_native_back_ends

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


NATIVE = runnable_native_back_ends()
EMULATED = [pytest.param("emulated avx512", marks=pytest.mark.slow)] if NATIVE == ["avx2"] else []


@pytest.fixture(scope="module", params=[*NATIVE, *EMULATED, "reference"])
def kernels(request, tmp_path_factory):
    if request.param == "reference":
        return Kernels(torch.device("cpu"), 2)
    if request.param in NATIVE:
        return open_native(request.param, 2)
    library, here = tmp_path_factory.mktemp("emulated") / "avx512.so", Path(__file__).parent
    flags = ["-shared", "-fPIC", "-pthread", "-std=c++20", "-O1", "-ffp-contract=off", "-mavx2", "-mfma", "-mf16c"]
    source = here.parents[2] / "model" / "kernels" / "csrc" / "avx512.cpp"
    subprocess.run(
        ["c++", *flags, "-Wno-psabi", "-include", here / "emulate_avx512.h", source, "-o", library], check=True
    )
    return NativeKernels(request.param, str(library), 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_start_up_probe_passes(kernels, dtype):
    assert find_fault(kernels, dtype) is None


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), atol=2e-4, rtol=2e-5)


@given(rows=st.integers(1, 40), width=st.integers(1, 2200), out=st.integers(1, 300), dtype=DTYPES, int8=st.booleans())
def test_linear_and_embed(kernels, rows, width, out, dtype, int8):
    # Inputs that bf16 holds exactly, since a back end may round them to it.
    x, matrix = normal(rows, width).bfloat16().float(), normal(out, width).to(dtype)
    weight = kernels.pack(matrix, int8)
    stored = kernels.embed(torch.arange(out), weight)
    allowed = matrix.float().abs().amax(1, keepdim=True) / 250 if int8 else 0
    assert ((stored - matrix).abs() <= allowed).all()
    y = kernels.linear(x, weight)
    assert_close(y, x.double() @ stored.double().T)
    for row in range(0, rows, 3):
        assert torch.equal(kernels.linear(x[row : row + 1], weight)[0], y[row])


@given(rows=st.integers(1, 9), width=st.integers(1, 200))
def test_norm_and_activation(kernels, rows, width):
    x, addend, gain = normal(rows, width), normal(rows, width + 1)[:, 1:].contiguous(), normal(width)
    total = x + addend
    assert_close(kernels.rms_norm(x, gain, 1e-5, addend), F.rms_norm(total.double(), (width,), gain.double(), 1e-5))
    assert torch.equal(x, total)
    gate = total * 40  # far enough out to overflow a careless exponential
    assert_close(kernels.silu_mul(torch.cat([gate, addend], dim=1)), F.silu(gate.double()) * addend)


@given(width=st.integers(1, 100), out=st.integers(1, 150), lora_rank=st.integers(1, 9), dtype=DTYPES)
def test_lora(kernels, width, out, lora_rank, dtype):
    a, b = normal(3, 9, width).to(dtype), normal(3, 9, out).to(dtype)
    a[0, lora_rank:] = b[0, lora_rank:] = 0
    a[1] = b[1] = torch.nan  # a slot that leaves this module alone may hold anything
    stack = LoraStack(a, b, torch.tensor([lora_rank, 0, 9]), torch.tensor([0.5, 1.0, 2.0]))
    x, y, slots = normal(5, width), normal(5, out + 7), [2, -1, 0, 1, 0]
    expected = y.double()
    for row, slot in enumerate(slots):
        if slot in (0, 2):
            expected[row, 4 : 4 + out] += stack.scales[slot] * (a[slot].double() @ x[row].double()) @ b[slot].double()
    kernels.add_lora(y, 4, x, stack, torch.tensor(slots))
    assert_close(y, expected)


@settings(max_examples=50)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 3),
    head_dim=st.sampled_from([2, 6, 24, 64, 80, 128]),
    block_size=st.sampled_from([1, 5, 16]),
    window=st.sampled_from([0, 1, 7]),
)
def test_attention(kernels, lengths, kv_heads, group, head_dim, block_size, window):
    heads, half = kv_heads * group, head_dim // 2
    qkv, angles = normal(sum(lengths), heads + 2 * kv_heads, head_dim), normal(40, half)
    positions = torch.cat([torch.arange(length) for length in lengths])
    sequences = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    tables = normal(120).argsort().view(3, 40)
    cache = torch.full((120, kv_heads, 2, block_size, head_dim), torch.nan)
    rope = torch.stack([angles.cos(), angles.sin()], dim=1)
    y = kernels.attention(qkv.flatten(1).clone(), cache, rope, Rows(positions, sequences, tables), window)

    turned = torch.complex(qkv[..., :half], qkv[..., half:]) * torch.exp(1j * angles[positions, None])
    q, k, _ = torch.cat([turned.real, turned.imag], -1).double().transpose(0, 1).split([heads, kv_heads, kv_heads])
    distance = positions[:, None] - positions
    mask = (sequences[:, None] == sequences) & (distance >= 0) & (distance < (window or 99))
    v = qkv[:, -kv_heads:].double().transpose(0, 1)
    assert_close(y, F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(0, 1).flatten(1))
