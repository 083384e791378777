"""The tests that need a GPU, within eight minutes: `make test-gpu`. Arguments go to pytest.

Most run on every core, whole models first. Those that may spoil a CUDA context have a process each, beside them. This
module is also the pytest plugin of those runs.
"""

import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

_SECONDS = 450  # which leaves time to install, and to stop
_ENCODERS, _DECODERS = "tests/backends/cuda/test_gpu.py", "tests/backends/cuda/test_gpu_decoders.py"
_FILES = [_ENCODERS, _DECODERS, *(f"tests/backends/webgpu/test_{name}.py" for name in ("models", "ops", "failures"))]
_RISKY = [
    "test_a_gpu_goes_on_after_running_out_of_memory",
    "test_graphs_outlive_other_models_and_torchs_housekeeping",
    "test_closing_gives_the_memory_back",
]
_SANITIZED = [
    f"{_ENCODERS}::test_each_encoder_architecture[deberta-v2-compensated]",
    f"{_DECODERS}::test_a_prompt_and_then_single_tokens_give_the_references_logits[qwen3_5_moe-compensated]",
    f"{_DECODERS}::test_integer_products_of_a_step_keep_float32s_accuracy_beside_an_outlier[Q6_K]",
    f"{_DECODERS}::test_candidates_are_the_largest_logits_and_guesses_the_samplers_tokens",
]
_FIRST = "test_answers", "test_each_encoder", "test_a_prompt_and", "test_replies", "test_candidates", "test_integer"
_NEED_THE_HUB = "test_base_stand_in", "test_classifiers"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def rank(item):
        first = [place for place, start in enumerate(_FIRST) if item.name.startswith(start)]
        return first[0] if first else len(_FIRST) + bool(item.get_closest_marker("verify"))

    offline = (item for item in items if "tiny" not in item.fixturenames and not item.name.startswith(_NEED_THE_HUB))
    items[:] = sorted(offline, key=rank)


def pytest_runtest_logreport(report):
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:  # at once, in case time runs out
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext[-1500:]}", flush=True)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown():
    """An illegal address fails every later call of its process. The worker ends, and xdist starts another."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


def main(arguments):
    from adjudge.backends.cuda.driver import list_gpus
    from tests.backends.cuda.plans import INTERPRETED
    from tests.support.gpu_jobs import prepare_environment, run_within

    if not INTERPRETED and not list_gpus():
        sys.exit("no NVIDIA GPU is visible")
    prepare_environment()
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    deadline = time.monotonic() + _SECONDS
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "tests.backends.on_gpu", "--tb=short"]
    workers = max(1, min(14, len(os.sched_getaffinity(0)) - 2))
    parallel = ["-n", workers, "--dist", "load", "--maxschedchunk", 1, "--max-worker-restart", 50, "-rfEP"]
    alone = {name: [*command, f"{_ENCODERS}::{name}"] for name in _RISKY}
    if shutil.which("compute-sanitizer"):
        alone["compute-sanitizer"] = ["compute-sanitizer", "--error-exitcode", 1, *command, *_SANITIZED]

    def run_alone(job):
        with tempfile.TemporaryFile("w+") as output:
            problem = run_within(deadline - time.monotonic(), job, stdout=output, stderr=output)
            output.seek(0)
            if problem:
                print(output.read()[-3000:], flush=True)
        return problem

    with ThreadPoolExecutor(2) as pool:
        others = pool.map(run_alone, alone.values())
        left_out = [f"--deselect={_ENCODERS}::{name}" for name in _RISKY]
        problems = {"the parallel run": run_within(_SECONDS, [*command, *parallel, *_FILES, *left_out, *arguments])}
        problems |= zip(alone, others, strict=True)
    for name, problem in problems.items():
        print(f"{name} {problem or 'passed'}")
    sys.exit(any(problems.values()))


if __name__ == "__main__":
    main(sys.argv[1:])
