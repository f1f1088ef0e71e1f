"""Reads the table of tiles in tiles.toml. It needs no Triton."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import TypeVar

import torch

TENSOR_CORE_CAPABILITY = (8, 0)  # Triton uses no tensor cores on older cards
NO_TENSOR_CORES = "no_tensor_cores"
_DEFAULT_KIND = "sm_89"


@dataclass(frozen=True, slots=True)
class SumOrder:
    """The settings that change a result's bits."""

    matmul_programs: int  # a matrix's depth is cut into enough pieces to give a decoding step about this many programs
    attention_lanes: int  # how many online softmaxes share a context
    attention_keys: int  # the keys in a tile, for heads of up to 128 features; wider heads get half as many
    lora_piece_depth: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Tile:
    max_rows: int | None = None  # the largest step that it serves
    split: bool  # whether each piece of a sum gets a program of its own, which fills the card in a small step
    warps: int
    stages: int  # of Triton's software pipeline


@dataclass(frozen=True, slots=True, kw_only=True)
class MatmulTile(Tile):
    rows: int
    columns: int
    depth: int  # at most 128, since a piece of the depth is a multiple of that


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionTile(Tile):
    queries: int  # positions, times the heads that share a key


@dataclass(frozen=True, slots=True)
class Tiles:
    """One entry of the table."""

    kind: str
    order: SumOrder
    lora_depth: int  # of the tile that multiplies by an adapter's A
    matmul: tuple[MatmulTile, ...]
    attention: tuple[AttentionTile, ...]

    @property
    def row_limits(self) -> tuple[int, ...]:
        """The sizes of step above which some kernel changes its tile."""
        return tuple(sorted({tile.max_rows for tile in (*self.matmul, *self.attention) if tile.max_rows}))


_Tile = TypeVar("_Tile", bound=Tile)


def tile_for(tiles: Sequence[_Tile], num_rows: int) -> _Tile:
    return next(tile for tile in tiles if tile.max_rows is None or num_rows <= tile.max_rows)


def read_tiles(capability: tuple[int, int], dtype: torch.dtype) -> Tiles:
    table = tomllib.loads(files(__package__).joinpath("tiles.toml").read_text())
    kind = "sm_{}{}".format(*capability)
    if capability < TENSOR_CORE_CAPABILITY or dtype is torch.float32:
        kind = NO_TENSOR_CORES
    elif kind not in table:
        kind = _DEFAULT_KIND
    entry = table[kind]
    return Tiles(
        kind,
        SumOrder(**entry["order"]),
        entry["lora_depth"],
        tuple(MatmulTile(**tile) for tile in entry["matmul"]),
        tuple(AttentionTile(**tile) for tile in entry["attention"]),
    )
