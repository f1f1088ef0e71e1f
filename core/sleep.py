"""The arguments of `sleep`, `wake_up` and `pause_generation`, which take vLLM's values."""

from collections.abc import Iterable
from numbers import Integral
from typing import Literal, get_args

from .errors import RequestError

PauseMode = Literal["abort", "wait", "keep"]  # The mode says what becomes of the requests that are open at the call.
Tag = Literal["weights", "kv_cache"]  # The parts of a worker's memory come back in this order.
TAGS: tuple[Tag, ...] = get_args(Tag)

DROPS_WEIGHTS = 2  # At this level of sleep no copy of the weights is kept. Level 0 frees nothing.
_SCHEDULING = "scheduling"  # In vLLM this tag ends a sleep of level 0, which any tag does here.


def check_level(level: object) -> None:
    if isinstance(level, bool) or not isinstance(level, Integral) or level not in range(DROPS_WEIGHTS + 1):
        raise RequestError(f"the sleep level must be 0, 1 or 2, not {level!r}", "level")


def check_mode(mode: object) -> None:
    if mode not in get_args(PauseMode):
        raise RequestError(f"mode must be 'abort', 'wait' or 'keep', not {mode!r}", "mode")


def read_tags(tags: Iterable[str] | None) -> set[Tag]:
    """Returns the parts that `wake_up` is asked for. No tags at all stand for every part."""
    given = list(tags) if isinstance(tags, Iterable) and not isinstance(tags, str) else [tags] * (tags is not None)
    for tag in given:
        if tag not in (*TAGS, _SCHEDULING):
            raise RequestError(f"each of the tags must be 'weights' or 'kv_cache', not {tag!r}", "tags")
    return {tag for tag in TAGS if tag in given or not given}
