"""How an instruction set and a precision are chosen, and that the choice of a set keeps the bits of `int8`."""

from dataclasses import replace

import pytest

from adjudge.backends.cpu import precision as choice
from adjudge.backends.cpu.abi import supported_isas
from adjudge.backends.cpu.arithmetic import arithmetics
from adjudge.backends.cpu.executor import CpuExecutor
from adjudge.backends.cpu.self_check import _agrees, chosen_isa
from adjudge.checkpoint.weights.formats import QUANTIZED_FORMATS
from adjudge.errors import DeviceError
from tests.support import decoder_cases


@pytest.mark.parametrize(
    ("isa", "vectors"), [pair for pair in [("amx", "avx512"), ("i8mm", "dotprod")] if pair[0] in supported_isas()]
)
@pytest.mark.parametrize("format", QUANTIZED_FORMATS)
def test_matrix_instructions_give_the_bits_of_dot_products(isa, vectors, format):
    case = decoder_cases.Case("same bits")
    x, sequences = case.input(512), case.sequences(62)
    y = case.trace.linear(x, case.matrix(70, 512, format))
    plan = case.trace.plan(y, case.trace.causal_conv(y, case.tensor(70, 2)))  # which makes it a decoder
    ours, expected = (decoder_cases.run(CpuExecutor(plan, 2, each, "int8"), sequences)[0][0] for each in (isa, vectors))
    assert ours.tobytes() == expected.tobytes()


# These two round their own way where VNNI is missing, and are not checked at load.
@pytest.mark.parametrize("isa", [isa for isa in supported_isas() if isa not in ("avx2", "avx512")])
def test_each_set_passes_the_self_check_and_can_be_forced(isa, monkeypatch):
    monkeypatch.setenv("ADJUDGE_ISA", isa)
    assert _agrees(isa) and chosen_isa() == isa


def plan_of(format, decoder=False):
    case = decoder_cases.Case("modes")
    x = case.trace.linear(case.input(32), case.matrix(8, 32, format))
    return case.trace.plan(case.trace.cached_attention(x, x, x, 8, 1.0) if decoder else x)


@pytest.mark.parametrize(
    ("format", "decoder", "asked", "isa", "expected"),
    [
        ("F16", False, "auto", "amx", "compensated"),
        ("F16", True, "auto", "amx", "fp32"),
        ("F16", False, "auto", "avx512bf16", "fp32"),
        ("F8_E4M3", False, "auto", "amx", "fp32"),
        ("Q8_0", False, "auto", "amx", "int8"),
        ("F16", False, "fp32", "amx", "fp32"),
        ("F16", False, "compensated", "avx512bf16", "compensated"),
        ("F16", False, "compensated", "avx512", "fp32"),
        ("BF16", True, "bf16", "amx", "bf16"),
    ],
)
def test_the_precision_that_runs(format, decoder, asked, isa, expected):
    assert choice.chosen_precision(plan_of(format, decoder), asked, isa) == expected


def test_a_decoder_that_never_generates_takes_the_tiles():
    plan = replace(plan_of("BF16", decoder=True), prefill_only=True)
    assert choice.chosen_precision(plan, "auto", "amx") == "compensated"
    for prefill_only, expected in (True, "bf16"), (False, "int8"):
        plan = replace(plan_of("Q8_0", decoder=True), prefill_only=prefill_only)
        assert expected in arithmetics(plan, "int8", "amx").values()


@pytest.mark.parametrize(("format", "isa"), [("F16", "avx512"), ("F16", "i8mm"), ("Q8_0", "amx")])
def test_bf16_is_refused_without_its_instructions_or_plain_weights(format, isa):
    with pytest.raises(DeviceError, match="no bf16 mode"):
        choice.chosen_precision(plan_of(format), "bf16", isa)
