"""The options of vLLM that Outrider has no field for. Each is served under another name, has no effect, or is refused.

A name here counts only for an options class that lacks such a field: the server has `max_logprobs`, and `LLM` does not.
"""

from typing import Any


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These are served as the first of the fields that the options class has.
RENAMED = {
    "data_parallel_size": ("num_replicas", "replicas"),
    "max_num_queued_reqs": ("max_queued_requests",),
    "shutdown_timeout": ("drain_timeout_s",),
    "spec_model": ("speculative_model",),
    "spec_tokens": ("num_speculative_tokens",),
}
# These are served as a key of another option's object.
NESTED = {
    "spec_method": "speculative_config.method",
    "rope_scaling": "hf_overrides.rope_scaling",
    "rope_theta": "hf_overrides.rope_theta",
}

# The next two sets ask for what Outrider does anyway, or change only how vLLM computes, loads or logs.
_SWITCHES_WITHOUT_EFFECT = _names("""
    async_scheduling enable_chunked_prefill disable_chunked_mm_input disable_hybrid_kv_cache_manager
    scheduler_reserve_full_isl long_prefill_token_threshold_adaptive disable_async_output_proc multi_step_stream_outputs

    enable_expert_parallel enable_eplb enable_elastic_ep enable_ep_weight_filter enable_dbo enable_hc_sp numa_bind
    enable_batch_sharded_sampling disable_nccl_for_dp_synchronization dcp_q_replicate enable_shm_tensor_arena
    enable_fault_tolerance disable_frontend_multiprocessing

    disable_cascade_attn enable_flashinfer_autotune monokernel use_fp64_gumbel kv_sharing_fast_prefill use_replayssm
    swa_bounded_replay calculate_kv_scales enable_extensible_kv_cache enable_mamba_shared_prefix_checkpoint
    enable_mamba_cache_stochastic_rounding allow_deprecated_quantization enable_cumem_allocator enable_nccl_comm_suspend
    sleep_mode_offload_cudagraph checkpoint_prepare_on_startup enable_flash_late_interaction

    fully_sharded_loras specialize_active_lora enable_mixed_moe_lora_format enable_tower_connector_lora

    skip_mm_profiling interleave_mm_strings disable_mm_preprocessor_cache mm_device_do_normalize enable_mm_embeds
    enable_mm_processor_stats

    enable_log_requests disable_log_requests disable_log_stats enable_log_outputs enable_log_deltas log_error_stack
    aggregate_engine_logging disable_uvicorn_access_log use_tqdm_on_load kv_cache_metrics cudagraph_metrics
    enable_mfu_metrics enable_layerwise_nvtx_tracing enable_logging_iteration_details jit_monitor_verbose enable_metrics
    ray_workers_use_nsight fail_on_environ_validation enable_server_load_tracking

    enable_prompt_tokens_details enable_request_id_headers trust_request_chat_template disable_fastapi_docs
    enable_offline_docs enable_reasoning cohere_is_reasoning_model
""")
_SETTINGS_WITHOUT_EFFECT = _names("""
    scheduling_policy max_num_partial_prefills max_long_partial_prefills long_prefill_token_threshold stream_interval
    max_num_scheduled_tokens max_num_active_seqs max_num_queued_tokens max_num_queued_reqs prefill_schedule_interval
    watermark num_scheduler_steps scheduler_delay_factor preemption_mode num_lookahead_slots shutdown_timeout

    distributed_executor_backend data_parallel_backend data_parallel_size_local data_parallel_address api_server_count
    data_parallel_rpc_port data_parallel_supervisor_port dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s
    dp_supervisor_probe_failure_threshold dp_sync_interval master_addr master_port distributed_timeout_seconds
    cpu_distributed_timeout_seconds numa_bind_nodes numa_bind_cpus decode_context_parallel_size dcp_comm_backend
    dcp_kv_cache_interleave_size cp_kv_cache_interleave_size all2all_backend eplb_config expert_placement_strategy
    elastic_ep_max_dp_size ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold shm_tensor_arena_slots
    shm_tensor_arena_slot_mb renderer_num_workers tokenizer_pool_size fault_tolerance_config watchdog_config

    attention_backend attention_config moe_backend linear_backend kernel_config mamba_backend mamba_config model_impl
    mamba_ssu_algorithm gdn_prefill_backend kda_prefill_backend kda_decode_backend sparse_indexer_topk_backend
    guided_decoding_backend compilation_config optimization_level performance_mode ir_op_priority additional_config
    cudagraph_capture_sizes cuda_graph_sizes max_cudagraph_capture_size max_seq_len_to_capture engram_config

    prefix_caching_hash_algo prefix_cache_retention_interval prefix_match_unit mamba_cache_mode mamba_block_size
    mamba_cache_dtype mamba_ssm_cache_dtype mamba_cache_philox_rounds replayssm_buffer_len kv_offloading_size
    kv_offloading_backend cpu_offload_gb cpu_offload_params offload_backend offload_group_size offload_num_in_group
    offload_prefetch_step offload_params sleep_mode_backend sleep_preserve_parameter_names lora_dtype
    lora_extra_vocab_size max_lora_cls_labels

    download_dir code_revision ignore_patterns model_loader_extra_config max_parallel_loading_workers output_tmp_dir
    pt_load_map_location safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size

    limit_mm_per_prompt allowed_local_media_path allowed_media_domains media_io_kwargs mm_processor_kwargs
    mm_processor_cache_gb mm_processor_cache_type mm_processor_device mm_hasher_algorithm mm_tensor_ipc
    mm_shm_cache_max_object_size_mb mm_ipc_gpu_memory_gb mm_encoder_tp_mode mm_encoder_attn_backend default_mm_loras
    mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin
    video_pruning_rate video_pruning_method ec_manager_config

    uvicorn_log_level log_level logging_config log_config_file max_log_len disable_access_log_for_endpoints
    otlp_traces_endpoint collect_detailed_traces show_hidden_metrics_for_version kv_cache_metrics_sample profiler_config
    custom_histogram_buckets jit_monitor_mode

    served_model_name max_logprobs h11_max_incomplete_event_size h11_max_header_count fingerprint_mode fingerprint_value
    cohere_format
""")
WITHOUT_EFFECT = _SWITCHES_WITHOUT_EFFECT | _SETTINGS_WITHOUT_EFFECT

