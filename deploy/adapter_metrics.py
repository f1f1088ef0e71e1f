"""Counts one engine's requests, errors, tokens, latencies, loads and evictions by adapter.

These series far outnumber the others. So a replica keeps and publishes plain numbers, and only a scrape turns them into
text. They are not mirrored into Ray, whose series cannot be removed.
"""

import time
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from math import inf
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from ..api.outputs import RequestOutput
from ..core.stats import OTHER_ADAPTERS, EngineStats
from .metrics import FINISH_REASONS, HISTOGRAMS, SECONDS, as_label, observations

BASE_MODEL = ""
UNKNOWN_MODEL = "(unknown)"  # This label takes the requests whose `model` is not known to exist.
IDLE_S = 600.0  # Once all labels are taken, an adapter that has been idle for this long gives up its own.

_HISTOGRAMS = (
    "time_to_first_token_seconds",
    "e2e_request_latency_seconds",
    "request_time_per_output_token_seconds",
    "request_queue_time_seconds",
)
_BOUNDS = [floatToGoString(bound) for bound in (*SECONDS, inf)]
_COUNTERS = {
    "requests": "Requests that have ended, in any way.",
    "request_errors": "Requests that were refused or failed.",
    "request_success": "Samples that ended without an error.",
    "prompt_tokens": "Tokens in the prompts that got an output.",
    "generation_tokens": "Tokens generated.",
    "spec_decode_num_drafts": "Proposals verified.",
    "spec_decode_num_draft_tokens": "Proposed tokens verified.",
    "spec_decode_num_accepted_tokens": "Proposed tokens accepted.",
    "loads": "Times that the adapter was loaded into a slot on the device.",
    "evictions": "Times that the adapter lost its slot to another.",
}
# These counters have one more label. All its values start at 0, so that Prometheus sees the first increase.
_SPLITS = {
    "request_errors": ("cause", ("adapter", "engine", "overload", "request")),
    "request_success": ("finished_reason", FINISH_REASONS),
}

Snapshot = dict[str, Any]
"""One replica's labels and counts, in a form that JSON can hold."""


def _zero_counters() -> dict[str, dict[str, int]]:
    return {name: dict.fromkeys(_SPLITS[name][1] if name in _SPLITS else [""], 0) for name in _COUNTERS}


@dataclass(slots=True)
class _Counts:
    """The values of one `adapter` label. A counter's inner key is the value of its further label, or "" without one."""

    counters: dict[str, dict[str, int]] = field(default_factory=_zero_counters)
    buckets: dict[str, list[int]] = field(default_factory=lambda: {name: [0] * len(_BOUNDS) for name in _HISTOGRAMS})
    sums: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_HISTOGRAMS, 0.0))
    used_at: float = -inf

    def add(self, name: str, count: int = 1, split: str = "") -> None:
        values = self.counters[name]
        values[split] = values.get(split, 0) + count

    def copy_values(self) -> dict[str, Any]:
        return {
            "counters": {name: values.copy() for name, values in self.counters.items()},
            "histograms": {name: (self.buckets[name].copy(), self.sums[name]) for name in _HISTOGRAMS},
        }


def _engine_totals(stats: EngineStats) -> dict[str, Mapping[str, int]]:
    """Returns the engine's running totals, by the names of their counters and then by adapter."""
    speculation = stats.speculation_by_adapter.items()
    return {
        "spec_decode_num_drafts": {name: counts.num_drafts for name, counts in speculation},
        "spec_decode_num_draft_tokens": {name: counts.num_draft_tokens for name, counts in speculation},
        "spec_decode_num_accepted_tokens": {name: counts.num_accepted_tokens for name, counts in speculation},
        "loads": stats.lora_loads_by_adapter,
        "evictions": stats.lora_evictions_by_adapter,
    }


