"""How much work a driver gets at once."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adjudge.backends.webgpu import tuning
from adjudge.backends.webgpu.adapters import Adapter
from adjudge.backends.webgpu.memory import WeightBuffers
from adjudge.backends.webgpu.program import ShaderProgram
from adjudge.backends.webgpu.submissions import Dispatch, cut
from adjudge.plan.batch import pack
from tests.support import op_cases


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 10)), min_size=1))
def test_every_workgroup_runs_once_and_in_order_within_the_limit(sizes):
    submissions = cut([Dispatch(step, across, 1, flops) for step, (across, flops) in enumerate(sizes)], 10)
    ran = [(step, first + x) for first, parts in submissions for step, across, _ in parts for x in range(across)]
    assert ran == [(step, x) for step, (across, _) in enumerate(sizes) for x in range(across)]
    assert max(sum(across * sizes[step][1] for step, across, _ in parts) for _, parts in submissions) <= 10


@pytest.mark.parametrize("lengths", [[128] * 32, [8192], [32768]], ids=["questions", "a document", "a book"])
def test_no_submission_of_a_large_encoder_holds_over_200_gflop(lengths):
    case = op_cases.Case("large")
    trace, x, qkv, out = case.trace, case.input(1024), case.tensor(3072, 1024), case.tensor(1024, 1024)
    for _ in range(28):
        x = trace.linear(trace.attention(*trace.linear(x, qkv).split(3), 16), out)
    plan, adapter = trace.plan(x), Adapter("vulkan", 0, "", "discrete", "", ("fp32",), 2**31, 65535)
    program = ShaderProgram(plan, adapter, "fp32", WeightBuffers(SimpleNamespace(call=lambda *_: None), 2**31))
    dispatches = program.dispatches(pack(plan, case.rows(lengths)))

    # What each op computes, by the formula, spread evenly over its workgroups.
    tokens = sum(lengths)
    layer = [2 * tokens * qkv.size, 4 * tokens * lengths[0] * 1024, 2 * tokens * out.size]
    flops = {each.step: total / each.across for each, total in zip(dispatches, [0, *layer * 28], strict=True)}
    submissions = cut(dispatches, tuning.submission_flops(adapter))
    held = [sum(across * flops[step] for step, across, _ in parts) for _, parts in submissions]
    assert 150e9 < max(held) <= 200e9