# These are refused when they are on.
REFUSED_SWITCHES = _names("""
    skip_tokenizer_init enable_prompt_embeds disable_sliding_window enable_return_routed_experts enable_trace_replay
    mm_encoder_only enable_moe_shared_loras tokens_only return_tokens_as_token_ids enable_force_include_usage
    exclude_tools_when_tool_choice_none enable_per_request_metrics enable_tokenizer_info_endpoint enable_ssl_refresh
    headless grpc data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb
    guided_decoding_disable_any_whitespace guided_decoding_disable_additional_properties
""")
_REFUSED = _names("""
    hf_config_path model_weights model_class_overrides tokenizer_revision quantization_config kv_cache_dtype_skip_layers
    lora_target_modules logits_processors logits_processor_pattern pooler_config override_pooler_config watermark_config
    diffusion_config aux_output_config reasoning_config reasoning_parser reasoning_parser_plugin tool_parser_plugin
    io_processor_plugin tool_server scheduler_cls worker_extension_cls weight_transfer_config kv_transfer_config
    kv_events_config ec_transfer_config device_ids data_parallel_rank structured_outputs_config
    ssl_keyfile ssl_certfile ssl_ca_certs ssl_ciphers uds root_path middleware
""")
# These are refused, except with the listed values, which have no effect.
REFUSED_SETTINGS: dict[str, tuple[Any, ...]] = dict.fromkeys(_REFUSED, ()) | {
    "pipeline_parallel_size": (1,),
    "prefill_context_parallel_size": (1,),
    "data_parallel_size": (1,),
    "data_parallel_start_rank": (0,),
    "nnodes": (1,),
    "node_rank": (0,),
    "runner": ("auto", "generate"),
    "task": ("auto", "generate"),
    "convert": ("auto", "none"),
    "tokenizer_mode": ("auto", "hf", "slow", "mistral"),
    "config_format": ("auto", "hf", "mistral"),
    "worker_cls": ("auto",),
    "response_role": ("assistant",),
    "tool_strict_level": ("auto",),
    "per_request_spec_decode_metrics": ("none",),
    "ssl_cert_reqs": (0,),
    "hf_token": (True,),
}
# These keys of `speculative_config` change only how vLLM runs a proposer, or how much it proposes.
SPECULATIVE_KEYS_WITHOUT_EFFECT = _names("""
    attention_backend moe_backend code_revision disable_padded_drafter_batch disable_mqa_scorer disable_log_stats
    use_local_argmax_reduction suffix_decoding_max_spec_factor suffix_decoding_min_token_prob
""")
# These values of `load_format` choose only how vLLM reads the weights.
LOADERS = ("hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "pt", "npcache", "mistral")

# The log line or the refusal gives this advice beside the name.
ADVICE = {
    "download_dir": "HF_HOME sets the cache's place",
    "hf_token": "set HF_TOKEN",
    "pipeline_parallel_size": "tensor parallelism splits a model",
    "data_parallel_size": "serve and run-batch take it, as replicas",
    "device_ids": "set CUDA_VISIBLE_DEVICES",
    "root_path": "a Serve config has route_prefix",
    "return_tokens_as_token_ids": "a request can ask for it",
    "enable_force_include_usage": "a request can set stream_options.include_usage",
    **dict.fromkeys(("nnodes", "headless"), "start it once, on a Ray cluster of those nodes"),
    **dict.fromkeys(("ssl_keyfile", "ssl_certfile"), "end TLS in a proxy, or in a Serve config's http_options"),
}

NAMES = frozenset({*RENAMED, *NESTED, *WITHOUT_EFFECT, *REFUSED_SWITCHES, *REFUSED_SETTINGS})
# On a command line, a switch takes no value, a list takes any number, and every other option takes one.
SWITCHES = _SWITCHES_WITHOUT_EFFECT | REFUSED_SWITCHES
LISTS = _names("""
    cudagraph_capture_sizes cuda_graph_sizes numa_bind_nodes numa_bind_cpus cpu_offload_params offload_params
    sleep_preserve_parameter_names ignore_patterns allowed_media_domains limit_mm_per_prompt collect_detailed_traces
    served_model_name kv_cache_dtype_skip_layers lora_target_modules logits_processors hf_token
""")
SHORT_FLAGS = {
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dpb": "--data-parallel-backend",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
    "-asc": "--api-server-count",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "-ac": "--attention-config",
    "-cc": "--compilation-config",
    "-O": "--optimization-level",
}
