"""Reads an adapter from the tensors of its request, and decides which version its name then stands for."""

from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from ...core.lora_request import LoRARequest
from ...core.tensor_copies import TensorCopies
from ...model.adapters.files import InMemory
from ...model.adapters.reader import read_adapter
from ..engine.protocol import Engine
from ..engine.resolve import Resolved
from ..inputs.tokenizer_info import TokenizerInfo
from .cache import CachedAdapter, share_adapter
from .registry import Registration, TokenizerKey

_settings = attrgetter("lora_name", "lora_int_id", "draft_path", "peft_config")
_SPARE_NAMES = 16


class ExpiringNames:
    """The names that came with a request's tensors and not through `add_lora`.

    A trainer that gives each update a new name would otherwise fill the host's memory with its old versions.
    """

    def __init__(self) -> None:
        self._names: dict[str, None] = {}  # The name with the oldest version comes first.
        self.expired: set[str] = set()

    def on_version(self, name: str, is_new_name: bool) -> None:
        if is_new_name or name in self._names:
            self.forget(name)
            self._names[name] = None

    def forget(self, name: str) -> None:
        """Makes the name an ordinary one, which neither expires nor has expired."""
        self._names.pop(name, None)
        self.expired.discard(name)

    def expire(self, cached_names: set[str]) -> list[str]:
        """Returns the names to unload. Those in the host cache stay, and so do the newest few of the others."""
        names = [name for name in self._names if name not in cached_names][:-_SPARE_NAMES]
        for name in names:
            del self._names[name]
        self.expired.update(names)
        return names


def copy_id(request: LoRARequest) -> str:
    assert isinstance(request.tensors, TensorCopies)
    return request.tensors.copy_id


def replaces(request: LoRARequest, current: Registration | None, is_forced: bool) -> bool:
    """True if the request's tensors become the version of its name.

    A lower id does so only if that is forced, because a late rollout of an old policy must not undo an update.
    """
    if current is None or current.tensor_request is None:
        return True
    if current.digest == copy_id(request):
        return False
    return is_forced or request.lora_int_id >= current.tensor_request.lora_int_id


def _has_same_bits(first: Tensor, second: Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return np.array_equal(first.flatten().view(torch.uint8).numpy(), second.flatten().view(torch.uint8).numpy())


def _is_repeat(request: LoRARequest, earlier: LoRARequest) -> bool:
    assert request.tensors is not None and earlier.tensors is not None
    if _settings(request) != _settings(earlier) or request.tensors.keys() != earlier.tensors.keys():
        return False
    return all(_has_same_bits(tensor, earlier.tensors[key]) for key, tensor in request.tensors.items())


def first_made(request: LoRARequest, known: list[Registration]) -> LoRARequest:
    """Returns a known version's request if it was made from the same arguments, and otherwise this request.

    A program that makes its request again for each prompt then still batches them, and reuses their prefixes.
    """
    earlier = (version.tensor_request for version in known if version.tensor_request)
    return next((other for other in earlier if _is_repeat(request, other)), request)


def read_tensors(
    request: LoRARequest, resolved: Resolved, engine: Engine
) -> tuple[TokenizerKey, Registration, CachedAdapter]:
    """Checks the tensors against the model, and shares them with the ranks. It blocks."""
    assert request.tensors is not None
    target = resolved.config.target
    digest = copy_id(request)
    source = InMemory(f"the state dict of {request.lora_name!r}", digest, request.peft_config, request.tensors)
    weights = read_adapter(source, target, engine)
    key = ("", weights.vocab_size)
    vocab_size = weights.vocab_size or target.spec.vocab_size
    tokenizer_info = TokenizerInfo(resolved.tokenizer, vocab_size, resolved.defaults.end_token_ids)
    registration = Registration("", digest, lora_int_id=request.lora_int_id, tokenizer_key=key, tensor_request=request)
    return key, registration, CachedAdapter(share_adapter(engine, weights, digest), tokenizer_info)
