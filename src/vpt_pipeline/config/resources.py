"""The cores and memory that this process may use, within the limits of its container or other cgroup.

The package imports this at start-up, also in the light install, so it cannot use Dask's or joblib's equivalents.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_CGROUPS_PATH = Path("/proc/self/cgroup")


def get_cpu_count() -> int:
    """Return the number of logical cores in the affinity mask, or the CPU quota (rounded up) if that is lower."""
    counts = [os.process_cpu_count() or 1]
    for fields in _read_cgroup_files("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"]):
        if fields[0].isdecimal():  # no quota is "-1" in version 1, and "max" in version 2
            counts.append(math.ceil(int(fields[0]) / int(fields[1])))
    return min(counts)


def get_memory_limit() -> int:
    """Return the bytes of physical memory, or the cgroup's limit if that is lower."""
    import psutil

    file_fields = _read_cgroup_files("memory", ["memory.limit_in_bytes"], ["memory.max"])
    limits = [int(fields[0]) for fields in file_fields if fields[0].isdecimal()]
    return min([psutil.virtual_memory().total, *limits])


def get_available_memory() -> int:
    """Return the host's available memory in bytes, capped at the memory limit minus this process's RSS."""
    import psutil

    return min(psutil.virtual_memory().available, get_memory_limit() - psutil.Process().memory_info().rss)


def limit_thread_pools() -> None:
    """Set OMP_NUM_THREADS to the CPU quota. Otherwise torch, BLAS and Arrow start a thread per host core."""
    if (cpu_count := get_cpu_count()) < (os.process_cpu_count() or 1):
        os.environ.setdefault("OMP_NUM_THREADS", str(cpu_count))


def _read_cgroup_files(controller: str, v1_names: list[str], v2_names: list[str]) -> Iterator[list[str]]:
    """Yield the whitespace-separated fields of the named files, for this process's cgroup and each ancestor."""
    try:
        memberships = os.fsdecode(PROCESS_CGROUPS_PATH.read_bytes()).splitlines()
    except OSError:  # not Linux
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        if controllers:
            mount_point, names = CGROUP_ROOT / controller, v1_names
        else:
            mount_point, names = CGROUP_ROOT, v2_names
        group_path = Path(group.lstrip("/"))
        # A container may mount its own cgroup as the root, in which case only the last of these exists.
        for directory in (group_path, *group_path.parents):
            with suppress(OSError):
                contents = [(mount_point / directory / name).read_text("ascii") for name in names]
                yield " ".join(contents).split()
