"""DFlash: the block drafters' backbone alone. No guess in a block depends on the tokens that the others chose."""

from typing import Any

from ...core.config import DraftConfig
from .block import BlockDrafter
from .block_config import BlockConfigReader, BlockSpec, names_architecture
from .context import DraftContext


class DFlash(BlockDrafter):
    method = "dflash"
    speculators_model_types = ("dflash",)

    @classmethod
    def recognizes(cls, hf_config: dict[str, Any], is_named: bool) -> bool:
        return "dflash_config" in hf_config or names_architecture(hf_config, "dflash")

    @classmethod
    def configure(cls, context: DraftContext) -> DraftConfig[BlockSpec[None]]:
        return BlockConfigReader(context).config(cls.method, None)
