"""The runner behind `make test-gpu` and `make bench-gpu`."""

import os
import subprocess
import sys

import pytest

from tests.support.gpu_jobs import run_within


@pytest.mark.parametrize(
    ("seconds", "command", "problem"),
    [
        (300, ["true"], None),
        (300, ["false"], "failed with status 1"),
        (0.1, ["sleep", 300], "was stopped after 0 s"),
        (0, ["true"], "had no time left"),
    ],
)
def test_a_job_says_what_went_wrong(seconds, command, problem):
    assert run_within(seconds, command) == problem


@pytest.mark.full
@pytest.mark.parametrize("module", ["tests.backends.on_gpu", "benchmarks.gpu"])
def test_a_missing_gpu_is_a_failure(module):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-m", module], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "no NVIDIA GPU is visible\n")
