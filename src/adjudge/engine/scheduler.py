"""Which tokens of a decoder's sequences run next. Plain bookkeeping: no tensors, no threads."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush

from adjudge.engine.kv_cache import KvCache, common_prefix
from adjudge.engine.sequences import WORTH_SHARING, PagedSequence
from adjudge.plan.cache import PAGE_TOKENS, Chunk, pages_for

PagedStep = dict[PagedSequence, Chunk]

# A chat's next turn may render the end of this prompt differently. Generation prompts are shorter than this.
_UNSTABLE_TOKENS = 16
_LEAST_SWEEP = 64
# Drafts fill a step up to this many tokens. Past that, its time goes into arithmetic, not into reading weights.
_MOST_DRAFTED_STEP = 16


class Scheduler:
    """Every step decodes each sequence that is past its prompt. Prompts and scored sequences prefill in the rest.

    A scored sequence has all its pages from the start. When a decoding one finds no page, the last in rank is
    preempted and later prefills again, so the first always finishes. A block of bidirectional attention is one chunk,
    and has a step to itself if it is past the budget.
    """

    def __init__(self, cache: KvCache, chunk_tokens: int, most_selected: int, reuse: bool = True) -> None:
        self.cache = cache
        self.running: list[PagedSequence] = []  # by rank
        self._chunk_tokens, self._most_selected, self._reuse = chunk_tokens, most_selected, reuse
        self._queues: tuple[list[PagedSequence], list[PagedSequence]] = [], []  # heaps: to decode, and to score
        self._snapshots: list[tuple[PagedSequence, Chunk, int]] = []  # slots with the state before a drafted chunk
        self._scoring_first = False
        self._sweep_at = _LEAST_SWEEP
        # The other places are for scored sequences, so that long replies cannot shut those out.
        self._most_decoding = cache.capacity.sequences - cache.capacity.sequences // 4

    def add(self, sequence: PagedSequence) -> None:
        # Abandoned sequences would otherwise pile up behind one that waits. Doubling keeps the cost of each constant.
        if sum(map(len, self._queues)) >= self._sweep_at:
            for queue in self._queues:
                queue[:] = [each for each in queue if not each.job.ended]
                heapify(queue)
            self._sweep_at = max(_LEAST_SWEEP, 2 * sum(map(len, self._queues)))
        heappush(self._queues[bool(sequence.wanted)], sequence)

    def waiting(self) -> list[PagedSequence]:
        """Return the queued sequences. Any thread may ask."""
        return [sequence for sequence in self._queues[0] + self._queues[1] if not sequence.job.ended]

    def schedule(self) -> PagedStep:
        """Choose the next step, which is empty only when nothing runs or waits. `advance` its sequences first."""
        self._roll_back()
        for sequence in [each for each in self.running if each.job.ended or each.length == len(each.ids)]:
            self._release(sequence)
        step: PagedStep = {}
        for sequence in self.running.copy():
            # One that was preempted earlier in this loop has no pages.
            last = sequence.length + sequence.recomputed
            is_decoding = last + 1 == len(sequence.ids) and not sequence.wanted and sequence.block_table
            if is_decoding and (last < PAGE_TOKENS * len(sequence.block_table) or self._grow(sequence)):
                step[sequence] = _decode_chunk(sequence)
        decoding = step.copy()
        if len(step) < len(self.running) or self._queues[0] or self._queues[1]:
            self._add_prefills(step)
            decoding = {each: chunk for each, chunk in decoding.items() if step.get(each) is chunk}  # not preempted
        if decoding:
            self._add_drafts(step, list(decoding))
        return step

    def schedule_ahead(self, step: PagedStep) -> PagedStep:
        """Return the step that must follow one which only decodes, before its tokens are known: each is 0 for now.

        It is empty where `schedule` might choose another, and for recurrent state, which cannot forget a wrong guess.
        """
        if self.cache.capacity.recurrent or len(step) < len(self.running):
            return {}
        following: PagedStep = {}
        share = (_MOST_DRAFTED_STEP - len(step)) // len(step)
        for sequence, chunk in step.items():
            position = chunk.start + 1
            if sequence.job.ended or len(chunk.ids) > 1 or position != len(sequence.ids):
                return {}
            if share > 0 and sequence.draft(share, len(step)):  # drafts save more than the overlap would
                return {}
            if position == PAGE_TOKENS * len(sequence.block_table) and not self.cache.grow(sequence):
                return {}
            following[sequence] = Chunk((0,), position, sequence.block_table, (0,), sequence.slot)
        return following

    def advance(self, sequence: PagedSequence, chunk: Chunk) -> None:
        """Record that a chunk is now in the cache. Drafted tokens count only once `take` has accepted them."""
        sequence.length = min(chunk.start + len(chunk.ids), len(sequence.ids))
        sequence.recomputed = 0
        if sequence.marks and sequence.marks[0] == sequence.length:
            del sequence.marks[0]
            self.cache.keep(sequence)

    def _add_drafts(self, step: PagedStep, decoding: list[PagedSequence]) -> None:
        """Lengthen decode chunks by their drafts. These get only the pages and slots that no sequence has taken."""
        cache, recurrent = self.cache, self.cache.capacity.recurrent
        tokens = sum(len(chunk.ids) for chunk in step.values())
        share = (_MOST_DRAFTED_STEP - tokens) // len(decoding)
        for sequence in decoding:
            if share <= 0 or (recurrent and len(self.running) + len(self._snapshots) == cache.capacity.sequences):
                return
            drafts = sequence.draft(share, tokens)
            if not drafts:
                continue
            length, table = len(sequence.ids), sequence.block_table
            for _ in range(pages_for(length + len(drafts)) - len(table)):
                cache.grow(sequence)
            drafts = drafts[: PAGE_TOKENS * len(table) - length]
            if drafts:
                step[sequence] = _decode_chunk(sequence, drafts)
                if recurrent:
                    self._snapshots.append((sequence, step[sequence], cache.snapshot(sequence)))

    def _roll_back(self) -> None:
        """Recurrent state cannot forget a wrong draft. It returns to its snapshot, and the accepted ones run again."""
        while self._snapshots:
            sequence, chunk, slot = self._snapshots.pop()
            if chunk.start < sequence.length < chunk.start + len(chunk.ids):
                sequence.slot, slot = slot, sequence.slot
                sequence.length, sequence.recomputed = chunk.start, sequence.length - chunk.start
            self.cache.free_slot(slot)

    def _add_prefills(self, step: PagedStep) -> None:
        # Short chunks keep the pauses short for the sequences that decode.
        tokens = max(1, self._chunk_tokens // 4) if step else self._chunk_tokens
        selected = self._most_selected
        self._scoring_first = not self._scoring_first
        for scoring in self._scoring_first, not self._scoring_first:
            for sequence in self._prefilling(scoring, step):
                chunk = _prefill_chunk(sequence, tokens, selected)
                tokens -= len(chunk.ids)
                selected -= len(chunk.selected)
                if min(tokens, selected) >= 0 or not step:
                    step[sequence] = chunk
                if tokens <= 0 or selected <= 0:
                    return

    def _prefilling(self, scoring: bool, step: PagedStep) -> Iterator[PagedSequence]:
        """Yield the sequences of one queue that have begun to prefill, and then each that can be admitted."""
        yield from [each for each in self.running if bool(each.wanted) == scoring and each not in step]
        queue = self._queues[scoring]
        while queue:
            if queue[0].job.ended:
                heappop(queue)
            elif self._admit(queue[0], step):
                yield heappop(queue)
            else:
                return

    def _admit(self, sequence: PagedSequence, step: PagedStep) -> bool:
        """Give a sequence its pages, forked from the longest prefix in the cache. Return False if it must wait."""
        cache, wanted = self.cache, sequence.wanted
        decoding = [each for each in self.running if not each.wanted]
        if len(self.running) == cache.capacity.sequences or (not wanted and len(decoding) == self._most_decoding):
            return False
        limit = wanted[0] if wanted else len(sequence.ids) - 1
        others = [each for each in (*cache.prefixes, *self.running) if each.group == sequence.group]
        commons = {each: common_prefix(each, sequence, limit) for each in others}
        source = max(others, key=lambda each: cache.reusable(each, commons[each]), default=None)
        length = cache.reusable(source, commons[source]) if source else 0
        if any(self._will_offer_more(each, commons.get(each, 0), length, sequence) for each in self.running):
            return False
        # A spare page for each that decodes saves admitting a sequence only to preempt it.
        if not cache.allocate(sequence, source if length else None, length, 0 if wanted else len(decoding)):
            can_preempt = wanted and decoding and len(decoding) == len(self.running)
            if not can_preempt or decoding[-1].rank[0] < sequence.rank[0]:
                return False
            step.pop(decoding[-1], None)
            self._preempt(decoding[-1])
            return self._admit(sequence, step)
        sequence.marks = self._marks(sequence, max(commons.values(), default=0))
        if sequence.reused is None:
            sequence.reused = length
        insort(self.running, sequence)
        return True

    def _will_offer_more(self, running: PagedSequence, common: int, length: int, sequence: PagedSequence) -> bool:
        """Tell whether `running` will soon have cached a prefix of `sequence` that is worth more than `length`."""
        if length < sequence.shared <= common and sequence.shared in running.marks:
            return True
        offers = running.marks if self.cache.capacity.recurrent else [common]
        return any(length + WORTH_SHARING <= offer <= common for offer in offers)

    def _marks(self, sequence: PagedSequence, common: int) -> list[int]:
        """Choose where to cache prefixes. Recurrent state cannot be wound back, so it is kept at likely branches."""
        marks = {sequence.shared} if sequence.shared > sequence.length else set()
        if self._reuse and self.cache.capacity.recurrent:
            for mark in [common] if sequence.wanted else [len(sequence.ids) - _UNSTABLE_TOKENS, common]:
                if mark >= sequence.length + WORTH_SHARING and all(abs(mark - each) >= PAGE_TOKENS for each in marks):
                    marks.add(mark)
        return sorted(marks)

    def _grow(self, sequence: PagedSequence) -> bool:
        """Add a page, preempting others for it. Return False if the sequence itself had to be preempted."""
        while not self.cache.grow(sequence):
            last = next(each for each in reversed(self.running) if not each.wanted)
            self._preempt(last)
            if last is sequence:
                return False
        return True

    def _preempt(self, sequence: PagedSequence) -> None:
        self._release(sequence)
        heappush(self._queues[False], sequence)

    def _release(self, sequence: PagedSequence) -> None:
        self.running.remove(sequence)
        sequence.recomputed = 0
        # The end of a scored sequence is of no use where only whole prefixes are, or where its shared start is cached.
        is_useful = not sequence.wanted or not (sequence.shared or self.cache.capacity.recurrent)
        self.cache.free(sequence, self._reuse and is_useful)


def _decode_chunk(sequence: PagedSequence, drafts: Sequence[int] = ()) -> Chunk:
    """Return the tokens that are not in the cache, and then the drafts. The last token and the drafts are read."""
    ids = sequence.ids[sequence.length :]
    ids.extend(drafts)
    return Chunk(ids, sequence.length, sequence.block_table, range(sequence.recomputed, len(ids)), sequence.slot)


def _prefill_chunk(sequence: PagedSequence, tokens: int, selected: int) -> Chunk:
    """Return a sequence's next tokens, up to its next mark and within both budgets. Only a block can exceed those."""
    start = sequence.length
    end = min(sequence.chunk_end(start, tokens), sequence.marks[0] if sequence.marks else len(sequence.ids))
    wanted = sequence.wanted or [len(sequence.ids) - 1]
    first, last = bisect_left(wanted, start), bisect_left(wanted, end)
    if last - first > selected and not sequence.block_ends:
        last = first + selected
        end = wanted[last]
    offsets = [position - start for position in wanted[first:last]]
    return Chunk(sequence.ids[start:end], start, sequence.block_table, offsets, sequence.slot)
