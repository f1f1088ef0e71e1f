"""Reads a PEFT LoRA folder, and checks all of it against the model before any rank sees it."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ..core.config import RunnerConfig
from ..core.errors import AdapterError, AdapterNotFoundError, name_some
from ..core.model_spec import EMBEDDING, HEAD, Projection
from .checkpoint import Checkpoint, fingerprint
from .hub import read_json
from .peft_config import PeftConfig

_PREFIX = "base_model.model."
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_ADDED_VOCABULARY_FILES = ("new_embeddings.safetensors", "new_embeddings.bin")
ADAPTER_FILES = ("adapter_config.json", *_WEIGHT_FILES, *_ADDED_VOCABULARY_FILES)  # all that is looked at
# PEFT saves these tables whole when an adapter targets the head, although it has not trained them.
_TABLES = {f"{_PREFIX}{module}{part}.weight": module for module in (EMBEDDING, HEAD) for part in ("", ".base_layer")}


@dataclass(frozen=True, slots=True)
class LoraMatrices:
    """As arrays, which the ranks on a node read from one copy in the object store."""

    a: NDArray[np.float32]  # [lora_rank, in_features]
    b: NDArray[np.float32]  # [out_features, lora_rank]
    scale: float


@dataclass(frozen=True, slots=True)
class SavedTable:
    """A base table that came with an adapter. The adapter can be served only if it equals the model's own."""

    module: str
    dtype: torch.dtype
    fingerprint: str


@dataclass(frozen=True, slots=True)
class Adapter:
    modules: dict[str, LoraMatrices]
    tables: tuple[SavedTable, ...]
    digest: str


def read_adapter(folder: Path, target: RunnerConfig) -> Adapter:
    if not os.path.isdir(folder):
        raise AdapterNotFoundError(f"there is no folder at {folder}")
    config = PeftConfig(**read_json(folder / "adapter_config.json", AdapterError))
    if any((folder / name).exists() for name in _ADDED_VOCABULARY_FILES):
        raise AdapterError("added vocabulary (new_embeddings) is not supported")
    path = next((folder / name for name in _WEIGHT_FILES if (folder / name).is_file()), None)
    if path is None:
        raise AdapterError(f"{folder} has neither {' nor '.join(_WEIGHT_FILES)}")
    checkpoint = Checkpoint([path], AdapterError)

    projections = target.spec.projections()
    owners = {_key(module, half): module for module in projections for half in "AB"}
    if strays := checkpoint.shapes.keys() - owners.keys() - _TABLES.keys():
        raise AdapterError(f"these tensors are not the LoRA of any linear layer in the model: {name_some(strays)}")
    adapted = sorted({owners[key] for key in checkpoint.shapes if key in owners})
    if not adapted:
        raise AdapterError(f"{path} holds no LoRA tensors")
    if untargeted := [module for module in adapted if not config.targets(module)]:
        raise AdapterError(f"it has weights for modules that its config does not target: {name_some(untargeted)}")
    modules = {module: _read_module(checkpoint, module, projections[module], config, target) for module in adapted}

    tables = []
    for key in sorted(checkpoint.shapes.keys() & _TABLES.keys()):
        _check_shape(checkpoint, key, (target.spec.vocab_size, target.spec.hidden_size))
        table = checkpoint.read(key)
        tables.append(SavedTable(_TABLES[key], table.dtype, fingerprint(table)))
    return Adapter(modules, tuple(tables), _digest(modules))


def _key(module: str, half: str) -> str:
    return f"{_PREFIX}{module}.lora_{half}.weight"


def _check_shape(checkpoint: Checkpoint, key: str, wanted: tuple[int, ...]) -> None:
    if key not in checkpoint.shapes:
        raise AdapterError(f"the tensor {key} is missing")
    if checkpoint.shapes[key] != wanted:
        raise AdapterError(
            f"{key} has shape {list(checkpoint.shapes[key])}, but this model and the adapter's rank need {list(wanted)}"
        )


def _read_module(
    checkpoint: Checkpoint, module: str, projection: Projection, config: PeftConfig, target: RunnerConfig
) -> LoraMatrices:
    lora_rank = config.rank_of(module)
    if lora_rank > target.max_lora_rank:
        raise AdapterError(f"its rank {lora_rank} is above max_lora_rank={target.max_lora_rank}")
    halves = []
    for half, shape in (("A", (lora_rank, projection.in_features)), ("B", (projection.out_features, lora_rank))):
        key = _key(module, half)
        _check_shape(checkpoint, key, shape)
        tensor = checkpoint.read(key).to(torch.float32, copy=True).contiguous()
        if not tensor.to(getattr(torch, target.dtype)).isfinite().all():
            raise AdapterError(f"{key} holds values that are not finite in {target.dtype}")
        halves.append(tensor.numpy())
    return LoraMatrices(halves[0], halves[1], config.scale_of(module))


def _digest(modules: dict[str, LoraMatrices]) -> str:
    digest = hashlib.sha256()
    for module, matrices in modules.items():
        digest.update(repr((module, matrices.a.shape, matrices.scale)).encode())
        digest.update(matrices.a.data)
        digest.update(matrices.b.data)
    return digest.hexdigest()
