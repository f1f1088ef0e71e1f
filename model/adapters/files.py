"""Opens an adapter's folder or state dict, and classifies its tensors by the names that PEFT gave them.

A "table" is a module with a row for each token: the embedding, the head, or Gemma 4's per-layer embedding.
"""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.config import RunnerConfig
from ...core.errors import AdapterError, AdapterNotFoundError, name_some
from ...core.files import read_json
from ..checkpoint import Checkpoint
from ..layout import Layout
from . import tinker, unsloth
from .config import PeftConfig, unknown_options
from .keys import DUPLICATE, PREFIX, locate_decoder, standard_keys
from .targets import Targets

logger = logging.getLogger(__name__)

LORA_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_NEW_ROW_FILES = ("new_embeddings.safetensors", "new_embeddings.bin")
_NEW_ROW_KEYS = ("input_embeddings", "output_embeddings")
WEIGHT_FILES = ("adapter_config.json", *LORA_FILES, *_NEW_ROW_FILES)

LORA_A = "lora_A.weight"
LORA_B = "lora_B.weight"
_LORA_KEY = re.compile(r"(.+)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector)(\.weight)?")
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


class InMemory(NamedTuple):
    """What an adapter's folder would hold. The tensors must never change, because the reader does not copy them."""

    label: str  # Messages use this in place of the folder's path.
    digest: str  # The caller names the version, because hashing the tensors would take longer than checking them.
    options: dict[str, Any]
    tensors: Mapping[str, Tensor]


def _first_present(folder: Path, names: tuple[str, ...]) -> list[Path]:
    return [folder / name for name in names if (folder / name).is_file()][:1]


