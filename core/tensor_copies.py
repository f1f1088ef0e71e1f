"""Copies what a trainer hands over for an adapter in memory. It calls only methods, so it needs no import of torch."""

import uuid
from collections.abc import Mapping
from typing import Any

import msgspec

from .errors import AdapterError, first_line, name_some


class TensorCopies(dict[str, Any]):
    """Contiguous CPU tensors that share no memory with the trainer's, by their keys in PEFT's state dict."""

    copy_id: str  # This random id stands for the values in slots and in prefix keys. It survives pickling.

    def __repr__(self) -> str:
        return f"<{len(self)} tensors, copy {self.copy_id}>"


def copy_tensors(tensors: object) -> TensorCopies:
    if not isinstance(tensors, Mapping):
        raise AdapterError(f"tensors must be the dict from get_peft_model_state_dict, not {type(tensors).__name__}")
    copies = TensorCopies()
    copies.copy_id = uuid.uuid4().hex
    for key, tensor in tensors.items():
        if not isinstance(key, str) or not hasattr(tensor, "detach"):
            raise AdapterError(f"tensors must map names to torch tensors, but {key!r} maps to {type(tensor).__name__}")
        try:
            copies[key] = tensor.detach().to("cpu", copy=True).contiguous()
        except RuntimeError as error:  # The tensor is sparse, for example, or on the meta device.
            raise AdapterError(f"the tensor {key} cannot be copied: {first_line(error)}") from error
    return copies


def _is_config(value: object) -> bool:
    return hasattr(value, "to_dict") or (isinstance(value, Mapping) and "peft_type" in value)


def copy_config(config: Any) -> dict[str, Any]:
    """Returns the options of PEFT's config as adapter_config.json would hold them.

    `config` is a `LoraConfig`, its dict, or a model's `peft_config`, which maps the names of its adapters to configs.
    """
    if isinstance(config, Mapping) and all(map(_is_config, config.values())):
        if len(config) != 1:
            names = name_some(map(repr, config)) or "none"
            raise AdapterError(f"peft_config must describe the one adapter that the tensors belong to, but has {names}")
        [config] = config.values()
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise AdapterError(f"peft_config must be PEFT's LoraConfig or its dict, not {type(config).__name__}")
    options: dict[str, Any] = msgspec.to_builtins({"peft_type": "LORA", **config}, str_keys=True, enc_hook=str)
    return options
