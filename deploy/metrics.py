"""Records one engine's metrics under vLLM's names, both in a Prometheus registry and in Ray's own metrics."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import quote

import prometheus_client as prometheus
import ray.util.metrics

from ..api.outputs import RequestOutput
from ..core.options import EngineOptions
from ..core.requests import Request
from ..core.stats import EngineStats, SpeculationStats
from .logs import ASCII_TEXT

SECONDS = [round(m * 10.0**e, 3) for e in range(-3, 4) for m in (1, 2.5, 5)]
_TOKENS = [m * 10**e for e in range(6) for m in (1, 2, 5)]
FINISH_REASONS = ("stop", "length", "abort")

HISTOGRAMS: dict[str, tuple[str, Sequence[float]]] = {
    "e2e_request_latency_seconds": ("From a request's arrival to its last token.", SECONDS),
    "time_to_first_token_seconds": ("From a request's arrival to its first token.", SECONDS),
    "inter_token_latency_seconds": ("Between two streamed outputs of a request.", SECONDS),
    "request_time_per_output_token_seconds": ("A request's decode time over its tokens after the first.", SECONDS),
    "request_queue_time_seconds": ("From a request's arrival to its first step.", SECONDS),
    "request_prefill_time_seconds": ("From a request's first step to its first token.", SECONDS),
    "request_decode_time_seconds": ("From a request's first token to its last.", SECONDS),
    "request_inference_time_seconds": ("From a request's first step to its last token.", SECONDS),
    "request_prompt_tokens": ("Tokens in a request's prompt.", _TOKENS),
    "request_generation_tokens": ("Tokens generated for a request.", _TOKENS),
    "request_max_num_generation_tokens": ("Tokens generated for a request's longest sample.", _TOKENS),
    "request_params_max_tokens": ("A request's max_tokens, cut to the room in the context.", _TOKENS),
    "request_params_n": ("A request's number of samples.", (1, 2, 5, 10, 20)),
    "iteration_tokens_total": ("Tokens that the target ran in a step.", _TOKENS),
}
_GAUGES = {
    "num_requests_running": "Sequences in the batch.",
    "num_requests_waiting": "Sequences waiting for a place in the batch.",
    "kv_cache_usage_perc": "The share in use of the target's fullest pool of KV blocks or states, from 0 to 1.",
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens admitted.",
    "prompt_tokens_computed": "Prompt tokens that the target ran, for all samples and after preemptions too.",
    "generation_tokens": "Tokens generated.",
    "request_success": "Samples that ended without an error.",
    "request_storage_failures": "Requests that got a 503 because their adapter's version could not be read.",
    "recorded_answers": "Answers that record_answers has written to storage.",
    "answer_recording_failures": "Attempts of record_answers to write to storage that failed.",
    "num_preemptions": "Times that a sequence gave up its KV blocks.",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found in the prefix cache.",
    "lora_cache_queries": "Prompts that came with an adapter.",
    "lora_cache_hits": "Prompts whose adapter was already in a slot on the device.",
    "spec_decode_num_drafts": "Proposals verified.",
    "spec_decode_num_draft_tokens": "Proposed tokens verified.",
    "spec_decode_num_accepted_tokens": "Proposed tokens accepted.",
    "spec_decode_num_accepted_tokens_per_pos": "Proposed tokens accepted, by their position in the proposal.",
    "spec_decode_source_draft_tokens": "Proposed tokens verified, by their source and their request's adapter.",
    "spec_decode_source_accepted_tokens": "Proposed tokens accepted, by their source and their request's adapter.",
    "spec_decode_own_draft_tokens": "Proposed tokens verified that came from their adapter's own draft.",
    "spec_decode_own_accepted_tokens": "Proposed tokens accepted that came from their adapter's own draft.",
    "spec_decode_draft_loads": "Times that an adapter's own draft was loaded on the draft actor.",
    "spec_decode_draft_evictions": "Times that an adapter's own draft left the draft actor to make room.",
    "spec_decode_draft_failures": "Adapters' own drafts that could not be read or run.",
}
_EXTRA_LABELS = {
    "request_success": ("finished_reason",),
    "spec_decode_num_accepted_tokens_per_pos": ("position",),
    "spec_decode_source_draft_tokens": ("source", "adapter"),
    "spec_decode_source_accepted_tokens": ("source", "adapter"),
    "spec_decode_own_draft_tokens": ("adapter",),
    "spec_decode_own_accepted_tokens": ("adapter",),
}
_CACHE_LABELS = (
    "block_size",
    "cache_dtype",
    "enable_prefix_caching",
    "gpu_memory_utilization",
    "kv_cache_size_tokens",
    "num_gpu_blocks",
)


def as_label(name: str) -> str:
    """Escapes a name's lone surrogates, which the exposition's UTF-8 cannot hold."""
    return name.encode(errors="backslashreplace").decode()


def _totals(stats: EngineStats) -> dict[str, int]:
    """Returns the engine's running totals, by the names of their counters."""
    return {
        "prompt_tokens": stats.num_prompt_tokens,
        "prompt_tokens_computed": stats.num_computed_prompt_tokens,
        "generation_tokens": stats.num_generation_tokens,
        "num_preemptions": stats.num_preemptions,
        "prefix_cache_queries": stats.prefix_cache_queries,
        "prefix_cache_hits": stats.prefix_cache_hits,
        "lora_cache_queries": stats.lora_cache_queries,
        "lora_cache_hits": stats.lora_cache_hits,
        "spec_decode_num_drafts": stats.speculation.num_drafts,
        "spec_decode_num_draft_tokens": stats.speculation.num_draft_tokens,
        "spec_decode_num_accepted_tokens": stats.speculation.num_accepted_tokens,
        "spec_decode_draft_loads": stats.num_draft_loads,
        "spec_decode_draft_evictions": stats.num_draft_evictions,
        "spec_decode_draft_failures": stats.num_draft_failures,
    }


