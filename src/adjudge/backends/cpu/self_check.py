"""The newer instruction sets are compared with the portable kernels before their first use."""

import logging
from contextlib import closing
from functools import cache
from random import Random

import numpy as np

from adjudge.backends.cpu.abi import BF16_ISAS, supported_isas
from adjudge.backends.cpu.executor import CpuExecutor
from adjudge.backends.cpu.machine import wanted_isa
from adjudge.checkpoint.weights.formats import FORMATS
from adjudge.checkpoint.weights.tensor import Floats, Tensor
from adjudge.plan.cache import CacheSize, Chunk, pack_chunks, pages_for
from adjudge.plan.ops import Plan
from adjudge.plan.trace import Trace

_UNPROVEN = (*BF16_ISAS, "neon", "dotprod", "i8mm")

# As a share of an output's largest magnitude. In `int8`, two sets may round an activation to neighbouring bytes.
_TOLERANCES = {"fp32": 1e-5, "int8": 2e-3, "bf16": 2e-2, "compensated": 1e-5}
_TOKENS, _DEPTH, _WIDTH = 35, 256, 32  # whole tiles and a part of one, and the largest block


def chosen_isa() -> str:
    """Returns the fastest set up to ADJUDGE_ISA that passes its self-check."""
    return first_sound(wanted_isa())


@cache
def first_sound(isa: str) -> str:
    """This set, or with a warning the fastest slower one that gives the right results."""
    sets = supported_isas()
    sound = next(each for each in sets[sets.index(isa) :: -1] if each not in _UNPROVEN or _agrees(each))
    if sound != isa:
        logging.getLogger("adjudge").warning(
            "the %s kernels failed their self-check, so the CPU runs %s; set ADJUDGE_ISA=%s to hide this warning",
            *(isa, sound, sound),
        )
    return sound


def _agrees(isa: str) -> bool:
    """On AMX, an encoder has kernels of its own in `bf16`."""
    modes = _TOLERANCES if isa in BF16_ISAS else ("fp32", "int8")
    decoder, encoder = _probe(decoder=True), _probe(decoder=False)
    expected = {precision: _run(decoder, "portable", precision) for precision in ("fp32", "int8")}
    checks = [(decoder, precision, expected.get(precision, expected["fp32"])) for precision in modes]
    if isa == "amx":
        checks.append((encoder, "bf16", _run(encoder, "portable", "fp32")))
    return all(
        np.abs(ours - portable).max() <= _TOLERANCES[precision] * np.abs(portable).max()
        for plan, precision, outputs in checks
        for ours, portable in zip(_run(plan, isa, precision), outputs, strict=True)
    )


def _probe(decoder: bool) -> Plan:
    """Each kind of tile, conversion and look-up, straight from the input, so that no error builds on another."""
    random, trace = Random(0), Trace()

    def noise(rows: int, format: str) -> Tensor:
        stored = FORMATS[format]
        if stored.block_values == 1:
            levels = np.frombuffer(random.randbytes(2 * rows * _DEPTH), np.int16)
            return Tensor("noise", format, (levels / 30000).astype(stored.dtype).reshape(rows, -1))
        size = rows * _DEPTH // stored.block_values * stored.dtype.itemsize
        blocks = np.frombuffer(bytearray(random.randbytes(size)), stored.dtype).reshape(rows, -1)
        for factor in {"d", "m"}.intersection(stored.dtype.names or ()):
            blocks[factor] = np.linspace(-1, 1, blocks.size).reshape(blocks.shape)
        return Tensor("noise", format, blocks)

    x = trace.embed(noise(_TOKENS, "F32"), "ids")
    products = [trace.linear(x, noise(_WIDTH, format)) for format in ("F16", "Q8_0", "Q4_K", "Q6_K", "IQ4_NL")]
    query, key, value = (x.columns(start, _WIDTH) for start in range(0, 3 * _WIDTH, _WIDTH))
    mixed = trace.cached_attention(query, key, value, 16, 0.25) if decoder else trace.attention(query, key, value, 1)
    return trace.plan(*products, trace.activation(query, "gelu"), mixed)


def _run(plan: Plan, isa: str, precision: str) -> list[Floats]:
    """Many tokens and then a lone one, which have different kernels."""
    size, pages = CacheSize(pages_for(_TOKENS + 1)), range(pages_for(_TOKENS + 1))
    with closing(CpuExecutor(plan, 1, isa, precision)) as executor:
        executor.reserve_cache(size)
        chunks = Chunk(list(range(_TOKENS)), 0, list(pages)), Chunk([0], _TOKENS, list(pages))
        return [matrix for chunk in chunks for matrix in executor.run(pack_chunks(plan, size, [chunk]))]
