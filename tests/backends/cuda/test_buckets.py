"""Which graph a batch gets, and what its padding holds."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adjudge.backends.cuda import staging
from adjudge.backends.cuda.buckets import batch_tokens_for, decoder_ladder, ladder, made_to_measure, smallest_that_holds
from adjudge.plan.batch import TokenSequence, pack
from adjudge.plan.cache import CacheSize, Chunk, pack_chunks
from adjudge.plan.ops import POSITIONS, RowKind
from tests.backends.cuda.plans import decoder_layer, encoder_layer

_, PLAN = encoder_layer()
LADDER = ladder(8192)


def batch_of(*lengths, selected=1):
    return pack(PLAN, [TokenSequence(range(selected), ids=np.ones(length)) for length in lengths])


@st.composite
def batches(draw):
    rng, rows = np.random.default_rng(draw(st.integers(0, 99))), []
    for length in draw(st.lists(st.integers(1, 200), min_size=1, max_size=12)):
        positions = rng.integers(300, size=length) if draw(st.booleans()) else np.arange(length)
        selected = rng.integers(length, size=draw(st.integers(1, 90)))
        rows.append(TokenSequence(selected.tolist(), ids=rng.integers(1, 97, size=length), positions=positions))
    return pack(PLAN, rows)


@pytest.mark.parametrize(
    ("lengths", "tokens"), [([1], 32), ([32], 32), ([33], 64), ([100, 157], 288), ([4096, 4096], 8192)]
)
def test_a_batch_takes_the_smallest_bucket_that_holds_its_tokens(lengths, tokens):
    assert smallest_that_holds(LADDER, batch_of(*lengths)).tokens == tokens


def test_many_short_rows_or_many_options_take_a_larger_bucket():
    assert smallest_that_holds(LADDER, batch_of(*[2] * 10)).tokens == 320
    assert smallest_that_holds(LADDER, batch_of(64, selected=60)).tokens == 224


@pytest.mark.parametrize("lengths", [[4096, 4096, 1], [1] * 257])
def test_a_batch_past_the_largest_bucket_gets_none(lengths):
    assert smallest_that_holds(LADDER, batch_of(*lengths)) is None


def test_padding_is_under_32_tokens_or_an_eighth():
    assert len(LADDER) == 48
    for smaller, larger in pairwise(bucket.tokens for bucket in LADDER):
        assert 0 < larger - smaller <= max(32, smaller / 8)


@pytest.mark.parametrize(("multiprocessors", "tokens"), [(40, 2048), (58, 4096), (108, 8192), (132, 8192)])
def test_the_largest_bucket_is_a_full_batch(multiprocessors, tokens):
    assert ladder(batch_tokens_for(multiprocessors))[-1].tokens == tokens


def test_every_layout_fits_the_buffers_of_the_largest():
    sizes = [staging.lay_out(PLAN, bucket, 64).size for bucket in LADDER]
    assert sizes == sorted(sizes)
    assert [bucket.selected for bucket in LADDER] == sorted(bucket.selected for bucket in LADDER)


@given(batch=batches(), tile_queries=st.sampled_from([16, 32, 64]), exact=st.booleans())
def test_a_staged_batch_is_the_batch_and_zeros(batch, tile_queries, exact):
    bucket = made_to_measure(batch) if exact else smallest_that_holds(LADDER, batch)
    layout = staging.lay_out(PLAN, bucket, tile_queries)
    staging.write(batch, layout, array := np.full(layout.size + 4, -7, np.int32))

    assert bucket.tokens % 16 == bucket.selected % 16 == 0
    assert (array[layout.size :] == -7).all()
    for place, values in [(layout.selected, batch.selected), *((layout.inputs[k], v) for k, v in batch.inputs.items())]:
        assert place.start % 4 == 0
        assert array[place].tolist() == [*values, *[0] * (place.stop - place.start - len(values))]
    for kind in RowKind:
        tiles = array[layout.tiles[kind]].reshape(-1, staging.TILE_FIELDS).tolist()
        sequence_of = np.repeat(batch.spans(RowKind.TOKENS), np.diff(batch.offsets[kind]))
        assert [row for start, stop, *_ in tiles for row in range(start, stop)] == list(range(batch.rows(kind)))
        for start, stop, first, end, drift in tiles:
            assert stop - start <= tile_queries
            assert all(tokens == slice(first, end) for tokens in sequence_of[start:stop])
            rows, positions = np.arange(first, end), batch.inputs[POSITIONS][first:end]
            assert (abs((rows[:, None] - rows) - (positions[:, None] - positions)) <= drift).all()


@pytest.mark.parametrize(
    ("streams", "prompt", "tokens"), [(1, 0, 1), (3, 0, 4), (8, 0, 16), (64, 0, 64), (63, 60, 128)]
)
def test_a_step_of_generation_has_a_graph_and_each_token_finds_its_page_and_slot(streams, prompt, tokens):
    _, plan = decoder_layer()
    chunks = [Chunk([1], i, [i + 3, i + 2, i + 1, i], [0], slot=i) for i in range(streams)]
    chunks += [Chunk([1] * prompt, 2, [9, 7, 5, 8], slot=streams)] * bool(prompt)
    batch = pack_chunks(plan, CacheSize(70, 64), chunks)
    bucket = smallest_that_holds(decoder_ladder(8192), batch)
    layout = staging.lay_out(plan, bucket, 64, sequence_pages=4)
    length = staging.write(batch, layout, array := np.full(layout.size, -7, np.int32))

    assert bucket.tokens == tokens and (array[:length] >= 0).all()
    assert [array[layout.counts[kind]].item() for kind in RowKind] == [streams + prompt, streams]
    own = [(chunk, chunk.start + i) for chunk in chunks for i in range(len(chunk.ids))]
    for (chunk, position), table, slot in zip(own, array[layout.tables], array[layout.slots], strict=False):
        assert (array[:length][layout.pages][table + position // 16], slot) == (
            chunk.block_table[position // 16],
            chunk.slot,
        )


def test_positions_that_count_up_do_not_widen_a_window():
    batch = batch_of(100, 30)
    layout = staging.lay_out(PLAN, made_to_measure(batch), 64)
    staging.write(batch, layout, array := np.empty(layout.size, np.int32))
    tiles = array[layout.tiles[RowKind.TOKENS]].reshape(-1, staging.TILE_FIELDS).tolist()
    assert tiles == [[0, 64, 0, 100, 0], [64, 100, 0, 100, 0], [100, 130, 100, 130, 0], [0, 0, 0, 0, 0]]
