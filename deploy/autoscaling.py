"""Scales the engines by their queues. Serve sends this module to its controller by value, so it imports only Ray."""

from typing import Any

from ray.serve.config import AutoscalingContext

NUM_SEQUENCES = "num_sequences"  # Each replica reports the sequences that run or wait in its engine under this name.


def follow_engine_queue(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Returns how many engines would have `target_ongoing_requests` sequences each. Serve adds its delays and bounds.

    Serve's own policy counts requests, although one may hold thousands of prompts or samples. That count remains the
    floor, since it includes the requests that have yet to reach an engine.
    """
    if not context.current_num_replicas:  # Serve itself starts the first replica when a request comes.
        return context.target_num_replicas, {}
    num_sequences = sum((context.aggregated_metrics or {}).get(NUM_SEQUENCES, {}).values())
    load = max(num_sequences + context.total_queued_requests, context.total_num_requests)
    config: Any = context.config
    return load / config.get_target_ongoing_requests(), {}
