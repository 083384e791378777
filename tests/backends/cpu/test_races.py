"""The thread pool, and the way that kernels share out their work, under ThreadSanitizer."""

import subprocess

import pytest

from tests.support.native import build, on_x86, run_suite_through

pytestmark = [pytest.mark.verify, on_x86]

# GCC 12's runtime fails to start where the kernel randomises addresses widely.
FIXED_ADDRESSES = "setarch", "x86_64", "--addr-no-randomize"


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tsan")
    build(folder, "-DADJUDGE_SANITIZE=thread", "-DADJUDGE_RUNNER=ON", "-DCMAKE_CXX_COMPILER=g++")
    return folder


@pytest.fixture(autouse=True)
def first_race_is_fatal(monkeypatch):
    monkeypatch.setenv("TSAN_OPTIONS", "halt_on_error=1")


def stress(folder, *arguments):
    return subprocess.run([*FIXED_ADDRESSES, folder / "pool_stress", *arguments], capture_output=True, text=True)


def test_the_pool_runs_each_task_once_without_a_race(sanitized):
    done = stress(sanitized)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_race_between_tasks_is_seen(sanitized):
    assert "ThreadSanitizer: data race" in stress(sanitized, "racy").stderr


def test_no_op_has_a_race(sanitized):
    run_suite_through([*FIXED_ADDRESSES, sanitized / "runner"], "avx2 and the_reference")
