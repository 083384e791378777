"""Building the kernels in other ways than the installed one, and running tests on such a build."""

import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SUITE = [f"tests/backends/cpu/test_{name}.py" for name in ("ops", "decoder_ops", "extensions", "bf16")]
INTEGER_TESTS = "(int8 or integer or saturate or matrix_instructions or self_check)"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="needs Linux on x86-64")


def build(folder, *options):
    subprocess.run(["cmake", "-S", ROOT / "native", "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", str(os.cpu_count())], check=True)
    return str(folder / "adjudge_kernels.bin")


def cross_build(folder, system, compiler, *options, level="-O3"):
    """With the runner, and by default optimised as a wheel is. Returns `folder`."""
    target = f"-DCMAKE_SYSTEM_NAME={system}", f"-DCMAKE_CXX_COMPILER={compiler}"
    build(folder, *target, f"-DCMAKE_CXX_FLAGS={level} -DNDEBUG", "-DADJUDGE_RUNNER=ON", *options)
    return folder


def run_tests(*selection, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "-m", "not full and not verify", *selection]
    assert subprocess.run(command, cwd=ROOT, env=os.environ | environment).returncode == 0


def run_suite_through(runner, wanted, sample=1, **environment):
    """The tests of ops that match `wanted`, with plans run by the command `runner`."""
    plugin = "-p", "tests.support.foreign_kernels"
    run_tests(
        *plugin, f"--sample={sample}", *SUITE, "-k", wanted, ADJUDGE_RUNNER=shlex.join(map(str, runner)), **environment
    )
