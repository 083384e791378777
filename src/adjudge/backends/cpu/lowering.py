"""A plan as the structures that the kernel library reads."""

# ruff: noqa: C408 - the keywords of `dict` are the fields of a structure

from typing import Any

import numpy as np
from numpy.typing import NDArray

from adjudge.backends.cpu import abi
from adjudge.backends.cpu.arithmetic import arithmetics, packs_weights
from adjudge.backends.cpu.layouts import Layouts
from adjudge.backends.cpu.memory import WeightPacker
from adjudge.checkpoint.weights.formats import CODEBOOK_FORMATS, PLAIN_FORMATS, codebook
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.plan import ops
from adjudge.plan.cache import PAGE_TOKENS
from adjudge.plan.memory import lay_out
from adjudge.plan.ops import Plan, RowKind, Value


def _siblings(following: tuple[ops.Op, ...]) -> int:
    """How many of these ops, from the first on, can run as one round of tasks."""
    kinds = [
        (op.x, op.weight.format) if isinstance(op, ops.Linear) and not op.gate and not op.residual else op
        for op in following
    ]
    return next((count for count, kind in enumerate(kinds) if kind != kinds[0]), len(kinds))


def _runs(op: ops.GatherColumns) -> NDArray[np.int32]:
    """[runs, first source column and length]. No run crosses from x into y."""
    starts = np.flatnonzero((np.diff(op.index, prepend=-2) != 1) | (op.index == op.x.width))
    return np.stack([op.index[starts], np.diff(starts, append=len(op.index))], axis=1).astype(np.int32)


