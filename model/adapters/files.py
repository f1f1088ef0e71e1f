"""Opens an adapter's folder, and sorts its tensors by what PEFT's names say they are."""

import os
import re
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from ...core.config import RunnerConfig
from ...core.errors import AdapterError, AdapterNotFoundError, name_some
from ...core.files import read_json
from ...core.model_spec import EMBEDDING, HEAD, ModelSpec, Shapes
from ..checkpoint import Checkpoint
from .config import PeftConfig

PREFIX = "base_model.model."
TABLES = (EMBEDDING, HEAD)
NEW_ROWS = {EMBEDDING: "input_embeddings", HEAD: "output_embeddings"}  # the keys in new_embeddings
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_NEW_ROW_FILES = ("new_embeddings.safetensors", "new_embeddings.bin")
WEIGHT_FILES = ("adapter_config.json", *_ADAPTER_FILES, *_NEW_ROW_FILES)

_LORA_KEY = re.compile(r"(.+)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector)(\.weight)?")
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
# When PEFT saves a whole table, or every bias, it writes these again under their inner names, and never reads them.
_ECHO = re.compile(r"\.modules_to_save\.|\.trainable_tokens_original$|\.tied_adapter\.")


def checkpoint_name(name: str, spec: ModelSpec) -> str:
    """In memory, where PEFT meets it, transformers has another name for Mixtral's experts and their router."""
    return name.replace(".mlp.", ".block_sparse_moe.") if spec.num_experts else name


def fused_shapes(spec: ModelSpec) -> Shapes:
    """The parameters into which transformers stacks the experts."""
    count, inner, hidden = spec.num_experts, spec.intermediate_size, spec.hidden_size
    shapes = {"gate_up_proj": (count, 2 * inner, hidden), "down_proj": (count, hidden, inner)}
    layers = range(spec.num_layers if count else 0)
    return {f"model.layers.{layer}.mlp.experts.{name}": shape for layer in layers for name, shape in shapes.items()}


def unfuse(name: str, stacked: Tensor) -> dict[str, Tensor]:
    """Each expert's modules, with their outputs of a fused parameter. stacked: [num_experts, out_features, ...]"""
    experts, _, kind = name.replace(".mlp.", ".block_sparse_moe.").rpartition(".")
    modules = ("w1", "w3") if kind == "gate_up_proj" else ("w2",)
    return {
        f"{experts}.{expert}.{module}": part
        for expert, whole in enumerate(stacked)
        for module, part in zip(modules, whole.chunk(len(modules)), strict=True)
    }


def _first(folder: Path, names: tuple[str, ...]) -> list[Path]:
    return [folder / name for name in names if (folder / name).is_file()][:1]


class AdapterFiles:
    """Modules and tensors go by PEFT's names here. Each maps to its key in the files."""

    def __init__(self, folder: Path, target: RunnerConfig) -> None:
        if not os.path.isdir(folder):
            raise AdapterNotFoundError(f"there is no folder at {folder}")
        self.config = PeftConfig(**read_json(folder / "adapter_config.json", AdapterError))
        self.target, self.spec, self.dtype = target, target.spec, getattr(torch, target.dtype)
        if not (paths := _first(folder, _ADAPTER_FILES)):
            raise AdapterError(f"{folder} has neither {' nor '.join(_ADAPTER_FILES)}")
        new_rows = _first(folder, _NEW_ROW_FILES)
        self.checkpoint = Checkpoint(paths + new_rows, AdapterError, copy_small=True)
        self.has_new_rows = bool(new_rows)

        self.loras: defaultdict[str, dict[str, str]] = defaultdict(dict)  # by module, then by part
        self.token_rows: dict[str, str] = {}  # by table
        self.overwritten: dict[str, str] = {}  # the base model's tensors, on which a tied one depends too
        self.copies: dict[str, str] = {}  # tensors of modules_to_save
        self.shapes = self.spec.tensor_shapes() | fused_shapes(self.spec)
        self.shapes[f"{HEAD}.weight"] = self.shapes[f"{EMBEDDING}.weight"]
        keys = self.checkpoint.shapes.keys() - (NEW_ROWS.values() if new_rows else ())
        if strays := [key for key in sorted(keys) if not self._sort(key)]:
            raise AdapterError(f"these tensors belong to no layer of the model: {name_some(strays)}")
        if not keys:
            raise AdapterError(f"{paths[0]} holds no LoRA tensors")
        self._check_copies()

    def _sort(self, key: str) -> bool:
        if not key.startswith(PREFIX):
            return False
        if _ECHO.search(name := key.removeprefix(PREFIX)):
            return True
        if lora := _LORA_KEY.fullmatch(name):
            module = lora[1]
            self.loras[module][lora[2]] = key
            is_fused = f"{module.removesuffix('.base_layer')}.down_proj" in self.shapes
            return is_fused or len(self.shapes.get(checkpoint_name(f"{module}.weight", self.spec), ())) == 2
        if (table := name.removesuffix(_TOKEN_ROWS)) in TABLES:
            self.token_rows[table] = key
            return True
        tensor = _WRAPPERS.sub("", name)
        is_copy = tensor == name and self.config.saves(name.rpartition(".")[0])
        (self.copies if is_copy else self.overwritten)[tensor] = key
        return tensor in self.shapes or checkpoint_name(tensor, self.spec) in self.shapes

    def _check_copies(self) -> None:
        found = {checkpoint_name(name, self.spec) for name in self.copies}
        if self.ties_tables and found & {f"{table}.weight" for table in TABLES}:
            found |= {f"{table}.weight" for table in TABLES}
        wanted = [name for name in self.shapes if self.config.modules_to_save and ".experts." not in name]
        if missing := [name for name in wanted if self.config.saves(name.rpartition(".")[0]) and name not in found]:
            raise AdapterError(f"modules_to_save={self.config.modules_to_save}, but it lacks {name_some(missing)}")

    @property
    def ties_tables(self) -> bool:
        return self.spec.tied_head and self.config.ensure_weight_tying

    def shape(self, key: str) -> tuple[int, ...]:
        if key not in self.checkpoint.shapes:
            raise AdapterError(f"the tensor {key} is missing")
        return self.checkpoint.shapes[key]

    def length(self, key: str, dim: int = 0) -> int:
        """Of a matrix's side. Any other tensor is left for `view` to refuse."""
        return shape[dim] if len(shape := self.shape(key)) == 2 else 1

    def view(self, key: str, *wanted: int) -> Tensor:
        if self.shape(key) != wanted:
            raise AdapterError(
                f"{key} has shape {list(self.shape(key))}, but this model and the adapter's config need {list(wanted)}"
            )
        if not (tensor := self.checkpoint.read(key)).is_floating_point():
            raise AdapterError(f"{key} is {tensor.dtype}; quantized adapters are not supported")
        return tensor

    def finite(self, name: str, tensor: Tensor) -> Tensor:
        """In the model's dtype."""
        if not (tensor := tensor.to(self.dtype)).isfinite().all():
            raise AdapterError(f"{name} holds values that are not finite in {self.target.dtype}")
        return tensor

    def floats(self, key: str, *wanted: int) -> Tensor:
        tensor = self.view(key, *wanted).to(torch.float32, copy=True).contiguous()
        self.finite(key, tensor)
        return tensor
