"""The answer to /server_info, in the shape of vLLM's config. It names each value, so that no secret gets into it."""

from typing import Any

from ..api.engine.frontend import Frontend
from ..core.service_options import ServerOptions


def vllm_config(frontend: Frontend, options: ServerOptions) -> dict[str, Any]:
    info = frontend.engine.info
    stored = frontend.target.spec.quantization
    rounding = None if frontend.target.quantization == "none" else frontend.target.quantization
    lora_config = options.model_dump(include={"max_loras", "max_lora_rank", "max_cpu_loras"})
    return {
        "model_config": {
            "model": options.model,
            "served_model_name": options.base_names[0],
            "dtype": f"torch.{info.dtype}",
            "quantization": stored.method if stored else rounding,
            "max_model_len": info.max_model_len,
            **options.model_dump(include={"logprobs_mode", "return_sampling_mask", "max_logprobs", "enforce_eager"}),
            "enable_sleep_mode": True,
        },
        "cache_config": {
            "cache_dtype": options.kv_cache_dtype,
            **options.model_dump(include={"block_size", "enable_prefix_caching", "gpu_memory_utilization"}),
        },
        "parallel_config": {
            "tensor_parallel_size": options.tensor_parallel_size,
            "pipeline_parallel_size": 1,
            # Trainers take a larger size to mean that an adapter reaches only one replica. Here it reaches all.
            "data_parallel_size": 1,
            "world_size": options.tensor_parallel_size,
        },
        "scheduler_config": {"max_num_seqs": options.max_num_seqs},
        "device_config": {"device": info.device},
        "lora_config": lora_config if options.enable_lora else None,
        "weight_transfer_config": None,
    }
