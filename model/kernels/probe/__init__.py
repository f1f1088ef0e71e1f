"""The probe checks that a back end is correct and batch-invariant on this device. Each worker runs it at start-up."""

from collections.abc import Iterator, Sequence
from enum import Flag, auto

import torch

from ....core.config import ModelConfig, RunnerConfig
from ....core.model_spec import AttentionSpec, GatedDeltaSpec, LayerSpec, ModelSpec, QuantizationSpec
from ..gpu.tiles import NARROW_HEAD_DIM
from ..reference import Kernels
from . import attention, dense, experts, lora, recurrent, rowwise, sampling
from .inputs import Cases, Inputs, batches
from .layouts import ALL_LAYOUTS, layouts_of

__all__ = [
    "ALL_EXTRAS",
    "ALL_LAYOUTS",
    "Extras",
    "batches",
    "cases",
    "check",
    "extras_of",
    "find_fault",
    "layouts_of",
    "stored_quantization_of",
]


class Extras(Flag):
    """The kernels that only some models use. Probing one compiles it on a GPU, and a fault in it stops start-up."""

    NONE = 0
    ATTENTION_OPTIONS = auto()
    EXPERTS = auto()
    RECURRENCE = auto()
    FP8_CACHE = auto()
    BLOCK_ATTENTION = auto()


ALL_EXTRAS = ~Extras.NONE


def _extras_of_layer(layer: LayerSpec) -> Extras:
    extras = Extras.EXPERTS if layer.moe else Extras.NONE
    match layer.mixer:
        case GatedDeltaSpec():
            extras |= Extras.RECURRENCE
        case AttentionSpec() as heads:
            is_wide = heads.head_dim > NARROW_HEAD_DIM
            shares_cache = heads.kv_source is not None
            if is_wide or shares_cache or heads.has_sinks or heads.has_output_gate or heads.query_scaling:
                extras |= Extras.ATTENTION_OPTIONS
    return extras


def _model_of(config: ModelConfig) -> ModelSpec | None:
    model = config.spec if isinstance(config, RunnerConfig) else config.architecture
    return model if isinstance(model, ModelSpec) else None


def stored_quantization_of(config: ModelConfig) -> QuantizationSpec | None:
    """Returns the `quantization_config` of a worker's checkpoint. A speculator has none."""
    model = _model_of(config)
    return model.quantization if model else None


def extras_of(config: ModelConfig) -> Extras:
    """Returns the extras that a worker's model uses."""
    if not isinstance(config, RunnerConfig) and config.spec.num_lookahead:
        return Extras.BLOCK_ATTENTION
    model = _model_of(config)
    extras = Extras.FP8_CACHE if isinstance(config, RunnerConfig) and config.kv_cache_dtype == "fp8" else Extras.NONE
    for layer in model.layers if model else ():
        extras |= _extras_of_layer(layer)
    return extras


def cases(tested: Kernels, dtype: torch.dtype, layouts: Sequence[str], extras: Extras = ALL_EXTRAS) -> Cases:
    """Yields a name and a case for each kernel. A case's operands do not depend on which extras are left out."""
    inputs = Inputs(tested, dtype)
    yield from dense.cases(inputs, layouts)
    yield from lora.cases(inputs)
    yield from sampling.cases(Inputs(tested, dtype))
    yield from rowwise.cases(inputs)
    yield from attention.cases(inputs)
    if Extras.ATTENTION_OPTIONS in extras:
        yield from attention.option_cases(inputs)
    if Extras.FP8_CACHE in extras:
        yield from attention.fp8_cases(Inputs(tested, dtype), Extras.ATTENTION_OPTIONS in extras)
    if Extras.BLOCK_ATTENTION in extras:
        yield from attention.block_cases(Inputs(tested, dtype))
    if Extras.EXPERTS in extras:
        yield from experts.cases(Inputs(tested, dtype), layouts)
    if Extras.RECURRENCE in extras:
        yield from recurrent.cases(Inputs(tested, dtype))


def check(
    kernels: Kernels, dtype: torch.dtype, layouts: Sequence[str] = (), extras: Extras = ALL_EXTRAS
) -> Iterator[tuple[str, str | None]]:
    """Yields each kernel's name with its fault, or with None if it passes. `layouts` adds quantized matmuls."""
    reference = Kernels(kernels.device, threads=1)
    whole, parts = batches(kernels)
    parts = parts if kernels.is_batch_invariant else []
    for name, run in cases(kernels, dtype, layouts, extras):
        batched, expected = (run(back_end, whole) for back_end in (kernels, reference))
        # The tolerance allows a back end to round its inputs to bf16. A wrong index causes a far larger error.
        if not torch.allclose(batched, expected, atol=0.03, rtol=0 if name == "sampling" else 0.01):
            yield name, "disagrees with the reference"
        elif not all(torch.equal(run(kernels, rows), batched[rows]) for rows in parts):
            yield name, "gives a row another result in another batch"
        else:
            yield name, None


def find_fault(
    kernels: Kernels, dtype: torch.dtype, layouts: Sequence[str] = (), extras: Extras = ALL_EXTRAS
) -> str | None:
    """Returns a description of the first kernel that fails, or None if all pass."""
    return next((f"{name} {fault}" for name, fault in check(kernels, dtype, layouts, extras) if fault), None)
