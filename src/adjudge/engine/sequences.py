"""A decoder's sequences while they wait and run: those that are only prefilled, and those that go on to decode."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from adjudge.checkpoint.weights.tensor import Floats
from adjudge.engine.job import DecodeJob, Job
from adjudge.engine.kv_cache import CachedSequence, common_prefix
from adjudge.plan.batch import TokenSequence
from adjudge.plan.cache import Chunk
from adjudge.plan.candidates import Draw, ResidentRows
from adjudge.plan.ops import IDS

# A prefix is worth a batch of its own, or the wait for one, if that saves this many tokens.
WORTH_SHARING = 48


@dataclass(eq=False, slots=True, kw_only=True)
class PagedSequence(CachedSequence):
    job: Job
    rank: tuple[int, ...]  # lower goes first
    wanted: Sequence[int] = ()  # the rising positions to score. Empty if it decodes
    shared: int = 0  # the length of the prefix that sequences queued behind it have too
    reused: int | None = None  # how many tokens the cache supplied when it first ran
    marks: list[int] = field(default_factory=list)  # the rising lengths at which it is cached as a prefix
    recomputed: int = 0  # tokens before the last that must run again, since recurrent state was rolled back

    def __lt__(self, other: "PagedSequence") -> bool:
        return self.rank < other.rank

    def chunk_end(self, start: int, tokens: int) -> int:
        """Return where a prefill from `start` ends: after so many tokens, or with the block, which cannot be cut."""
        return next((end for end in self.block_ends if end > start), start + tokens)

    def draft(self, most: int, step_tokens: int) -> Sequence[int]:
        """Return guessed tokens for a decode step to check, after the last of `ids`."""
        return ()

    def take(self, chunk: Chunk, outputs: Floats) -> None:
        """Receive the plan's output at the selected tokens of a chunk that has just run."""
        raise NotImplementedError

    def take_resident(self, chunk: Chunk, rows: ResidentRows, start: int) -> None:
        """Like `take`, where that output is still on the device, from row `start` on."""
        self.take(chunk, rows.fetch(start, start + len(chunk.selected)))

    def draw(self, ahead: int) -> Draw | None:
        """Return its job's draw for the token after `ahead` more, if there will be such a token."""
        return None


class DecodingSequence(PagedSequence):
    """A prompt and the tokens generated so far. The last of them is not in the cache yet."""

    __slots__ = ()

    job: DecodeJob

    def __init__(self, job: DecodeJob, rank: tuple[int, ...], group: int) -> None:
        super().__init__(array("i", job.prompt), group, job=job, rank=rank)

    def draft(self, most: int, step_tokens: int) -> Sequence[int]:
        job = self.job
        most = min(most, len(job.prompt) + job.most_tokens - len(self.ids) - 1)
        try:
            return job.draft(most, step_tokens) if most > 0 else ()
        except Exception as error:  # the cache is unharmed, so the other sequences go on
            job.end(error)
            return ()

    def take(self, chunk: Chunk, outputs: Floats) -> None:
        self._append(chunk, lambda index: self.job.extend(outputs[index]))

    def take_resident(self, chunk: Chunk, rows: ResidentRows, start: int) -> None:
        def extend(index: int) -> int:
            row = start + index
            candidates = rows.candidates(row) if job.takes_candidates else None
            token = job.extend_from(candidates) if candidates else None
            return job.extend(rows.fetch(row, row + 1)[0]) if token is None else token

        job = self.job
        self._append(chunk, extend)

    def draw(self, ahead: int) -> Draw | None:
        job = self.job
        return job.draw(ahead) if len(self.ids) + ahead < len(job.prompt) + job.most_tokens else None

    def _append(self, chunk: Chunk, extend: Callable[[int], int]) -> None:
        """Append a token for each output, up to the first that differs from its draft. The cache forgets the rest."""
        job, ids = self.job, self.ids
        job.cached_tokens = self.reused or 0
        job.drafted_tokens += len(chunk.selected) - 1
        ids.append(extend(0))
        for index in range(1, len(chunk.selected)):
            if job.ended or ids[-1] != chunk.ids[chunk.selected[index]]:
                break
            job.accepted_tokens += 1
            ids.append(extend(index))
        self.length = len(ids) - 1


class ScoredSequence(PagedSequence):
    """One of a job's distinct sequences. What follows its last selected token, or that token's block, is left out."""

    __slots__ = ("_indices", "_matrices", "_read")

    def __init__(self, job: Job, indices: list[int], rank: tuple[int, ...], group: int, in_blocks: bool) -> None:
        """`indices` are the places in the job of the sequences that are equal."""
        tokens = job.sequences[indices[0]]
        wanted = sorted(set(tokens.selected))
        ends = sorted({*tokens.block_starts, tokens.length} - {0}) if in_blocks else []
        length = next((end for end in ends if end > wanted[-1]), wanted[-1] + 1)
        ids = array("i", tokens.inputs[IDS][:length].tobytes())
        super().__init__(ids, group, block_ends=ends, job=job, rank=rank, wanted=wanted)
        self._indices = indices
        self._matrices: dict[int, Floats] = {}
        self._read = 0

    def take(self, chunk: Chunk, outputs: Floats) -> None:
        job, places = self.job, slice(self._read, self._read + len(outputs))
        self._read = places.stop
        for index in self._indices:
            part = job.reduce(index, self.wanted[places], outputs) if job.reduce else outputs
            if not places.start:
                self._matrices[index] = np.empty((len(self.wanted), part.shape[1]), part.dtype)
            self._matrices[index][places] = part
        if self._read == len(self.wanted):
            selected = list(job.sequences[self._indices[0]].selected)
            order = slice(None) if selected == self.wanted else np.searchsorted(self.wanted, selected)
            for index, matrix in self._matrices.items():
                job.deliver(index, (matrix[order],))


def scored_sequences(job: Job, rank: tuple[int, ...], group: int, in_blocks: bool = False) -> list[ScoredSequence]:
    """Return a job's distinct sequences. The first prefills the prefix that all share, and the others fork from it."""
    places: dict[TokenSequence, list[int]] = {}
    for index, tokens in enumerate(job.sequences):
        places.setdefault(tokens, []).append(index)
    sequences = [ScoredSequence(job, indices, (*rank, indices[0]), group, in_blocks) for indices in places.values()]
    shared = min((common_prefix(sequences[0], each, each.wanted[0]) for each in sequences), default=0)
    if shared * (len(sequences) - 1) >= WORTH_SHARING:
        for sequence in sequences:
            sequence.shared = shared
    return sequences