class AdapterMetrics:
    """At most `max_labels` adapters have series of their own. Callers pass only names of adapters that exist.

    The `initial` adapters have series from the start, but until their first request any other may take their place.
    """

    def __init__(self, model_name: str, engine: str, max_labels: int, initial: Iterable[str] = ()) -> None:
        self._labels = {"model_name": as_label(model_name), "engine": engine}
        self._max_labels = max_labels
        self._shared = {name: _Counts() for name in (BASE_MODEL, UNKNOWN_MODEL, OTHER_ADAPTERS)}
        names = [as_label(name) for name in initial if name not in self._shared][:max_labels]
        self._own = OrderedDict((name, _Counts()) for name in names)  # The least recently used comes first.
        self._previous_totals = _engine_totals(EngineStats())

    def _counts(self, adapter: str) -> _Counts:
        """Returns the counts that the adapter's events go to, and gives it a label if there is room."""
        label = as_label(adapter)
        if label in self._shared:
            return self._shared[label]
        now = time.monotonic()
        if label not in self._own:
            if len(self._own) == self._max_labels:
                if not self._own or now - next(iter(self._own.values())).used_at < IDLE_S:
                    return self._shared[OTHER_ADAPTERS]
                self._own.popitem(last=False)
            self._own[label] = _Counts()
        self._own.move_to_end(label)
        self._own[label].used_at = now
        return self._own[label]

    def count_request(self, adapter: str, error_cause: str | None, num_aborted: int = 0) -> None:
        """Counts a request that has ended. `num_aborted` is the number of samples that its client did not wait for."""
        counts = self._counts(adapter)
        counts.add("requests")
        counts.add("request_success", num_aborted, "abort")
        if error_cause is not None:
            counts.add("request_errors", split=error_cause)

    def observe(self, previous: RequestOutput | None, output: RequestOutput) -> None:
        """Records the tokens and the latencies of a request's new output."""
        counts = self._counts(output.lora_request.lora_name if output.lora_request else BASE_MODEL)
        num_new = sum(len(sample.token_ids) for sample in output.outputs)
        if previous is None:
            counts.add("prompt_tokens", len(output.prompt_token_ids))
        else:
            num_new -= sum(len(sample.token_ids) for sample in previous.outputs)
        counts.add("generation_tokens", num_new)
        if not output.finished and previous is not None and previous.metrics.last_token_time is not None:
            return  # Only the first token and the end add to these histograms.
        values = observations(previous, output)
        for name in values.keys() & _HISTOGRAMS:
            counts.buckets[name][bisect_left(SECONDS, values[name])] += 1
            counts.sums[name] += values[name]
        if values and output.finished:
            for sample in output.outputs:
                counts.add("request_success", split=str(sample.finish_reason))

    def update(self, stats: EngineStats) -> None:
        """Adds what the engine has counted since the last call."""
        totals = _engine_totals(stats)
        for name, by_adapter in totals.items():
            for adapter, total in by_adapter.items():
                if (count := total - self._previous_totals[name].get(adapter, 0)) > 0:
                    self._counts(adapter).add(name, count)
        self._previous_totals = totals

    def snapshot(self) -> Snapshot:
        by_adapter = {label: counts.copy_values() for label, counts in (self._shared | self._own).items()}
        return {"labels": self._labels, "by_adapter": by_adapter}


@dataclass(frozen=True)
class _Replicas(Collector):
    snapshots: list[Snapshot]

    def collect(self) -> Iterator[Metric]:
        """Yields each metric with every replica's series. A replica of another release may lack some metrics."""
        keys = ["model_name", "engine", "adapter"]
        rows = [
            ([snapshot["labels"]["model_name"], snapshot["labels"]["engine"], adapter], values)
            for snapshot in self.snapshots
            for adapter, values in snapshot["by_adapter"].items()
        ]
        for name, description in _COUNTERS.items():
            further = [_SPLITS[name][0]] if name in _SPLITS else []
            counter = CounterMetricFamily(f"vllm:adapter_{name}", description, labels=keys + further)
            for labels, values in rows:
                for split, count in values["counters"].get(name, {}).items():
                    counter.add_metric([*labels, split] if further else labels, count)
            yield counter
        for name in _HISTOGRAMS:
            histogram = HistogramMetricFamily(f"vllm:adapter_{name}", HISTOGRAMS[name][0], labels=keys)
            for labels, values in rows:
                if name in values["histograms"]:
                    buckets, total = values["histograms"][name]
                    histogram.add_metric(labels, list(zip(_BOUNDS, accumulate(buckets), strict=True)), total)
            yield histogram


def adapter_exposition(snapshots: Iterable[Snapshot]) -> bytes:
    """Writes several replicas' counts in Prometheus's text format."""
    return generate_latest(_Replicas(list(snapshots)))
