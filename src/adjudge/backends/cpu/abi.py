"""The kernel library, and the mirror of `native/abi.h`."""

import ctypes
import os
from ctypes import POINTER, Structure, c_char_p, c_double, c_float, c_int32, c_int64, c_void_p
from functools import cache
from importlib.resources import files
from itertools import count, takewhile
from typing import Any

from adjudge.errors import DeviceError, first_line
from adjudge.plan import ops

# In the order of the C enums.
OP_CODES = (
    ops.Embed,
    ops.GatherRows,
    ops.MeanRows,
    ops.Linear,
    ops.Norm,
    ops.Add,
    ops.Mul,
    ops.Activation,
    ops.Rope,
    ops.Attention,
    ops.HeadLinear,
    ops.GatherColumns,
    ops.CachedAttention,
    ops.CausalConv,
    ops.GatedDelta,
    ops.Route,
    ops.Experts,
)
FUNCTIONS = (None, "gelu", "gelu_tanh", "relu", "silu", "tanh", "sigmoid")
FORMATS = (
    *("F32", "F16", "BF16", "F8_E4M3", "F8_E5M2"),
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"),
    *("MXFP4", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M"),
)
PACKED_FORMAT = len(FORMATS)  # what `adjudge_pack` writes
ARITHMETICS = ("fp32", "int8", "bf16", "compensated")
LAYOUTS = ("rows", "panels", "vectors", "bf16_tiles", "split_tiles")
MOST_SIBLINGS = 4

BF16_ISAS = ("avx512bf16", "amx")  # the sets that have `bf16` and `compensated`


class NativeValue(Structure):
    _fields_ = (("offset", c_int64), *((name, c_int32) for name in ("column", "width", "stride", "kind", "layout")))


class NativeWeight(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("row_bytes", c_int64),
        ("scales", c_void_p),
        *((name, c_int32) for name in ("scales_per_row", "first_row", "tile_rows", "tile_columns", "format")),
        ("codebook", c_void_p),
    )


class NativeOp(Structure):
    _fields_ = (
        *((name, c_int32) for name in ("code", "function", "arithmetic")),
        *((name, NativeValue) for name in ("out", "x", "y", "z")),
        *((name, NativeWeight) for name in ("weight", "gate")),
        ("experts", POINTER(NativeWeight)),
        *((name, c_void_p) for name in ("scale", "bias", "gate_bias", "runs")),
        ("cache_offset", c_int64),
        ("scalar", c_float),
        *((name, c_int32) for name in ("input", "count", "head_size", "window", "groups", "kept_groups", "siblings")),
        *((name, c_int32) for name in ("causal", "grouped", "centered", "interleaved", "tiled", "normalized")),
    )


class NativeCache(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("pages", "slots")),
        *((name, c_int64) for name in ("page_values", "slot_floats")),
        ("format", c_int32),
    )


class NativePlan(Structure):
    _fields_ = (
        ("ops", POINTER(NativeOp)),
        ("outputs", POINTER(NativeValue)),
        ("op_count", c_int32),
        ("output_count", c_int32),
        ("floats_per_row", c_int64 * len(ops.RowKind)),
        ("cache", NativeCache),
    )


class NativeBatch(Structure):
    _fields_ = (
        ("inputs", POINTER(c_void_p)),
        *((name, c_void_p) for name in ("positions", "groups", "selected")),
        ("offsets", c_void_p * len(ops.RowKind)),
        *((name, c_void_p) for name in ("pages", "slots")),
        *((name, c_int32) for name in ("sequences", "pages_per_sequence")),
    )


@cache
def library() -> ctypes.CDLL:
    # The variable points tests at a sanitized or emulated build.
    path = os.environ.get("ADJUDGE_KERNELS") or str(files(__package__) / "adjudge_kernels.bin")
    try:
        kernels = ctypes.CDLL(path)
    except OSError as error:
        raise DeviceError(f"the CPU kernels do not load ({first_line(error)}); install adjudge again") from error
    signatures: list[tuple[Any, Any, list[Any]]] = [
        (kernels.adjudge_isa_name, c_char_p, [c_int32]),
        (kernels.adjudge_open, c_void_p, [c_int32, c_int32]),
        (kernels.adjudge_close, None, [c_void_p]),
        (
            kernels.adjudge_run,
            c_int32,
            [c_void_p, POINTER(NativePlan), POINTER(NativeBatch), POINTER(c_void_p), c_void_p],
        ),
        (kernels.adjudge_count_busy, c_int32, [c_void_p, POINTER(NativePlan), POINTER(NativeBatch), c_void_p]),
        (kernels.adjudge_pack, None, [c_void_p, POINTER(NativeWeight), c_int32, c_int32, c_void_p]),
        (kernels.adjudge_read_speed, c_double, [c_void_p, c_void_p, c_int64]),
        (kernels.adjudge_peak_flops, c_double, [c_void_p, c_int32]),
    ]
    for function, result, arguments in signatures:
        function.restype, function.argtypes = result, arguments
    return kernels


@cache
def supported_isas() -> tuple[str, ...]:
    """Slowest first."""
    return tuple(name.decode() for name in takewhile(bool, map(library().adjudge_isa_name, count())))
