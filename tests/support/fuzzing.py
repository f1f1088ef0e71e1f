"""A Schemathesis hook that keeps most bodies nearly valid. With every field fuzzed, few would reach the engine."""

import random

import schemathesis

VALID_BODIES = {
    "/v1/completions": {"prompt": "abc"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "abc"}], "max_tokens": 16},
    "/v1/messages": {"messages": [{"role": "user", "content": "abc"}], "max_tokens": 16},
    "/v1/responses": {"input": "abc", "max_output_tokens": 16},
    "/tokenize": {"prompt": "abc"},
}


@schemathesis.hook
def before_call(context, case, kwargs):
    """Replaces three bodies in four with a valid body that keeps two of the fuzzed fields."""
    rng = random.Random(repr(case.body))
    if case.path in VALID_BODIES and isinstance(case.body, dict) and rng.random() < 0.75:
        case.body = VALID_BODIES[case.path] | dict(rng.sample([*case.body.items()], min(2, len(case.body))))
