"""The precisions. They differ in the operands of GEMMs; every sum and the residual stream are float32."""

from dataclasses import dataclass

from adjudge.backends.cuda.driver import Gpu
from adjudge.errors import DeviceError

_OLDEST_CAPABILITY = 75


@dataclass(frozen=True)
class Mode:
    name: str
    operand: str  # torch's name for the type
    oldest_capability: int
    exact: bool = False  # it promises float32's answers
    split: bool = False  # an operand is a high and a low part, as `kernels/formats.py` describes


MODES = {
    mode.name: mode
    for mode in [
        Mode("fp32", "float32", _OLDEST_CAPABILITY, exact=True),
        Mode("compensated", "float16", 80, exact=True, split=True),  # Triton has no tensor-core code for 7.5
        Mode("fp16", "float16", _OLDEST_CAPABILITY),
        Mode("bf16", "bfloat16", 80),
    ]
}


def candidates(precision: str) -> list[Mode]:
    """The modes that would do, best first."""
    if precision == "auto":
        return [MODES["compensated"], MODES["fp32"]]
    if precision not in MODES:
        raise DeviceError(f"the CUDA backend has no {precision} mode; use --precision {', '.join(MODES)}")
    return [MODES[precision]]


def modes_of(gpu: Gpu) -> list[str]:
    return [name for name, mode in MODES.items() if gpu.capability >= mode.oldest_capability]


def refusal(gpu: Gpu, mode: Mode) -> DeviceError:
    """Why a GPU that lacks a mode cannot run it."""
    has = f"{gpu} has compute capability {gpu.capability / 10}"
    others = modes_of(gpu)
    if others:
        return DeviceError(
            f"{has}, and {mode.name} needs {mode.oldest_capability / 10}; use --precision {' or '.join(others)}"
        )
    return DeviceError(f"{has}, and adjudge needs {_OLDEST_CAPABILITY / 10} or newer; use --device cpu")
