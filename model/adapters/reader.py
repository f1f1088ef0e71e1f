"""Reads a PEFT LoRA from a folder or from memory, and checks all of it against the model before any rank sees it."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch

from ...core.config import RunnerConfig
from .activated import checked_activated
from .base import Base, BaseWeights
from .files import AdapterFiles, InMemory
from .loras import Loras, read_loras
from .tables import read_tables, vocab_size_of
from .weights import Adapter, Bits, to_bits

_LORA_MATRICES = (".lora_A.weight", ".lora_B.weight")


def read_adapter(source: Path | InMemory, target: RunnerConfig, base: Base | None = None) -> Adapter:
    """Reads and checks an adapter.

    DoRA and saved tables need the base weights. They come from `base`, or else from the checkpoint on this node.
    """
    files = AdapterFiles(source, target)
    files.log_extras()
    base = base or BaseWeights(target)
    vocab_size = vocab_size_of(files)
    loras = read_loras(files, vocab_size)
    adapter = Adapter(
        loras.modules,
        vocab_size=0 if vocab_size == target.spec.vocab_size else vocab_size,
        invocation_ids=tuple(files.config.alora_invocation_tokens),
        shifts=loras.shifts,
        tensors=_read_replacements(files),
        tables=read_tables(files, vocab_size, base),
        digest=source.digest if isinstance(source, InMemory) else _digest(files, loras),
    )
    if adapter.invocation_ids:
        return checked_activated(files, adapter)
    if not loras.magnitudes:
        return adapter
    gains = {}
    for module, norms in base.merged_norms(adapter).items():
        gain = torch.from_numpy(loras.magnitudes[module]) / torch.tensor(norms)
        files.finite(f"DoRA's magnitude over the norm of {module}", gain)
        gains[module] = gain.numpy()
    return replace(adapter, gains=gains)


def read_digest(folder: Path, target: RunnerConfig) -> str:
    """Returns the digest that `read_adapter` would give the adapter, without reading any base weights."""
    files = AdapterFiles(folder, target)
    return _digest(files, read_loras(files, vocab_size_of(files)))


def _read_replacements(files: AdapterFiles) -> dict[str, Bits]:
    """Returns the tensors that replace the base model's, apart from the tables, by the names of plain modules."""
    tensors: dict[str, Bits] = {}
    for name, key in (files.overwritten | files.copies).items():
        if name.removesuffix(".weight") in files.tables:
            continue
        tensor = files.finite(key, files.view(key, *files.model.shape(name)))
        tensors |= files.model.split_tensor(name, to_bits(tensor))
    return tensors


def _digest(files: AdapterFiles, loras: Loras) -> str:
    """Returns a digest of the A and B matrices, followed by "+" and a digest of the other tensors if there are any.

    The state files of resumable jobs store the first part, so its definition must never change.
    """
    matrices = hashlib.sha256()
    for module, lora in loras.modules.items():
        matrices.update(repr((module, lora.a.shape, lora.scale)).encode())
        matrices.update(lora.a.data)
        matrices.update(lora.b.data)
    if invocation_ids := files.config.alora_invocation_tokens:
        matrices.update(repr(invocation_ids).encode())
    if not (keys := sorted(key for key in files.checkpoint.shapes if not key.endswith(_LORA_MATRICES))):
        return matrices.hexdigest()
    rest = hashlib.sha256()
    rest.update(repr((sorted(files.copies), files.ties_tables, [*map(files.trained_tokens, files.tables)])).encode())
    for key in keys:
        tensor = files.checkpoint.read(key)
        rest.update(repr((key, tensor.dtype, tuple(tensor.shape))).encode())
        rest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return f"{matrices.hexdigest()}+{rest.hexdigest()}"
