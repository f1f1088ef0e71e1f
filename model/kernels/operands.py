"""These are the types that the kernels take and return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.model_spec import GatedDeltaSpec
from .quantized import Encoding

NO_TOKEN = -1  # A row from which nothing can be sampled gets this token id.
PADDING = -1  # A row that only pads a batch to a CUDA graph's size has this position.
NO_NOISE = (-1, -1)  # A greedy row has this noise key.
UNIT_WEIGHT = 2.0**40  # This is the likeliest token's integer weight. The sum over millions of tokens fits int64.
FP8_CACHE = torch.float8_e4m3fn  # An fp8 KV cache has this dtype.
L2_NORM_EPS = 1e-6  # A Gated DeltaNet layer adds this to the squared length of each query and key.


def dense(x: Tensor) -> Tensor:
    """Returns x after asserting that it is contiguous float32, since a kernel is given only its address."""
    assert x.dtype is torch.float32 and x.is_contiguous()
    return x


def row_stride(x: Tensor) -> int:
    """Returns the distance between the rows of x, after asserting that each row is contiguous float32."""
    assert x.dtype is torch.float32 and (x.stride(1) == 1 or x.shape[1] == 1)
    return x.stride(0)


@dataclass(frozen=True, slots=True)
class Scheme:
    """How a weight is quantized. Each run of `group_size` codes in a row shares a scale and a zero point."""

    encoding: Encoding
    group_size: int
    depth: int  # A row has this many codes, in whole groups. Those beyond its inputs are multiplied by zero.
    rounds_inputs: bool


@dataclass(frozen=True, slots=True)
class Weight:
    """A weight matrix, in the layout of the back end that packed it. The shapes here are those of the reference.

    `QuantizedMatrix` explains the fields from `scales` on. For experts, each tensor has the expert as first axis.
    """

    data: Tensor
    out_features: int
    in_features: int
    scales: Tensor | None = None  # [out_features] float32; a plain weight in fixed point has them too
    model_dtype: torch.dtype | None = None  # A kernel may round its inputs to this. A plain weight came in it.
    scheme: Scheme | None = None
    group_scales: Tensor | None = None  # [out_features, depth / group_size]
    zeros: Tensor | None = None  # [out_features, depth / group_size] int8
    input_order: Tensor | None = None  # [depth] int32, the input of each code or -1; None if they are in order

    def tensors(self) -> dict[str, Tensor]:
        """Returns the fields that hold a tensor, by name."""
        return {name: value for name in self.__slots__ if isinstance(value := getattr(self, name), Tensor)}

    def map(self, function: Callable[[Tensor], Tensor]) -> "Weight":
        """Returns the weight with `function` applied to each of its tensors."""
        return replace(self, **{name: function(tensor) for name, tensor in self.tensors().items()})  # type: ignore[arg-type]


@dataclass(frozen=True, slots=True)
class LoraStack:
    """The LoRA matrices of a fused projection for every adapter slot. Beyond a LoRA's rank, `a` and `b` are zero.

    A *part* is one of the fused modules, such as q, k or v. Each has its own LoRA, and its own columns of `b`.
    """

    a: Tensor  # [num_slots, num_parts, max_rank, in_features]
    b: Tensor  # [num_slots, max_rank, out_features]
    ranks: Tensor  # [num_slots, num_parts] int64; 0 where the slot's adapter does not target the part
    scales: Tensor  # [num_slots, num_parts] float32
    bounds: Tensor  # [num_parts + 1] int64, the first column of each part, and then out_features

    @classmethod
    def empty(
        cls, num_slots: int, max_rank: int, in_features: int, widths: Sequence[int], dtype: torch.dtype,
        device: torch.device,
    ) -> "LoraStack":  # fmt: skip
        """Returns a stack whose slots target nothing, for parts of these widths."""
        return cls(
            a=torch.empty(num_slots, len(widths), max_rank, in_features, dtype=dtype, device=device),
            b=torch.empty(num_slots, max_rank, sum(widths), dtype=dtype, device=device),
            ranks=torch.zeros(num_slots, len(widths), dtype=torch.int64, device=device),
            scales=torch.zeros(num_slots, len(widths), dtype=torch.float32, device=device),
            bounds=torch.tensor([0, *accumulate(widths)], device=device),
        )

    @classmethod
    def full(cls, a: Tensor, b: Tensor, scales: Tensor, bounds: Tensor) -> "LoraStack":
        """Returns the stack in which every LoRA has all the ranks of `a` and `b`."""
        return cls(a, b, torch.full_like(scales, a.shape[2], dtype=torch.int64), scales, bounds)


@dataclass(slots=True)
class RowSlots:
    """The adapter slot of each row in one pass. It must not outlive the pass, whose stacks have equally many slots."""

    slots: Tensor  # [num_rows] int64, -1 for a row without an adapter
    # The GPU back end sorts the rows by slot in the pass's first LoRA, and keeps the result here for the others.
    groups: tuple[Tensor, Tensor] | None = None  # These are an order and its starts, as in `Routing`.


@dataclass(frozen=True, slots=True)
class Rows:
    """The attention metadata of a flat batch. All tensors are int64, and a sequence's rows are consecutive.

    On the native back end, the last rows may be siblings, which have `~index` in `sequences`. Each copies the block of
    its position into a spare block, and writes only to that copy. The last row takes the first spare block.
    """

    positions: Tensor  # [num_rows]; a capturable back end skips the rows that hold PADDING
    sequences: Tensor  # [num_rows], an index into block_tables
    block_tables: Tensor  # [num_sequences, max_blocks_per_sequence]
    # These replace the causal mask and the window. Neither end may fall from one row of a sequence to the next.
    spans: Tensor | None = None  # [num_rows, 2], the first and the last position that each row attends to
    spare_blocks: Tensor | None = None  # This is laid out like the layer's cache, with a block for each sibling.


@dataclass(frozen=True, slots=True)
class AttentionOptions:
    """The ways in which a layer's attention can differ from Llama's."""

    scale: float | None = None  # The scale multiplies the scores. None stands for 1 / sqrt(head_dim).
    rotary_dim: int | None = None  # Rope pairs feature i with feature i + rotary_dim / 2. None stands for head_dim.
    query_scales: Tensor | None = None  # [max_positions] float32, which multiply the queries at each position
    sinks: Tensor | None = None  # [num_heads] float32, scores that join the softmax unscaled and have no value
    writes_cache: bool = True  # If this is false, the rows hold only queries, and another layer has cached their keys.
    # An fp8 cache needs these, and no other takes them. It holds each key and value divided by its head's scale.
    cache_scales: Tensor | None = None  # [num_kv_heads, 2] float32, the keys' and then the values'
    model_dtype: torch.dtype = torch.float32  # If this has 16 bits, a kernel may multiply an fp8 cache in float16.

    def num_heads(self, qkv: Tensor, cache: Tensor) -> int:
        """Returns the number of query heads in the operands of `Kernels.attention`."""
        return qkv.shape[1] // cache.shape[-1] - (2 * cache.shape[1] if self.writes_cache else 0)


PLAIN_ATTENTION = AttentionOptions()


@dataclass(frozen=True, slots=True)
class HeadNorm:
    """An RMS norm of each of a row's first heads (QK-norm), which comes before rope."""

    gains: Tensor  # [num_normed_heads, head_dim] float32
    eps: float
    replaced: tuple[tuple[Tensor, Tensor], ...] = ()  # Each entry has other gains, and the rows that take them.


