"""The kernels beside the reference backend."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from adjudge.backends.reference import ReferenceExecutor
from adjudge.backends.webgpu import tuning
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.errors import DeviceError
from adjudge.models.blocks import rope_table
from adjudge.plan.batch import TokenSequence, pack, unpack
from adjudge.plan.trace import Trace
from tests.backends.cuda.plans import TOLERANCES, encoder_layer
from tests.support import op_cases

PRODUCTS = [name for name in op_cases.CASES if name.startswith(("linear", "sliced", "epilogue", "chain"))]
# Ragged in every dimension: one with a gate and a residual, and one with two panels of one weight.
SAMPLE = [
    "epilogue-function=gelu-gate=True-bias=True-fused=True",
    "linear-format=F16-depth=64-width=96-lengths=(16, 16)",
]


@pytest.fixture(params=tuning.GPU_TILES, ids=lambda tile: f"{tile.rows} rows")
def _gpu_tile(request, monkeypatch):
    """A software driver has a tile of its own, and a GPU takes the large ones only for large batches."""
    monkeypatch.setattr(tuning, "tiles_of", lambda _: (request.param,))


def run(executor, rows):
    return unpack(executor.plan, batch := pack(executor.plan, rows), executor.run(batch))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", op_cases.CASES)
def test_op_matches_the_reference(open_shared, name):
    op_cases.check(name, open_shared)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", SAMPLE)
def test_fp16_is_within_its_rounding(open_shared, name):
    op_cases.check(name, partial(open_shared, precision="fp16"), TOLERANCES["fp16"])


@pytest.mark.usefixtures("_gpu_tile")
@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", SAMPLE)
def test_each_gpu_tile(open_shared, name):
    op_cases.check(name, open_shared)


@pytest.mark.verify
@pytest.mark.usefixtures("_gpu_tile")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_each_gpu_tile_on_more_products(open_shared, precision):
    for name in dict.fromkeys(SAMPLE + PRODUCTS[3::7]):
        op_cases.check(name, partial(open_shared, precision=precision), TOLERANCES[precision])


def test_a_row_has_the_same_bits_alone_and_in_a_batch_that_outgrows_the_buffers(open_shared):
    case, plan = encoder_layer()
    executor = open_shared(plan)
    rows = case.rows([3, 70, executor.batch_tokens - 40, 33])
    alone = [run(executor, [row])[0] for row in rows]
    for own, batched in zip(alone, run(executor, rows), strict=True):
        assert [matrix.tobytes() for matrix in own] == [matrix.tobytes() for matrix in batched]


def test_a_batch_has_the_same_bits_when_its_dispatches_are_submitted_in_parts(open_shared, monkeypatch):
    case, plan = encoder_layer()
    executor, batch = open_shared(plan), pack(plan, case.rows([3, 270, 33]))
    whole = executor.run(batch)
    monkeypatch.setattr(tuning, "submission_flops", lambda _: 5 * 10**6)
    executor.run(pack(plan, case.rows([306])))  # so that nothing is left of the first results
    assert [matrix.tobytes() for matrix in executor.run(batch)] == [matrix.tobytes() for matrix in whole]


def test_a_row_of_nans_does_not_reach_its_neighbours(open_shared):
    case = op_cases.Case("nans")
    (table := case.tensor(3, 18)).data[2] = np.nan
    plan = case.trace.plan(case.trace.attention(*case.trace.embed(table, "ids").split(3), 1))
    rows = [TokenSequence([0], ids=ids) for ids in ([0, 1, 0], [2, 0], [1, 1])]
    assert [np.isnan(matrix).mean() for (matrix,) in run(open_shared(plan), rows)] == [0, 1, 0]


def test_a_table_of_the_multilingual_size_is_read_across_its_pieces(open_shared):
    table, piece = np.zeros((256_000, 768), np.float16), 2**27 // (2 * 768)
    ids = [255_999, 0, piece - 1, piece, 2 * piece, 2 * piece - 1, 100_000]
    table[ids] = np.random.default_rng(0).standard_normal((len(ids), 768))
    plan = (trace := Trace()).plan(trace.embed(Tensor("large", "F16", table), "ids"))
    np.testing.assert_array_equal(
        run(open_shared(plan), [TokenSequence([0], ids=ids)])[0][0], table[ids].astype(np.float32)
    )


@pytest.mark.parametrize("limit", [{"binding_bytes": 100 * 4 * 192}, {"grid_size": 25}])
def test_a_batch_past_the_adapters_limits_is_too_large_and_the_next_one_runs(open_shared, adapter, limit):
    case, plan = encoder_layer()
    executor = open_shared(plan := _with_short_rope(plan), adapter=replace(adapter, **limit))
    with pytest.raises(MemoryError):
        run(executor, case.rows([101]))
    rows = case.rows([100])
    np.testing.assert_allclose(run(executor, rows)[0][1], run(ReferenceExecutor(plan), rows)[0][1], atol=2e-5)


def _with_short_rope(plan):
    return replace(
        plan, ops=tuple(replace(op, table=op.table[:128]) if hasattr(op, "table") else op for op in plan.ops)
    )


def test_fp16_says_when_a_value_is_out_of_its_range(open_shared):
    case = op_cases.Case("overflow")
    executor = open_shared(case.trace.plan(case.linear(case.input(64, scale=1e6), 96)), "fp16")
    with pytest.raises(DeviceError, match="out of range for fp16; use --precision fp32"):
        run(executor, case.rows())


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (lambda case: case.trace.attention(*case.input(3 * 160).split(3), 1), "heads have over 128 values"),
        (lambda case: case.trace.rope(case.input(8), rope_table(100, 8, 4), interleaved=True), "RoPE"),
        (lambda case: case.trace.gather_columns([0], case.input(8)), "no GatherColumns op"),
        (lambda case: case.linear(case.input(1024), 1024), "random is larger than the 1 MiB that a kernel can read"),
    ],
)
def test_what_the_kernels_lack_is_refused_at_load(open_shared, adapter, output, cause):
    case = op_cases.Case("refused")
    with pytest.raises(DeviceError, match=cause):
        open_shared(case.trace.plan(output(case)), adapter=replace(adapter, binding_bytes=2**20))
