"""An engine's processes, from the titles that Ray gives them."""

import psutil


def actors(root=None, names=("SchedulerActor", "TargetActor", "DraftActor")):
    """By class, among the descendants of that process or of this one."""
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
    """In a container, no one may reap an orphan."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
