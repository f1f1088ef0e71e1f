"""This module reads the table of tile sizes in tiles.toml. It does not import Triton."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files
from typing import Any, TypeVar

import torch

TENSOR_CORE_CAPABILITY = (8, 0)  # Triton uses no tensor cores on older cards.
NO_TENSOR_CORES = "no_tensor_cores"
_DEFAULT_KIND = "sm_89"
NARROW_HEAD_DIM = 128  # A wider head gets a `WideHeadTile`.


@dataclass(frozen=True, slots=True)
class SumOrder:
    """The settings that fix the order of each sum. Changing one changes the results' bits."""

    matmul_programs: int  # A matrix's depth is cut into enough pieces to give a decoding step about this many programs.
    attention_split: int  # Each split of this many positions has its own softmax. A tile's keys must divide it.
    attention_keys: int  # A tile has this many keys for heads of up to 128 features.
    lora_piece_depth: int  # One piece of the product with an adapter's A covers this many input features.
    quantized_run: int  # Triton gives each thread runs of this many quantized weights (its kWidth). Others are slower.


@dataclass(frozen=True, slots=True, kw_only=True)
class Tile:
    """The launch settings of a kernel for one range of batch sizes. They must not change the results' bits."""

    max_rows: int | None = None  # The tile serves batches of up to this many rows. None means no limit.
    warps: int  # Triton calls this num_warps.
    stages: int  # Triton calls this num_stages.


@dataclass(frozen=True, slots=True, kw_only=True)
class MatmulTile(Tile):
    """A matmul's tile. Even without `split`, the depth is split while the tiles are too few for the card."""

    split: bool  # True if each piece of a sum gets its own program, which fills the card in a small batch
    rows: int  # Triton's matmuls usually call this BLOCK_M.
    columns: int  # Triton's matmuls usually call this BLOCK_N.
    depth: int  # The depth is BLOCK_K. It must divide 128, since the depth of a piece is a multiple of that.


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionTile(Tile):
    queries: int  # A tile's queries are its positions, times the query heads that share a KV head.


@dataclass(frozen=True, slots=True, kw_only=True)
class WideHeadTile:
    """The attention tile for heads above 128 features, which would not fit the registers in an `AttentionTile`.

    One tile serves every batch size, so its `keys`, which change the bits, can be chosen with it.
    """

    max_head_dim: int | None = None  # None means no limit.
    keys: int
    queries: int
    warps: int
    stages: int


@dataclass(frozen=True, slots=True, kw_only=True)
class LoraTile:
    """The launch settings of LoRA's kernels. One tile serves every batch size."""

    rows: int  # A tile of 64 rows or more would use wgmma, which the cast of x inside the kernel makes unsafe.
    columns: int  # The product with B uses this BLOCK_N.
    depth: int  # The product with A uses this BLOCK_K. It must divide `lora_piece_depth`.
    warps: int
    stages: int


@dataclass(frozen=True, slots=True)
class Tiles:
    """One entry of the table, which holds all the settings for a kind of card."""

    kind: str
    order: SumOrder
    lora: LoraTile
    matmul: tuple[MatmulTile, ...]
    quantized_matmul: tuple[MatmulTile, ...]
    attention: tuple[AttentionTile, ...]
    wide_heads: tuple[WideHeadTile, ...]
    max_expert_rows: int | None = None  # Unquantized experts never use the matmul's tile for a larger batch.
    multiprocessors: int = 4  # A card's own count replaces this. With so few, the interpreter takes every route.
    # Each field that is named here gets this value, once the start-up probe has seen it give the same bits on the card.
    on_trial: Mapping[str, Any] = field(default_factory=dict)

    def with_trials(self) -> "Tiles":
        """Returns the entry as it is on a card on which all the trials give the same bits."""
        return replace(self, **self.on_trial)

    def for_attention(self, num_rows: int, head_dim: int, is_fp8: bool) -> tuple[AttentionTile, int]:
        """Returns the attention tile for a batch, and the number of its keys."""
        # Widening an fp8 cache takes registers, which only the first tile has to spare.
        tile = self.attention[0] if is_fp8 else tile_for(self.attention, num_rows)
        if head_dim <= NARROW_HEAD_DIM:
            return tile, self.order.attention_keys
        wide = next(wide for wide in self.wide_heads if wide.max_head_dim is None or head_dim <= wide.max_head_dim)
        return replace(tile, queries=wide.queries, warps=wide.warps, stages=wide.stages), wide.keys

    @property
    def quantized_depth(self) -> int:
        """The one depth of all the quantized matmul's tiles. It sets the weights' layout and the order of the sums."""
        [depth] = {tile.depth for tile in self.quantized_matmul}
        return depth

    @property
    def row_limits(self) -> tuple[int, ...]:
        """The numbers of rows above which some matmul switches to another tile."""
        tiles = (*self.matmul, *self.quantized_matmul)
        return tuple(sorted({tile.max_rows for tile in tiles if tile.max_rows}))


_Tile = TypeVar("_Tile", bound=Tile)


def tile_for(tiles: Sequence[_Tile], num_rows: int) -> _Tile:
    return next(tile for tile in tiles if tile.max_rows is None or num_rows <= tile.max_rows)


def read_tiles(capability: tuple[int, int], dtype: torch.dtype) -> Tiles:
    """Returns the entry for a card of this compute capability, in this dtype."""
    table = tomllib.loads(files(__package__).joinpath("tiles.toml").read_text())
    kind = "sm_{}{}".format(*capability)
    if capability < TENSOR_CORE_CAPABILITY or dtype is torch.float32:
        kind = NO_TENSOR_CORES
    elif kind not in table:
        kind = _DEFAULT_KIND
    entry = table[kind]
    trials = entry.get("if_same_bits", {})
    with_trials = _parse(kind, entry | trials)
    return replace(_parse(kind, entry), on_trial={name: getattr(with_trials, name) for name in trials})


def _parse(kind: str, entry: dict[str, Any]) -> Tiles:
    return Tiles(
        kind,
        SumOrder(**entry["order"]),
        LoraTile(**entry["lora"]),
        tuple(MatmulTile(**tile) for tile in entry["matmul"]),
        tuple(MatmulTile(**tile) for tile in entry["quantized_matmul"]),
        tuple(AttentionTile(**tile) for tile in entry["attention"]),
        tuple(WideHeadTile(**tile) for tile in entry["wide_heads"]),
        max_expert_rows=entry.get("max_expert_rows"),
    )
