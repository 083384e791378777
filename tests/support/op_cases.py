"""The op suite: small plans that every backend must run as the reference does.

Sizes straddle the kernels' vectors, tiles and blocks. Inputs are rows of a random table, so any backend can make them.
"""

import zlib
from functools import partial
from itertools import product

import numpy as np

from adjudge.backends.reference import FUNCTIONS, ReferenceExecutor
from adjudge.checkpoint.weights.formats import PLAIN_FORMATS
from adjudge.checkpoint.weights.tensor import STORAGE, Tensor
from adjudge.models.blocks import rope_table
from adjudge.plan.batch import TokenSequence, pack
from adjudge.plan.ops import GROUPS, POSITIONS
from adjudge.plan.trace import Trace

VOCABULARY = 97
_RAGGED = (1, 37, 2, 70)


class Case:
    """Builds one plan and its rows."""

    def __init__(self, name):
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.trace = Trace()

    def tensor(self, *shape, format="F32", scale=1.0):
        values = (scale * self.rng.standard_normal(shape)).astype(np.float32)
        data = (values.view(np.uint32) >> 16).astype(np.uint16) if format == "BF16" else values.astype(STORAGE[format])
        return Tensor("random", format, data)

    def input(self, width, scale=1.0):
        return self.trace.embed(self.tensor(VOCABULARY, width, scale=scale), "ids")

    def linear(self, x, width, format="F16", bias=True):
        weight = self.tensor(width, x.width, format=format, scale=x.width**-0.5)
        return self.trace.linear(x, weight, self.tensor(width, format=format) if bias else None)

    def rows(self, lengths=_RAGGED, grouped=False):
        rows = []
        for length in lengths:
            inputs = {"ids": self.rng.integers(VOCABULARY, size=length)}
            if grouped:  # Laya's parallel layout: spans of up to 9 tokens that all start at position 3
                groups = np.where((np.arange(length) >= 3) & (np.arange(length) < 30), (np.arange(length) + 6) // 9, 0)
                shifts = np.where(groups, 9 * (groups - 1), 18 * (np.arange(length) >= 30))
                inputs |= {GROUPS: groups, POSITIONS: np.arange(length) - shifts}
            rows.append(TokenSequence(sorted({0, *self.rng.integers(length, size=3).tolist()}), **inputs))
        return rows


def _embed(case, format, width):
    return case.trace.plan(case.trace.embed(case.tensor(VOCABULARY, width, format=format), "ids", 1.5)), case.rows()


def _selection(case, width):
    x = case.input(width + 5).columns(5, width)
    return case.trace.plan(case.trace.gather_rows(x), case.trace.mean_rows(x)), case.rows()


def _linear(case, format, depth, width, lengths):
    return case.trace.plan(case.linear(case.input(depth), width, format)), case.rows(lengths)


def _sliced_weight(case):
    weight = case.tensor(40, 77, format="F16", scale=0.1)[3:, :73]
    return case.trace.plan(case.trace.linear(case.trace.gather_rows(case.input(73)), weight)), case.rows()


def _epilogue(case, function, gate, bias, fused):
    trace, x = case.trace, case.input(72)
    y = trace.activation(case.linear(x, 107, bias=bias), function)
    y = trace.mul(y, case.linear(x, 107, bias=bias)) if gate else y
    return trace.plan(trace.add(case.input(110).columns(3, 107), y), fused=fused), case.rows()


def _chain(case, lengths, selected):
    """Ops that feed only products, which a backend may hand over in a layout of its own."""
    trace, x = case.trace, case.input(70)
    x = trace.gather_rows(x) if selected else x
    normed = trace.norm(x, case.tensor(70), None, 1e-5)
    gated = trace.mul(trace.activation(case.linear(normed, 107), "gelu"), case.linear(normed, 107))
    halves = case.linear(trace.add(x, case.linear(gated, 70)), 26).split(2)
    return trace.plan(case.linear(normed, 5), *(case.linear(half, 9) for half in halves)), case.rows(lengths)


def _activation(case, function):
    outputs = (case.trace.activation(case.input(35, scale), function) for scale in (0.01, 3, 200))
    return case.trace.plan(*outputs), case.rows()


def _norm(case, width, bias):
    x = case.trace.add(case.input(width), case.trace.embed(Tensor("mean", "F32", np.full((97, width), 9, "f4")), "ids"))
    normed = case.trace.norm(x, case.tensor(width, format="F16"), case.tensor(width) if bias else None, 1e-5)
    return case.trace.plan(normed), case.rows()


def _rope(case, head_size, grouped):
    x = case.input(4 * head_size).columns(head_size, 3 * head_size)
    return case.trace.plan(case.trace.rope(x, rope_table(10000, head_size, 128))), case.rows(grouped=grouped)


def _attention(case, head_size, lengths=(1, 150, 33), selected=False, spread=1.5, **mask):
    query, key, value = case.input(6 * head_size, spread).split(3)
    query = case.trace.gather_rows(query) if selected else query
    mixed = case.trace.attention(query, key, value, 2, **mask)
    return case.trace.plan(mixed), case.rows(lengths, mask.get("grouped", False))


def _relative(case, head_size, terms, selected=False, **mask):
    """Distances past 40 are clamped, and the buckets are in no order."""
    shapes = {"bias": 2, "position_keys": 2 * head_size, "position_queries": 2 * head_size}
    tables = {name: case.tensor(23, shapes[name]) for name in terms.split("+")}
    buckets = case.rng.integers(23, size=81).astype(np.int32) if mask else np.arange(81, dtype=np.int32) * 23 // 81
    return _attention(case, head_size, selected=selected, buckets=buckets, **tables, **mask)


def _layer(case, head_size, lengths, post_norm=False):
    """An encoder's layer, whose ops a backend may join, and hand their results over in layouts of its own."""
    trace, width = case.trace, 2 * head_size

    def norm(x):
        return trace.norm(x, case.tensor(width, scale=0.7), case.tensor(width, scale=0.1), 1e-5)

    x = norm(case.input(width)) if post_norm else case.input(width)
    projected = case.linear(x if post_norm else norm(x), 3 * width)
    turned = trace.rope(projected.columns(0, 2 * width), rope_table(10000, head_size, 256))
    mixed = trace.attention(*turned.split(2), projected.columns(2 * width, width), 2, window=40)
    x = trace.add(x, case.linear(mixed, width))
    normed = norm(x)
    gated = trace.mul(trace.activation(case.linear(normed, 96), "gelu"), case.linear(normed, 96))
    x = trace.add(normed if post_norm else x, case.linear(gated, width))
    return trace.plan(norm(x) if post_norm else x), case.rows(lengths)


def variants(build, *settings):
    name = build.__name__.lstrip("_")
    return {"-".join([name, *(f"{k}={v}" for k, v in each.items())]): partial(build, **each) for each in settings}


def grid(**axes):
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


_MASKS = [{}, {"window": 0}, {"window": 20}, {"causal": True}, {"grouped": True}, {"grouped": True, "window": 5}]
_PRODUCTS = [(1, 1, (1,)), (7, 3, (5,)), (64, 96, (16, 16)), (131, 101, _RAGGED), (1100, 210, (33,))]
_PRODUCTS += [(1024, 70, (1, 2))]  # a lone token, on rows that share the cache's sets

CASES = {
    **variants(_embed, *grid(format=PLAIN_FORMATS, width=[5, 67])),
    **variants(_selection, *grid(width=[3, 130])),
    **variants(
        _linear,
        *({"format": f, "depth": d, "width": w, "lengths": n} for f in PLAIN_FORMATS for d, w, n in _PRODUCTS),
        {"format": "F16", "depth": 300, "width": 50, "lengths": (600, 510)},
    ),
    **variants(_sliced_weight, {}),
    **variants(_epilogue, *grid(function=FUNCTIONS, gate=[False, True], bias=[True], fused=[True])),
    **variants(_epilogue, *grid(function=["gelu"], gate=[True], bias=[False], fused=[True, False])),
    **variants(_chain, *grid(lengths=[(3,), _RAGGED], selected=[False, True])),
    **variants(
        _layer,
        {"head_size": 64, "lengths": (1, 150, 33)},
        {"head_size": 20, "lengths": _RAGGED, "post_norm": True},
    ),
    **variants(_activation, *grid(function=FUNCTIONS)),
    **variants(_norm, *grid(width=[3, 100, 1024], bias=[False, True])),
    **variants(_rope, *grid(head_size=[6, 64], grouped=[False, True])),
    **variants(
        _attention,
        *({"head_size": 64, "selected": selected, **mask} for selected in (False, True) for mask in _MASKS),
        *({"head_size": size, "window": 20} for size in (6, 40, 128)),
        {"head_size": 64, "lengths": (400,), "window": 64},
        {"head_size": 16, "spread": 4.0},
    ),
    **variants(
        _relative,
        {"head_size": 32, "terms": "bias"},
        {"head_size": 64, "terms": "position_keys+position_queries"},
        {"head_size": 64, "terms": "position_keys+position_queries", "selected": True},
        {"head_size": 20, "terms": "bias+position_queries", "grouped": True, "window": 50},
    ),
}


def build(name):
    """A case's plan and rows."""
    return CASES[name](Case(name))


def check(name, open_executor, tolerance=1e-5):
    """Run a case on `open_executor(plan)`. The tolerance is a share of each output's largest magnitude."""
    plan, rows = build(name)
    batch, executor = pack(plan, rows), open_executor(plan)
    try:
        outputs = executor.run(batch)
    finally:
        executor.close()
    for ours, expected in zip(outputs, ReferenceExecutor(plan).run(batch), strict=True):
        assert ours.dtype == np.float32
        np.testing.assert_allclose(ours, expected, rtol=0, atol=tolerance * np.abs(expected).max(), strict=True)
