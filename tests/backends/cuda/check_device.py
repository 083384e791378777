"""The code that only a GPU reaches, on fake ones whose kernels are interpreted. `test_isolated.py` runs this file."""

import errno
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
import torch
import triton
from triton.runtime.interpreter import InterpretedFunction

import adjudge
from adjudge.backends import open_executors
from adjudge.backends.cuda import device, program, tuning
from adjudge.backends.cuda.kernels.gemm import exact_gemm
from adjudge.backends.cuda.kernels.gemv import gemv
from adjudge.checkpoint.location import Location
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.errors import DeviceError
from adjudge.models.decoder import open_decoder
from adjudge.plan import ops
from adjudge.plan.batch import pack
from adjudge.plan.cache import CacheSize, Chunk, pack_chunks
from adjudge.plan.candidates import Draw
from tests.backends.cuda.fake_gpus import Machine
from tests.backends.cuda.plans import (
    assert_decodes_like_reference,
    assert_like_reference,
    decoder_layer,
    encoder_layer,
    open_cuda,
)
from tests.support import op_cases
from tests.support.decoders import random_decoder

CASE, PLAN = encoder_layer()
INTERPRET = InterpretedFunction.run


class Driver:
    def get_current_target(self):
        pass


@pytest.fixture
def machine(monkeypatch):
    """An H100, a T4 and an A100, with graphs for up to 64 tokens."""

    def run(kernel, *arguments, **options):
        machine.launch(lambda: INTERPRET(kernel, *arguments, **options), arguments)

    def tune(mode, *arguments):
        return replace(tuning.tune_for_interpreter(mode, 64), attention=tuning.tune(mode, *arguments).attention)

    machine = Machine(monkeypatch, 90, 75, 80)
    monkeypatch.setattr(InterpretedFunction, "run", run)
    monkeypatch.setattr(triton.runtime.driver, "_active", Driver())
    monkeypatch.setattr(device, "batch_tokens_for", lambda _: 64)
    monkeypatch.setattr(device, "tune", tune)
    return machine


def open_one(where="cuda", precision="auto", plan=PLAN):
    return closing(
        open_executors(plan, where, precision, 1, 1)[0] if where == "auto" else open_cuda(plan, precision, where)
    )


def allocations(machine):
    gc.collect()  # the interpreter keeps its arguments in cycles
    return len(machine.places)


def one_product():
    case = op_cases.Case("product")
    return case.trace.plan(case.linear(case.input(32), 48))


def wide_plan():
    """16 KiB a token in its largest buffer."""
    case = op_cases.Case("wide")
    return case.trace.plan(case.trace.gather_rows(case.input(4096)))


@pytest.mark.parametrize(("index", "precision"), [(0, "compensated"), (1, "fp32"), (1, "fp16"), (2, "fp16")])
def test_batches_replay_warm_graphs_and_touch_one_gpu(machine, index, precision):
    with open_one(f"cuda:{index}", precision) as executor, ThreadPoolExecutor(1) as fresh_thread:
        assert len(machine.graphs) == machine.replays == 2
        assert len({graph.pool for graph in machine.graphs}) == 1
        assert not any(stream.queue for stream in machine.streams.values())
        launches = machine.launches
        for lengths in [40, 20], [3], [50]:  # each leaves its integers in the buffers that the next one uses
            fresh_thread.submit(assert_like_reference, executor, CASE.rows(lengths)).result()
        assert (machine.launches, machine.replays) == (launches, 5)
        fresh_thread.submit(assert_like_reference, executor, CASE.rows([70, 30])).result()
        assert machine.launches > launches and machine.replays == 5
    assert machine.contexts == {index}
    assert (machine.thread.device, machine.current_stream().cuda_stream) == (0, 0)


@pytest.mark.parametrize("lengths", [([30], [20]), ([60], [10]), ([90], [60])])
def test_the_next_batch_is_queued_while_one_runs(machine, lengths):
    with open_one() as executor, ThreadPoolExecutor(2) as pool:
        machine.before_wait = threading.Barrier(2, timeout=300).wait  # nothing runs until both are queued
        list(pool.map(lambda each: assert_like_reference(executor, each), map(CASE.rows, lengths)))


def test_one_model_serves_while_another_captures(machine, monkeypatch):
    def launch(*arguments):
        if machine.thread.capture is not None:
            served.append(pool.submit(assert_like_reference, first, CASE.rows([9])).result())
        Machine.launch(machine, *arguments)

    served = []
    with open_one() as first, ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(machine, "launch", launch)
        with open_one(plan=wide_plan()):
            assert len(served) == 4


