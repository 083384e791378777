"""From logits to the next token, in transformers' order: penalties, temperature, top-k, top-p, min-p.

This runs between two steps of a few milliseconds, so the usual settings read the whole vocabulary only once.
"""

import math
import random
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from adjudge.checkpoint.weights.tensor import Floats
from adjudge.errors import DeviceError, RequestError
from adjudge.generation.sampling import Sampling
from adjudge.plan.batch import Ints
from adjudge.plan.candidates import LEAST_CANDIDATES, Candidates, Draw

Indices = NDArray[np.intp]

_GRID_ROWS = 32  # more rows leave fewer maxima to partition, and more values to gather
_FIRST_NUCLEUS = 256  # tokens that are tried for top-p before more are
_COLDEST = 1e-5  # below this temperature, sampling is greedy


def largest(logits: Floats, count: int) -> Indices:
    """The ids of the `count` largest logits and of their ties, best first. None is at minus infinity."""
    width = len(logits) // _GRID_ROWS
    floor = np.finfo(np.float32).min
    if width < 2 * count:
        if count < len(logits):
            floor = max(floor, np.partition(logits, -count)[-count])
        ids = np.flatnonzero(logits >= floor)
    else:
        # At least `count` logits reach the count-th largest of the columns' maxima, and only those columns hold any.
        maxima = np.maximum.reduce(logits[: width * _GRID_ROWS].reshape(_GRID_ROWS, width))
        rest = logits[width * _GRID_ROWS :]  # a last, partial row
        if len(rest):
            maxima[: len(rest)] = np.maximum(maxima[: len(rest)], rest)
        floor = max(floor, np.partition(maxima, -count)[-count])
        ids = (np.arange(0, len(logits), width)[:, None] + (maxima >= floor).nonzero()[0]).ravel()
        if len(rest):
            ids = ids[ids < len(logits)]
        ids = ids[logits[ids] >= floor]
    negated = -logits[ids]
    order = negated.argsort(kind="stable")
    if len(ids) > count:
        order = order[: np.count_nonzero(negated <= negated[order[count - 1]])]
    return ids[order]


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


