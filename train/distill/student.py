"""The draft as transformers runs it, for training and for measuring on held-out answers."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from ...api.inputs.tokenization import tokenizer_files
from ...api.storage import explaining
from ...core.errors import ConfigError, ModelError, OutriderError, first_line
from ...core.model_spec import AttentionSpec, ModelSpec
from ...model.drafts import hints
from ...model.hf_config import read_spec
from ...model.host import BFLOAT16_CAPABILITY, compute_capability, processor_facts
from ..workspace import replacing
from .examples import Example
from .packing import PACK_TOKENS, Pack, packs

_CONFIG = "config.json"


def has_fast_bfloat16(device: torch.device) -> bool:
    """True if the device multiplies bfloat16 in hardware. Elsewhere, float32 is several times as fast."""
    if (capability := compute_capability(device)) is not None:
        return capability >= BFLOAT16_CAPABILITY
    return "avx512_bf16" in processor_facts().get("flags", "").split()


def read_trainable_spec(folder: Path, name: str) -> ModelSpec:
    """Returns the spec of a language model that the engine can run, and whose weights can be trained."""
    spec = read_spec(folder, name)
    if spec.quantization is not None:
        raise ModelError(f"{name} is quantized, so it cannot be trained; name the model that it was made from")
    return spec


class Student:
    """A language model with float32 weights. Where it is faster, its matmuls run in bfloat16."""

    def __init__(self, folder: Path, name: str, device: torch.device) -> None:
        self._folder = folder
        self._spec = read_trainable_spec(folder, name)
        self.device = device
        self._uses_bfloat16 = has_fast_bfloat16(device)
        try:
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        except Exception as error:  # transformers and safetensors raise many types.
            raise ModelError(f"cannot load {name}: {first_line(error)}") from error
        model, loading = loaded
        if missing := loading["missing_keys"]:  # transformers would fill these with random values.
            raise ModelError(f"{name} lacks {len(missing)} tensors, such as {min(missing)}")
        self.model: Any = model.to(device).eval()
        # A few answers name few tokens. Training the tables would only push all other tokens down, and take longer.
        self.model.get_input_embeddings().requires_grad_(False)
        self.model.get_output_embeddings().requires_grad_(False)
        # A pack's mask replaces the model's own, so it suits neither a sliding window nor a recurrent layer.
        mixers = [layer.mixer for layer in self._spec.layers]
        self._shares_prefixes = all(isinstance(mixer, AttentionSpec) and not mixer.window for mixer in mixers)

    def trained_parameters(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def packs(self, examples: Iterable[Example]) -> Iterator[Pack]:
        return packs(examples, self._shares_prefixes)

    def answer_logits(self, pack: Pack) -> Tensor:
        """Returns the float32 logits that predict each answer token of the pack: [num_answer_tokens, vocab_size]."""
        token_ids = torch.tensor([pack.token_ids], device=self.device)
        token_ids[token_ids >= self._spec.vocab_size] = 0  # The engine gives the draft an adapter's own tokens so too.
        tree = {}
        if len(pack.examples) > 1:
            tree["position_ids"] = torch.tensor([pack.positions], device=self.device)
            tree["attention_mask"] = pack.attention_mask()[None, None].to(self.device)
        if self.model.training:  # A long pack's activations are computed twice, since keeping them takes gigabytes.
            if len(pack.token_ids) > PACK_TOKENS:
                self.model.activation_checkpointing_enable()
            elif self.model.is_activation_checkpointing:
                self.model.activation_checkpointing_disable()
        rows = torch.tensor(pack.answer_nodes, device=self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._uses_bfloat16):
            logits: Tensor = self.model(input_ids=token_ids, logits_to_keep=rows, use_cache=False, **tree).logits[0]
        return logits.float()

    def remember_phrases(self, examples: Iterable[Example]) -> None:
        """Puts the answers' commonest phrases into the config, from which the engine takes the draft's hints."""
        phrases = hints.common_phrases(example.answer_ids for example in examples)
        setattr(self.model.config, hints.CONFIG_KEY, phrases.model_dump())

    def save(self, output: Path, staging: Path) -> None:
        """Rounds the weights to the dtype that they were stored in, and writes them as a transformers folder.

        The files are written in `staging` and then renamed, so that a kill leaves none partly written in `output`.
        """
        self.model.to(getattr(torch, self._spec.stored_dtype))
        if not all(parameter.isfinite().all() for parameter in self.model.parameters()):
            raise OutriderError("training diverged, so nothing was saved; lower learning_rate")
        shutil.rmtree(staging, ignore_errors=True)
        with explaining(f"write to {output}", ConfigError):
            self.model.save_pretrained(staging)
            for name in tokenizer_files(self._folder):
                if "/" not in name:  # Only further chat templates are in a subfolder, and a draft needs none.
                    shutil.copyfile(self._folder / name, staging / name)
        # The config goes last, so that a folder which has one is complete.
        for path in sorted(staging.iterdir(), key=lambda path: path.name == _CONFIG):
            with replacing(output / path.name) as partial:
                path.replace(partial)
        staging.rmdir()
