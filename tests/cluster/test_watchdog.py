import pytest

from outrider.cluster.watchdog import Watchdog
from outrider.core.requests import Finish, Update

TOKEN, DONE, FAILED = (
    Update(0, 0, (5,)),
    Update(0, 0, (5,), finish=Finish("stop")),
    Update(0, 0, finish=Finish("error")),
)


@pytest.mark.parametrize(
    ("before", "last", "is_forgiven"),
    [
        ([], DONE, True),
        ([], Update(0, 0, finish=Finish("abort")), False),
        ([DONE], FAILED, True),
        ([], FAILED, False),
        ([DONE, FAILED], FAILED, False),
        ([DONE, FAILED, TOKEN], FAILED, True),
    ],
)
def test_restarts_are_forgiven_only_while_the_target_serves_something(before, last, is_forgiven):
    watchdog = Watchdog(None, None, None, None, None)
    for update in before:
        watchdog.note(update)
    watchdog._restarts["target"] = 3
    watchdog.note(last)
    assert ("target" not in watchdog._restarts) == is_forgiven
