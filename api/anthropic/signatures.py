"""The `signature` of a thinking block. It proves nothing here, but carries reasoning that the block does not show."""

from base64 import b64decode, b64encode

_PREFIX = "outrider.v1."


def signature_for(hidden_reasoning: str) -> str:
    return _PREFIX + b64encode(hidden_reasoning.encode()).decode()


def reasoning_in(signature: str) -> str:
    """Returns the hidden reasoning, or "" for another server's signature. A damaged one raises ValueError."""
    if not signature.startswith(_PREFIX):
        return ""
    return b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