@dataclass(frozen=True, slots=True)
class DeltaWeights:
    """What the recurrence of one rank's Gated DeltaNet heads computes with. All tensors are float32."""

    spec: GatedDeltaSpec
    conv: Tensor  # [conv_width, num_channels]; the last row multiplies the newest token
    decay_rates: Tensor  # [num_value_heads], which is exp(A_log)
    dt_bias: Tensor  # [num_value_heads]
    log_length: int  # A state slot logs the inputs of this many tokens.


class StateColumn(IntEnum):
    """The columns of a recurrent layer's block table, which says where each sequence's state is read and written.

    A state at position p has taken in the tokens before p. It cannot be rolled back, so only committed tokens enter a
    stored state. A slot also logs the inputs of the tokens after its state, which number at most max_proposal + 1. The
    kernel replays that log from READ_POSITION up to the sequence's first row, and so leaves out the rejected tokens.
    It stores the state whenever it is at one of the two later positions, be that before, in or after the replay.
    """

    READ_SLOT = 0
    READ_POSITION = 1  # At position 0 the state is zero, whatever the slot holds.
    WRITE_SLOT = 2  # This is READ_SLOT, unless the sequence starts from a snapshot, whose log is empty.
    WRITE_POSITION = 3
    SNAPSHOT_SLOT = 4  # A later sequence can start from this slot. It is -1 if the step takes no snapshot.
    SNAPSHOT_POSITION = 5  # This is above READ_POSITION, and at most WRITE_POSITION.


