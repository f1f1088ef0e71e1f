"""A hook for Schemathesis. With every field made up at once, nearly no request would get past the first check."""

import random

import schemathesis

SOUND = {
    "/v1/completions": {"prompt": "abc"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "abc"}], "max_tokens": 16},
    "/tokenize": {"prompt": "abc"},
}


@schemathesis.hook
def before_call(context, case, kwargs):
    """Three bodies in four keep only two of their made-up fields."""
    rng = random.Random(repr(case.body))
    if case.path in SOUND and isinstance(case.body, dict) and rng.random() < 0.75:
        case.body = SOUND[case.path] | dict(rng.sample([*case.body.items()], min(2, len(case.body))))
