"""A plan's weights on a device, laid out as its kernels read them."""

import math
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from adjudge.backends.cuda.buckets import round_up
from adjudge.backends.cuda.device import Device
from adjudge.backends.cuda.fusion import joined_linears, stays_stored
from adjudge.backends.cuda.kernels.formats import LOW_SCALE
from adjudge.backends.cuda.kernels.stored import Fields, Stored
from adjudge.backends.cuda.modes import Mode
from adjudge.checkpoint.weights.formats import CODEBOOK_FORMATS, codebook
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.plan import ops
from adjudge.plan.ops import Plan
from adjudge.plan.relative import RelativeAttention


def padded(width: int) -> int:
    """The columns that a product takes up. Aligned rows keep cuBLAS and our kernels on their 16-byte loads."""
    return round_up(width, 16)


class JoinedWeights(NamedTuple):
    """The weights of linear ops that are one product."""

    matrix: Stored
    bias: torch.Tensor | None
    starts: dict[ops.Linear, int]  # each op's first column in the product


class DeviceWeights:
    def __init__(self, plan: Plan, mode: Mode, device: Device) -> None:
        self.vectors: dict[Tensor | None, torch.Tensor] = {}  # in float32, as are a few small tables
        self.indices: dict[ops.GatherColumns, torch.Tensor] = {}
        # An encoder's plain weights, converted for its precision: [depth, width] each, with a gate's columns after the
        # weight's own. A second matrix is the low part.
        self.matrices: dict[ops.Linear, list[torch.Tensor]] = {}
        # All other matrices: gate, up and down for experts, and otherwise one, with a gate's rows after the weight's.
        self.stored: dict[ops.Op, list[Stored]] = {}
        self.joined: dict[ops.Op, JoinedWeights] = {}  # but for these, which are listed under each of their ops
        uploaded: dict[Hashable, Stored] = {}

        def once(*tensors: Tensor) -> list[Stored]:
            """Layers share a RoPE table, and a head may be the embeddings."""
            key = tuple(map(_identity, tensors))
            if key not in uploaded:
                uploaded[key] = _upload_stored(tensors, _padded_starts(tensors), device)
            return [uploaded[key]]

        for linears in joined_linears(plan):
            self.joined |= dict.fromkeys(linears, _upload_joined(linears, device))
        is_stored = stays_stored(plan)
        for op in plan.ops:
            match op:
                case ops.Linear() if op in self.joined:
                    pass
                case ops.Linear() if not is_stored(op):
                    self.matrices[op] = _upload_matrix(op, mode, device)
                case ops.Linear() | ops.HeadLinear():
                    self.stored[op] = once(*ops.multiplied_weights(op))
                case ops.Embed() | ops.Rope():
                    self.stored[op] = once(op.table)
                case ops.Experts():
                    stacks = op.gate, op.up, op.down
                    self.stored[op] = [_upload_experts(stack, device) for stack in stacks]
                case ops.CausalConv():
                    self.vectors[op.weight] = device.upload(_to_torch(op.weight.to_float32().T))
                case RelativeAttention() if op.distances:
                    self.vectors[op.distances] = device.upload(_to_torch(op.distances.data))
                case ops.GatherColumns():
                    self.indices[op] = device.upload(_to_torch(op.index))
            for vector in (tensor for tensor in op.tensors if tensor.data.ndim == 1):
                self.vectors[vector] = device.upload(_to_torch(vector.to_float32()))


def _identity(tensor: Tensor) -> Hashable:
    return tensor.format, tensor.data.ctypes.data, tensor.data.shape, tensor.data.strides, tensor.scales


def _padded_starts(tensors: Sequence[Tensor]) -> list[int]:
    return list(accumulate((padded(tensor.shape[0]) for tensor in tensors), initial=0))


def _upload_joined(linears: Sequence[ops.Linear], device: Device) -> JoinedWeights:
    weights = [op.weight for op in linears]
    starts = _padded_starts(weights)
    bias = np.zeros(starts[-1], np.float32)
    for op, start in zip(linears, starts, strict=False):
        if op.bias:
            bias[start : start + op.out.width] = op.bias.to_float32()
    uploaded_bias = device.upload(_to_torch(bias)) if any(op.bias for op in linears) else None
    matrix = _upload_stored(weights, starts, device)
    return JoinedWeights(matrix, uploaded_bias, dict(zip(linears, starts, strict=False)))


def _upload_experts(stack: Sequence[Tensor], device: Device) -> Stored:
    return _upload_stored(stack, [index * stack[0].shape[0] for index in range(len(stack) + 1)], device)


def _upload_stored(tensors: Sequence[Tensor], starts: Sequence[int], device: Device) -> Stored:
    """`starts` has each tensor's first row, and then the number of rows in all."""
    format, depth = tensors[0].format, tensors[0].shape[1]
    spans = [tensor.scales.columns for tensor in tensors if tensor.scales]
    span = math.gcd(*(each if each < depth else round_up(depth, 32) for each in spans))
    fields: dict[str, torch.Tensor] = {}
    for tensor, start in zip(tensors, starts, strict=False):
        rows = tensor.shape[0]
        for name, array in _fields(tensor, span).items():
            values = _to_torch(array.reshape(rows, -1), format)
            if name not in fields:
                fields[name] = device.empty((starts[-1], values.shape[1]), values.dtype)
            fields[name][start : start + rows].copy_(values)
    if format in CODEBOOK_FORMATS:
        fields["m"] = device.upload(_to_torch(codebook(format)))
    return Stored(format, depth, Fields(**fields), span)


def _fields(tensor: Tensor, span: int) -> dict[str, NDArray[Any]]:
    names = tensor.data.dtype.names
    if names:
        return {name: tensor.data[name] for name in names}
    if not span:
        return {"low": tensor.data}
    rows, starts = len(tensor.data), np.arange(0, tensor.shape[1], span)
    if tensor.scales is None:
        return {"low": tensor.data, "d": np.ones((rows, len(starts)), np.float32)}
    return {"low": tensor.data, "d": tensor.scales.of_rows(np.arange(rows))[:, starts // tensor.scales.columns]}


def _upload_matrix(op: ops.Linear, mode: Mode, device: Device) -> list[torch.Tensor]:
    halves = [_to_torch(tensor.data, tensor.format) for tensor in ops.multiplied_weights(op)]
    padding = halves[0].new_zeros(padded(op.out.width) - op.out.width, op.x.width)
    matrix = torch.cat([rows for half in halves for rows in (half, padding)])
    if mode.operand == "float32":
        return [device.upload(matrix.T.contiguous())]
    high = matrix.to(getattr(torch, mode.operand))
    parts = [high]
    if mode.split and matrix.dtype != torch.float16:
        low = ((matrix.float() - high.float()) * LOW_SCALE.value).half()
        parts += [low] if low.any() else []
    return [device.upload(part).T for part in parts]  # tensor cores read both operands along the depth


def _to_torch(array: NDArray[Any], format: str | None = None) -> torch.Tensor:
    values = torch.from_numpy(np.array(array, order="C"))  # a copy: torch does not take read-only memory
    return values.view(torch.bfloat16) if format == "BF16" else values
