"""Which arithmetic each op of a plan uses, in a precision and on an instruction set."""

from adjudge.checkpoint.weights.formats import PLAIN_FORMATS
from adjudge.plan import ops
from adjudge.plan.cache import is_decoder
from adjudge.plan.ops import Plan, RowKind


def arithmetics(plan: Plan, precision: str, isa: str) -> dict[ops.Op, str]:
    """Returns one of `abi.ARITHMETICS` for each op. None depends on the batch, so a row's bits do not either."""
    encoder_on_tiles = is_encoder_on_tiles(plan, isa)
    return {op: _arithmetic(op, precision, isa, encoder_on_tiles) for op in plan.ops}


def is_encoder_on_tiles(plan: Plan, isa: str) -> bool:
    """Such a plan always has many tokens and is small, so its weights are worth packing."""
    return isa == "amx" and not is_decoder(plan)


def _arithmetic(op: ops.Op, precision: str, isa: str, encoder_on_tiles: bool) -> str:
    formats = {weight.format for weight in ops.multiplied_weights(op)}
    if precision == "int8":
        # A scale for every 32 values would take each product out of the tiles, so the weights are dequantized. A
        # decoder's are not, since a lone token could not repay that, and it must have the bits of a prompt's.
        if encoder_on_tiles and (formats == {"Q8_0"} or isinstance(op, ops.Attention)):
            return "bf16"
        return "int8" if formats - set(PLAIN_FORMATS) else "fp32"
    if isinstance(op, ops.Attention):
        return "bf16" if precision == "bf16" and isa == "amx" else "fp32"
    if not formats or formats - set(PLAIN_FORMATS):
        return "fp32"
    # The rows that an encoder's answer is read from are few, and their error would go straight to it.
    if precision == "bf16" and encoder_on_tiles and op.out.rows is RowKind.SELECTED:
        return "compensated"
    return precision