def observations(previous: RequestOutput | None, output: RequestOutput) -> dict[str, float]:
    """Returns what a request's new output adds to the histograms, by their names. Without a token, that is nothing."""
    times = output.metrics
    first, last, scheduled = times.first_token_time, times.last_token_time, times.first_scheduled_time
    if first is None or last is None or scheduled is None:
        return {}
    if previous is None or previous.metrics.last_token_time is None:
        values = {"time_to_first_token_seconds": first - times.arrival_time}
    else:
        values = {"inter_token_latency_seconds": last - previous.metrics.last_token_time}
    if output.finished:
        lengths = [len(sample.token_ids) for sample in output.outputs]
        values |= {
            "e2e_request_latency_seconds": last - times.arrival_time,
            "request_queue_time_seconds": scheduled - times.arrival_time,
            "request_prefill_time_seconds": first - scheduled,
            "request_decode_time_seconds": last - first,
            "request_inference_time_seconds": last - scheduled,
            "request_prompt_tokens": len(output.prompt_token_ids),
            "request_generation_tokens": sum(lengths),
            "request_max_num_generation_tokens": max(lengths),
        }
        if max(lengths) > 1:
            values["request_time_per_output_token_seconds"] = (last - first) / (max(lengths) - 1)
    return values


def _name_list(names: Iterable[str]) -> str:
    """Joins names into one label. Gateways split it at commas, so a comma within a name is percent-encoded."""
    return ",".join(sorted({as_label(name).replace(",", "%2C") for name in names}))


