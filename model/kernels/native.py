"""The tuned CPU back end: bindings for the libraries built from csrc/."""

import ctypes
import mmap
import weakref
from contextlib import suppress
from math import prod

import torch
from torch import Tensor

from .operands import LoraStack, Rows, Weight
from .reference import Kernels

_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}
_POINTER, _INT = ctypes.c_void_p, ctypes.c_int64
_SIGNATURES: dict[str, tuple[object, list[object]]] = {
    "pool_open": (_POINTER, [_INT]),
    "pool_close": (None, [_POINTER]),
    "panel_width": (_INT, []),
    "stripe_width": (_INT, []),
    "pack_weight": (None, [*[_POINTER] * 3, *[_INT] * 3]),
    "linear": (None, [*[_POINTER] * 5, *[_INT] * 4]),
    "add_lora": (None, [*[_POINTER] * 8, *[_INT] * 6]),
    "rms_norm": (None, [*[_POINTER] * 5, _INT, _INT, ctypes.c_double]),
    "silu_mul": (None, [*[_POINTER] * 3, _INT, _INT]),
    "paged_attention": (None, [*[_POINTER] * 8, *[_INT] * 8]),
}


class _Arena:
    """Zeroed memory on huge pages, which spare a pass over the weights a page walk every 4 KiB."""

    _REGION_BYTES = 2**28

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = prod(shape) * dtype.itemsize
        if size > len(self._free):
            region = mmap.mmap(-1, max(size, self._REGION_BYTES), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with suppress(OSError):  # a system without huge pages is only slower
                region.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(region, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken.view(dtype).view(shape)


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _rows(x: Tensor) -> int:
    assert x.dtype is torch.float32 and x.is_contiguous()
    return x.data_ptr()


class NativeKernels(Kernels):
    """One caller at a time: its threads serve one kernel."""

    prefers_int8 = True

    def __init__(self, name: str, library_path: str, threads: int) -> None:
        super().__init__(torch.device("cpu"), threads)
        self.name = name
        self._library = ctypes.CDLL(library_path)
        for symbol, (result, arguments) in _SIGNATURES.items():
            function = getattr(self._library, symbol)
            function.restype, function.argtypes = result, arguments
        self._pool = self._library.pool_open(threads)
        weakref.finalize(self, self._library.pool_close, self._pool)
        self._arena = _Arena()

    def _lay_out(self, matrix: Tensor) -> Tensor:
        matrix = matrix.contiguous()
        out_features, in_features = matrix.shape
        panel, group = self._library.panel_width(), 2 if matrix.dtype is torch.bfloat16 else 1
        num_panels = (out_features + -out_features % self._library.stripe_width()) // panel
        packed = self._arena.take((num_panels, -(-in_features // group), panel, group), matrix.dtype)
        self._library.pack_weight(
            self._pool, matrix.data_ptr(), packed.data_ptr(), _DTYPE_CODES[matrix.dtype], in_features, out_features
        )
        return packed

    def _gather(self, indices: Tensor, weight: Weight) -> Tensor:
        panel = weight.data.shape[2]
        return weight.data[indices // panel, :, indices % panel].flatten(1)[:, : weight.in_features].contiguous()

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        num_rows, in_features = x.shape
        assert in_features == weight.in_features
        y = torch.empty(num_rows, weight.out_features, dtype=torch.float32)
        self._library.linear(
            self._pool, _rows(x), weight.data.data_ptr(), _address(weight.scales), y.data_ptr(),
            _DTYPE_CODES[weight.data.dtype], num_rows, in_features, weight.out_features,
        )  # fmt: skip
        return y

    def add_lora(self, y: Tensor, first_column: int, x: Tensor, stack: LoraStack, slots: Tensor) -> None:
        _, max_rank, width = stack.b.shape
        self._library.add_lora(
            self._pool, _rows(y) + 4 * first_column, _rows(x), stack.a.data_ptr(), stack.b.data_ptr(),
            stack.ranks.data_ptr(), stack.scales.data_ptr(), slots.data_ptr(),
            _DTYPE_CODES[stack.a.dtype], *x.shape, width, y.shape[1], max_rank,
        )  # fmt: skip

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None) -> Tensor:
        y = torch.empty_like(x)
        self._library.rms_norm(self._pool, _rows(x), _address(addend), weight.data_ptr(), y.data_ptr(), *x.shape, eps)
        return y

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        num_rows, width = gate_up.shape
        y = torch.empty(num_rows, width // 2, dtype=torch.float32)
        self._library.silu_mul(self._pool, _rows(gate_up), y.data_ptr(), num_rows, width // 2)
        return y

    def attention(self, qkv: Tensor, cache: Tensor, rope: Tensor, rows: Rows, window: int) -> Tensor:
        _, kv_heads, _, block_size, head_dim = cache.shape
        num_rows, width = qkv.shape
        heads = width // head_dim - 2 * kv_heads
        y = torch.empty(num_rows, heads * head_dim, dtype=torch.float32)
        self._library.paged_attention(
            self._pool, _rows(qkv), cache.data_ptr(), rope.data_ptr(),
            rows.positions.data_ptr(), rows.sequences.data_ptr(), rows.block_tables.data_ptr(), y.data_ptr(),
            _DTYPE_CODES[cache.dtype], num_rows, heads, kv_heads, head_dim, block_size, rows.block_tables.shape[1],
            window,
        )  # fmt: skip
        return y
