"""Plans and batches that several of these tests use."""

import os

import numpy as np

from adjudge.backends.cuda import open_unchecked
from adjudge.backends.reference import FUNCTIONS, ReferenceExecutor
from adjudge.checkpoint.weights.tensor import Tensor, TileScales
from adjudge.models.blocks import rope_table
from adjudge.plan.batch import TokenSequence, pack
from tests.support import decoder_cases
from tests.support.op_cases import Case

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# As a share of the largest output. The 16-bit ones are 16 of their type's steps: softmax magnifies rounded scores.
TOLERANCES = {"fp32": 1e-5, "compensated": 1e-5, "fp16": 16 * 2.0**-11, "bf16": 16 * 2.0**-8}
NLI_LABELS = ["entailment", "neutral", "contradiction"]


def random_rows(plan, *lengths):
    rng = np.random.default_rng(0)
    bounds = {name: limit for name, limit in plan.inputs.items() if name != "positions"}
    return [
        TokenSequence([0, n // 2, n - 1], **{name: rng.integers(bounds[name], size=n) for name in bounds})
        for n in lengths
    ]


def open_cuda(plan, precision="auto", device="cuda"):
    """Without the self-check, which plans that are made to overflow would fail."""
    index = device.partition(":")[2]
    return open_unchecked(plan, int(index) if index else None, precision, 1)[0]


def encoder_layer(name="layer", width=64):
    """A case, and one ModernBERT layer with results for the selected rows and for all."""
    case = Case(name)
    trace, x = case.trace, case.input(width)
    projected = case.linear(x, 3 * width, bias=False)
    query, key = trace.rope(projected.columns(0, 2 * width), rope_table(10000, 32, 4096)).split(2)
    mixed = trace.attention(query, key, projected.columns(2 * width, width), width // 32, window=20)
    x = trace.add(x, case.linear(mixed, width))
    x = trace.norm(x, case.tensor(width), None, 1e-5)
    return case, trace.plan(case.linear(trace.gather_rows(x), 3), x)


def other_variants(head_size):
    """What Laya's published checkpoints leave out: other masks, scores, functions and formats, means, a lone RoPE."""
    case = Case("other variants")
    trace, x = case.trace, case.input(768)
    query, key, value = case.linear(x, 3 * 768, "F32").split(3)
    query, heads = trace.rope(query, rope_table(10000, head_size, 512)), 768 // head_size
    buckets, table = np.arange(1023, dtype=np.int32) // 2, case.tensor(512, 768)
    tables = {"bias": case.tensor(512, heads), "position_keys": table, "position_queries": table}
    outputs = [
        trace.attention(query, key, value, heads, window=64, grouped=True),
        trace.attention(trace.gather_rows(query), key, value, heads, causal=True),
        trace.attention(query, key, value, heads, buckets=buckets, **tables),
        trace.mean_rows(x),
        *(trace.activation(x, function) for function in FUNCTIONS),
    ]
    return trace.plan(*(case.linear(output, 16, bias=False) for output in outputs))


def decoder_layer():
    """A case, and a small plan that has pages and slots: 32 values for a token, and 3 rows of 32 for a sequence."""
    case = decoder_cases.Case("decoder")
    trace = case.trace
    x = trace.rope(trace.causal_conv(case.input(32), case.tensor(32, 4)), rope_table(10000, 16, 64))
    mixed = trace.cached_attention(trace.gather_rows(x), *x.split(2), 16, 0.25)
    return case, trace.plan(trace.linear(mixed, case.matrix(20, 32, "Q8_0")))


def stored_gemms(*formats):
    """A look-up and a product in each format."""
    case, outputs = decoder_cases.Case("stored"), []
    for format in formats:
        weight = case.matrix(112, 1024, format)
        if format == "F8_E4M3":
            weight = Tensor("scaled", format, weight.data, TileScales(np.full((1, 8), 0.1, np.float32), 128, 128))
        outputs.append(case.trace.linear(case.trace.embed(weight, "ids"), weight))
    return case.trace.plan(*outputs, case.trace.causal_conv(case.input(16), case.tensor(16, 2)))  # so it is a decoder


def attention_layer(format="Q4_K"):
    """A layer of Qwen3-0.6B, and logits."""
    case = decoder_cases.Case("layer")
    trace, x = case.trace, case.input(1024)

    def norm(x, size):
        return trace.norm(x, case.tensor(size), None, 1e-6, centered=False)

    def linear(x, width):
        return trace.linear(x, case.matrix(width, x.width, format))

    normed, table = norm(x, 1024), rope_table(10000, 128, 512)
    *turned, value = [linear(normed, width) for width in (2048, 1024, 1024)]
    query, key = (trace.rope(norm(each, 128), table) for each in turned)
    x = trace.add(x, linear(trace.cached_attention(query, key, value, 128, 0.1), 1024))
    normed = norm(x, 1024)
    inner = trace.mul(trace.activation(linear(normed, 3072), "silu"), linear(normed, 3072))
    return trace.plan(trace.linear(trace.gather_rows(inner.columns(0, 32)), case.tensor(16384, 32, format="F16")))


# Of published models: query heads, key heads, the size of a key and that of a value.
HEADS = {"SmolLM2": (9, 3, 64, 64), "Qwen3": (16, 8, 128, 128), "Qwen3.5": (8, 2, 256, 256)}
HEADS["DeepSeek"] = 128, 1, 576, 512


def paged_attention(heads, key_heads, size, value_size, window=None, causal=True):
    """Values that are smaller than keys are their start, as in latent attention."""
    case = decoder_cases.Case("paged")
    query, key = case.input(heads * size, 1.5), case.input(key_heads * size, 1.5)
    value = key.columns(0, value_size) if value_size < size else case.input(key.width)
    return case.trace.plan(case.trace.cached_attention(query, key, value, size, size**-0.5, window, causal))


def hybrid_layer(width=2048, experts=32):
    """The ops of Qwen3.5 and DeepSeek beside attention, with heads of their size."""
    case = decoder_cases.Case("hybrid")
    trace, heads = case.trace, width // 128
    x = trace.causal_conv(case.input(3 * width), case.tensor(3 * width, 4))
    rate = Tensor("rate", "F32", np.full(heads, -0.1, np.float32))
    x = trace.gated_delta(x, case.input(heads), case.input(heads), rate, case.tensor(heads), heads, 128, False)
    x = trace.rope(trace.norm(x, case.tensor(128), None, 1e-6, False), rope_table(10000, 64, 512), 128, True)
    x = trace.gather_columns(np.r_[:192, width : width + 64], x, case.input(64))
    routes = trace.route(case.input(experts), 8, sigmoid=True, bias=case.tensor(experts), groups=8, kept_groups=4)
    stacks = ([case.matrix(256, 256, "Q8_0")] * experts for _ in range(3))
    return trace.plan(trace.experts(x, routes, *stacks))


def assert_decodes_like_reference(executor, sequences, steps=decoder_cases.STEPS):
    """In chunks, beside the reference on whole sequences."""
    results = decoder_cases.run(executor, sequences, steps)
    references = decoder_cases.run(ReferenceExecutor(executor.plan), sequences, [2**20])
    for ours, expected in zip(results, references, strict=True):
        _assert_close(executor, ours, expected)


def assert_like_reference(executor, rows):
    batch = pack(executor.plan, rows)
    _assert_close(executor, executor.run(batch), ReferenceExecutor(executor.plan).run(batch))


def _assert_close(executor, outputs, references):
    for ours, expected in zip(outputs, references, strict=True):
        tolerance = TOLERANCES[executor.precision] * np.abs(expected).max()
        np.testing.assert_allclose(ours, expected, rtol=0, atol=tolerance, strict=True)
