"""Qwen3, which is Llama with an RMS norm on each query head and key head, and optional sliding windows."""

from typing import Any

from ...core.model_spec import ModelSpec, NormSpec, Role
from . import llama
from .base import read_attention, read_layer, read_mlp, read_model, read_windows
from .family import Family

NAMES = llama.NAMES | {
    Role.Q_NORM: "model.layers.{layer}.self_attn.q_norm",
    Role.K_NORM: "model.layers.{layer}.self_attn.k_norm",
}
# A family with these names can run an MTP head. model/drafts/mtp.py maps the head's layer to the decoder's names.
MTP_NAMES = {
    Role.MTP_TOKEN_NORM: "mtp.pre_fc_norm_embedding",
    Role.MTP_STATE_NORM: "mtp.pre_fc_norm_hidden",
    Role.MTP_PROJ: "mtp.fc",
}


def read_spec(config: Any) -> ModelSpec:
    has_bias = bool(config.attention_bias)
    qk_norm = NormSpec(config.rms_norm_eps)
    mlp = read_mlp(config)
    mixers = [
        read_attention(config, window=window, qkv_bias=has_bias, output_bias=has_bias, qk_norm=qk_norm)
        for window in read_windows(config)
    ]
    return read_model(config, [read_layer(config, mixer, mlp) for mixer in mixers])


FAMILY = Family("qwen3", "Qwen3ForCausalLM", read_spec, NAMES | MTP_NAMES)
