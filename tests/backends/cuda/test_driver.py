"""The commands on a machine whose NVIDIA driver is `libcuda.c`."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def adjudge(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    headers = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{headers}", source, "-o", folder / "libcuda.so.1"], check=True)

    def adjudge(driver, *arguments):
        no_vulkan = {"VK_ICD_FILENAMES": str(folder / "absent.json")}
        env = os.environ | no_vulkan | {"LD_LIBRARY_PATH": str(folder), "FAKE_DRIVER": driver}
        return subprocess.run([sys.executable, "-m", "adjudge", *arguments], env=env, capture_output=True, text=True)

    return adjudge


def test_info_lists_every_gpu(adjudge):
    assert json.loads(adjudge("working", "info", "--json").stdout)["gpus"] == {
        "cuda:0": {
            "name": "Tesla T4",
            "capability": "7.5",
            "multiprocessors": 40,
            "memory_mib": 16384,
            "precisions": ["fp32", "fp16"],
        },
        "cuda:1": {
            "name": "NVIDIA H100",
            "capability": "9.0",
            "multiprocessors": 132,
            "memory_mib": 81920,
            "precisions": ["fp32", "compensated", "fp16", "bf16"],
        },
    }
    table = adjudge("working", "info").stdout
    assert "Tesla T4" in table and "NVIDIA H100" in table


@pytest.mark.parametrize(("driver", "warning"), [("no device", ""), ("stub", ""), ("mismatch", "driver mismatch")])
def test_info_goes_on_without_gpus(adjudge, driver, warning):
    done = adjudge(driver, "info", "--json")
    assert json.loads(done.stdout)["gpus"] == {}
    assert warning in done.stderr and len(done.stderr.splitlines()) == bool(warning)


@pytest.mark.parametrize(("driver", "reason"), [("working", "torch"), ("mismatch", "driver mismatch")])
def test_auto_answers_on_the_cpu_and_says_why(adjudge, small, driver, reason):
    done = adjudge(driver, "ask", small, "--state", "Hello", "--question", "Is it polite?", "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["answers"]
    (line,) = done.stderr.splitlines()
    assert "using the CPU, not the GPU" in line and reason in line
