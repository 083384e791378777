"""The op suite's second half: stored formats, and the ops that only decoders use.

A case is a plan and some sequences. `run` feeds them in chunks, through shuffled pages and slots.
"""

import numpy as np

from adjudge.backends.reference import ReferenceExecutor
from adjudge.checkpoint.weights.formats import FORMATS, PLAIN_FORMATS, QUANTIZED_FORMATS
from adjudge.checkpoint.weights.tensor import Tensor, TileScales
from adjudge.models.blocks import rope_table
from adjudge.plan.batch import unpack
from adjudge.plan.cache import CacheSize, Chunk, is_bidirectional, pack_chunks, pages_for
from tests.support import op_cases
from tests.support.op_cases import grid, variants

STEPS = (21, 1, 1, 40)  # tokens of each sequence in successive batches; the last repeats
FP8_FORMATS = ("F8_E4M3", "F8_E5M2")


class Case(op_cases.Case):
    def matrix(self, rows, columns, format):
        """Random bytes in any format, with scales that keep a product near 1."""
        stored, spread = FORMATS[format], columns**-0.5
        if format in PLAIN_FORMATS:
            return self.tensor(rows, columns, format=format, scale=spread)
        size = rows, columns // stored.block_values * stored.dtype.itemsize
        data = self.rng.integers(256, size=size, dtype=np.uint8).view(stored.dtype)
        if format in FP8_FORMATS:
            return Tensor("random", format, data & 0xBF)  # below 2, which leaves out infinities and NaN
        if format == "MXFP4":  # its levels are about 6, and its scale is 2^(exponent - 128)
            data["scales"] = data["scales"] % 3 + round(127 + np.log2(spread / 6))
            return Tensor("random", format, data)
        if format == "IQ1_M":  # its levels are about 7, and its scale is spread over every second byte's high half
            bits = (self.rng.uniform(-1, 1, (*data.shape, 1)) * spread / 4).astype(np.float16).view(np.uint16)
            data["scales"][..., 1::2] = data["scales"][..., 1::2] & 15 | (bits >> np.arange(0, 16, 4) & 15) << 4
            return Tensor("random", format, data)
        factors = {name: self.rng.uniform(-1, 1, data.shape) for name in "dm" if name in stored.dtype.names}
        for name, values in factors.items():
            data[name] = values
        data_spread = Tensor("random", format, data).to_float32().std()
        for name, values in factors.items():
            data[name] = values * spread / data_spread
        return Tensor("random", format, data)

    def sequences(self, *lengths):
        return [self.rng.integers(op_cases.VOCABULARY, size=length).tolist() for length in lengths or (1, 37, 2, 70)]


def _lookup(case, format):
    return case.trace.plan(case.trace.embed(case.matrix(op_cases.VOCABULARY, 512, format), "ids")), case.sequences(9)


def _product(case, format, depth, width):
    y = case.trace.linear(case.input(depth), case.matrix(width, depth, format), case.tensor(width))
    return case.trace.plan(y), case.sequences()


