"""Reads the low-rank part of an adapter: A and B, with DoRA's magnitudes and B's bias."""

from dataclasses import dataclass, field

import torch.nn.functional as F
from torch import Tensor

from ...core.errors import AdapterError, name_some
from ...core.model_spec import EMBEDDING, HEAD
from .files import PREFIX, TABLES, AdapterFiles, checkpoint_name, unfuse
from .weights import Floats, LoraMatrices

_A, _B, _BIAS, _MAGNITUDE = "lora_A.weight", "lora_B.weight", "lora_B.bias", "lora_magnitude_vector"
_EMBEDDING_A, _EMBEDDING_B = "lora_embedding_A", "lora_embedding_B"


@dataclass(slots=True)
class Loras:
    """By the checkpoint's names. The tables' parts span the adapter's own vocabulary."""

    modules: dict[str, LoraMatrices] = field(default_factory=dict)
    magnitudes: dict[str, Floats] = field(default_factory=dict)
    shifts: dict[str, Floats] = field(default_factory=dict)


def spanned_vocab_sizes(files: AdapterFiles) -> list[int]:
    sides = ((EMBEDDING, _EMBEDDING_A, 1), (HEAD, _B, 0))
    return [files.length(key, dim) for table, part, dim in sides if (key := files.loras.get(table, {}).get(part))]


def read_loras(files: AdapterFiles, vocab_size: int) -> Loras:
    names = {module: _name_in_config(files, module) for module in files.loras}
    if untargeted := [module for module, name in names.items() if name is None]:
        raise AdapterError(f"it has weights for modules that its config does not target: {name_some(untargeted)}")
    loras = Loras()
    for module, name in names.items():
        assert name is not None
        if (lora_rank := files.config.rank_of(name)) > files.target.max_lora_rank:
            raise AdapterError(f"its rank {lora_rank} is above max_lora_rank={files.target.max_lora_rank}")
        _check_parts(files, module)
        if len(files.shapes.get(name, ())) == 3:
            loras.modules |= _read_fused(files, module, name)
        else:
            _read_module(files, module, name, vocab_size, loras)
    loras.modules = dict(sorted(loras.modules.items()))
    return loras


def _name_in_config(files: AdapterFiles, module: str) -> str | None:
    """The name by which PEFT looks its rank and alpha up: the module's, or that of the parameter it adapts."""
    config, experts = files.config, module.removesuffix(".base_layer")
    if f"{experts}.down_proj" in files.shapes:
        # The keys do not name the parameter. Each one's adapter wraps the one before.
        names = [
            name for kind in ("gate_up_proj", "down_proj") if config.targets_parameter(name := f"{experts}.{kind}")
        ]
        depth = 1 + (module != experts)
        return names[-depth] if len(names) >= depth else None
    if config.targets(module) or (files.ties_tables and module in TABLES and any(map(config.targets, TABLES))):
        return module
    return f"{module}.weight" if module != EMBEDDING and config.targets_parameter(f"{module}.weight") else None


def _key(files: AdapterFiles, module: str, part: str) -> str:
    return files.loras[module].get(part, f"{PREFIX}{module}.{part}")


def _check_parts(files: AdapterFiles, module: str) -> None:
    config, parts = files.config, files.loras[module]
    for option, part in (("use_dora", _MAGNITUDE), ("lora_bias", _BIAS)):
        if (is_on := getattr(config, option)) != (part in parts):
            state = "missing" if is_on else "present"
            raise AdapterError(f"{option}={is_on}, but the tensor {_key(files, module, part)} is {state}")
    foreign = (_A, _B, _BIAS) if module == EMBEDDING else (_EMBEDDING_A, _EMBEDDING_B)
    if strays := [parts[part] for part in foreign if part in parts]:
        raise AdapterError(f"these tensors do not fit their kind of layer: {name_some(strays)}")


def _read_module(files: AdapterFiles, module: str, name: str, vocab_size: int, loras: Loras) -> None:
    config, own = files.config, checkpoint_name(module, files.spec)
    lora_rank, scale = config.rank_of(name), config.scale_of(name)

    def read(part: str, *shape: int) -> Tensor:
        return files.floats(_key(files, module, part), *shape)

    def read_over_vocabulary(part: str, dim: int) -> Tensor:
        """Beside new_embeddings, it may span the base vocabulary alone."""
        is_short = files.has_new_rows and files.length(_key(files, module, part), dim) == files.spec.vocab_size
        size = files.spec.vocab_size if is_short else vocab_size
        tensor = read(part, *((lora_rank, size) if dim else (size, lora_rank)))
        return F.pad(tensor, (0, vocab_size - size) if dim else (0, 0, 0, vocab_size - size))

    out_features, in_features = files.shapes[f"{own}.weight"]
    if module == EMBEDDING:
        a, b = read_over_vocabulary(_EMBEDDING_A, 1), read(_EMBEDDING_B, in_features, lora_rank)
    else:
        a = read(_A, lora_rank, in_features)
        b = read_over_vocabulary(_B, 0) if module == HEAD else read(_B, out_features, lora_rank)
    loras.modules[own] = LoraMatrices(a.numpy(), b.numpy(), scale)
    if config.use_dora:
        loras.magnitudes[own] = read(_MAGNITUDE, len(b)).numpy()
    if config.lora_bias:
        loras.shifts[own] = (scale * read(_BIAS, len(b))).numpy()


def _read_fused(files: AdapterFiles, module: str, name: str) -> dict[str, LoraMatrices]:
    """Expert e owns a run of A's rows, but every num_experts-th column of B from e on."""
    config, (count, out_features, in_features) = files.config, files.shapes[name]
    if config.use_dora or config.lora_bias:
        raise AdapterError("use_dora and lora_bias are not supported on fused experts (target_parameters)")
    lora_rank, key_a, key_b = config.rank_of(name), _key(files, module, _A), _key(files, module, _B)
    is_square = out_features == in_features
    is_transposed = config.transposes_experts if is_square else files.length(key_a, 1) == out_features
    columns, rows = (out_features, in_features) if is_transposed else (in_features, out_features)
    a = files.floats(key_a, count * lora_rank, columns).view(count, lora_rank, columns)
    b = files.floats(key_b, rows, lora_rank * count).view(rows, lora_rank, count).permute(2, 0, 1)
    if is_transposed:
        a, b = b.mT, a.mT
    halves = unfuse(name, b)
    downs = [down for own in a for down in [own.contiguous().numpy()] * (len(halves) // count)]
    return {
        own: LoraMatrices(down, up.contiguous().numpy(), config.scale_of(name))
        for (own, up), down in zip(halves.items(), downs, strict=True)
    }
