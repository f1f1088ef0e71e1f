"""An engine's processes, from the titles that Ray gives them."""

import psutil


def actors():
    """By class."""
    found = {}
    for process in psutil.Process().children(recursive=True):
        try:
            title = "".join(process.cmdline()[:1])
        except psutil.Error:
            continue
        for name in ("SchedulerActor", "TargetActor", "DraftActor"):
            if title.startswith(f"ray::{name}"):
                found.setdefault(name, []).append(process)
    return found