def _tile_scales(case, format, depth):
    scales = TileScales(case.rng.uniform(0.05, 0.2, (5, -(-depth // 64))).astype(np.float32), 24, 64)
    weight = Tensor("random", format, case.matrix(107, depth, format).data, scales)
    x = case.trace.embed(weight, "ids")
    return case.trace.plan(x, case.trace.linear(x, weight), case.trace.linear(x, weight[13:90])), case.sequences()


def _feed_forward(case, up, gate, down, selected=False):
    trace, x = case.trace, case.input(256)
    x = trace.gather_rows(x) if selected else x
    normed = trace.norm(x, case.tensor(256), None, 1e-5, centered=False)
    first, second = (trace.linear(normed, case.matrix(512, 256, format)) for format in (up, gate))
    inner = trace.mul(trace.activation(first, "silu"), second)
    return trace.plan(trace.add(x, trace.linear(inner, case.matrix(256, 512, down)))), case.sequences(3, 45)


def _projections(case, formats):
    """Products in a row that read one operand, as queries, keys and values do."""
    x = case.trace.norm(case.input(256), case.tensor(256), None, 1e-5, centered=False)
    weights = (case.matrix(width, 256, format) for width, format in zip((100, 24, 48), formats.split("+"), strict=True))
    return case.trace.plan(*(case.trace.linear(x, weight) for weight in weights)), case.sequences()


def _head_linear(case, format, depth, width):
    y = case.trace.head_linear(case.input(3 * depth), case.matrix(3 * width, depth, format), 3)
    return case.trace.plan(y), case.sequences()


def _rms_norm(case, size, heads):
    normed = case.trace.norm(case.input(size * heads, 3), case.tensor(size), None, 1e-6, centered=False)
    return case.trace.plan(normed, case.linear(normed, 5)), case.sequences()


def _columns(case):
    x, y = case.input(50).columns(3, 40), case.input(30)
    indices = case.rng.integers(70, size=33), np.r_[5:38, 38:66, 0, 0, 0]
    gathered = [case.trace.gather_columns(index, x, y) for index in indices]
    return case.trace.plan(*gathered, case.trace.gather_columns([2] * 40, x)), case.sequences()


def _rope(case, head_size, rotated, interleaved):
    x = case.trace.rope(case.input(3 * head_size), rope_table(10000, rotated, 128), head_size, interleaved)
    return case.trace.plan(x), case.sequences()


def _cached(case, heads, key_heads, size, value_size=None, selected=False, lengths=(1, 90, 33), **mask):
    trace, outputs = case.trace, []
    for _ in range(2):  # layers, which must not share their part of a page
        query, key = case.input(heads * size, 1.5), case.input(key_heads * size + 3, 1.5).columns(3, key_heads * size)
        query = trace.gather_rows(query) if selected else query
        value = case.input(key_heads * (value_size or size))
        outputs.append(trace.cached_attention(query, key, value, size, 0.9 * size**-0.5, **mask))
    return trace.plan(*outputs), case.sequences(*lengths)


def _attention_layer(case, size, rotated, normed, interleaved=False, selected=False):
    """From a norm to the projection after attention, whose ops a backend may join."""
    trace, x = case.trace, case.input(96)
    x = trace.norm(x, case.tensor(96), None, 1e-5, centered=False)
    shapes = (4 * size, "Q8_0"), (2 * size, "Q8_0"), (2 * size, "Q8_0" if normed else "Q4_0")
    query, key, value = (trace.linear(x, case.matrix(n, 96, f), None if normed else case.tensor(n)) for n, f in shapes)
    if normed:
        query, key = (trace.norm(each, case.tensor(size), None, 1e-6, centered=False) for each in (query, key))
    table = rope_table(10000, rotated, 128)
    query, key = (trace.rope(each, table, size, interleaved) for each in (query, key))
    mixed = trace.cached_attention(trace.gather_rows(query) if selected else query, key, value, size, size**-0.5)
    return trace.plan(case.linear(mixed, 20)), case.sequences(1, 37, 26)


def _conv(case, width, taps):
    outputs = (case.trace.causal_conv(case.input(width), case.tensor(width, taps)) for _ in range(2))
    return case.trace.plan(*outputs), case.sequences()


def _delta(case, key_size, value_size, tiled):
    rate = Tensor("rate", "F32", -np.exp(case.rng.uniform(-5, 2, 6)).astype(np.float32))
    x = case.input(4 * key_size + 6 * value_size)
    x = case.trace.causal_conv(x, case.tensor(x.width, 4))
    out = case.trace.gated_delta(x, case.input(6, 3), case.input(6, 3), rate, case.tensor(6), 2, key_size, tiled)
    return case.trace.plan(out), case.sequences()


def _route(case, experts, chosen, biased=False, **rule):
    bias = case.tensor(experts, scale=0.1) if biased else None
    return case.trace.plan(case.trace.route(case.input(experts), chosen, bias=bias, **rule)), case.sequences()


def _experts(case, up, down, width, inner, selected=False):
    trace = case.trace
    x, logits = (trace.gather_rows(value) if selected else value for value in (case.input(width), case.input(7)))
    shapes = (inner, width, up), (inner, width, up), (width, inner, down)
    stacks = ([case.matrix(*shape) for _ in range(7)] for shape in shapes)
    return trace.plan(trace.experts(x, trace.route(logits, 3), *stacks)), case.sequences()


_STORED = (*FP8_FORMATS, *QUANTIZED_FORMATS)

CASES = {
    **variants(_lookup, *grid(format=_STORED)),
    **variants(
        _product,
        *grid(format=_STORED, depth=[1280], width=[107]),
        *grid(format=["Q4_0", "Q8_0", "Q5_1", "F8_E4M3"], depth=[32, 96], width=[3]),
    ),
    **variants(_tile_scales, *grid(format=FP8_FORMATS, depth=[200, 320])),
    **variants(
        _feed_forward,
        {"up": "Q4_K", "gate": "Q4_K", "down": "Q6_K"},
        {"up": "Q4_0", "gate": "Q8_0", "down": "F16"},
        {"up": "BF16", "gate": "BF16", "down": "Q5_0", "selected": True},
    ),
    **variants(_projections, *grid(formats=["Q4_K+Q4_K+Q6_K", "F16+F16+F16", "Q8_0+F32+Q5_0"])),
    **variants(_head_linear, *grid(format=["BF16", "Q8_0"], depth=[64], width=[10, 64])),
    **variants(_rms_norm, *grid(size=[6, 128], heads=[1, 3])),
    **variants(_columns, {}),
    **variants(_rope, *grid(head_size=[72], rotated=[6, 64, 72], interleaved=[False, True])),
    **variants(
        _cached,
        *grid(heads=[6], key_heads=[2], size=[64], selected=[False, True], window=[None, 20]),
        *grid(heads=[6], key_heads=[2], size=[64], selected=[False, True], causal=[False]),
        {"heads": 1, "key_heads": 1, "size": 6, "window": 0},
        {"heads": 4, "key_heads": 2, "size": 128},
        {"heads": 9, "key_heads": 1, "size": 40, "value_size": 24},
        *grid(heads=[2], key_heads=[1], size=[16], window=[None, 270], lengths=[(600,)]),
    ),
    **variants(
        _attention_layer,
        {"size": 32, "rotated": 32, "normed": True},
        {"size": 20, "rotated": 12, "normed": True, "interleaved": True, "selected": True},
        {"size": 20, "rotated": 12, "normed": False},
    ),
    **variants(_conv, {"width": 5, "taps": 2}, {"width": 300, "taps": 4}),
    **variants(_delta, *grid(key_size=[12], value_size=[20], tiled=[False, True])),
    **variants(_delta, {"key_size": 128, "value_size": 128, "tiled": False}),
    **variants(
        _route,
        *grid(experts=[5, 128], chosen=[4], normalized=[False, True]),
        {"experts": 20, "chosen": 3, "sigmoid": True, "biased": True},
        {"experts": 24, "chosen": 5, "sigmoid": True, "biased": True, "groups": 4, "kept_groups": 2, "scale": 2.5},
    ),
    **variants(
        _experts,
        {"up": "F32", "down": "BF16", "width": 40, "inner": 27},
        {"up": "F8_E4M3", "down": "F8_E4M3", "width": 64, "inner": 32, "selected": True},
        {"up": "Q4_K", "down": "Q8_0", "width": 256, "inner": 96},
        {"up": "IQ3_S", "down": "MXFP4", "width": 256, "inner": 64},
    ),
}


def build(name):
    """A case's plan and sequences."""
    return CASES[name](Case(name))


def run(executor, sequences, steps=STEPS):
    """For each sequence, each output's rows. Every fifth token is selected, so some batches select none."""
    counts = [pages_for(len(ids)) for ids in sequences]
    size = CacheSize(sum(counts) + 1, len(sequences) + 1)
    tables = np.split(np.random.default_rng(0).permutation(size.pages), np.cumsum(counts))
    executor.reserve_cache(size)
    parts, start, steps = [[] for _ in sequences], 0, list(steps)
    while going := [i for i, ids in enumerate(sequences) if start < len(ids)]:
        step, chunks = steps.pop(0) if len(steps) > 1 else steps[0], []
        for i in going:
            ids = sequences[i][start : start + step]
            selected = [j for j in range(len(ids)) if (start + j) % 5 == 0]
            chunks.append(Chunk(ids, start, tables[i].tolist(), selected, len(sequences) - i))
        batch = pack_chunks(executor.plan, size, chunks)
        for i, outputs in zip(going, unpack(executor.plan, batch, executor.run(batch)), strict=True):
            parts[i].append(outputs)
        start += step
    return [[np.concatenate(matrices) for matrices in zip(*each, strict=True)] for each in parts]


def check(name, open_executor, tolerance=1e-5):
    """In chunks on `open_executor(plan)`, and whole on the reference unless those chunks are blocks.

    The tolerance is as in `op_cases.check`.
    """
    plan, sequences = build(name)
    executor = open_executor(plan)
    try:
        results = run(executor, sequences)
    finally:
        executor.close()
    references = run(ReferenceExecutor(plan), sequences, STEPS if is_bidirectional(plan) else [2**20])
    for output in range(len(plan.outputs)):
        ours, expected = (np.concatenate([each[output] for each in side]) for side in (results, references))
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(ours, expected, rtol=0, atol=tolerance * np.abs(expected).max(), strict=True)
