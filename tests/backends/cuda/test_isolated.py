"""Triton decides when it is imported whether to compile or interpret, so each of these has a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

full, verify = pytest.mark.full, pytest.mark.verify
SAMPLE = "--sample", "5", "-m", "not verify"
by_tier = pytest.mark.parametrize(
    "selection", [pytest.param(SAMPLE, marks=full, id="a sample"), pytest.param((), marks=verify, id="all")]
)


def run(file, *selection, interpreted):
    env = os.environ | {"TRITON_INTERPRET": str(int(interpreted))}
    command = [sys.executable, "-m", "pytest", "-qs", "-p", "no:cacheprovider", Path(__file__).with_name(file)]
    done = subprocess.run([*command, *selection], env=env, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and re.search(r"\d+ passed", done.stdout)


@by_tier
def test_the_gpu_tests_pass_on_the_interpreter(selection):
    run("test_gpu.py", *selection, interpreted=True)


@by_tier
def test_the_gpu_tests_of_decoders_pass_on_the_interpreter(selection):
    run("test_gpu_decoders.py", *selection, interpreted=True)


@by_tier
def test_interpreted_answers_are_the_official_runtimes(selection):
    run("check_parity.py", *selection, interpreted=True)


@by_tier
def test_graphs_streams_and_memory_on_fake_gpus(selection):
    run("check_device.py", *selection, interpreted=True)


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(
            "sm_90 and (compensated and every_kernel or test_decoder_kernels or notice)", marks=full, id="a sample"
        ),
        *(pytest.param(f"sm_{capability}", marks=verify) for capability in (75, 80, 90, 100, 120)),
        pytest.param("more", marks=verify),  # of a decoder's formats and heads
    ],
)
def test_kernels_compile(target):
    run("check_compiled.py", "-k", target, interpreted=False)
