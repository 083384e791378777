"""Opening a checkpoint's plan in the precision that was asked for. `int8` on a CPU first rounds its weights."""

from dataclasses import replace

from adjudge.backends import open_executors
from adjudge.backends.coreml import open_coreml
from adjudge.backends.executor import Executor
from adjudge.checkpoint.location import Location
from adjudge.checkpoint.weights.quantized import BLOCK_VALUES, quantized_copies
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.errors import DeviceError
from adjudge.plan import ops
from adjudge.plan.ops import Plan, RowKind, multiplied_weights
from adjudge.settings import Settings

CPU_DEVICES = ("auto", "cpu")  # where only a CPU has the mode

_SHALLOW_SHARE = 0.125  # which models of up to seven layers pass
_CACHED_WEIGHTS = 2**20  # so few stay in the processor's cache


def open_plan(plan: Plan, location: Location, settings: Settings, is_own: bool = True) -> list[Executor]:
    """Return an executor for each replica. Unless `is_own`, the plan has more outputs than the checkpoint's."""
    device, precision, threads, replicas = settings.device, settings.precision, settings.threads, settings.replicas
    if device == "coreml":  # it keeps what it compiles, for each checkpoint
        return open_coreml(plan, precision, threads, replicas, location if is_own else None)
    if precision == "int8" and device in CPU_DEVICES:
        plan, device = _with_int8_weights(plan, location), "cpu"
    return open_executors(plan, device, precision, threads, replicas)


def _with_int8_weights(plan: Plan, location: Location) -> Plan:
    if any(weight.quantized for op in plan.ops for weight in multiplied_weights(op)):
        return plan  # a quantized file runs as stored
    routers = {op.x.buffer for op in plan.ops if isinstance(op, ops.Route)}
    rounded = [op for op in _costly_ops(plan) if _can_round(op) and op.out.buffer not in routers]
    matrices = [*dict.fromkeys(tensor for op in rounded for tensor in op.tensors if len(tensor.shape) == 2)]
    if not matrices:
        problem = f"none of its layers has a multiple of {BLOCK_VALUES} inputs"
        raise DeviceError(f"{location.name} has no int8 mode, since {problem}; use --precision fp32")
    copies = dict(zip(matrices, quantized_copies(location, matrices), strict=True))
    changed = {op: _with_weights(op, copies) for op in rounded}
    return replace(plan, ops=tuple(changed.get(op, op) for op in plan.ops))


def _costly_ops(plan: Plan) -> list[ops.Op]:
    """Leave out the ops on the selected tokens alone, which cost little, and whose error would be felt most.

    The exception is a shallow model's last layer, since reading its stored weights is a fifth of a short text's time.
    The head, which follows the last norm, is always left out.
    """
    last_norm = max((step for step, op in enumerate(plan.ops) if isinstance(op, ops.Norm)), default=0)
    on_tokens = [op for op in plan.ops if op.out.rows is RowKind.TOKENS]
    last_layer = [op for op in plan.ops[:last_norm] if op.out.rows is RowKind.SELECTED]
    is_costly = _weight_count(last_layer) > max(_CACHED_WEIGHTS, _SHALLOW_SHARE * _weight_count(on_tokens))
    return on_tokens + last_layer if is_costly else on_tokens


def _weight_count(chosen: list[ops.Op]) -> int:
    return sum(weight.size for op in chosen for weight in multiplied_weights(op))


def _can_round(op: ops.Op) -> bool:
    weights = multiplied_weights(op)
    return bool(weights) and all(weight.shape[1] % BLOCK_VALUES == 0 for weight in weights)


def _with_weights(op: ops.Op, copies: dict[Tensor, Tensor]) -> ops.Op:
    if isinstance(op, ops.Experts):
        gate, up, down = (tuple(copies[matrix] for matrix in stack) for stack in (op.gate, op.up, op.down))
        return replace(op, gate=gate, up=up, down=down)
    if isinstance(op, ops.Linear):
        return replace(op, weight=copies[op.weight], gate=op.gate and copies[op.gate])
    assert isinstance(op, ops.HeadLinear)
    return replace(op, weight=copies[op.weight])
