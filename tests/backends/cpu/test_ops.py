import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adjudge.backends.cpu.abi import supported_isas
from adjudge.backends.cpu.executor import CpuExecutor
from adjudge.backends.reference import ReferenceExecutor
from adjudge.checkpoint.weights.formats import PLAIN_FORMATS
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.plan.batch import TokenSequence, pack, unpack
from adjudge.plan.trace import Trace
from tests.support import op_cases

pytestmark = pytest.mark.parametrize("isa", supported_isas())


def run(plan, rows, threads, isa):
    batch = pack(plan, rows)
    return unpack(plan, batch, CpuExecutor(plan, threads, isa).run(batch))


@pytest.mark.parametrize("name", op_cases.CASES)
def test_op_matches_the_reference(name, isa):
    op_cases.check(name, lambda plan: CpuExecutor(plan, 2, isa))


@pytest.mark.parametrize("name", op_cases.CASES)
def test_a_row_has_the_same_bits_alone_and_in_a_batch_on_more_threads(name, isa):
    plan, rows = op_cases.build(name)
    for row, batched in zip(rows, run(plan, rows, 5, isa), strict=True):
        (alone,) = run(plan, [row], 1, isa)
        assert [matrix.tobytes() for matrix in alone] == [matrix.tobytes() for matrix in batched]


@settings(max_examples=60)
@given(
    depth=st.integers(1, 1200),
    width=st.integers(1, 400),
    tokens=st.integers(1, 130),
    threads=st.integers(1, 7),
    format=st.sampled_from(PLAIN_FORMATS),
    gated=st.booleans(),
)
def test_products_of_any_shape(isa, depth, width, tokens, threads, format, gated):
    case = op_cases.Case("any shape")
    y = case.linear(x := case.input(depth), width, format)
    plan = case.trace.plan(case.trace.mul(y, case.linear(x, width, format)) if gated else y)
    rows = case.rows([tokens])
    (expected,) = ReferenceExecutor(plan).run(pack(plan, rows))
    np.testing.assert_allclose(run(plan, rows, threads, isa)[0][0], expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("threads", [1, 7, 40])
def test_float32_weights_give_the_same_bits_in_place_and_staged(isa, threads):
    case = op_cases.Case("in place")
    x = case.input(300)
    plan = case.trace.plan(case.trace.mul(case.linear(x, 101, "F32"), case.linear(x, 101, "F32")))
    rows, executor = case.rows([1] * 70), CpuExecutor(plan, threads, isa)
    (staged,) = executor.run(pack(plan, rows))
    for count in range(1, len(rows)):
        assert executor.run(pack(plan, rows[:count]))[0].tobytes() == staged[:count].tobytes()


@pytest.mark.parametrize("format", ["F32", "F16"])
@pytest.mark.parametrize("length", [20, 700])
def test_products_that_share_a_packed_input_agree_with_the_reference(isa, format, length):
    case = op_cases.Case("siblings")
    x = case.input(72)
    plan = case.trace.plan(*(case.linear(x, width, format) for width in (5, 300, 48)))
    batch = pack(plan, case.rows([length]))
    outputs = CpuExecutor(plan, 3, isa).run(batch)
    for output, expected in zip(outputs, ReferenceExecutor(plan).run(batch), strict=True):
        np.testing.assert_allclose(output, expected, rtol=1e-5, atol=2e-5)


def test_every_float16_is_widened_exactly(isa):
    table = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(1, -1)
    plan = (trace := Trace()).plan(trace.embed(Tensor("all", "F16", table), "ids"))
    np.testing.assert_array_equal(run(plan, [TokenSequence([0], ids=[0])], 1, isa)[0][0], table.astype(np.float32))


def test_a_row_of_nans_does_not_reach_its_neighbours(isa):
    case = op_cases.Case("nans")
    table = case.tensor(3, 48)
    table.data[2] = np.nan
    query, key, value = case.linear(case.trace.embed(table, "ids"), 48).split(3)
    plan = case.trace.plan(case.trace.activation(case.trace.attention(query, key, value, 2), "gelu"))
    rows = [TokenSequence([0], ids=ids) for ids in ([0, 1, 0], [2, 0], [1, 1])]
    assert [np.isnan(matrix).mean() for (matrix,) in run(plan, rows, 2, isa)] == [0, 1, 0]
