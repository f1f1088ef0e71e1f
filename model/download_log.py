"""Reports a download in whole log lines, where there is no terminal for the hub's progress bars."""

import io
import logging
from typing import Any

from tqdm import tqdm

logger = logging.getLogger(__name__)

_LOG_EVERY_S = 10.0
_FORMAT = "{percentage:.0f}% of {total_fmt}B, {rate_fmt}, {remaining} left"


class DownloadLog(tqdm):  # type: ignore[type-arg]
    """A `tqdm_class` for the hub's client. It logs a file's start, its progress at intervals, and its end."""

    def __init__(self, *, desc: str, total: int | None, initial: int = 0, **_: Any) -> None:
        # The client describes a file by its name or the end of its URL, and a Xet download adds its stage.
        self._filename = desc.partition(": ")[0].rpartition("/")[2]
        self._logged_bytes: float | None = None
        super().__init__(
            total=total,
            initial=initial,
            file=io.StringIO(),
            mininterval=_LOG_EVERY_S,
            miniters=1,
            unit="B",
            unit_scale=True,
            bar_format=_FORMAT if total else "{n_fmt}B, {rate_fmt}",
        )

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.n == self._logged_bytes:
            return
        self._logged_bytes = self.n
        if self.n:
            logger.info("downloading %s: %s", self._filename, self)
        else:
            logger.info("downloading %s", self._filename)

    def update_transfer(self, num_bytes: int) -> None:
        """Ignores the bytes on the network. A Xet download opens a second bar for them if this method is missing."""

    def set_transfer_postfix_str(self, text: str, refresh: bool = True) -> None:
        """Ignores the network's speed, which a Xet download reports with those bytes."""
