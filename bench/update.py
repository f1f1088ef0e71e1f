"""The update suite. It times a trainer's update of an adapter from tensors, until a request can run on it."""

import os
import time
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import trange

from ..api.base import frontend_of
from ..api.llm import LLM
from ..core.config import RunnerConfig
from ..core.lora_request import LoRARequest
from ..core.model_spec import Role
from ..core.sampling_params import SamplingParams
from ..model.adapters.keys import PREFIX
from ..model.adapters.targets import Targets
from ..model.layout import Layout
from . import report
from .config import NamedEngines
from .start import pss_bytes
from .summary import spread

_ROLES = (Role.Q_PROJ, Role.K_PROJ, Role.V_PROJ, Role.O_PROJ)
_WARM_UP_UPDATES = 5  # The first updates touch new pages of the heaps and of the object store.
_HEADINGS = {
    "ready_ms": "until a request runs, ms",
    "copy_ms": "copy",
    "read_ms": "check and share",
    "load_ms": "into a slot",
    "first_step_ms": "first step",
    "later_step_ms": "later step",
}


def _attention_lora(target: RunnerConfig) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns PEFT's config and a float32 state dict for a LoRA of `max_lora_rank` on every attention projection."""
    layout = Layout(target.spec)
    targets = Targets(layout)
    lora_rank = target.max_lora_rank
    tensors = {}
    endings = set()
    for name, module in layout.modules.items():
        if module.role in _ROLES:
            placement = layout.placement(name)
            adapted = placement.fused.name if placement else name
            out_features, in_features = targets.shape(f"{adapted}.weight")
            tensors[f"{PREFIX}{adapted}.lora_A.weight"] = torch.empty(lora_rank, in_features)
            tensors[f"{PREFIX}{adapted}.lora_B.weight"] = torch.empty(out_features, lora_rank)
            endings.add(adapted.rpartition(".")[2])
    return {"r": lora_rank, "lora_alpha": lora_rank, "target_modules": endings}, tensors


def _run_one_step(llm: LLM, request: LoRARequest) -> tuple[float, float]:
    """Runs a request of one token. Returns the time at which its step was planned, and the seconds that it took."""
    [output] = llm.generate(
        {"prompt_token_ids": [0]}, SamplingParams(max_tokens=1), use_tqdm=False, lora_request=request
    )
    metrics = output.metrics
    assert metrics.first_scheduled_time is not None and metrics.first_token_time is not None
    return metrics.first_scheduled_time, metrics.first_token_time - metrics.first_scheduled_time


def _time_update(llm: LLM, number: int, config: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, float]:
    for tensor in tensors.values():
        tensor.uniform_(-0.01, 0.01)
    started = time.time()  # A request's metrics are on this clock.
    request = LoRARequest("policy", number, peft_config=config, tensors=tensors)
    copied = time.time()
    llm.add_lora(request)
    added = time.time()
    scheduled, first_step_s = _run_one_step(llm, request)
    seconds = {
        "ready_ms": scheduled - started,
        "copy_ms": copied - started,
        "read_ms": added - copied,
        "load_ms": scheduled - added,
        "first_step_ms": first_step_s,
        "later_step_ms": _run_one_step(llm, request)[1],
    }
    return {key: 1e3 * value for key, value in seconds.items()}


def _measure(llm: LLM, num_updates: int) -> dict[str, Any]:
    config, tensors = _attention_lora(frontend_of(llm).target)
    for number in range(1, _WARM_UP_UPDATES + 1):
        _time_update(llm, number, config, tensors)
    bytes_before = pss_bytes(os.getpid())
    numbers = trange(_WARM_UP_UPDATES + 1, _WARM_UP_UPDATES + 1 + num_updates, desc="Updates")
    times = [_time_update(llm, number, config, tensors) for number in numbers]
    return {
        **{key: spread(update[key] for update in times) for key in _HEADINGS},
        "adapter_mb": sum(tensor.nbytes for tensor in tensors.values()) / 1e6,
        "growth_mb": (pss_bytes(os.getpid()) - bytes_before) / 1e6,
    }


def measure_updates(engines: NamedEngines, num_updates: int) -> dict[str, Any]:
    """Returns each engine's time for an update and for its parts, and how much its memory grew over all updates."""
    summary = {}
    for name, options in engines.items():
        with LLM(**{"enable_lora": True, **options}) as llm:
            summary[name] = _measure(llm, num_updates)
    return summary


def update_table(summary: dict[str, Any]) -> str:
    columns: report.Columns = {heading: (key, "{0[median]:.1f}".format) for key, heading in _HEADINGS.items()}
    columns[_HEADINGS["ready_ms"]] = ("ready_ms", "{0[median]:.1f} ({0[min]:.1f} to {0[max]:.1f})".format)
    columns["adapter, MB"] = ("adapter_mb", "{:.1f}".format)
    columns["memory growth, MB"] = ("growth_mb", "{:.1f}".format)
    return report.table("median (range)", summary, columns)
