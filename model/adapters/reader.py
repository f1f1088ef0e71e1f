"""Reads a PEFT LoRA folder, and checks all of it against the model before any rank sees it."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch

from ...core.config import RunnerConfig
from .base import Base, BaseWeights
from .files import TABLES, AdapterFiles, checkpoint_name, unfuse
from .loras import Loras, read_loras
from .tables import read_tables, vocab_size_of
from .weights import Adapter, Bits, to_bits

_PLAIN_PARTS = (".lora_A.weight", ".lora_B.weight")


def read_adapter(folder: Path, target: RunnerConfig, base: Base | None = None) -> Adapter:
    """Without a `base`, the model's weights must be on this node. A plain adapter needs neither."""
    files, base = AdapterFiles(folder, target), base or BaseWeights(target)
    vocab_size = vocab_size_of(files)
    loras = read_loras(files, vocab_size)
    adapter = Adapter(
        loras.modules,
        vocab_size=0 if vocab_size == target.spec.vocab_size else vocab_size,
        shifts=loras.shifts,
        tensors=_read_tensors(files),
        tables=read_tables(files, vocab_size, base),
        digest=_digest(files, loras),
    )
    if not loras.magnitudes:
        return adapter
    gains = {}
    for module, norms in base.merged_norms(adapter).items():
        gain = torch.from_numpy(loras.magnitudes[module]) / torch.tensor(norms)
        files.finite(f"DoRA's magnitude over the norm of {module}", gain)
        gains[module] = gain.numpy()
    return replace(adapter, gains=gains)


def read_digest(folder: Path, target: RunnerConfig) -> str:
    """The one that `read_adapter` gives."""
    files = AdapterFiles(folder, target)
    return _digest(files, read_loras(files, vocab_size_of(files)))


def _read_tensors(files: AdapterFiles) -> dict[str, Bits]:
    tensors: dict[str, Bits] = {}
    for name, key in (files.overwritten | files.copies).items():
        if name.removesuffix(".weight") in TABLES:
            continue
        own = name if name in files.shapes else checkpoint_name(name, files.spec)
        tensor = files.finite(key, files.view(key, *files.shapes[own]))
        parts = {f"{module}.weight": part for module, part in unfuse(own, tensor).items()} if tensor.ndim == 3 else {}
        tensors |= {name: to_bits(part) for name, part in (parts or {own: tensor}).items()}
    return tensors


def _digest(files: AdapterFiles, loras: Loras) -> str:
    """That of the matrices, which resume states hold and which must never change; then "+" and that of any rest."""
    matrices, rest, config = hashlib.sha256(), hashlib.sha256(), files.config
    for module, lora in loras.modules.items():
        matrices.update(repr((module, lora.a.shape, lora.scale)).encode())
        matrices.update(lora.a.data)
        matrices.update(lora.b.data)
    if not (keys := sorted(key for key in files.checkpoint.shapes if not key.endswith(_PLAIN_PARTS))):
        return matrices.hexdigest()
    rest.update(repr((sorted(files.copies), files.ties_tables, [*map(config.trained_tokens, TABLES)])).encode())
    for key in keys:
        tensor = files.checkpoint.read(key)
        rest.update(repr((key, tensor.dtype, tuple(tensor.shape))).encode())
        rest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return f"{matrices.hexdigest()}+{rest.hexdigest()}"
