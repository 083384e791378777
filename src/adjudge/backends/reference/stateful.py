"""The ops that read and extend a decoder's cache."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adjudge.backends.reference.stateless import FUNCTIONS, Matrix, softmax, wide
from adjudge.plan import ops
from adjudge.plan.batch import Batch
from adjudge.plan.cache import PAGE_TOKENS, pages_for
from adjudge.plan.ops import POSITIONS, RowKind, Value

Stateful = ops.CachedAttention | ops.CausalConv | ops.GatedDelta


class ReferenceCache:
    """Each page and each slot has a matrix for each op that has used it."""

    def __init__(self) -> None:
        self.pages: defaultdict[int, dict[ops.Op, Matrix]] = defaultdict(dict)  # [PAGE_TOKENS, keys then values]
        self.slots: defaultdict[int, dict[ops.Op, Matrix]] = defaultdict(dict)

    def compute(self, op: Stateful, batch: Batch, read: Callable[[Value], Matrix]) -> Matrix:
        assert batch.block_tables is not None and batch.slots is not None
        positions, results = batch.inputs[POSITIONS], []
        for sequence, tokens in enumerate(batch.spans(RowKind.TOKENS)):
            start = int(positions[tokens.start])
            if isinstance(op, ops.CachedAttention):
                entries = np.concatenate([read(op.key)[tokens], read(op.value)[tokens]], axis=1)
                history = self._extend(op, batch.block_tables[sequence].tolist(), start, entries)
                rows = batch.spans(op.query.rows)[sequence]
                own = positions[batch.selected[rows] if op.query.rows is RowKind.SELECTED else rows]
                results.append(_attention(op, read(op.query)[rows], own[:, None] - np.arange(len(history)), history))
                continue
            slot = self.slots[int(batch.slots[sequence])]
            state = slot[op] if start else np.zeros(op.state_floats)
            operands = [read(value)[tokens] for value in op.operands]
            out, slot[op] = (
                _conv(op, state, *operands) if isinstance(op, ops.CausalConv) else _delta(op, state, *operands)
            )
            results.append(out)
        return np.concatenate(results)

    def _extend(self, op: ops.Op, table: list[int], start: int, entries: Matrix) -> Matrix:
        """Returns the entries of all positions so far."""
        end, shape = start + len(entries), (PAGE_TOKENS, entries.shape[1])
        pages = [self.pages[page].setdefault(op, np.full(shape, np.nan)) for page in table[: pages_for(end)]]
        for position, entry in enumerate(entries, start):
            pages[position // PAGE_TOKENS][position % PAGE_TOKENS] = entry
        return np.concatenate(pages)[:end]


def _attention(op: ops.CachedAttention, query: Matrix, behind: NDArray[Any], history: Matrix) -> Matrix:
    def by_head(x: Matrix, size: int) -> Matrix:  # [key heads, heads that share one, rows, size]
        return x.reshape(len(x), op.key_heads, x.shape[1] // op.key_heads // size, size).transpose(1, 2, 0, 3)

    keys, values = np.split(history, [op.key.width], axis=1)
    scores = op.scale * by_head(query, op.head_size) @ by_head(keys, op.head_size).swapaxes(2, 3)
    visible = ((behind >= 0) | (not op.causal)) & (behind <= (math.inf if op.window is None else op.window))
    mixed = softmax(np.where(visible, scores, -np.inf)) @ by_head(values, op.value_size)
    return mixed.transpose(2, 0, 1, 3).reshape(-1, op.out.width)


def _conv(op: ops.CausalConv, state: Matrix, x: Matrix) -> tuple[Matrix, Matrix]:
    rows = np.concatenate([state.reshape(-1, op.x.width), x])
    total = np.sum([weight * rows[tap : tap + len(x)] for tap, weight in enumerate(wide(op.weight).T)], axis=0)
    return FUNCTIONS["silu"](total), rows[len(x) :]


def _delta(op: ops.GatedDelta, state: Matrix, x: Matrix, a: Matrix, b: Matrix) -> tuple[Matrix, Matrix]:
    heads, key_width = np.arange(op.a.width), op.key_heads * op.key_size
    key_head = heads % op.key_heads if op.tiled else heads // (len(heads) // op.key_heads)

    def unit(vectors: Matrix) -> Matrix:  # [tokens, value heads, 1, key_size]
        vectors = vectors.reshape(len(x), op.key_heads, 1, op.key_size)[:, key_head]
        return np.asarray(vectors / np.sqrt((vectors**2).sum(axis=3, keepdims=True) + 1e-6))

    queries, keys = unit(x[:, :key_width]) / math.sqrt(op.key_size), unit(x[:, key_width : 2 * key_width])
    values = x[:, 2 * key_width :].reshape(len(x), len(heads), 1, op.value_size)
    decays = np.exp(wide(op.rate) * np.logaddexp(0, a + wide(op.a_bias)))[..., None, None]
    strengths = FUNCTIONS["sigmoid"](b)[..., None, None]
    state, out = state.reshape(len(heads), op.key_size, op.value_size), []
    for query, key, value, decay, strength in zip(queries, keys, values, decays, strengths, strict=True):
        state = decay * state
        state = state + key.swapaxes(1, 2) * (strength * (value - key @ state))
        out.append((query @ state).reshape(-1))
    return np.array(out), state
