"""Which arithmetic the kernels use for the precision that was asked for."""

from adjudge.backends.cpu.abi import BF16_ISAS
from adjudge.backends.cpu.arithmetic import repays_tiles
from adjudge.checkpoint.weights.formats import PLAIN_FORMATS
from adjudge.errors import DeviceError
from adjudge.plan.ops import Plan, multiplied_weights


def chosen_precision(plan: Plan, asked: str, isa: str) -> str:
    """Returns the mode to run. Nothing is timed, so a machine chooses alike at every load."""
    weights = [weight for op in plan.ops for weight in multiplied_weights(op)]
    quantized = any(weight.quantized for weight in weights)
    if quantized and asked in ("auto", "int8"):
        return "int8"
    if not quantized and asked in ("bf16", "compensated") and isa in BF16_ISAS:
        return asked
    if asked == "auto" and weights and repays_tiles(plan, isa):
        largest = max(weights, key=lambda weight: weight.size)
        return "compensated" if largest.format in PLAIN_FORMATS else "fp32"
    if asked in ("auto", "fp32", "compensated"):  # which promises float32's answers, as float32 itself gives
        return "fp32"
    where = " for weights that are not quantized" * (asked == "int8")
    raise DeviceError(f"the CPU backend has no {asked} mode{where}; use --precision fp32")
