"""These are the shapes of the models that the doctor runs with random weights, and random adapters for them."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from ..core.model_spec import ModelSpec
from ..core.requests import AdapterRef
from ..model.adapters.weights import Adapter, Floats, LoraMatrices

TINY = ModelSpec(
    vocab_size=256, hidden_size=64, intermediate_size=96, num_heads=4, num_kv_heads=2, head_dim=16, windows=(0, 12),
    max_positions=64, norm_eps=1e-5, rope_theta=1e4, rope_factor=1.0, llama3_rope=None, tied_head=False, qkv_bias=True,
    output_bias=False, mlp_bias=False, qk_norm=True, num_experts=0, experts_per_token=0, stored_dtype="float32",
)  # fmt: skip
LLAMA_8B = replace(
    TINY, vocab_size=128_256, hidden_size=4096, intermediate_size=14_336, num_heads=32, num_kv_heads=8, head_dim=128,
    windows=(0,) * 32, max_positions=131_072, rope_theta=5e5, qkv_bias=False, qk_norm=False,
)  # fmt: skip
LLAMA_1B = replace(LLAMA_8B, hidden_size=2048, intermediate_size=8192, head_dim=64, windows=(0,) * 16, tied_head=True)
MIXTRAL_4_LAYERS = replace(LLAMA_8B, vocab_size=32_000, windows=(0,) * 4, num_experts=8, experts_per_token=2)


def per_rank_spec(spec: ModelSpec, num_ranks: int) -> ModelSpec:
    """Returns a model with the shapes that each rank computes at this tensor-parallel size."""
    return replace(
        spec,
        vocab_size=spec.vocab_size // num_ranks,
        intermediate_size=spec.intermediate_size // num_ranks,
        num_heads=spec.num_heads // num_ranks,
        num_kv_heads=max(1, spec.num_kv_heads // num_ranks),
    )


def layer_matrices(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    """Returns (out_features, in_features) for each matmul of a dense layer, fused as the decoder fuses them."""
    return {
        "qkv": ((spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim, spec.hidden_size),
        "output": (spec.hidden_size, spec.num_heads * spec.head_dim),
        "gate and up": (2 * spec.intermediate_size, spec.hidden_size),
        "down": (spec.hidden_size, spec.intermediate_size),
    }


def all_matrices(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    return {**layer_matrices(spec), "head": (spec.vocab_size, spec.hidden_size)}


def random_adapter(spec: ModelSpec, modules: Iterable[str], lora_rank: int, seed: int = 0) -> AdapterRef:
    generator = torch.Generator().manual_seed(seed)
    projections = spec.projections()

    def matrix(rows: int, columns: int, scale: float) -> Floats:
        return (scale * torch.randn(rows, columns, generator=generator)).numpy()

    matrices = {}
    for name in modules:
        outputs, inputs = projections[name].out_features, projections[name].in_features
        matrices[name] = LoraMatrices(matrix(lora_rank, inputs, inputs**-0.5), matrix(outputs, lora_rank, 0.1), 1.0)
    return AdapterRef(f"adapter {seed}", Adapter(matrices, f"adapter {seed}"))
