"""Prints the replicas' log lines as those of `outrider serve` itself, without the prefix that Ray would give them."""

import logging
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..api.engine import summary
from ..cluster import ray_internals
from ..core.logs import LINE_PREFIX

_SUMMARYS_END = re.compile(rf"{LINE_PREFIX}(replica \w+: )?{summary.LAST_TOPIC}")
_FORWARDING_S = 5  # Ray has this long to forward a line. It never does if its log_to_driver is off.


class ReplicaLines:
    """Prints lines to stderr, and counts the engines' summaries among them."""

    def __init__(self) -> None:
        self._num_summaries = 0
        self._changed = threading.Condition()

    def print(self, line: str) -> None:
        sys.stderr.write(f"{line}\n")
        if _SUMMARYS_END.match(line):
            with self._changed:
                self._num_summaries += 1
                self._changed.notify_all()

    def wait_for_summaries(self, count: int) -> None:
        """Waits until that many engines' summaries are printed, so that the URL comes after them."""
        if summary.logger.isEnabledFor(logging.INFO):
            with self._changed:
                self._changed.wait_for(lambda: self._num_summaries >= count, _FORWARDING_S)


@contextmanager
def printing_replica_lines() -> Iterator[ReplicaLines]:
    """Takes Outrider's lines from all that Ray forwards. Ray prints the rest, such as a worker's traceback."""
    lines = ReplicaLines()
    with ray_internals.taking_worker_lines(LINE_PREFIX, lines.print):
        yield lines