def test_replicas_answer_from_their_own_gpus_after_the_self_check(machine, caplog):
    with ExitStack() as stack:
        executors = [stack.enter_context(closing(each)) for each in open_executors(PLAN, "auto", "auto", 1, 3)]
        assert [each.device for each in executors] == ["Fake 90 (cuda:0)", "Fake 75 (cuda:1)", "Fake 80 (cuda:2)"]
    assert not caplog.records


def test_the_self_check_catches_a_gpu_that_drops_part_of_each_product(machine, monkeypatch, small, caplog):
    monkeypatch.setattr(program, "exact_gemm", lambda tune, out, x, w: exact_gemm(tune, out, x[..., :-1], w[:-1]))
    with adjudge.load(small) as model:
        assert model.backend == "cpu"
    assert "Fake 90 (cuda:0) failed its self-check" in caplog.text
    assert not allocations(machine)


@pytest.mark.parametrize("lengths", [[9], [70]], ids=["in a graph", "without one"])
def test_a_gpu_is_lost_only_if_it_fails_on_padding_too(machine, lengths):
    def wait():
        if errors:
            raise RuntimeError(errors.pop())

    with open_one() as executor:
        machine.before_wait = wait
        errors = ["CUDA error: invalid argument"]
        with pytest.raises(DeviceError, match="invalid argument"):
            executor.run(pack(PLAN, CASE.rows(lengths)))
        assert executor.lost() is None
        assert_like_reference(executor, CASE.rows(lengths))
        errors = ["CUDA error: an illegal memory access was encountered"] * 2
        with pytest.raises(DeviceError, match="illegal memory access"):
            executor.run(pack(PLAN, CASE.rows(lengths)))
        assert "illegal memory access" in executor.lost()


def test_a_decoders_prompts_and_steps_replay_graphs(machine):
    case, plan = decoder_layer()
    with open_one("auto", plan=plan) as executor:
        assert executor.backend == "cuda"
        executor.reserve_cache(CacheSize(pages=4, slots=3))  # as much as the next lines ask for
        launches, replays = machine.launches, machine.replays
        assert_decodes_like_reference(executor, case.sequences(20, 16), (15, 1, 1, 3))
        assert (machine.launches, machine.replays, len(machine.graphs)) == (launches, replays + 4, 5)
    assert not allocations(machine) and not machine.graphs


def test_warm_up_and_padding_write_nothing_to_the_cache_and_copies_take_their_turn(machine):
    def written(matrix):  # fresh memory is NaN
        return (~matrix.isnan()).sum(1).tolist()

    _, plan = decoder_layer()
    with open_one(precision="fp32", plan=plan) as executor:
        executor.reserve_cache(size := CacheSize(pages=4, slots=3))
        executor.run(pack_chunks(plan, size, [Chunk([1, 2, 3], 0, [2], slot=1)]))
        executor.copy_page(2, 3)
        executor.copy_slot(1, 2)
        executor.run(pack_chunks(plan, size, [Chunk([4], 3, [3], slot=2)]))
        assert written(executor._cache.pages) == [0, 0, 3 * 32, 4 * 32]
        assert written(executor._cache.slots) == [0, 3 * 32, 3 * 32]


def test_a_cache_that_does_not_fit_is_a_memory_error(machine):
    with open_one(plan=decoder_layer()[1]) as executor:
        machine.free_bytes, machine.largest_allocation = 2**30, 100 * executor.page_bytes
        assert executor.free_memory() == 2**29
        with pytest.raises(MemoryError):
            executor.reserve_cache(CacheSize(101))
    assert not allocations(machine)


@pytest.mark.parametrize("fault", ["memory for a context of 64 tokens", "failed its self-check"])
def test_auto_leaves_a_decoder_to_the_cpu_if_its_cache_has_no_room_or_its_steps_go_wrong(
    machine, monkeypatch, caplog, fault
):
    def short_in_steps(tune, out, x, norm, weight, *others):
        gemv(tune, out, x, norm, weight._replace(depth=16), *others)

    if "memory" in fault:
        machine.free_bytes = 2**29 + 1000
    else:
        monkeypatch.setattr(program, "gemv", short_in_steps)
    with open_one("auto", plan=decoder_layer()[1]) as executor:
        assert executor.backend == "cpu"
    assert fault in caplog.text and not allocations(machine)


@pytest.fixture(scope="module")
def qwen3_plan(tmp_path_factory):
    """Qwen3-0.6B's layers and vocabulary. Widths change no count, but values in a format of their own do."""
    sizes = {"num_hidden_layers": 28, "vocab_size": 151_936, "hidden_size": 16, "tie_word_embeddings": True}
    folder = random_decoder(tmp_path_factory.mktemp("qwen3"), "qwen3", dtype="F16", **sizes)
    return open_decoder(Location("qwen3", folder)).plan(64)


