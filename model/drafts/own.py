"""Reads a fine-tune's own draft into a value that can travel to the draft actor, whose node may not have its files."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from ...core.config import AnyDraftConfig, EngineConfig
from ...core.errors import ConfigError, ModelError
from ...core.files import read_json
from ...core.model_spec import ModelSource, ModelSpec
from ..checkpoint import Checkpoint
from .context import DraftContext
from .likeness import conformed
from .registry import drafter_of, find_drafter

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, slots=True)
class HostTensor:
    """A tensor's bits in a NumPy array, which Ray's object store hands to a worker without a copy."""

    bits: NDArray[Any]  # These are integers of the dtype's size, since NumPy has neither bfloat16 nor fp8.
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bits.shape

    def __getitem__(self, index: Any) -> Tensor:
        """Returns a copy of a slice. The array itself is read-only, and must not outlive the load."""
        return torch.from_numpy(np.array(self.bits[index])).view(self.dtype)


@dataclass(frozen=True, slots=True)
class OwnDraft:
    """A draft checkpoint in host memory."""

    digest: str  # This is a hash of its config and its tensors.
    config: AnyDraftConfig
    tensors: dict[str, HostTensor]

    @property
    def num_bytes(self) -> int:
        return sum(tensor.bits.nbytes for tensor in self.tensors.values())


def check_draft(folder: Path, name: str, config: EngineConfig) -> AnyDraftConfig:
    """Checks a draft's config against the target and any shared draft, and raises ModelError with the cause.

    Errors call the draft `name`. It reads no weights, and leaves the draft's tokenizer to the caller.
    """
    if not (folder / "config.json").is_file():
        raise ModelError(f"{name} has no config.json; a draft is a whole model or speculator, never a LoRA adapter")
    hf_config = read_json(folder / "config.json")
    context = DraftContext(name, ModelSource(name), folder, hf_config, config.target, config.options)
    try:
        draft = find_drafter(context).configure(context)
    except ModelError:
        raise
    except ConfigError as error:  # The engine's options do not suit this checkpoint.
        raise context.refusal(error) from None
    return conformed(draft, config.draft) if config.draft else _as_first(draft, config)


def read_draft(folder: Path, name: str, config: EngineConfig) -> OwnDraft:
    """Does what `check_draft` does, and reads the weights too. The result does not depend on the folder."""
    draft = check_draft(folder, name, config)
    tensors = _read_tensors(folder, draft.source)
    drafter_of(draft).check_weights(replace(draft, source=replace(draft.source, tensors=tensors)))
    return OwnDraft(_digest(read_json(folder / "config.json"), tensors), draft, tensors)


def _as_first(draft: AnyDraftConfig, config: EngineConfig) -> AnyDraftConfig:
    """Fits a draft to an engine that has no shared one, and whose longest proposal was set without it."""
    model = draft.architecture
    if isinstance(model, ModelSpec) and model.vocab_size < config.target.spec.vocab_size:
        needed = Tokenizer.from_str(config.tokenizer_json).get_vocab_size(with_added_tokens=False)
        if model.vocab_size < needed:
            raise ModelError(
                f"{draft.source.name} has a vocabulary size of {model.vocab_size}, but the target's tokenizer has "
                f"{needed} tokens"
            )
    # Trainers often save float32, in which a draft would be neither quantized nor fast.
    is_too_wide = draft.dtype == "float32" and not draft.overflows_float16
    spec = replace(draft.spec, max_tokens=min(draft.spec.max_tokens, config.max_proposal))
    return replace(draft, spec=spec, dtype=config.target.dtype if is_too_wide else draft.dtype)


def _read_tensors(folder: Path, source: ModelSource) -> dict[str, HostTensor]:
    """Returns copies of the tensors that the drafter wants, so that the files may change or go afterwards."""
    checkpoint = Checkpoint.of_model(replace(source, name=str(folder)), {})
    checkpoint.model_name = source.name
    tensors = {}
    for key in sorted(filter(re.compile(source.tensor_pattern or "").search, checkpoint.shapes)):
        tensor = checkpoint.read(key)
        integer = _INTEGER_OF_SIZE[tensor.dtype.itemsize]
        # NumPy works on one thread. torch's threads would spin between tensors, on the cores that run the steps.
        bits = np.array(tensor.view(integer).numpy(), order="C")
        if tensor.is_floating_point() and tensor.dtype.itemsize > 1:
            exponent = int(torch.tensor(torch.inf, dtype=tensor.dtype).view(integer))
            if (bits & exponent).max(initial=0) == exponent:
                raise checkpoint.refusal(key, "holds a NaN or an infinity")
        tensors[checkpoint.file_name(key)] = HostTensor(bits, tensor.dtype)
    return tensors


def _digest(hf_config: dict[str, Any], tensors: dict[str, HostTensor]) -> str:
    digest = hashlib.sha256(json.dumps(hf_config, sort_keys=True).encode())
    for name, tensor in tensors.items():
        digest.update(repr((name, tensor.shape, tensor.dtype)).encode())
        digest.update(tensor.bits.data)
    return digest.hexdigest()