class AdapterFiles:
    """An adapter's config and tensors. A "key" is the name under which PEFT saves a tensor. Others lack its prefix."""

    def __init__(self, source: Path | InMemory, target: RunnerConfig) -> None:
        self.target = target
        self.spec = target.spec
        self.dtype = getattr(torch, target.dtype)
        self._is_in_memory = isinstance(source, InMemory)
        lora_file = self._open_memory(source) if isinstance(source, InMemory) else self._open_folder(source)

        self.layout = layout = Layout(target.spec)
        stored_keys = list(self.checkpoint.shapes)
        self._has_tinker_head = any(map(tinker.HEAD.search, stored_keys))
        self.checkpoint.rename(lambda key: tinker.peft_key(key, layout.head))
        locate_decoder(self.checkpoint.shapes, self.config, layout)
        self.checkpoint.rename(standard_keys(self.checkpoint.shapes, self.config, layout).get)
        self.main_tables = (layout.embedding, layout.head)  # These may be tied, and they decide the vocabulary's size.
        self.tables = (*layout.embeddings, layout.head)
        self.new_row_keys = dict(zip(self.main_tables, _NEW_ROW_KEYS, strict=True))
        self.model = Targets(layout)
        if idle := tuple(f"{PREFIX}{module}." for module in layout.idle_modules()):
            self.checkpoint.rename(lambda key: None if key.startswith(idle) else key)

        # A LoRA's keys are filed by module, then by part.
        self.loras: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self.token_rows: dict[str, str] = {}  # The keys of trainable tokens are filed by table.
        self.overwritten: dict[str, str] = {}  # These keys replace a base tensor, and so any tensor tied to it.
        # These keys belong to `modules_to_save`, which are untied from the base model.
        self.copies: dict[str, str] = {}
        keys = self.checkpoint.shapes.keys() - set(_NEW_ROW_KEYS if self.has_new_rows else ())
        if unknown := [key for key in sorted(keys) if not self._classify(key)]:
            raise AdapterError(f"these tensors belong to no layer of the model: {self.listed(unknown)}")
        if not keys:
            others = f" for the text model, only {name_some(stored_keys)}" if stored_keys else ""
            raise AdapterError(f"{lora_file} holds no LoRA tensors{others}")
        self._check_copies()

    def _read_options(self, options: dict[str, Any]) -> None:
        self.config = PeftConfig(**options)
        self._unknown_options = unknown_options(options)

    def _open_folder(self, folder: Path) -> str:
        """Reads the config and opens the tensors. Returns the path of the file that holds the LoRAs."""
        if not os.path.isdir(folder):
            raise AdapterNotFoundError(f"there is no folder at {folder}")
        self._read_options(read_json(folder / "adapter_config.json", AdapterError))
        if not (paths := _first_present(folder, LORA_FILES)):
            raise AdapterError(f"{folder} has neither {' nor '.join(LORA_FILES)}")
        new_rows = _first_present(folder, _NEW_ROW_FILES)
        self.checkpoint = Checkpoint(paths + new_rows, AdapterError, copy_small=True)
        self.checkpoint.model_name = str(folder)
        self.has_new_rows = bool(new_rows)
        return str(paths[0])

    def _open_memory(self, source: InMemory) -> str:
        """Works like `_open_folder`, and returns the label in place of a path."""
        self._read_options(source.options)
        self.checkpoint = Checkpoint((), AdapterError)
        self.checkpoint.add_tensors(source.tensors)
        self.checkpoint.model_name = source.label
        self.has_new_rows = any(key in source.tensors for key in _NEW_ROW_KEYS)
        return source.label

    def listed(self, keys: Iterable[str]) -> str:
        """Lists a few keys for an error message, as the file has them."""
        return name_some(map(self.checkpoint.file_name, keys))

    def log_extras(self) -> None:
        """Logs the options and the tensors that have no effect, and a layout that PEFT would read differently."""
        label = self.checkpoint.model_name
        stacks = (stack for module in self.loras for stack in self.model.stacks_of(module))
        if any(unsloth.groups_by_expert(self.config, stack) for stack in stacks):
            logger.warning("Reading %s with Unsloth's lora_B_layout=grouped_by_expert, unlike PEFT", label)
        if self._unknown_options:
            logger.warning("Ignoring options of %s that PEFT ignores too: %r", label, self._unknown_options)
        self.checkpoint.log_left_out()

    def _classify(self, key: str) -> bool:
        """Files a key under its kind. Returns False if it matches nothing in the model."""
        if not key.startswith(PREFIX):
            return False
        if DUPLICATE.search(name := key.removeprefix(PREFIX)):
            return True
        if lora := _LORA_KEY.fullmatch(name):
            module = lora[1]
            self.loras[module][lora[2]] = key
            if self.model.stacks_of(module) or tinker.expert_modules(module, self.layout.fused):
                return True
            return self._is_applicable(f"{module}.weight", key) and len(self.model.shape(f"{module}.weight")) == 2
        if (table := name.removesuffix(_TOKEN_ROWS)) in self.tables:
            self.token_rows[table] = key
            return True
        tensor = _WRAPPERS.sub("", name)
        is_copy = tensor == name and self.config.saves(_module_of(name))
        (self.copies if is_copy else self.overwritten)[tensor] = key
        return self._is_applicable(tensor, key)

    def _is_applicable(self, tensor: str, key: str) -> bool:
        """True if the model has this tensor. Raises AdapterError if it has, but the decoder cannot change it."""
        if self.model.is_fixed(tensor):
            raise AdapterError(f"{self.listed([key])} changes {tensor}, and adapting that tensor is not supported")
        return bool(self.model.shape(tensor))

    def _check_copies(self) -> None:
        """Checks that the files hold every tensor of `modules_to_save`. Experts are exempt: they have two layouts."""
        if not self.config.modules_to_save:
            return
        found = {self.layout.checkpoint_name(name) for name in self.copies}
        table_weights = {f"{table}.weight" for table in self.main_tables}
        if self.ties_tables and found & table_weights:
            found |= table_weights
        saved = [name for name in self.model.outside_experts() if self.config.saves(_module_of(name))]
        if missing := [name for name in saved if name not in found]:
            raise AdapterError(f"modules_to_save={self.config.modules_to_save}, but it lacks {name_some(missing)}")

    @property
    def ties_tables(self) -> bool:
        """True if the adapter's embedding and head share their weights."""
        return self.spec.tied_head and self.config.ensure_weight_tying

    def targets(self, module: str) -> bool:
        """True if the config puts a LoRA on this module."""
        if module == self.layout.head and self._has_tinker_head:  # Tinker counts the head among "all-linear".
            return True
        return self.config.targets(module, is_table=module in self.tables)

    def trained_tokens(self, table: str) -> list[int]:
        """Returns the `trainable_token_indices` of a table."""
        return self.config.trained_tokens(table, is_embedding=table == self.layout.embedding)

    def lora_key(self, module: str, part: str) -> str:
        """Returns the key of one part of a LoRA. For a missing part, that is the key it should have had."""
        return self.loras[module].get(part, f"{PREFIX}{module}.{part}")

    def shape(self, key: str) -> tuple[int, ...]:
        if key not in self.checkpoint.shapes:
            raise AdapterError(f"the tensor {key} is missing")
        return self.checkpoint.shapes[key]

    def length(self, key: str, dim: int = 0) -> int:
        """Returns one dimension of a matrix. For any other tensor it returns 1, and `view` refuses the tensor later."""
        return shape[dim] if len(shape := self.shape(key)) == 2 else 1

    def saved_length(self, table: str, key: str, vocab_size: int, dim: int = 0) -> int:
        """Returns the number of tokens that a saved tensor of this table must span.

        That is the adapter's `vocab_size`. It may instead be the base table's length if the added tokens are in a
        new_embeddings file, or if the table is the per-layer embedding, which can be longer than the vocabulary.
        """
        base_size = self.layout.modules[table].shape[0]
        may_keep_size = self.has_new_rows or table not in self.main_tables
        return base_size if may_keep_size and self.length(key, dim) == base_size else vocab_size

    def view(self, key: str, *wanted: int) -> Tensor:
        """Returns a floating-point tensor of the wanted shape, which may be a view of the file."""
        if self.shape(key) != wanted:
            raise AdapterError(
                f"{self.listed([key])} has shape {list(self.shape(key))}, but this model and the adapter's config need "
                f"{list(wanted)}"
            )
        if not (tensor := self.checkpoint.read(key)).is_floating_point():
            raise AdapterError(f"{self.listed([key])} is {tensor.dtype}; quantized adapters are not supported")
        return tensor

    def finite(self, name: str, tensor: Tensor) -> Tensor:
        """Returns the tensor in the model's dtype, after checking that its values are finite in that dtype."""
        if not (tensor := tensor.to(self.dtype)).isfinite().all():
            raise AdapterError(f"{name} holds values that are not finite in {self.target.dtype}")
        return tensor

    def floats(self, key: str, *wanted: int) -> Tensor:
        """Returns a tensor in float32, after checking its shape and its values. It is never a view of a file."""
        tensor = self.view(key, *wanted).to(torch.float32, copy=not self._is_in_memory).contiguous()
        values = tensor.numpy()
        limit = torch.finfo(self.dtype).max
        if not -limit <= values.min() <= values.max() <= limit:  # This is much faster than `finite`, and NaN fails it.
            self.finite(self.checkpoint.file_name(key), tensor)
        return tensor


def _module_of(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]
