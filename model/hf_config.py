"""Turns a transformers config into a ModelSpec, and refuses what the decoder would get wrong."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from ..core.errors import ModelError
from ..core.files import read_json
from ..core.model_spec import DTYPE_BYTES, Llama3Rope, ModelSpec

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "ministral": "MinistralForCausalLM",  # transformers' name for a Mistral with a window in only some layers
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_ROPE_TYPES = ("default", "linear", "llama3")
_SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "max_position_embeddings",
)  # fmt: skip


def read_spec(folder: Path, name: str) -> ModelSpec:
    raw = read_json(folder / "config.json")
    return _read(raw, name, lambda: AutoConfig.from_pretrained(folder, trust_remote_code=False))


def spec_of(raw: dict[str, Any], name: str) -> ModelSpec:
    """From a config that stands inside another."""
    return _read(raw, name, lambda: AutoConfig.for_model(**raw))


def _read(raw: dict[str, Any], name: str, load: Callable[[], Any]) -> ModelSpec:
    try:
        _check_supported(raw)
        return _to_spec(load())  # transformers knows each family's defaults, and the older spellings of its keys
    except Exception as error:  # its validation has error types of its own
        raise ModelError(f"cannot run {name}: {' '.join(str(error).split())}") from None


def _check_supported(raw: dict[str, Any]) -> None:
    model_type = raw.get("model_type")
    expected = _ARCHITECTURES.get(str(model_type))
    named = raw.get("architectures")
    if expected is None or (named and expected not in named):
        raise ValueError(
            f"architecture {named or model_type} (model_type {model_type!r}) is not supported; "
            f"choose from {', '.join(_ARCHITECTURES.values())}"
        )
    if quantization := raw.get("quantization_config"):
        raise ValueError(f"quantization {quantization.get('quant_method', quantization)!r} is not supported")
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if (rope_type := rope.get("rope_type", rope.get("type", "default"))) not in _ROPE_TYPES:
        raise ValueError(f"rope type {rope_type!r} is not supported; choose from {', '.join(_ROPE_TYPES)}")
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor")) not in (None, 1):
        raise ValueError("partial_rotary_factor is not supported")
    if (activation := raw.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ValueError(f"hidden_act {activation!r} is not supported; only silu is")
    for key in _SIZES:
        if raw.get(key) is not None and not (isinstance(raw[key], int) and raw[key] > 0):
            raise ValueError(f"{key} must be a positive integer, not {raw[key]!r}")


def _windows(config: Any) -> tuple[int, ...]:
    if config.model_type in ("qwen2", "qwen3", "ministral"):
        return tuple(config.sliding_window or 0 if kind == "sliding_attention" else 0 for kind in config.layer_types)
    window: int = 0 if config.model_type == "llama" else config.sliding_window or 0
    return tuple(window for _ in range(config.num_hidden_layers))


def _to_spec(config: Any) -> ModelSpec:
    family, rope = config.model_type, config.rope_parameters
    rope_type = rope.get("rope_type", "default")
    factor = 1.0 if rope_type == "default" else float(rope["factor"])
    llama3_rope = None
    if rope_type == "llama3":
        original = rope["original_max_position_embeddings"]
        llama3_rope = Llama3Rope(rope["low_freq_factor"], rope["high_freq_factor"], original)
    attention_bias = family in ("llama", "qwen3") and bool(config.attention_bias)
    stored_dtype = str(config.dtype).removeprefix("torch.")
    spec = ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        windows=_windows(config),
        # Llama 3 configs state the stretched length, and linearly scaled ones the length before stretching.
        max_positions=int(config.max_position_embeddings * (factor if rope_type == "linear" else 1)),
        norm_eps=config.rms_norm_eps,
        rope_theta=float(rope["rope_theta"]),
        rope_factor=factor,
        llama3_rope=llama3_rope,
        tied_head=bool(config.tie_word_embeddings),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.mlp_bias),
        qk_norm=family == "qwen3",
        num_experts=config.num_local_experts if family == "mixtral" else 0,
        experts_per_token=config.num_experts_per_tok if family == "mixtral" else 0,
        stored_dtype=stored_dtype if stored_dtype in DTYPE_BYTES else "float32",
    )
    if spec.num_heads % spec.num_kv_heads:
        raise ValueError(f"its {spec.num_kv_heads} key/value heads do not divide its {spec.num_heads} attention heads")
    if spec.head_dim % 2:
        raise ValueError(f"rotary positions need an even head_dim, not {spec.head_dim}")
    return spec
