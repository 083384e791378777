"""Decoding the formats whose blocks of 256 hold indices into a codebook. `stored.py` says how their fields lie."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def signed_entries(low, high, scales, d, codebook, run, lane, FORMAT: tl.constexpr):
    """Return runs of 16 values of IQ2 or IQ3, whose entries are magnitudes. Each `half` has a byte of signs."""
    block, part, half = run // 16, (run % 16).to(tl.int32), lane // 8
    eighth = part % 2 * 2 + half  # which eight of 32 values
    if FORMAT == "IQ3_S":
        high_bit = _byte(high, 40 * block + part // 2) >> (part % 2 * 4 + lane // 4) & 1
        place = (_byte(low, 4 * run + lane // 4) | high_bit << 8) * 4 + lane % 4
        signs = _byte(high, 40 * block + 8 + 2 * part + half)
        scale = _odd(_byte(scales, run // 4) >> part // 2 % 2 * 4 & 15)
    elif FORMAT == "IQ3_XXS":
        word = _word(scales, run // 2)
        place = _byte(low, 4 * run + lane // 4) * 4 + lane % 4
        signs, scale = _with_eighth_sign(word >> 7 * eighth & 127), _odd(word >> 28 & 15) * 0.25
    elif FORMAT == "IQ2_S":
        first = 64 * block + 2 * part + half
        place = (_byte(low, first) | (_byte(high, run // 2) >> 2 * eighth & 3) << 8) * 8 + lane % 8
        signs, scale = _byte(low, first + 32), _odd(_byte(scales, run // 2) >> part % 2 * 4 & 15) * 0.125
    elif FORMAT == "IQ2_XS":
        code = _pair(low, 2 * run + half)
        place = (code & 511) * 8 + lane % 8
        signs, scale = _with_eighth_sign(code >> 9), _odd(_byte(scales, run // 2) >> part % 2 * 4 & 15) * 0.125
    else:  # IQ2_XXS
        word = _word(low, run // 2 * 2 + 1)
        place = _byte(low, run // 2 * 8 + eighth) * 8 + lane % 8
        signs, scale = _with_eighth_sign(word >> 7 * eighth & 127), _odd(word >> 28 & 15) * 0.125
    values = tl.load(d + block).to(tl.float32) * scale * tl.load(codebook + place).to(tl.float32)
    return tl.where((signs >> lane % 8 & 1) == 1, -values, values)


@triton.jit
def ternary_entries(low, high, scales, d, codebook, run, lane, FORMAT: tl.constexpr):
    """Return runs of 16 values of IQ1, whose entries are -1, 0 or 1, plus or minus an eighth."""
    block, part, half = run // 16, (run % 16).to(tl.int32), lane // 8
    if FORMAT == "IQ1_S":
        rest = _pair(high, run // 2)
        high_bits, negative, scale = rest >> 3 * (part % 2 * 2 + half) & 7, rest >> 15, rest >> 12 & 7
        unit = tl.load(d + block)
    else:  # IQ1_M, whose block's scale is spread over the high halves of four bytes
        rest = _byte(high, run) >> 4 * half
        high_bits, negative, scale = rest & 7, rest >> 3 & 1, _pair(scales, run // 4) >> part % 4 * 3 & 7
        bits = _byte(scales, 8 * block + 1) >> 4 | _byte(scales, 8 * block + 3) & 0xF0
        bits |= (_byte(scales, 8 * block + 5) >> 4 | _byte(scales, 8 * block + 7) & 0xF0) << 8
        unit = bits.to(tl.uint16).to(tl.float16, bitcast=True)
    entry = tl.load(codebook + (_byte(low, 2 * run + half) | high_bits << 8) * 8 + lane % 8)
    return unit.to(tl.float32) * _odd(scale) * (entry.to(tl.float32) + 0.125 - 0.25 * negative.to(tl.float32))


@triton.jit
def _with_eighth_sign(seven):
    """It makes the number of negative values even."""
    parity = seven ^ seven >> 4
    parity ^= parity >> 2
    return seven | ((parity ^ parity >> 1) & 1) << 7


@triton.jit
def _odd(count):
    return (2 * count + 1).to(tl.float32)


@triton.jit
def _byte(array, index):
    return tl.load(array + index).to(tl.int32)


@triton.jit
def _pair(array, index):
    return _byte(array, 2 * index) | _byte(array, 2 * index + 1) << 8


@triton.jit
def _word(array, index):
    return _pair(array, 2 * index) | _pair(array, 2 * index + 1) << 16
