"""Says where the target can verify siblings: second guesses for a position, beside the proposed token.

A sibling is a leaf of the proposal's tree. Its row takes the position of the token that it stands beside, and keeps its
KV in a spare block until it is accepted. So the scheduler allocates nothing for it.
"""

from .cache_layout import cache_owners
from .config import RunnerConfig

MAX_SIBLINGS = 6  # A step holds at most this many, and each of the target's layers has a spare block for each.
_MAX_BLOCK_SIZE = 64  # A sibling copies a block in every layer.
# One tile of a back end's matmul holds this many rows of a plain matrix, and this many of a quantized one.
_TILE_ROWS = {"avx2": (6, 5), "avx512": (12, 8), "avx512_vnni": (12, 8)}


def sibling_rows(target: RunnerConfig, back_end: str) -> int:
    """Returns the number of rows up to which a step may be filled with siblings, or 0 if it can hold none.

    The rows of one tile share a pass over the weights, so they are nearly free. Each later row costs its arithmetic.
    """
    if back_end not in _TILE_ROWS or target.is_draft or target.block_size > _MAX_BLOCK_SIZE:
        return 0
    # A recurrent state cannot branch, and a layer that reads another's cache would not find the sibling's KV there.
    if target.cache_layout().state_bytes or cache_owners(target.spec) != list(range(target.spec.num_layers)):
        return 0
    plain, quantized = _TILE_ROWS[back_end]
    return quantized if target.spec.quantization or target.quantization != "none" else plain
