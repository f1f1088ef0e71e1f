"""Names the adapter of a request."""

import os
from dataclasses import dataclass, field

from .errors import AdapterError


@dataclass(frozen=True)
class LoRARequest:
    """Names a PEFT adapter and its path, as the calling process sees it. Two are equal if their names are."""

    lora_name: str
    lora_int_id: int = field(compare=False)
    lora_path: str | os.PathLike[str] = field(default="", compare=False)  # It is optional for a loaded name.
    base_model_name: str | None = field(default=None, compare=False)
    load_inplace: bool = field(default=False, compare=False)  # If True, the folder is read again and replaces the name.
    # This names the adapter's own draft. The default is the folder `draft/` inside the adapter's, if there is one.
    draft_path: str | os.PathLike[str] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.lora_name, str) or not self.lora_name:
            raise AdapterError(f"lora_name must be a non-empty string, not {self.lora_name!r}")
        if not isinstance(self.lora_int_id, int) or self.lora_int_id < 1:
            raise AdapterError(f"lora_int_id must be a positive integer, not {self.lora_int_id!r}")
        if not isinstance(self.lora_path, str | os.PathLike):
            raise AdapterError(f"lora_path must be the path of a folder, not {self.lora_path!r}")
        if not isinstance(self.draft_path, str | os.PathLike | None) or self.draft_path == "":
            raise AdapterError(f"draft_path must be the path of a folder, not {self.draft_path!r}")
