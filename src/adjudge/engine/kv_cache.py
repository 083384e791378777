"""Who holds each page and slot of a backend's KV cache. Plain bookkeeping: no tensors, no threads."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Protocol

import numpy as np

from adjudge.plan.cache import PAGE_TOKENS, CacheSize, pages_for


class Copier(Protocol):
    def copy_page(self, source: int, target: int) -> None: ...

    def copy_slot(self, source: int, target: int) -> None: ...


@dataclass(frozen=True)
class Capacity:
    pages: int  # at least those of the longest sequence
    sequences: int  # that run at once
    prefix_pages: int  # the most that cached prefixes hold
    prefixes: int  # that are cached at once
    recurrent: bool = False

    @property
    def size(self) -> CacheSize:
        return CacheSize(self.pages, self.sequences + self.prefixes if self.recurrent else 1)


@dataclass(eq=False, slots=True)
class CachedSequence:
    """A sequence's tokens, of which the first `length` are in the cache."""

    ids: "array[int]"
    group: int = 0  # only sequences of one group reuse each other
    length: int = 0
    block_table: list[int] = field(default_factory=list)  # its pages, in order
    slot: int = 0
    block_ends: Sequence[int] = ()  # under bidirectional attention, the rising lengths at which its blocks end


def common_prefix(first: CachedSequence, second: CachedSequence, limit: int) -> int:
    """Return the length, up to `limit`, for which both have the same keys and values.

    A token's depend on all of its block, so only whole blocks count.
    """
    common = common_length(first.ids, second.ids, limit)
    if not first.block_ends:
        return common
    whole = 0
    for own, other in zip(first.block_ends, second.block_ends, strict=False):
        if own != other or own > common:
            break
        whole = own
    return whole


def common_length(first: "array[int]", second: "array[int]", limit: int) -> int:
    """Count the tokens that both start with, up to `limit`."""
    count = min(len(first), len(second), limit)
    if not count or first[0] != second[0]:
        return 0
    differs = np.frombuffer(first, np.intc, count) != np.frombuffer(second, np.intc, count)
    index = differs.argmax()
    return int(index) if differs[index] else count


