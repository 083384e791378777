import os
from types import SimpleNamespace

import pytest

from adjudge.backends.cpu.machine import default_threads, usable_memory
from adjudge.backends.cpu.self_check import chosen_isa
from adjudge.errors import SettingError

TWINS = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)
}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        (TWINS, 4),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/pod/task", "sys/fs/cgroup/pod/cpu.max": "300000 100000"}, 3),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "500000", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 5),
    ],
)
def test_default_threads_respect_affinity_twins_and_quotas(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert default_threads(tmp_path) == threads


def test_an_instruction_set_that_the_machine_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("ADJUDGE_ISA", "mmx")
    with pytest.raises(SettingError, match=r"'mmx'.*portable"):
        chosen_isa()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        ({"proc/meminfo": "MemFree: 1 kB\nMemAvailable:   8 kB\n", "sys/fs/cgroup/memory.max": "max"}, 8192),
        ({"proc/meminfo": "MemAvailable: 8 kB", "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000"}, 5000),
        ({"proc/meminfo": "MemAvailable: 8 kB", "proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/memory.max": "7"}, 7),
    ],
)
def test_usable_memory_is_the_tightest_limit(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_memory(tmp_path) == expected


@pytest.mark.parametrize(("values", "threads"), [({"hw.perflevel0.physicalcpu": "6\n"}, 6), ({}, 10)])
def test_on_a_mac_threads_are_for_the_fast_cores(tmp_path, monkeypatch, values, threads):
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    monkeypatch.setattr("subprocess.run", lambda command, **_: SimpleNamespace(stdout=values.get(command[-1], "")))
    assert default_threads(tmp_path) == threads
