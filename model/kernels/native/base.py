"""The part of the native back end that its other kernels build on."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from ..library import DTYPE_CODES, Library
from ..memory import Arena, Scratch
from ..operands import LoraStack, RowSlots, Weight, dense
from ..reference import Kernels
from .quantized import in_panels, quantized_arguments

_MAX_RECORDINGS = 128


@dataclass(frozen=True, slots=True)
class _Recording:
    """The kernel calls of one function, with the buffers that a replay reads and fills."""

    inputs: list[Tensor]
    tape: Tensor
    output: Tensor


class NativeBase(Kernels):
    """A loaded library with its memory and its recordings, and the kernels that every model uses."""

    prefers_int8 = True

    def __init__(self, name: str, library_path: str, threads: int) -> None:
        super().__init__(torch.device("cpu"), threads)
        self.name = name
        self._library_path = library_path
        self._has_bfloat16 = name == "avx512"  # Only this back end multiplies bf16 values as they are.
        self.library = Library(library_path, threads)
        self._call = self.library.call
        self.release_memory()

    def release_memory(self) -> None:
        self._arena = Arena()
        self._step_arena = Arena()  # This holds the caches and the activations, and no weights.
        self._scratch = Scratch(self._step_arena)
        # A replay overwrites the buffers of the recorded run, so recordings draw from a pool that no caller sees.
        self._replay_scratch = Scratch(self._step_arena)
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()  # The least recently used one is first.

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._arena.allocate(shape, dtype)

    def empty_pool(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._step_arena.allocate(shape, dtype)

    def run_or_replay(self, function: Callable[..., Tensor], key: Hashable, *inputs: Tensor) -> Tensor:
        key = (key, *(tensor.shape for tensor in inputs))
        if (recording := self._recordings.pop(key, None)) is None:
            recording = self._record(function, [tensor.clone() for tensor in inputs])
        else:
            for recorded, given in zip(recording.inputs, inputs, strict=True):
                recorded.copy_(given)
            self._call("replay", recording.tape, len(recording.tape))
        self._recordings[key] = recording
        if len(self._recordings) > _MAX_RECORDINGS:
            self._recordings.popitem(last=False)
        return recording.output.clone()

    def _record(self, function: Callable[..., Tensor], inputs: list[Tensor]) -> _Recording:
        eager_scratch = self._scratch
        self._scratch = self._replay_scratch
        try:
            with self.library.recording() as tape:
                output = function(*inputs)
        finally:
            self._scratch = eager_scratch
        return _Recording(inputs, torch.frombuffer(tape, dtype=torch.int64), output)

    def _pack_plain(self, parts: Sequence[Tensor]) -> Weight:
        weight = self._allocate_weight(parts)
        self._pack_into(weight, parts)
        return weight

    def _allocate_weight(self, parts: Sequence[Tensor], *num_experts: int) -> Weight:
        """Allocates room for a plain matrix, or for that of each expert. csrc/fixed_point.h explains int16."""
        dtype = parts[0].dtype
        out_features = sum(map(len, parts))
        is_fixed_point = dtype is torch.bfloat16 and not self._has_bfloat16
        data = self.empty((*num_experts, *self._packed_shape(parts)), torch.int16 if is_fixed_point else dtype)
        scales = self.empty((*num_experts, out_features), torch.float32) if is_fixed_point else None
        return Weight(data, out_features, parts[0].shape[1], scales, dtype)

    def _packed_shape(self, parts: Sequence[Tensor]) -> tuple[int, ...]:
        """Returns the shape of a matrix in panels of columns, as csrc/matmul.h describes."""
        out_features = sum(map(len, parts))
        panel = self.library.panel_width
        group = 2 if parts[0].dtype is torch.bfloat16 else 1
        num_panels = (out_features + -out_features % self.library.stripe_width) // panel
        return num_panels, -(-parts[0].shape[1] // group), panel, group

    def _pack_into(self, weight: Weight, parts: Sequence[Tensor]) -> None:
        for part, start in zip(parts, accumulate(map(len, parts[:-1]), initial=0), strict=True):
            place = (part.shape[1], start, len(part))
            if weight.scales is None:
                self._call("pack_weight", part.contiguous(), weight.data, DTYPE_CODES[part.dtype], *place)
            else:
                self._call("pack_fixed_point", part.contiguous(), weight.data, weight.scales, *place)

    def _lay_out_quantized(self, weight: Weight) -> Weight:
        return in_panels(weight, self.library.panel_width)

    def _gather(self, indices: Tensor, weight: Weight) -> Tensor:
        assert weight.group_scales is None, "a table has one scale for each row"
        panel = self.library.panel_width
        return weight.data[indices // panel, :, indices % panel].flatten(1)[:, : weight.in_features].contiguous()

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [part.shape[1] for part in parts]
        y = self._scratch.allocate(len(parts[0]), sum(widths))
        for part, first in zip(parts, accumulate(widths[:-1], initial=0), strict=True):
            self._call("copy_rows", dense(part), y.data_ptr() + 4 * first, *part.shape, y.shape[1])
        return y

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        num_rows, in_features = x.shape
        assert in_features == weight.in_features
        y = self._scratch.allocate(num_rows, weight.out_features)
        operands = (dense(x), bias, y, num_rows, in_features, weight.out_features)
        self._multiply("linear", operands, weight)
        return y

    def _multiply(self, kernel: str, operands: Sequence[Tensor | int | None], weight: Weight) -> None:
        """Calls a kernel of csrc/linear.h, or its counterpart for a quantized weight."""
        if weight.scheme is None:
            assert weight.model_dtype is not None
            self._call(kernel, *operands, weight.data, weight.scales, DTYPE_CODES[weight.model_dtype])
        else:
            self._call(f"quantized_{kernel}", *operands, *quantized_arguments(weight, self._has_bfloat16))

    def add_lora(self, y: Tensor, x: Tensor, stack: LoraStack, rows: RowSlots, factors: Tensor | None = None) -> None:
        _, num_parts, max_rank, _ = stack.a.shape
        self._call(
            "add_lora", dense(y), dense(x), stack.a, stack.b, stack.ranks, stack.scales, stack.bounds, factors,
            rows.slots, DTYPE_CODES[stack.a.dtype], *x.shape, y.shape[1], num_parts, max_rank,
        )  # fmt: skip