class KvCache:
    """A page is held by running sequences and by cached prefixes. Only the sequence that took it writes it.

    The lowest free numbers go first, since a backend's memory becomes resident as it is written.
    """

    def __init__(self, capacity: Capacity, copier: Copier) -> None:
        self.capacity = capacity
        self.prefixes: dict[CachedSequence, None] = {}  # the least recently used first
        self._copier = copier
        self._free_pages, self._free_slots = list(range(capacity.pages)), list(range(capacity.size.slots))
        self._running_pages: dict[int, int] = {}  # how many hold each
        self._prefix_pages: dict[int, int] = {}

    @property
    def used_pages(self) -> int:
        return self.capacity.pages - len(self._free_pages)

    def reusable(self, source: CachedSequence, common: int) -> int:
        """Return how much of a common prefix can be taken from `source`. Recurrent state cannot be wound back."""
        if common >= source.length:
            return source.length
        return 0 if self.capacity.recurrent else common

    def allocate(self, sequence: CachedSequence, source: CachedSequence | None, length: int, spare: int = 0) -> bool:
        """Give a sequence pages for all its tokens, with the first `length` taken from `source`.

        False if running sequences would then leave fewer than `spare` pages.
        """
        whole, partial = divmod(length, PAGE_TOKENS)
        shared = source.block_table[: whole + bool(partial)] if source else []
        wanted = pages_for(len(sequence.ids)) - sum(page in self._running_pages for page in shared[:whole])
        if len(self._running_pages) + wanted + spare > self.capacity.pages:
            return False
        if self.capacity.recurrent:
            sequence.slot = heappop(self._free_slots)
            if source:
                self._copier.copy_slot(source.slot, sequence.slot)
        if source in self.prefixes:
            self._use(source, length)
        sequence.length, sequence.block_table = length, shared[:whole]
        _hold(self._running_pages, sequence.block_table)
        while len(sequence.block_table) < pages_for(len(sequence.ids)):
            self.grow(sequence)
        # Growing may have evicted the source, but no batch has written its page since.
        if partial and shared[whole] != sequence.block_table[whole]:
            self._copier.copy_page(shared[whole], sequence.block_table[whole])
        return True

    def grow(self, sequence: CachedSequence) -> bool:
        """Add a page. False if running sequences hold them all."""
        if len(self._running_pages) == self.capacity.pages:
            return False
        while not self._free_pages:
            self._shrink_oldest()
        page = heappop(self._free_pages)
        sequence.block_table.append(page)
        self._running_pages[page] = 1
        return True

    def snapshot(self, sequence: CachedSequence) -> int:
        """Copy a sequence's recurrent state, and return the copy's slot."""
        slot = heappop(self._free_slots)
        self._copier.copy_slot(sequence.slot, slot)
        return slot

    def free_slot(self, slot: int) -> None:
        heappush(self._free_slots, slot)

    def keep(self, sequence: CachedSequence) -> None:
        """Cache what a running sequence has computed so far as a prefix. It goes on to write only past that."""
        if self._make_room_for(sequence):
            self._add_prefix(sequence, self.snapshot(sequence) if self.capacity.recurrent else 0)

    def free(self, sequence: CachedSequence, keep: bool) -> None:
        """Take back a sequence's pages and slot. With `keep`, what it computed stays cached as a prefix."""
        if keep and self._make_room_for(sequence):
            self._add_prefix(sequence, sequence.slot)
        elif self.capacity.recurrent:
            self.free_slot(sequence.slot)
        self._drop(self._running_pages, sequence.block_table)
        sequence.length, sequence.block_table = 0, []

    def _make_room_for(self, sequence: CachedSequence) -> bool:
        """Evict what a new prefix replaces or crowds out. Return False if it would add nothing to those cached."""
        if not sequence.length or not self.capacity.prefixes:
            return False
        for prefix in [prefix for prefix in self.prefixes if prefix.group == sequence.group]:
            common = common_prefix(prefix, sequence, sequence.length)
            if self.reusable(prefix, common) == sequence.length:
                self._use(prefix, sequence.length)
                return False
            if self.reusable(sequence, common) == prefix.length:
                self._forget(prefix)
        if len(self.prefixes) == self.capacity.prefixes:
            self._forget(next(iter(self.prefixes)))
        return True

    def _use(self, prefix: CachedSequence, length: int) -> None:
        """Mark a prefix as recently used, if half of it was. All chats start alike, and that alone must not count."""
        if 2 * length >= prefix.length:
            self.prefixes[prefix] = self.prefixes.pop(prefix)

    def _add_prefix(self, sequence: CachedSequence, slot: int) -> None:
        prefix = CachedSequence(
            sequence.ids[: sequence.length],
            sequence.group,
            sequence.length,
            sequence.block_table[: pages_for(sequence.length)],
            slot,
            sequence.block_ends,
        )
        self.prefixes[prefix] = None
        _hold(self._prefix_pages, prefix.block_table)
        while len(self._prefix_pages) > self.capacity.prefix_pages:
            self._shrink_oldest()

    def _shrink_oldest(self) -> None:
        prefix = next(iter(self.prefixes))
        if self.capacity.recurrent or len(prefix.block_table) == 1:
            self._forget(prefix)
        else:
            self._drop(self._prefix_pages, [prefix.block_table.pop()])
            prefix.length = PAGE_TOKENS * len(prefix.block_table)
            del prefix.ids[prefix.length :]

    def _forget(self, prefix: CachedSequence) -> None:
        del self.prefixes[prefix]
        self._drop(self._prefix_pages, prefix.block_table)
        if self.capacity.recurrent:
            self.free_slot(prefix.slot)

    def _drop(self, holders: dict[int, int], pages: Iterable[int]) -> None:
        for page in pages:
            holders[page] -= 1
            if not holders[page]:
                del holders[page]
                if page not in self._running_pages and page not in self._prefix_pages:
                    heappush(self._free_pages, page)


def _hold(holders: dict[int, int], pages: Iterable[int]) -> None:
    for page in pages:
        holders[page] = holders.get(page, 0) + 1
