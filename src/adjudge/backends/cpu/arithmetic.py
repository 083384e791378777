"""Which arithmetic each op of a plan uses, in a precision and on an instruction set."""

from adjudge.checkpoint.weights.formats import PLAIN_FORMATS
from adjudge.plan import ops
from adjudge.plan.cache import is_decoder
from adjudge.plan.ops import Plan, RowKind


def arithmetics(plan: Plan, precision: str, isa: str) -> dict[ops.Op, str]:
    """Returns one of `abi.ARITHMETICS` for each op. None depends on the batch, so a row's bits do not either."""
    on_tiles = repays_tiles(plan, isa)
    return {op: _arithmetic(op, precision, on_tiles) for op in plan.ops}


def repays_tiles(plan: Plan, isa: str) -> bool:
    """Whether the plan always has the many tokens that repay converting weights for AMX.

    A model that generates has not: a decode step is bound by memory, and must have the bits of a prefill.
    """
    return isa == "amx" and (plan.prefill_only or not is_decoder(plan))


def packs_weights(plan: Plan, isa: str) -> bool:
    """Whether weights that are multiplied in bf16 are converted once. A decoder's are too large for a second copy."""
    return isa == "amx" and not is_decoder(plan)


def _arithmetic(op: ops.Op, precision: str, on_tiles: bool) -> str:
    if isinstance(op, ops.Attention):
        return _attention_arithmetic(op, precision, on_tiles)
    formats = {weight.format for weight in ops.multiplied_weights(op)}
    plain = formats <= set(PLAIN_FORMATS)
    if precision == "int8":
        # A scale for every 32 values would take each product out of the tiles, so the weights are dequantized.
        if on_tiles and isinstance(op, ops.Linear) and formats == {"Q8_0"}:
            return "bf16"
        return "fp32" if plain else "int8"
    if not formats or not plain:
        return "fp32"
    # The rows that an answer is read from are few, and their error would go straight to it.
    if precision == "bf16" and on_tiles and op.out.rows is RowKind.SELECTED:
        return "compensated"
    return precision


def _attention_arithmetic(op: ops.Attention, precision: str, on_tiles: bool) -> str:
    """Here `int8` allows integers of 16 bits, which the kernels use for a long sequence where there is VNNI."""
    if precision not in ("bf16", "int8") or op.buckets is not None:
        return "fp32"
    if on_tiles:
        return "bf16"
    return "int8" if op.window is None and not op.causal else "fp32"