class Sampler:
    """One sequence's penalties and random numbers, so a seed gives the same text alone and in any batch."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self._random = random.Random(None if sampling.seed is None else sampling.seed % 2**64).random
        self._biased = np.array(list(sampling.logit_bias), np.intp)
        self._biases = np.array(list(sampling.logit_bias.values()), np.float32)
        self._seen = _Tally(prompt) if sampling.repetition_penalty != 1 else None
        self._generated = _Tally(()) if sampling.presence_penalty or sampling.frequency_penalty else None
        self._foreseen: deque[float] = deque()  # random numbers that `draw` has told of
        self._is_penalized = bool(len(self._biased) or self._seen or self._generated)
        self._scratch: Floats = np.empty(0, np.float32)  # logits for `penalize`, of which only candidates are read

    @property
    def takes_candidates(self) -> bool:
        """Whether the token is always among the largest logits: few are kept, and no setting raises any."""
        sampling = self._sampling
        keeps_few = sampling.temperature < _COLDEST or 0 < sampling.top_k <= LEAST_CANDIDATES
        lowers = sampling.repetition_penalty >= 1 and min(sampling.presence_penalty, sampling.frequency_penalty) >= 0
        return keeps_few and lowers and not (self._biases > 0).any()

    def sample(self, logits: Floats) -> int:
        """Draw the next token. The penalties change `logits` in place."""
        self.penalize(logits)
        return self._count(self._choose(logits))

    def sample_from(self, candidates: Candidates) -> int | None:
        """Draw the token that `sample` would, given `takes_candidates`. Return None if penalties leave too few."""
        ids, logits, floor = candidates
        if self._is_penalized:
            logits = self._penalized(ids, logits)
            needed = 1 if self._sampling.temperature < _COLDEST else self._sampling.top_k
            if np.count_nonzero(logits >= floor) < needed:
                return None
        return self._count(int(ids[self._choose(logits)]))

    def draw(self, ahead: int) -> Draw | None:
        """Say how the token after `ahead` more will be drawn, given `takes_candidates`. A draw has no penalties."""
        sampling = self._sampling
        if self._is_penalized:
            return None
        if sampling.temperature < _COLDEST:
            return Draw()
        while len(self._foreseen) <= ahead:
            self._foreseen.append(self._random())
        return Draw(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, self._foreseen[ahead])

    def penalize(self, logits: Floats) -> None:
        sampling = self._sampling
        if len(self._biased):
            logits[self._biased] += self._biases
        if self._seen:
            values, penalty = logits[self._seen.ids], sampling.repetition_penalty
            logits[self._seen.ids] = (np.minimum if penalty > 1 else np.maximum)(values * penalty, values / penalty)
        tally = self._generated
        if tally:
            logits[tally.ids] -= sampling.frequency_penalty * tally.counts + sampling.presence_penalty

    def candidates(self, logits: Floats) -> tuple[Indices | None, NDArray[np.float64]]:
        """The tokens that may be drawn, or None for all, and the running sum of their weights."""
        sampling = self._sampling
        if sampling.top_k > 0:
            ids = largest(logits, sampling.top_k)
            weights = self._weights(logits[ids], logits[ids[:1]])
            totals = weights.cumsum(dtype=np.float64)
            mass = totals[-1] if len(ids) else 0.0
        else:
            every = self._weights(logits, logits.max(keepdims=True))
            if sampling.top_p == 1 and not sampling.min_p:
                return None, every.cumsum(dtype=np.float64)
            mass, count = every.sum(dtype=np.float64), _FIRST_NUCLEUS
            while True:
                ids = largest(logits, count)
                weights = every[ids]
                totals = weights.cumsum(dtype=np.float64)
                if len(ids) < count or totals[-1] >= sampling.top_p * mass or weights[-1] < sampling.min_p:
                    break
                count *= 16
        kept = int(totals.searchsorted(sampling.top_p * mass)) + 1
        if sampling.min_p:
            kept = min(kept, int(np.count_nonzero(weights >= sampling.min_p)))
        return ids[:kept], totals[:kept]

    def _choose(self, logits: Floats) -> int:
        """Return an index into the logits."""
        if self._sampling.temperature < _COLDEST:
            token = int(logits.argmax())
        else:
            ids, totals = self.candidates(logits)
            if not len(totals):
                raise _no_token(logits)
            uniform = self._foreseen.popleft() if self._foreseen else self._random()
            index = int(totals[:-1].searchsorted(uniform * totals[-1], "right"))
            token = index if ids is None else int(ids[index])
        if not math.isfinite(logits[token]):
            raise _no_token(logits)
        return token

    def _count(self, token: int) -> int:
        if self._seen:
            self._seen.add(token)
        if self._generated:
            self._generated.add(token)
        return token

    def _penalized(self, ids: Ints, logits: Floats) -> Floats:
        touched = [ids.astype(np.intp), self._biased, *(tally.ids for tally in (self._seen, self._generated) if tally)]
        size = 1 + max(int(each.max(initial=0)) for each in touched)
        if len(self._scratch) < size:
            self._scratch = np.zeros(2 * size, np.float32)
        for each in touched:
            self._scratch[each] = 0
        self._scratch[ids] = logits
        self.penalize(self._scratch)
        return self._scratch[ids]

    def _weights(self, logits: Floats, best: Floats) -> Floats:
        """Probabilities over that of the best token."""
        weights: Floats = logits - best
        weights /= self._sampling.temperature
        return np.exp(weights, weights)


class _Tally:
    """Distinct tokens and how often each came, as arrays."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self._places = {token: place for place, token in enumerate(dict.fromkeys(tokens))}
        self.ids = np.array(list(self._places), np.intp)
        self.counts = np.zeros(len(self.ids), np.float32)
        self._room = self.ids, self.counts

    def add(self, token: int) -> None:
        place = self._places.setdefault(token, len(self._places))
        if place == len(self.ids):
            if place == len(self._room[0]):
                self._room = np.pad(self.ids, (0, place + 256)), np.pad(self.counts, (0, place + 256))
            self.ids, self.counts = self._room[0][: place + 1], self._room[1][: place + 1]
            self.ids[place] = token
        self.counts[place] += 1


def _no_token(logits: Floats) -> Exception:
    if np.isneginf(logits).all():
        return RequestError("logit_bias bans every token that could come next; ban fewer")
    return DeviceError("the model's logits are not finite: its weights are damaged, or it needs --precision fp32")