@pytest.mark.parametrize(("precision", "values_apart"), [("compensated", False), ("fp16", True)])
def test_a_token_takes_at_most_250_launches_and_64_streams_copy_under_a_megabyte(
    machine, qwen3_plan, precision, values_apart
):
    def apart(op):
        is_value = isinstance(op, ops.Linear) and "v_proj" in op.weight.name
        return replace(op, weight=Tensor("values", "F32", op.weight.to_float32())) if is_value else op

    machine.compute = False
    plan = replace(qwen3_plan, ops=tuple(map(apart, qwen3_plan.ops))) if values_apart else qwen3_plan
    with open_one(precision=precision, plan=plan) as executor:
        executor.reserve_cache(size := CacheSize(64))
        executor.launch(pack_chunks(plan, size, [Chunk([1], 0, [0], [0])]), [Draw()])
        queued = sum(len(stream.queue) for stream in machine.streams.values())  # copies too
        before = machine.bytes_to_host
        executor.launch(pack_chunks(plan, size, [Chunk([1], 0, [page], [0]) for page in range(64)]), [Draw()] * 64)
        print(f"{queued} launches for a token, and {machine.bytes_to_host - before:,} bytes for 64 streams")
        assert 28 * 4 < queued <= 250 and 0 < machine.bytes_to_host - before < 10**6


def test_cublas_keeps_no_workspace_of_a_closed_model_and_shares_none_with_a_graph(machine):
    with open_one(precision="fp16", plan=one_product()) as executor:
        for lengths in [70], [9]:
            assert_like_reference(executor, CASE.rows(lengths))
    assert not allocations(machine)


def test_no_two_models_share_a_stream(machine, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: None)
    plan = (case := op_cases.Case("least")).trace.plan(case.input(1))
    with ExitStack() as stack:
        stack.enter_context(open_one(plan=plan))
        with open_one(plan=plan):
            pass
        for _ in range(31):
            stack.enter_context(open_one(plan=plan))
        assert len({graph.stream for graph in machine.graphs}) == 32
        with pytest.raises(DeviceError, match="32 replicas"):
            open_one(plan=plan)


def test_warm_up_shrinks_the_batch_to_the_memory_and_longer_rows_fail_alone(machine, monkeypatch):
    monkeypatch.setattr(device, "batch_tokens_for", lambda _: 1024)
    machine.largest_allocation = 300 * 2**14
    with open_one(plan=(plan := wide_plan())) as executor:
        assert (executor.batch_tokens, len(machine.graphs)) == (256, 8)
        held = allocations(machine)
        with pytest.raises(MemoryError):
            executor.run(pack(plan, CASE.rows([301])))
        for length in 280, 20:
            assert_like_reference(executor, CASE.rows([length]))
        assert allocations(machine) == held


def test_running_out_inside_a_capture_ends_it_and_tries_again(machine, monkeypatch):
    def empty(shape, **options):
        if machine.thread.capture is not None and shape[1] > 256:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return machine.empty(shape, **options)

    monkeypatch.setattr(device, "batch_tokens_for", lambda _: 512)
    monkeypatch.setattr(torch, "empty", empty)
    with open_one(plan=wide_plan()) as executor:
        assert (executor.batch_tokens, len(machine.graphs)) == (256, 8)
        assert_like_reference(executor, CASE.rows([100]))


@pytest.mark.parametrize("room", [2**10, 100 * 2**14], ids=["weights", "batches"])
def test_a_model_that_does_not_fit_is_refused_and_leaves_nothing_behind(machine, monkeypatch, room):
    monkeypatch.setattr(device, "batch_tokens_for", lambda _: 512)
    machine.largest_allocation = room
    with pytest.raises(DeviceError, match=r"Fake 90 \(cuda:0\) has too little free memory") as caught:
        open_one(plan=wide_plan())
    assert caught.value and not allocations(machine)


def test_closing_frees_every_tensor_and_graph(machine):
    with open_one() as executor:
        assert_like_reference(executor, CASE.rows([10]))
        assert allocations(machine) and machine.graphs
    assert not allocations(machine) and not machine.graphs
    executor.close()


def test_summing_in_float16_is_refused_and_left_on(machine, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    with pytest.raises(DeviceError, match="allow_fp16_accumulation"):
        open_one(precision="fp16")
    with open_one():
        assert torch.backends.cuda.matmul.allow_fp16_accumulation


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        (RuntimeError("Failed to find C compiler."), "install gcc and Python's headers"),
        (OSError(errno.EROFS, "Read-only file system"), "set TRITON_CACHE_DIR"),
    ],
)
def test_what_triton_needs_is_named_before_weights_are_sent(machine, monkeypatch, error, fix):
    def fail(_):
        assert not allocations(machine)
        raise error

    monkeypatch.setattr(Driver, "get_current_target", fail)
    with pytest.raises(DeviceError, match=fix) as caught:
        open_one()
    assert caught.value.__cause__ is error
