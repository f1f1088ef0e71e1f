"""These are the candidate tiles that the stage `tiles` compares with those in tiles.toml."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from ...model.kernels.gpu.tiles import AttentionTile, LoraTile, MatmulTile, Tiles

_MATMUL_TILES = [
    # Each tile is (rows, columns, depth, warps, stages).
    (16, 64, 128, 4, 4), (16, 128, 64, 4, 4), (32, 128, 64, 4, 4),
    (64, 64, 64, 4, 4), (64, 64, 128, 4, 4), (64, 128, 64, 4, 3), (64, 128, 64, 4, 4), (64, 128, 64, 4, 5),
    (64, 128, 128, 4, 3), (64, 128, 64, 8, 4), (64, 256, 64, 8, 4),
    (128, 64, 64, 4, 4), (128, 128, 64, 8, 3), (128, 128, 64, 8, 4), (128, 128, 128, 8, 3), (128, 256, 64, 8, 3),
]  # fmt: skip
_ATTENTION_TILES = [
    # Each tile is (queries, warps, stages).
    (16, 4, 5), (32, 2, 5), (32, 4, 2), (32, 4, 5), (64, 4, 3), (64, 4, 5), (64, 8, 5), (128, 8, 3), (128, 8, 5),
]  # fmt: skip
_UNFILLED_MULTIPROCESSORS = 2**12  # No small step fills a card of this size, so its experts are always split.
_EXPERT_TILES = [(16, 128, 64, 4, 4), (64, 64, 64, 4, 4), (64, 128, 64, 4, 4), (128, 128, 64, 8, 4)]
_LORA_TILES = [(16, 64, 128, 2, 3), (16, 128, 256, 4, 2), (16, 256, 128, 8, 3), (32, 128, 128, 4, 3)]
_OTHER_SPLITS = (256, 1024, 2048)  # These change the bits, but show what the table's `order` costs.


@dataclass(frozen=True, slots=True)
class Candidate:
    """One tile to try, for one kernel."""

    tiles: Tiles  # The tiles are the card's table entry, with the candidate as its kernel's only tile.
    fields: dict[str, Any]  # The fields describe the tile as tiles.toml would.

    @property
    def is_split(self) -> bool:
        return bool(self.fields.get("split"))


def _fields(tile: LoraTile | MatmulTile | AttentionTile) -> dict[str, Any]:
    return {key: value for key, value in asdict(tile).items() if key != "max_rows"}


def matmul_candidates(table: Tiles) -> list[Candidate]:
    """Returns each tile twice: always split, and never split, whatever the number of its programs."""
    tiles = [
        MatmulTile(split=split, rows=rows, columns=columns, depth=depth, warps=warps, stages=stages)
        for split in (True, False)
        for rows, columns, depth, warps, stages in _MATMUL_TILES
    ]
    return [Candidate(replace(table, matmul=(tile,), multiprocessors=0), _fields(tile)) for tile in tiles]


def attention_candidates(table: Tiles) -> list[Candidate]:
    """Returns the attention tiles, and the table's first tile under other lengths of a split."""
    tiles = [AttentionTile(queries=queries, warps=warps, stages=stages) for queries, warps, stages in _ATTENTION_TILES]
    found = [Candidate(replace(table, attention=(tile,)), _fields(tile)) for tile in tiles]
    tile = replace(table.attention[0], max_rows=None)
    for length in _OTHER_SPLITS:
        changed = replace(table, attention=(tile,), order=replace(table.order, attention_split=length))
        found.append(Candidate(changed, {**_fields(tile), "attention_split": length}))
    return found


def expert_candidates(table: Tiles) -> list[Candidate]:
    """Returns some of the matmul's tiles, each with the split along the depth and without it."""
    found = []
    for rows, columns, depth, warps, stages in _EXPERT_TILES:
        tile = MatmulTile(split=False, rows=rows, columns=columns, depth=depth, warps=warps, stages=stages)
        for split in (True, False):
            tiles = replace(table, matmul=(tile,), multiprocessors=_UNFILLED_MULTIPROCESSORS if split else 0)
            found.append(Candidate(tiles, {**_fields(tile), "split": split}))
    return found


def lora_candidates(table: Tiles) -> list[Candidate]:
    tiles = [
        LoraTile(rows=rows, columns=columns, depth=depth, warps=warps, stages=stages)
        for rows, columns, depth, warps, stages in _LORA_TILES
    ]
    return [Candidate(replace(table, lora=tile), _fields(tile)) for tile in tiles]
