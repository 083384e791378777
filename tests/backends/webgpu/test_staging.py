"""Which keys a tile of queries reads, and which tile a product takes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adjudge.backends.webgpu import tuning
from adjudge.backends.webgpu.adapters import Adapter
from adjudge.backends.webgpu.staging import AttentionTiles
from adjudge.plan.batch import TokenSequence, pack
from adjudge.plan.ops import POSITIONS, Plan, RowKind

PLAN = Plan((), (), {POSITIONS: 2**24})


@given(
    sequences=st.lists(st.lists(st.integers(0, 30) | st.just(2**24 - 1), min_size=1, max_size=20), min_size=1),
    kind=st.sampled_from(RowKind),
    window=st.none() | st.integers(0, 9) | st.just(2**40),
    causal=st.booleans(),
)
def test_a_tile_reads_from_the_first_key_in_its_reach_to_the_last(sequences, kind, window, causal):
    batch = pack(PLAN, [TokenSequence(range(0, len(each), 2), positions=each) for each in sequences])
    positions, mask = batch.inputs[POSITIONS].tolist(), AttentionTiles(kind, 4, window, causal)
    tokens = range(len(positions)) if kind is RowKind.TOKENS else batch.selected
    reach, expected = np.inf if window is None else window, []
    for queries, keys in zip(batch.spans(kind), batch.spans(RowKind.TOKENS), strict=True):
        for first in range(queries.start, queries.stop, 4):
            own = [positions[token] for token in tokens[first : min(first + 4, queries.stop)]]
            late_enough = [key for key in range(keys.start, keys.stop) if positions[key] >= min(own) - reach]
            last = max(own) + (0 if causal else reach)
            early_enough = [key for key in range(keys.start, keys.stop) if positions[key] <= last]
            expected.append([first, first + len(own), late_enough[0], early_enough[-1] + 1])
    assert mask.values(batch).tolist() == expected
    assert mask.count(batch) == len(expected)


@pytest.mark.parametrize(
    ("kind", "rows", "tile_rows"),
    [("discrete", 100, 32), ("discrete", 800, 64), ("discrete", 4096, 128), ("integrated", 800, 128)],
)
def test_a_product_takes_the_largest_tile_that_fills_the_gpu(kind, rows, tile_rows):
    adapter = Adapter("vulkan", 0, "", kind, "", ("fp32",), 2**31, 65535)
    assert tuning.best_tile(adapter, tuning.tiles_of(adapter), rows, 1024, False).rows == tile_rows
