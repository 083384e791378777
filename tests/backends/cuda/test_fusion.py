"""Which ops share a kernel, and when a buffer's memory goes back."""

import pytest

from adjudge.backends.cuda.fusion import Form, schedule
from adjudge.loading.families import open_encoder
from adjudge.models.blocks import rope_table
from adjudge.plan import ops
from tests.support import op_cases


def names(plan):
    fused_ops = schedule(plan).fused_ops
    return ["+".join(type(op).__name__ for op in (each.op, each.norm, each.rope) if op) for each in fused_ops]


def test_an_encoder_layer_is_five_stages(small):
    layer = ["Linear+Rope", "Attention", "Linear+Norm", "Linear", "Linear+Norm"]
    assert names(open_encoder(small).plan)[:21] == ["Embed+Norm", *layer * 4]


def test_the_residual_stream_stays_in_float32_and_nothing_else_is_kept_wide(small):
    planned = schedule(open_encoder(small).plan)
    for fused in planned.fused_ops[1:20]:
        is_stream = isinstance(fused.op, ops.Linear) and fused.op.residual is not None
        assert planned.forms[fused.op.out.buffer] == {Form.WIDE if is_stream else Form.OPERAND}
        assert fused.norm is None or planned.forms[fused.norm.out.buffer] == {Form.OPERAND}


@pytest.mark.parametrize(("start", "also_read"), [(0, slice(0, 8)), (0, slice(8, 24)), (8, slice(0, 8))])
def test_rope_does_not_overwrite_columns_that_are_read_unrotated(start, also_read):
    case = op_cases.Case("rope")
    projected = case.linear(case.input(8), 24)
    rotated = case.trace.rope(projected.columns(start, 16), rope_table(100, 8, 128))
    plan = case.trace.plan(rotated, projected.columns(also_read.start, also_read.stop - also_read.start))
    assert names(plan) == ["Embed", "Linear", "Rope"]


def test_a_buffer_is_freed_after_its_last_reader_and_only_outputs_are_left(small):
    for plan in [open_encoder(small).plan, *(op_cases.build(name)[0] for name in op_cases.CASES if "epilogue" in name)]:
        planned, live = schedule(plan), set()
        for fused in planned.fused_ops:
            assert {planned.homes.get(value.buffer, value.buffer) for value in fused.op.operands} <= live
            live |= {op.out.buffer for op in (fused.op, fused.norm) if op}
            live -= set(fused.frees)
        assert live == {value.buffer for value in plan.outputs}
