"""Triton decides when it is imported whether to compile or interpret, so each of these has a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

full, verify = pytest.mark.full, pytest.mark.verify
by_tier = pytest.mark.parametrize(
    "tier", [pytest.param("not verify", marks=full), pytest.param("verify", marks=verify)]
)


def run(file, *selection, interpreted):
    env = os.environ | {"TRITON_INTERPRET": str(int(interpreted))}
    command = [sys.executable, "-m", "pytest", "-qs", "-p", "no:cacheprovider", Path(__file__).with_name(file)]
    done = subprocess.run([*command, *selection], env=env, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and re.search(r"\d+ passed", done.stdout)


@by_tier
def test_the_gpu_tests_pass_on_the_interpreter(tier):
    run("test_gpu.py", "-m", tier, interpreted=True)


@by_tier
def test_the_gpu_tests_of_decoders_pass_on_the_interpreter(tier):
    run("test_gpu_decoders.py", "-m", tier, interpreted=True)


@by_tier
def test_interpreted_answers_are_the_official_runtimes(tier):
    run("check_parity.py", "-m", tier, interpreted=True)


@full
def test_graphs_streams_and_memory_on_fake_gpus():
    run("check_device.py", interpreted=True)


@pytest.mark.parametrize(
    "target",
    [
        pytest.param("sm_90", marks=full),
        *(pytest.param(f"sm_{capability}", marks=verify) for capability in (75, 80, 100, 120)),
        pytest.param("more", marks=verify),  # of a decoder's formats and heads
    ],
)
def test_kernels_compile(target):
    run("check_compiled.py", "-k", target, interpreted=False)
