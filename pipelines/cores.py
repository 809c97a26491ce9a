"""How many cores this process may keep busy."""

import os
from contextlib import suppress
from pathlib import Path

_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # In version 2 of cgroups, and in 1.


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Unlike os.cpu_count, this respects a container's limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # No limit reads "max", or -1.
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
            cores = min(cores, max(1, quota // period)) if quota > 0 else cores
    return cores
