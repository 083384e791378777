"""What this machine's processor is, and how much of it the process may use."""

import math
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from adjudge.backends.cpu.abi import supported_isas
from adjudge.errors import SettingError, quote


def wanted_isa() -> str:
    """Returns the instruction set that ADJUDGE_ISA names, or else the fastest."""
    supported = supported_isas()
    isa = os.environ.get("ADJUDGE_ISA", "").lower() or supported[-1]
    if isa not in supported:
        raise SettingError(f"ADJUDGE_ISA is {quote(isa)}, and this machine runs only {', '.join(supported)}")
    return isa


def processor_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return _sysctl("machdep.cpu.brand_string") or platform.processor() or platform.machine()


def default_threads(root: Path = Path("/")) -> int:
    """One for each physical core in the affinity mask, within the cgroup's quota. A core's twin adds no vector unit.

    Of Apple's cores only the fast ones count, since every op waits for its slowest task.
    """
    if sys.platform == "win32":
        import psutil

        return int(psutil.cpu_count(logical=False) or os.cpu_count() or 1)
    fast = _sysctl("hw.perflevel0.physicalcpu")
    if fast.isdigit():
        return int(fast)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {_read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed}
    return max(1, math.floor(min(len(cores), _quota(root))))


def _quota(root: Path) -> float:
    """In cores: the tightest limit of the process's cgroup and those above it."""
    top = root / "sys/fs/cgroup"
    limits = [f"{_read(top / 'cpu/cpu.cfs_quota_us')} {_read(top / 'cpu/cpu.cfs_period_us')}", _read(top / "cpu.max")]
    limits += [_read(group / "cpu.max") for group in _own_cgroups(root)]
    quota = math.inf
    for limit in limits:
        with suppress(ValueError):  # absent, or "max"
            runtime, period = map(int, limit.split())
            quota = min(quota, runtime / period) if runtime > 0 else quota
    return quota


def usable_memory(root: Path = Path("/")) -> int | None:
    """In bytes: what the system says it can give without swapping, within the cgroups' limits.

    None on macOS, which compresses memory, so that what is free says little about what fits.
    """
    if sys.platform == "win32":
        import psutil

        return int(psutil.virtual_memory().available)
    top = root / "sys/fs/cgroup"
    files = [top / "memory/memory.limit_in_bytes", *(group / "memory.max" for group in (top, *_own_cgroups(root)))]
    limits = [int(text) for text in map(_read, files) if text.isdigit()]
    available = re.search(r"MemAvailable: *(\d+) kB", _read(root / "proc/meminfo"))
    if available:
        limits.append(1024 * int(available[1]))
    return min(limits, default=None)


def _own_cgroups(root: Path) -> list[Path]:
    """The folders of the process's cgroup and those above it."""
    lines = _read(root / "proc/self/cgroup").splitlines()
    groups = (Path(line.removeprefix("0::/")) for line in lines if line.startswith("0::/"))
    return [root / "sys/fs/cgroup" / folder for group in groups for folder in (group, *group.parents)]


def _sysctl(name: str) -> str:
    """Empty where macOS has no such value, and on other systems."""
    if sys.platform == "darwin":
        with suppress(OSError):
            return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()
    return ""


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
