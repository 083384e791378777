"""Running out of memory, and other failures, with no GPU involved."""

import gc
import weakref

import numpy as np
import pytest

from adjudge.backends.cuda.failures import guarded, largest_that_fits
from adjudge.backends.reference import ReferenceExecutor
from adjudge.engine.engine import Engine
from adjudge.engine.job import Job
from adjudge.engine.packed import PackedBatcher
from adjudge.errors import DeviceError
from adjudge.plan.batch import pack
from adjudge.plan.ops import RowKind
from tests.backends.cuda.plans import encoder_layer

OUT_OF_MEMORY = [
    RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 14.56 GiB"),
    RuntimeError("CUDA error: out of memory\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("Triton Error [CUDA]: out of memory"),
    MemoryError(),
]


def raising(error):
    def work(*_):
        raise error

    return work


@pytest.mark.parametrize("error", OUT_OF_MEMORY)
def test_every_librarys_way_to_run_out_is_a_memory_error(error):
    with pytest.raises(MemoryError):
        guarded("GPU", raising(error))


def test_another_failure_is_one_line_that_names_the_gpu():
    with pytest.raises(DeviceError, match=r"^T4 failed: CUDA error: an illegal memory access; --device cpu [^\n]*$"):
        guarded("T4", raising(RuntimeError("CUDA error: an illegal memory access\nCompile with ...")))


def test_the_memory_of_a_failed_attempt_is_free_before_the_next():
    def work():
        held.append(weakref.ref(tensor := np.empty(1)))
        raise RuntimeError(f"out of memory with {len(tensor)} held")

    held = []
    gc.disable()
    try:
        with pytest.raises(MemoryError) as caught:
            guarded("GPU", work)
        assert caught.value and held[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("room", "tried"), [(9000, [8192]), (3000, [8192, 4096, 2048])])
def test_warm_up_settles_for_the_largest_batch_that_fits(room, tried):
    def prepare(tokens):
        attempts.append(tokens)
        if tokens > room:
            raise OUT_OF_MEMORY[0]

    attempts = []
    assert largest_that_fits("GPU", 8192, prepare) == tried[-1]
    assert attempts == tried


def test_warm_up_gives_up_when_nothing_fits_and_at_once_on_other_failures():
    with pytest.raises(MemoryError):
        largest_that_fits("GPU", 8192, raising(OUT_OF_MEMORY[0]))
    with pytest.raises(DeviceError, match="launch failure"):
        largest_that_fits("GPU", 8192, raising(RuntimeError("launch failure")))


class Cramped(ReferenceExecutor):
    """Has memory for 100 tokens."""

    def run(self, batch):
        fits = batch.rows(RowKind.TOKENS) <= 100
        return guarded(self.device, (lambda: ReferenceExecutor.run(self, batch)) if fits else raising(OUT_OF_MEMORY[0]))


def test_a_batch_that_does_not_fit_is_split_and_a_row_that_does_not_fails_alone():
    case, plan = encoder_layer()
    jobs = [Job([row]) for row in case.rows([60, 70, 101, 30, 40])]
    (engine := Engine(PackedBatcher([Cramped(plan)]))).submit(jobs)
    with pytest.raises(DeviceError, match="no memory for a row of 101 tokens"):
        jobs.pop(2).result()
    for job in jobs:
        expected = ReferenceExecutor(plan).run(pack(plan, job.sequences))
        np.testing.assert_allclose(job.result()[0][0], expected[0], atol=1e-6)
    engine.close()