class Metrics:
    """One engine's metrics. Request latencies come in through `observe`, and the engine's totals through `update`."""

    def __init__(self, model_name: str, engine: str, max_loras: int) -> None:
        self._labels = {"model_name": as_label(model_name), "engine": engine}
        self._max_loras = max_loras
        self._registry = prometheus.CollectorRegistry()
        self._pairs: dict[str, tuple[Any, Any]] = {}  # Each name maps to its Prometheus metric and its Ray metric.
        for name, (description, buckets) in HISTOGRAMS.items():
            self._declare("Histogram", name, description, {"buckets": buckets}, {"boundaries": list(buckets)})
        for kind, table in (("Gauge", _GAUGES), ("Counter", _COUNTERS)):
            for name, description in table.items():
                self._declare(kind, name, description, {}, {})
        # These two gauges are not mirrored into Ray, because Ray's series cannot be cleared.
        self._adapters = prometheus.Gauge(
            "vllm:lora_requests_info",
            "The adapters of open requests. The value is the time of the reading.",
            (*self._labels, "max_lora", "running_lora_adapters", "waiting_lora_adapters"),
            registry=self._registry,
        )
        self._cache_info = prometheus.Gauge(
            "vllm:cache_config_info",
            "The settings and the size of the KV cache, in the labels.",
            (*self._labels, *_CACHE_LABELS),
            registry=self._registry,
        )
        for reason in FINISH_REASONS:
            self.count_finish(reason, 0)
        self._previous_stats = EngineStats()
        self._previous_recording: Counter[str] = Counter()

    def _declare(
        self, kind: str, name: str, description: str, for_prometheus: dict[str, Any], for_ray: dict[str, Any]
    ) -> None:
        """Creates a metric in both libraries. `kind` is its class name, which the two have in common."""
        labels = (*self._labels, *_EXTRA_LABELS.get(name, ()))
        metric = getattr(prometheus, kind)(
            f"vllm:{name}", description, labels, registry=self._registry, **for_prometheus
        )
        mirror = getattr(ray.util.metrics, kind)(f"vllm_{name}", description, tag_keys=labels, **for_ray)
        self._pairs[name] = metric, mirror
        if name not in _EXTRA_LABELS:
            metric.labels(**self._labels)  # This creates the series, so that it shows before the first request.

    def _record(self, method: str, name: str, value: float, **labels: str) -> None:
        metric, mirror = self._pairs[name]
        getattr(metric.labels(**self._labels, **labels), method)(value)
        if value or method != "inc":  # Ray's counters raise on an increment of zero.
            # Ray takes only ASCII in a label, so other characters are percent-encoded.
            tags = {key: quote(text, ASCII_TEXT) for key, text in (self._labels | labels).items()}
            getattr(mirror, method)(value, tags)

    def count_storage_failure(self) -> None:
        self._record("inc", "request_storage_failures", 1)

    def update_recording(self, num_recorded: int, num_failures: int) -> None:
        """Brings the recorder's counters up to its running totals."""
        totals = Counter(recorded_answers=num_recorded, answer_recording_failures=num_failures)
        for name, count in (totals - self._previous_recording).items():
            self._record("inc", name, count)
        self._previous_recording = totals

    def count_finish(self, reason: str, count: int = 1) -> None:
        self._record("inc", "request_success", count, finished_reason=reason)

    def observe(self, previous: RequestOutput | None, output: RequestOutput) -> None:
        """Records the latency of a request's new output, and the request's totals if it has finished."""
        values = observations(previous, output)
        for name, value in values.items():
            self._record("observe", name, value)
        if values and output.finished:
            for sample in output.outputs:
                self.count_finish(str(sample.finish_reason))

    def observe_params(self, request: Request) -> None:
        """Records the settings of a request that has finished."""
        self._record("observe", "request_params_n", request.n)
        self._record("observe", "request_params_max_tokens", request.stopping.max_tokens)

    def describe_cache(self, options: EngineOptions, stats: EngineStats) -> None:
        """Sets `cache_config_info`, whose labels hold the values."""
        settings = (
            stats.block_size,
            options.kv_cache_dtype,
            options.enable_prefix_caching,
            options.gpu_memory_utilization,
            stats.num_kv_blocks * stats.block_size,
            stats.num_kv_blocks,
        )
        self._cache_info.clear()
        self._cache_info.labels(*self._labels.values(), *settings).set(1)

    def update(self, stats: EngineStats, running_adapters: Iterable[str], waiting_adapters: Iterable[str]) -> None:
        """Adds to each counter what the engine has counted since the last call, and sets the gauges."""
        previous = self._previous_stats
        self._previous_stats = stats
        for (name, total), before in zip(_totals(stats).items(), _totals(previous).values(), strict=True):
            self._record("inc", name, total - before)
        earlier = dict(enumerate(previous.speculation.num_accepted_tokens_per_pos))
        for at, total in enumerate(stats.speculation.num_accepted_tokens_per_pos):
            self._record("inc", "spec_decode_num_accepted_tokens_per_pos", total - earlier.get(at, 0), position=str(at))
        for adapter, speculation in stats.speculation_by_adapter.items():
            self._count_sources(adapter, speculation, previous.speculation_by_adapter.get(adapter, SpeculationStats()))
        for size in (Counter(stats.steps_by_size) - Counter(previous.steps_by_size)).elements():
            self._record("observe", "iteration_tokens_total", size)

        self._record("set", "num_requests_running", stats.num_running)
        self._record("set", "num_requests_waiting", stats.num_waiting)
        self._record("set", "kv_cache_usage_perc", stats.kv_cache_usage)
        if self._max_loras:
            self._adapters.clear()  # Otherwise every earlier combination of adapters would stay as a series.
            lists = [_name_list(names) for names in (running_adapters, waiting_adapters)]
            self._adapters.labels(*self._labels.values(), self._max_loras, *lists).set(time.time())

    def _count_sources(self, adapter: str, now: SpeculationStats, before: SpeculationStats) -> None:
        for source, total in now.by_source.items() if now.num_drafts > before.num_drafts else ():
            earlier = before.of_source(source)
            labels = {"source": source, "adapter": as_label(adapter)}
            proposed = total.num_draft_tokens - earlier.num_draft_tokens
            accepted = total.num_accepted_tokens - earlier.num_accepted_tokens
            self._record("inc", "spec_decode_source_draft_tokens", proposed, **labels)
            self._record("inc", "spec_decode_source_accepted_tokens", accepted, **labels)
        if proposed := now.own_draft.num_draft_tokens - before.own_draft.num_draft_tokens:
            accepted = now.own_draft.num_accepted_tokens - before.own_draft.num_accepted_tokens
            self._record("inc", "spec_decode_own_draft_tokens", proposed, adapter=as_label(adapter))
            self._record("inc", "spec_decode_own_accepted_tokens", accepted, adapter=as_label(adapter))

    def text(self) -> str:
        return prometheus.generate_latest(self._registry).decode()


def merge(texts: Iterable[str]) -> bytes:
    """Joins several engines' metrics into one exposition, since the format allows each metric family only once."""
    families: dict[str, str] = {}
    for text in texts:
        # A line break in a label is escaped, so each match is one family: its HELP and TYPE lines, then its samples.
        for header, name, samples in re.findall(r"^(# HELP (\S+) .*\n# TYPE .*\n)((?:[^#].*\n)*)", text, re.MULTILINE):
            if not name.endswith("_created"):
                families[name] = families.get(name, header) + samples
    return "".join(families.values()).encode()
