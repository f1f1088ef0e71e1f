"""What a request gets when it looks up an adapter."""

from dataclasses import dataclass

from ...core.lora_request import LoRARequest
from ..inputs.tokenizer_info import TokenizerInfo
from .registry import Registration


@dataclass(frozen=True, slots=True)
class AdapterLease:
    """A claim on one version of an adapter, which stays good if the adapter's name is unloaded.

    The lease holds the tokenizer. The weights are pinned in the host cache only while a request is with the scheduler,
    because one call may lease more adapters than the cache has room for.
    """

    lora_request: LoRARequest  # It has no tensors, because the outputs carry it. The registration keeps them.
    registration: Registration
    tokenizer_info: TokenizerInfo
