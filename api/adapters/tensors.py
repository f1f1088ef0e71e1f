"""Reads an adapter from the tensors of its request, and decides which version its name then stands for."""

from ...core.errors import AdapterError
from ...core.lora_request import LoRARequest
from ...core.tensor_copies import TensorCopies
from ...model.adapters.files import InMemory
from ...model.adapters.reader import read_adapter
from ..engine.protocol import Engine
from ..engine.resolve import Resolved
from ..inputs.tokenizer_info import TokenizerInfo
from .cache import CachedAdapter, share_adapter
from .registry import Registration, TokenizerKey


def copy_id(request: LoRARequest) -> str:
    assert isinstance(request.tensors, TensorCopies)
    return request.tensors.copy_id


def replaces(request: LoRARequest, current: Registration | None, is_forced: bool) -> bool:
    """True if the request's tensors become the version of its name.

    A lower id does so only if that is forced, because a late rollout of an old policy must not undo an update.
    """
    if current is None or current.tensor_request is None:
        return True
    if copy_id(current.tensor_request) == copy_id(request):
        return False
    return is_forced or request.lora_int_id >= current.tensor_request.lora_int_id


def read_tensors(
    request: LoRARequest, expected: Registration | None, resolved: Resolved, engine: Engine
) -> tuple[TokenizerKey, Registration, CachedAdapter]:
    """Checks the tensors against the model, and shares them with the ranks. It blocks."""
    assert request.tensors is not None
    target = resolved.config.target
    source = InMemory(f"the state dict of {request.lora_name!r}", request.peft_config, request.tensors)
    weights = read_adapter(source, target, engine)
    digest = f"{weights.digest}@{request.lora_int_id}"  # A new id is a new version, even with the same values.
    if expected is not None and digest != expected.digest:
        raise AdapterError("the request's own copies, in LoRARequest.tensors, were changed. Make a new request instead")
    ref = share_adapter(engine, weights, digest)
    key = ("", weights.vocab_size)
    vocab_size = weights.vocab_size or target.spec.vocab_size
    tokenizer_info = TokenizerInfo(resolved.tokenizer, vocab_size, resolved.defaults.end_token_ids)
    registration = Registration("", digest, lora_int_id=request.lora_int_id, tokenizer_key=key, tensor_request=request)
    return key, registration, CachedAdapter(ref, tokenizer_info)
