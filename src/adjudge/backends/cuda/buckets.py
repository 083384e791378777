"""The batch sizes that have a CUDA graph. A graph's shapes are fixed, so a batch is padded up to one of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from adjudge.plan.batch import Batch
from adjudge.plan.ops import RowKind

# Triton compiles a kernel anew when an integer argument stops being a multiple of 16. With every row count a multiple,
# nothing is compiled after warm-up, and every array in a staging buffer is aligned.
_ROW_STEP = 16
_TOKEN_STEP = 32
_STEPS_PER_DOUBLING = 8  # so that padding is under an eighth of a batch
# Questions are longer than these ratios assume. A batch of shorter sequences takes a larger bucket.
_TOKENS_PER_SELECTED = 4
_TOKENS_PER_SEQUENCE = 32
# A decoder's smallest batches are decode steps, with a sequence and a selected row for each token.
_STEP_TOKENS = (1, 4, 16)
_MOST_DECODER_SEQUENCES = 64
_DECODER_STEPS_PER_DOUBLING = 2  # its kernels skip padding
_MOST_DECODER_TOKENS = 2048  # its products are wide, and the memory is better spent on the cache


@dataclass(frozen=True)
class Bucket:
    """Room for this many of each."""

    tokens: int
    selected: int
    sequences: int

    def most(self, kind: RowKind) -> int:
        return self.tokens if kind is RowKind.TOKENS else self.selected

    def rows(self, kind: RowKind) -> int:
        """Those of a buffer."""
        return round_up(self.most(kind), _ROW_STEP)


def batch_tokens_for(multiprocessors: int) -> int:
    """About 64 tokens for each multiprocessor give every product several waves of tiles. More only adds latency."""
    return 8192 if multiprocessors >= 96 else 4096 if multiprocessors >= 48 else 2048


def ladder(most_tokens: int) -> list[Bucket]:
    """Smallest first. `most_tokens` is a power of two."""
    return [
        Bucket(tokens, round_up(tokens // _TOKENS_PER_SELECTED, _ROW_STEP), tokens // _TOKENS_PER_SEQUENCE)
        for tokens in _token_counts(most_tokens, _STEPS_PER_DOUBLING)
    ]


def decoder_ladder(most_tokens: int) -> list[Bucket]:
    counts = *_STEP_TOKENS, *_token_counts(min(most_tokens, _MOST_DECODER_TOKENS), _DECODER_STEPS_PER_DOUBLING)
    limit = _MOST_DECODER_SEQUENCES
    return [Bucket(tokens, min(tokens, limit), min(tokens, limit)) for tokens in counts]


def _token_counts(most_tokens: int, steps_per_doubling: int) -> Iterator[int]:
    tokens = _TOKEN_STEP
    while tokens <= most_tokens:
        yield tokens
        tokens += max(_TOKEN_STEP, (1 << tokens.bit_length() - 1) // steps_per_doubling)


def smallest_that_holds(buckets: Iterable[Bucket], batch: Batch) -> Bucket | None:
    tokens, selected, sequences = batch.rows(RowKind.TOKENS), batch.rows(RowKind.SELECTED), batch.sequences
    for bucket in buckets:
        if tokens <= bucket.tokens and selected <= bucket.selected and sequences <= bucket.sequences:
            return bucket
    return None


def made_to_measure(batch: Batch) -> Bucket:
    """For a batch that runs without a graph."""
    tokens, selected = (round_up(max(1, batch.rows(kind)), _ROW_STEP) for kind in RowKind)
    return Bucket(tokens, selected, batch.sequences)


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step
