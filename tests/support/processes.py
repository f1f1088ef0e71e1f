"""Finds an engine's processes by the titles that Ray gives them."""

import psutil


def actors(root=None, names=("SchedulerActor", "TargetActor", "DraftActor")):
    """Returns the actors' processes by class name. They are descendants of `root`, which defaults to this process."""
    found = {}
    for process in (root or psutil.Process()).children(recursive=True):
        try:
            title = "".join(process.cmdline()[:1])
        except psutil.Error:
            continue
        for name in names:
            if title.startswith(f"ray::{name}"):
                found.setdefault(name, []).append(process)
    return found


def has_ended(process):
    """Returns True for a zombie too, since a container may have no init process to reap it."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
