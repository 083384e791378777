"""The ops that keep nothing between batches."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.plan import ops
from adjudge.plan.batch import Batch
from adjudge.plan.ops import GROUPS, POSITIONS, Function, RowKind, Value

Matrix = NDArray[np.float64]

_erf = np.vectorize(math.erf, otypes=[np.float64])

FUNCTIONS: dict[Function, Callable[[Matrix], Matrix]] = {
    "gelu": lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: 0.5 * x * (1 + np.tanh(x / 2)),
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}
_QUERY_CHUNK = 256  # bounds the score matrix of a long row


def compute(op: ops.Op, batch: Batch, read: Callable[[Value], Matrix]) -> Matrix:
    match op:
        case ops.Embed():
            return op.scale * wide(op.table[batch.inputs[op.source]])
        case ops.GatherRows():
            return read(op.x)[batch.selected]
        case ops.MeanRows():
            means = [read(op.x)[span].mean(axis=0) for span in batch.spans(RowKind.TOKENS)]
            return np.repeat(means, np.diff(batch.offsets[RowKind.SELECTED]), axis=0)
        case ops.Linear():
            y = _affine(read(op.x), op.weight, op.bias)
            y = y if op.function is None else FUNCTIONS[op.function](y)
            y = y if op.gate is None else y * _affine(read(op.x), op.gate, op.gate_bias)
            return y if op.residual is None else y + read(op.residual)
        case ops.Norm():
            x = read(op.x).reshape(-1, op.weight.size)
            x = x - x.mean(axis=1, keepdims=True) if op.centered else x
            normed: Matrix = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + op.epsilon) * wide(op.weight)
            return (normed + (0 if op.bias is None else wide(op.bias))).reshape(-1, op.out.width)
        case ops.HeadLinear():
            parts = zip(np.split(read(op.x), op.heads, axis=1), np.split(wide(op.weight), op.heads), strict=True)
            return np.concatenate([x @ weight.T for x, weight in parts], axis=1)
        case ops.GatherColumns():
            return np.concatenate([read(value) for value in op.operands], axis=1)[:, op.index]
        case ops.Add():
            return read(op.x) + read(op.y)
        case ops.Mul():
            return read(op.x) * read(op.y)
        case ops.Activation():
            return FUNCTIONS[op.function](read(op.x))
        case ops.Rope():
            return _rope(op, batch, read(op.x))
        case ops.Route():
            return _route(op, read(op.x))
        case ops.Experts():
            return _experts(op, read(op.x), read(op.routes))
        case ops.Attention():
            return _attention(op, batch, read(op.query), read(op.key), read(op.value))
    raise NotImplementedError(type(op).__name__)


def wide(tensor: Tensor) -> Matrix:
    return tensor.to_float32().astype(np.float64)


def _affine(x: Matrix, weight: Tensor, bias: Tensor | None) -> Matrix:
    return x @ wide(weight).T + (0 if bias is None else wide(bias))


def softmax(scores: Matrix) -> Matrix:
    shares: Matrix = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(shares / shares.sum(axis=-1, keepdims=True))


def _rope(op: ops.Rope, batch: Batch, x: Matrix) -> Matrix:
    cos, sin = np.split(wide(op.table[batch.inputs[POSITIONS]])[:, None], 2, axis=2)
    n = op.table.shape[1]
    first, second = (slice(0, n, 2), slice(1, n, 2)) if op.interleaved else (slice(n // 2), slice(n // 2, n))
    heads = x.reshape(len(x), -1, op.head_size).copy()
    u, v = heads[..., first], heads[..., second]
    heads[..., first], heads[..., second] = u * cos - v * sin, v * cos + u * sin
    return heads.reshape(x.shape)


def _route(op: ops.Route, logits: Matrix) -> Matrix:
    scores = FUNCTIONS["sigmoid"](logits) if op.sigmoid else softmax(logits)
    ranks = (scores + (0 if op.bias is None else wide(op.bias))).reshape(
        len(scores), op.groups, op.x.width // op.groups
    )
    group_order = np.argsort(-np.sort(ranks, axis=2)[..., -2:].sum(axis=2), axis=1, kind="stable")
    np.put_along_axis(ranks, group_order[:, op.kept_groups :, None], -np.inf, axis=1)
    chosen = np.argsort(-ranks.reshape(scores.shape), axis=1, kind="stable")[:, : op.out.width // 2]
    weights = np.take_along_axis(scores, chosen, axis=1)
    if op.normalized:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    return np.concatenate([chosen, op.scale * weights], axis=1)


def _experts(op: ops.Experts, x: Matrix, routes: Matrix) -> Matrix:
    chosen, weights = np.split(routes, 2, axis=1)
    out = np.zeros_like(x)
    for expert in np.unique(chosen).astype(int):
        rows, places = np.nonzero(chosen == expert)
        inner = FUNCTIONS["silu"](x[rows] @ wide(op.gate[expert]).T) * (x[rows] @ wide(op.up[expert]).T)
        out[rows] += weights[rows, places, None] * (inner @ wide(op.down[expert]).T)
    return out


def _attention(op: ops.Attention, batch: Batch, query: Matrix, key: Matrix, value: Matrix) -> Matrix:
    token_of = batch.selected if op.query.rows is RowKind.SELECTED else np.arange(len(query))
    positions = batch.inputs[POSITIONS]
    out = np.empty_like(query)
    for queries, keys in zip(batch.spans(op.query.rows), batch.spans(RowKind.TOKENS), strict=True):
        for start in range(queries.start, queries.stop, _QUERY_CHUNK):
            chunk = slice(start, min(start + _QUERY_CHUNK, queries.stop))
            behind = positions[token_of[chunk], None] - positions[keys]
            visible = np.ones(behind.shape, bool)
            if op.window is not None:
                visible &= abs(behind) <= op.window
            if op.causal:
                visible &= behind >= 0
            if op.grouped:
                own, other = batch.inputs[GROUPS][token_of[chunk], None], batch.inputs[GROUPS][keys]
                visible &= (own == other) | (own == 0) | (other == 0)
            scores = _scores(op, _by_head(op, query[chunk]), _by_head(op, key[keys]), behind)
            mixed = softmax(np.where(visible, scores, -np.inf)) @ _by_head(op, value[keys])
            out[chunk] = mixed.swapaxes(0, 1).reshape(-1, op.out.width)
    return out


def _scores(op: ops.Attention, query: Matrix, key: Matrix, behind: NDArray[np.int32]) -> Matrix:
    """[heads, queries, keys]"""
    products = query @ key.swapaxes(1, 2)
    if op.buckets is None:
        return products * op.scale
    reach = len(op.buckets) // 2
    buckets = op.buckets[reach + np.clip(behind, -reach, reach)]
    rows, columns = np.indices(buckets.shape)
    if op.position_keys is not None:
        products += (query @ _by_head(op, wide(op.position_keys)).swapaxes(1, 2))[:, rows, buckets]
    if op.position_queries is not None:
        products += (key @ _by_head(op, wide(op.position_queries)).swapaxes(1, 2))[:, columns, buckets]
    return products * op.scale + (0 if op.bias is None else wide(op.bias).T[:, buckets])


def _by_head(op: ops.Attention, x: Matrix) -> Matrix:
    """[heads, rows, head_size]"""
    return x.reshape(len(x), -1, op.head_size).swapaxes(0, 1)
