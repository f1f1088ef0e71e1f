"""Names the adapter of a request."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .errors import AdapterError
from .tensor_copies import copy_config, copy_tensors


@dataclass(frozen=True)
class LoRARequest:
    """Names a PEFT adapter, with either its path as the calling process sees it, or its config and its tensors.

    Two requests are equal if their names are.
    """

    lora_name: str
    lora_int_id: int = field(compare=False)
    lora_path: str | os.PathLike[str] = field(default="", compare=False)  # It is optional for a loaded name.
    base_model_name: str | None = field(default=None, compare=False)
    load_inplace: bool = field(default=False, compare=False)  # If True, the folder is read again and replaces the name.
    # This names the adapter's own draft. The default is the folder `draft/` inside the adapter's, if there is one.
    draft_path: str | os.PathLike[str] | None = field(default=None, compare=False)
    # These two give an adapter from memory: PEFT's `LoraConfig`, and the result of `get_peft_model_state_dict`. The
    # request keeps copies of both, because a trainer goes on to change them in place. The copies must not be changed.
    peft_config: Any = field(default=None, compare=False, repr=False, kw_only=True)
    tensors: Mapping[str, Any] | None = field(default=None, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.lora_name, str) or not self.lora_name:
            raise AdapterError(f"lora_name must be a non-empty string, not {self.lora_name!r}")
        if not isinstance(self.lora_int_id, int) or self.lora_int_id < 1:
            raise AdapterError(f"lora_int_id must be a positive integer, not {self.lora_int_id!r}")
        if not isinstance(self.lora_path, str | os.PathLike):
            raise AdapterError(f"lora_path must be the path of a folder, not {self.lora_path!r}")
        if not isinstance(self.draft_path, str | os.PathLike | None) or self.draft_path == "":
            raise AdapterError(f"draft_path must be the path of a folder, not {self.draft_path!r}")
        if (self.peft_config is None) != (self.tensors is None):
            raise AdapterError("an adapter from memory needs both peft_config and tensors")
        if self.tensors is not None:
            if self.lora_path:
                raise AdapterError("an adapter comes either from lora_path or from tensors, but both were given")
            object.__setattr__(self, "peft_config", copy_config(self.peft_config))
            object.__setattr__(self, "tensors", copy_tensors(self.tensors))


def without_tensors(request: LoRARequest) -> LoRARequest:
    """Returns the request as outputs carry it, so that keeping or sending an output does not keep or send weights."""
    return request if request.tensors is None else replace(request, peft_config=None, tensors=None)
