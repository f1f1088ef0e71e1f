"""Names the adapter of a request."""

import os
from dataclasses import dataclass, field

from .errors import AdapterError


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter folder, as seen from the calling process. Two are equal when their names are."""

    lora_name: str
    lora_int_id: int = field(compare=False)
    lora_path: str | os.PathLike[str] = field(default="", compare=False)  # may be empty once the name is loaded
    base_model_name: str | None = field(default=None, compare=False)
    load_inplace: bool = field(default=False, compare=False)  # read the folder again, and replace the name's weights

    def __post_init__(self) -> None:
        if not isinstance(self.lora_name, str) or not self.lora_name:
            raise AdapterError(f"lora_name must be a non-empty string, not {self.lora_name!r}")
        if not isinstance(self.lora_int_id, int) or self.lora_int_id < 1:
            raise AdapterError(f"lora_int_id must be a positive integer, not {self.lora_int_id!r}")
        if not isinstance(self.lora_path, str | os.PathLike):
            raise AdapterError(f"lora_path must be the path of a folder, not {self.lora_path!r}")