class LoweredPlan:
    """`native` points into the plan's weights and into arrays held here, and is valid while this object lives."""

    def __init__(self, plan: Plan, precision: str, isa: str, packer: WeightPacker) -> None:
        self._plan = plan
        self._arithmetics = arithmetics(plan, precision, isa)
        self._layouts = Layouts(plan, self._arithmetics, isa)
        self._arena = lay_out(plan, self._layouts.stride)
        self._held: list[NDArray[Any]] = []
        self._page_values = self._slot_floats = 0  # given out so far
        self._packer = packer
        self._packs = packs_weights(plan, isa)
        native_ops = (abi.NativeOp * len(plan.ops))(*map(self._op, plan.ops))
        for step, native in enumerate(native_ops):
            following = plan.ops[step : step + abi.MOST_SIBLINGS]
            native.siblings = 2 if following[0] in self._layouts.fused_ropes else _siblings(following)
        self.native = abi.NativePlan(
            native_ops,
            (abi.NativeValue * len(plan.outputs))(*map(self._value, plan.outputs)),
            len(plan.ops),
            len(plan.outputs),
            tuple(self._arena.floats_per_row[kind] for kind in RowKind),
        )

    def _op(self, op: ops.Op) -> abi.NativeOp:
        operands = dict(zip("xyz", map(self._value, op.operands), strict=False))
        code, arithmetic = abi.OP_CODES.index(type(op)), abi.ARITHMETICS.index(self._arithmetics[op])
        return abi.NativeOp(code=code, arithmetic=arithmetic, out=self._value(op.out), **operands, **self._settings(op))

    def _settings(self, op: ops.Op) -> dict[str, Any]:
        vector, weight = self._vector, self._weight
        match op:
            case ops.Embed():
                return dict(weight=weight(op.table), scalar=op.scale, input=list(self._plan.inputs).index(op.source))
            case ops.Linear():
                if self._packs and self._arithmetics[op] == "bf16":
                    weight = self._packed_weight
                biases = dict(bias=vector(op.bias), gate_bias=vector(op.gate_bias))
                return dict(weight=weight(op.weight), gate=weight(op.gate), function=_function(op.function), **biases)
            case ops.HeadLinear():
                return dict(weight=weight(op.weight), count=op.heads)
            case ops.Norm():
                factors = dict(scale=vector(op.weight), bias=vector(op.bias))
                return dict(head_size=op.weight.size, scalar=op.epsilon, centered=op.centered, **factors)
            case ops.GatherColumns():
                runs = _runs(op)
                return dict(runs=self._hold(runs), count=len(runs))
            case ops.Activation():
                return dict(function=_function(op.function))
            case ops.Rope():
                assert op.table.format == "F32"
                table = dict(weight=weight(op.table), count=op.table.shape[1])
                return dict(head_size=op.head_size, interleaved=op.interleaved, **table)
            case ops.Attention():
                mask = dict(window=_window(op.window), causal=op.causal, grouped=op.grouped)
                return dict(head_size=op.head_size, **mask, **self._relative_terms(op))
            case ops.CachedAttention():
                offset = self._page_values
                self._page_values += PAGE_TOKENS * (op.key.width + op.value.width)
                mask = dict(window=_window(op.window), causal=op.causal)
                return dict(head_size=op.head_size, scalar=op.scale, cache_offset=offset, **mask)
            case ops.CausalConv():
                taps = op.weight.to_float32().T
                return dict(scale=self._hold(taps), count=len(taps), cache_offset=self._slot_part(op))
            case ops.GatedDelta():
                keys = dict(count=op.key_heads, head_size=op.key_size, tiled=op.tiled)
                return dict(scale=vector(op.rate), bias=vector(op.a_bias), cache_offset=self._slot_part(op), **keys)
            case ops.Route():
                rule = dict(groups=op.groups, kept_groups=op.kept_groups, normalized=op.normalized, scalar=op.scale)
                return dict(function=_function("sigmoid" if op.sigmoid else None), bias=vector(op.bias), **rule)
            case ops.Experts():
                matrices = [weight(matrix) for each in zip(op.gate, op.up, op.down, strict=True) for matrix in each]
                experts = (abi.NativeWeight * len(matrices))(*matrices)
                return dict(experts=experts, count=len(op.gate), head_size=op.gate[0].shape[0])
        return {}

    def _relative_terms(self, op: ops.Attention) -> dict[str, Any]:
        """kernels/relative_scores.h says what these fields mean."""
        if op.buckets is None:
            return {}
        buckets = dict(runs=self._hold(op.buckets), count=len(op.buckets) // 2, groups=int(op.buckets.max()) + 1)
        tables = dict(weight=self._weight(op.position_keys), gate=self._weight(op.position_queries))
        return dict(scalar=op.scale, bias=self._vector(op.bias), **buckets, **tables)

    def _slot_part(self, op: ops.CausalConv | ops.GatedDelta) -> int:
        self._slot_floats += op.state_floats
        return self._slot_floats - op.state_floats

    def _value(self, value: Value) -> abi.NativeValue:
        slot = self._arena.slots[value.buffer]
        layout = abi.LAYOUTS.index(self._layouts[value])
        return abi.NativeValue(slot.offset, value.column, value.width, slot.stride, value.rows, layout)

    def _vector(self, tensor: Tensor | None) -> int | None:
        return None if tensor is None else self._hold(tensor.to_float32())

    def _weight(self, tensor: Tensor | None) -> abi.NativeWeight:
        if tensor is None:
            return abi.NativeWeight()
        data = tensor.data
        assert data.shape[1] == 1 or data.strides[1] == data.itemsize
        native = abi.NativeWeight(data.ctypes.data, data.strides[0], format=abi.FORMATS.index(tensor.format))
        if tensor.format in CODEBOOK_FORMATS:
            native.codebook = self._hold(codebook(tensor.format))
        scales = tensor.scales
        if scales:
            assert tensor.format not in PLAIN_FORMATS and not tensor.quantized
            native.scales, native.scales_per_row = self._hold(scales.values), scales.values.shape[1]
            native.first_row, native.tile_rows, native.tile_columns = scales.first_row, scales.rows, scales.columns
        return native

    def _packed_weight(self, tensor: Tensor | None) -> abi.NativeWeight:
        if tensor is None:
            return abi.NativeWeight()
        tiles = self._packer.pack(tensor, self._weight(tensor))
        return abi.NativeWeight(self._hold(tiles), tiles.strides[0], format=abi.PACKED_FORMAT)

    def _hold(self, array: NDArray[Any]) -> int:
        array = np.require(array, requirements=("C", "A"))
        self._held.append(array)
        return array.ctypes.data


def _function(function: ops.Function | None) -> int:
    return abi.FUNCTIONS.index(function)


def _window(window: int | None) -> int:
    return -1 if window is None else window