@dataclass(frozen=True, slots=True)
class Routing:
    """The experts that each row is routed to. A *pair* is a row with one of them, and a row's pairs are consecutive."""

    weights: Tensor  # [num_rows, experts_per_token] float32
    experts: Tensor  # [num_pairs] int64; a padding row's pairs hold num_experts
    order: Tensor  # [num_pairs], the indices of the pairs, sorted by expert
    starts: Tensor  # [num_experts + 1], where each expert's pairs start in `order`

    @property
    def num_experts(self) -> int:
        return len(self.starts) - 1

    def pairs_per(self, x: Tensor) -> int:
        """Returns how many pairs read each row of x, which has a row either for each pair or for each token."""
        return len(self.experts) // len(x)


@dataclass(frozen=True, slots=True)
class ExpertLora:
    """One adapter's LoRAs on a fused projection of every expert, laid out like a `LoraStack` with experts for slots.

    A part or an expert with a lower rank is padded with zeros.
    """

    a: Tensor  # [num_experts, num_parts, lora_rank, in_features]; the rank is 0 if the adapter has only factors
    b: Tensor  # [num_experts, lora_rank, out_features]
    scales: Tensor  # [num_experts, num_parts] float32
    factors: Tensor | None = None  # [num_experts, 2, out_features] float32, gains then shifts

    @property
    def lora_rank(self) -> int:
        return self.b.shape[1]


class ExpertLoras:
    """The `ExpertLora` of each adapter slot that has one.

    The tuned kernels find them through a table of addresses, so a recording or a CUDA graph outlives any adapter.
    """

    def __init__(
        self, num_slots: int, max_rank: int, widths: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.max_rank = max_rank
        self.num_parts = len(widths)
        self.bounds = torch.tensor([0, *accumulate(widths)], device=device)
        self.dtype = dtype
        self.by_slot: dict[int, ExpertLora] = {}
        # A slot's row has the LoRA rank, then the addresses of a, b, scales and factors. Whatever is missing is 0.
        self.table = torch.zeros(num_slots, 5, dtype=torch.int64, device=device)

    def put(self, slot: int, lora: ExpertLora) -> None:
        """Gives a slot that no step is using its LoRA, whose tensors must be whole and contiguous allocations."""
        addresses = [0 if part is None else part.data_ptr() for part in (lora.a, lora.b, lora.scales, lora.factors)]
        self.table[slot] = torch.tensor([lora.lora_rank, *addresses])
        self.by_slot[slot] = lora

    def remove(self, slot: int) -> None:
        if slot in self.by_slot:
            self.table[slot] = 0
            del self.by_slot[slot]


class Choice(NamedTuple):
    """The token that was sampled for one row."""

    token_id: int  # The id is NO_TOKEN if the row has a NaN, has overflowed, or allows no token.
    probability: float  # The probability is approximate, and comes from the softmax of the scores plus the noise.
