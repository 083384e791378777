"""The formats in which weights are stored, and what their bytes mean. Kernels are tested against `dequantize`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
CODEBOOK_FORMATS = ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M")


@dataclass(frozen=True)
class Format:
    dtype: np.dtype[Any]  # of one block. NumPy has no bfloat16 or FP8, so those values travel as their bits
    block_values: int
    dequantize: Callable[[NDArray[Any]], NDArray[Any]]  # [blocks] -> their values, in order


def dequantize(name: str, data: NDArray[Any]) -> Floats:
    """[..., blocks] -> [..., values], in a new array."""
    stored = FORMATS[name]
    shape = (*data.shape[:-1], data.shape[-1] * stored.block_values) if data.ndim else ()
    with np.errstate(invalid="ignore"):  # an infinite scale times zero
        return np.asarray(stored.dequantize(data.reshape(-1)), np.float32).reshape(shape)


@cache
def codebook(name: str) -> NDArray[np.int8]:
    """Return the runs of weights that the indices of one of CODEBOOK_FORMATS choose from, as [entries, 4 or 8]."""
    from gguf import quants

    definition = getattr(quants, name)
    definition.init_grid()
    return np.array(definition.grid.reshape(definition.grid_shape), np.int8, order="C")


def _fp8(mantissa_bits: int, bias: int, infinities: bool) -> Format:
    codes = np.arange(128)
    exponent, mantissa = codes >> mantissa_bits, codes % 2**mantissa_bits / 2**mantissa_bits
    magnitudes = (mantissa + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    magnitudes[-1] = np.nan
    if infinities:
        magnitudes[-4:] = np.inf, np.nan, np.nan, np.nan
    table = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    return Format(np.dtype(np.uint8), 1, table.__getitem__)


def _fields(packed: Bytes, bits: int, run: int) -> NDArray[np.int16]:
    """[blocks, bytes] -> [blocks, fields]: each `run` of bytes gives all its lowest fields, then the next ones."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    blocks, size = packed.shape
    fields = packed.reshape(blocks, size // run, 1, run) >> shifts & (2**bits - 1)
    return np.asarray(fields.reshape(blocks, size * 8 // bits), np.int16)


def _scale(block: NDArray[Any], field: str = "d") -> Floats:
    return np.asarray(block[field], np.float32)[:, None]


def _spread(scales: NDArray[Any]) -> NDArray[Any]:
    """A value for each part of a block of 256 -> one for each weight."""
    return np.repeat(scales, 256 // scales.shape[1], axis=1)


def _five_bits(block: NDArray[Any]) -> NDArray[np.int16]:
    return _fields(block["low"], 4, 16) | _fields(block["high"], 1, 1) << 4


def _q2_k(block: NDArray[Any]) -> NDArray[Any]:
    scales, offsets = _scale(block) * (block["scales"] & 15), _scale(block, "m") * (block["scales"] >> 4)
    return np.asarray(_spread(scales) * _fields(block["low"], 2, 32) - _spread(offsets))


def _q3_k(block: NDArray[Any]) -> NDArray[Any]:
    scales = _fields(block["scales"][:, :8], 4, 8) | _fields(block["scales"][:, 8:], 2, 4) << 4
    levels = _fields(block["low"], 2, 32) | _fields(block["high"], 1, 32) << 2
    return np.asarray(_spread(_scale(block) * (scales - 32)) * (levels - 4))


def _q4_or_q5_k(block: NDArray[Any], high: NDArray[np.int16] | int) -> NDArray[Any]:
    first, second, rest = np.split(block["scales"], 3, axis=1)  # eight scales and eight offsets of six bits
    scales = np.concatenate([first & 63, rest & 15 | first >> 6 << 4], axis=1)
    offsets = np.concatenate([second & 63, rest >> 4 | second >> 6 << 4], axis=1)
    levels = _fields(block["low"], 4, 32) | high << 4
    return np.asarray(_spread(_scale(block) * scales) * levels - _spread(_scale(block, "m") * offsets))


def _q6_k(block: NDArray[Any]) -> NDArray[Any]:
    levels = _fields(block["low"], 4, 64) | _fields(block["high"], 2, 32) << 4
    return np.asarray(_spread(_scale(block) * block["scales"].view(np.int8)) * (levels - 32))


def _iq4_xs(block: NDArray[Any]) -> NDArray[Any]:
    scales = _fields(block["scales"], 4, 1) | _fields(block["high"], 2, 1) << 4
    return np.asarray(_spread(_scale(block) * (scales - 32)) * IQ4_LEVELS[_fields(block["low"], 4, 16)])


def _by_gguf(name: str, blocks: NDArray[Any]) -> NDArray[Any]:
    """Decode with the `gguf` package, which has the codebooks. It is slow to import, and few models need it."""
    import gguf

    with np.errstate(over="ignore"):  # MXFP4's largest scales
        return gguf.dequantize(np.ascontiguousarray(blocks).view(np.uint8), gguf.GGMLQuantizationType[name])


def _blocks(values: int, dequantize: Callable[[NDArray[Any]], NDArray[Any]], **fields: int) -> Format:
    """`fields` are a block's parts in order, with their sizes in bytes. `d` (a scale) and `m` (an offset) are F16."""
    layout = [(name, "<f2") if name in "dm" else (name, "u1", (size,)) for name, size in fields.items()]
    return Format(np.dtype(layout), values, dequantize)


FORMATS: dict[str, Format] = {
    "F32": Format(np.dtype("<f4"), 1, np.array),
    "F16": Format(np.dtype("<f2"), 1, np.asarray),
    "BF16": Format(np.dtype("<u2"), 1, lambda bits: (bits.astype(np.uint32) << 16).view(np.float32)),
    "F8_E4M3": _fp8(3, 7, infinities=False),
    "F8_E5M2": _fp8(2, 15, infinities=True),
    "Q4_0": _blocks(32, lambda b: _scale(b) * (_fields(b["low"], 4, 16) - 8), d=2, low=16),
    "Q4_1": _blocks(32, lambda b: _scale(b) * _fields(b["low"], 4, 16) + _scale(b, "m"), d=2, m=2, low=16),
    "Q5_0": _blocks(32, lambda b: _scale(b) * (_five_bits(b) - 16), d=2, high=4, low=16),
    "Q5_1": _blocks(32, lambda b: _scale(b) * _five_bits(b) + _scale(b, "m"), d=2, m=2, high=4, low=16),
    "Q8_0": _blocks(32, lambda b: _scale(b) * b["low"].view(np.int8), d=2, low=32),
    "Q2_K": _blocks(256, _q2_k, scales=16, low=64, d=2, m=2),
    "Q3_K": _blocks(256, _q3_k, high=32, low=64, scales=12, d=2),
    "Q4_K": _blocks(256, lambda b: _q4_or_q5_k(b, 0), d=2, m=2, scales=12, low=128),
    "Q5_K": _blocks(256, lambda b: _q4_or_q5_k(b, _fields(b["high"], 1, 32)), d=2, m=2, scales=12, high=32, low=128),
    "Q6_K": _blocks(256, _q6_k, low=128, high=64, scales=16, d=2),
    "IQ4_NL": _blocks(32, lambda b: _scale(b) * IQ4_LEVELS[_fields(b["low"], 4, 16)], d=2, low=16),
    "IQ4_XS": _blocks(256, _iq4_xs, d=2, high=2, scales=4, low=128),
    "MXFP4": _blocks(32, partial(_by_gguf, "MXFP4"), scales=1, low=16),
    "IQ3_S": _blocks(256, partial(_by_gguf, "IQ3_S"), d=2, low=64, high=40, scales=4),
    "IQ3_XXS": _blocks(256, partial(_by_gguf, "IQ3_XXS"), d=2, low=64, scales=32),
    "IQ2_S": _blocks(256, partial(_by_gguf, "IQ2_S"), d=2, low=64, high=8, scales=8),
    "IQ2_XS": _blocks(256, partial(_by_gguf, "IQ2_XS"), d=2, low=64, scales=8),
    "IQ2_XXS": _blocks(256, partial(_by_gguf, "IQ2_XXS"), d=2, low=64),
    "IQ1_S": _blocks(256, partial(_by_gguf, "IQ1_S"), d=2, low=32, high=16),
    "IQ1_M": _blocks(256, partial(_by_gguf, "IQ1_M"), low=32, high=16, scales=8),
}
PLAIN_FORMATS = ("F32", "F16", "BF16")
QUANTIZED_FORMATS = tuple(name for name, stored in FORMATS.items() if stored.block_values > 1)
