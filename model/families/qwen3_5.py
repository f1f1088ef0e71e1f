"""The text model of Qwen3.5, 3.6 and 3.8. Most of its layers are Gated DeltaNet, and the others gated attention."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from ...core.model_spec import FfnSpec, GatedDeltaSpec, LayerNorms, LayerSpec, MixerSpec, ModelSpec, NormSpec, Role
from . import qwen3
from .base import check_silu, read_attention, read_mlp, read_model, read_positive
from .family import Family, Fused

LINEAR_ATTN = "model.layers.{layer}.linear_attn"
NAMES = qwen3.NAMES | {
    Role.DELTA_Z_PROJ: f"{LINEAR_ATTN}.in_proj_z",
    Role.DELTA_B_PROJ: f"{LINEAR_ATTN}.in_proj_b",
    Role.DELTA_A_PROJ: f"{LINEAR_ATTN}.in_proj_a",
    Role.DELTA_OUT_PROJ: f"{LINEAR_ATTN}.out_proj",
    Role.DELTA_CONV: f"{LINEAR_ATTN}.conv1d",
    Role.DELTA_A_LOG: f"{LINEAR_ATTN}.A_log",
    Role.DELTA_DT_BIAS: f"{LINEAR_ATTN}.dt_bias",
    Role.DELTA_NORM: f"{LINEAR_ATTN}.norm",
    **qwen3.MTP_NAMES,
}
GATED_Q_PROJ = Fused(NAMES[Role.Q_PROJ], (Role.Q_PROJ, Role.OUTPUT_GATE_PROJ), num_groups=attrgetter("num_heads"))
_IN_PROJ_QKV = Fused(
    f"{LINEAR_ATTN}.in_proj_qkv",
    (Role.DELTA_Q_PROJ, Role.DELTA_K_PROJ, Role.DELTA_V_PROJ),
    part_names=("in_proj_q", "in_proj_k", "in_proj_v"),
)


def _read_gated_delta(config: Any) -> GatedDeltaSpec:
    def size(key: str) -> int:
        return int(read_positive(config, key))

    check_silu(config)
    # transformers ignores this key and vLLM follows it, so no result would be right for both.
    if (gate_type := getattr(config, "output_gate_type", None)) not in (None, "silu", "swish"):
        raise ValueError(f"output_gate_type {gate_type!r} is not supported; only swish is")
    spec = GatedDeltaSpec(
        num_key_heads=size("linear_num_key_heads"),
        num_value_heads=size("linear_num_value_heads"),
        key_dim=size("linear_key_head_dim"),
        value_dim=size("linear_value_head_dim"),
        conv_width=size("linear_conv_kernel_dim"),
        norm=NormSpec(config.rms_norm_eps),  # Unlike the model's other norms, this one has no offset.
    )
    if spec.num_value_heads % spec.num_key_heads:
        raise ValueError(
            f"linear_num_key_heads={spec.num_key_heads} does not divide linear_num_value_heads={spec.num_value_heads}"
        )
    return spec


def _read_mixer(config: Any, layer_type: str, norm: NormSpec) -> MixerSpec:
    if layer_type == "linear_attention":
        return _read_gated_delta(config)
    if layer_type != "full_attention":
        raise ValueError(f"layer_types has {layer_type!r}; choose from linear_attention, full_attention")
    if getattr(config, "attn_output_gate", True) is False:
        raise ValueError("attn_output_gate=False is not supported")
    has_bias = bool(config.attention_bias)
    return read_attention(
        config, partial_rotary=True, qkv_bias=has_bias, output_bias=has_bias, qk_norm=norm, has_output_gate=True
    )


def read_hybrid(config: Any, ffns: Sequence[FfnSpec]) -> ModelSpec:
    """Reads all that the dense and the MoE models share. `ffns` has an entry for each layer."""
    norm = NormSpec(config.rms_norm_eps, offset=1.0)
    layers = [
        LayerSpec(_read_mixer(config, layer_type, norm), ffn, LayerNorms(norm, norm))
        for layer_type, ffn in zip(config.layer_types, ffns, strict=True)
    ]
    return replace(read_model(config, layers), final_norm=norm)


def read_spec(config: Any) -> ModelSpec:
    return read_hybrid(config, [read_mlp(config)] * config.num_hidden_layers)


FAMILY = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    read_spec,
    NAMES,
    fused=(GATED_Q_PROJ, _IN_PROJ_QKV),
    bare_parameters=(Role.DELTA_A_LOG, Role.DELTA_DT_BIAS),
)
