"""A decoder backend that computes nothing but a checksum of each sequence, from what its pages and its slot hold.

Any page or slot that is wrongly shared, copied or reused changes the checksum.
"""

import zlib
from types import SimpleNamespace

import numpy as np

from adjudge.plan.cache import PAGE_TOKENS
from adjudge.plan.ops import CausalConv, RowKind

WIDTH = 50  # of its output, and of its vocabulary


def fingerprint(ids):
    """The output after these tokens."""
    return np.random.default_rng(zlib.crc32(bytes(list(ids)))).standard_normal(WIDTH, np.float32)


def continuation(prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(fingerprint(ids).argmax()))
    return ids[len(prompt) :]


class Letters:
    """The vocabulary to go with it. No token ends a reply."""

    end_ids = frozenset()

    def token_bytes(self, token):
        return bytes([65 + token])

    def is_special(self, token):
        return False

    def token_id(self, text):
        return None


class Fingerprints:
    backend, device, batch_tokens, page_bytes = "cpu", "a mock", 1024, 2**20
    launches = False

    def __init__(self, context=256, recurrent=False, free=None, before_batch=lambda batch: None):
        """`before_batch` may wait or raise."""
        state = [CausalConv(None, SimpleNamespace(width=2**18), SimpleNamespace(shape=(1, 2)))] if recurrent else []
        inputs = {"ids": WIDTH, "positions": context}
        self.plan = SimpleNamespace(inputs=inputs, outputs=[SimpleNamespace(width=WIDTH)], ops=state)
        self.batches = []  # the lengths of each one's chunks
        self.pages, self.slots = {}, {}
        self.closed = False
        self._recurrent, self._free, self._before_batch = recurrent, free, before_batch

    def run(self, batch):
        ids, positions, outputs = batch.inputs["ids"].tolist(), batch.inputs["positions"].tolist(), []
        spans, selected = batch.spans(RowKind.TOKENS), set(batch.selected.tolist())
        self.batches.append([span.stop - span.start for span in spans])
        tables, slots = batch.block_tables.tolist(), batch.slots.tolist()
        assert not self._recurrent or len(set(slots)) == len(slots)
        for table, slot, span in zip(tables, slots, spans, strict=True):
            self.slots[slot] = (self.slots[slot] if positions[span.start] and self._recurrent else []) + ids[span]
            for token, position in zip(ids[span], positions[span], strict=True):
                page, place = divmod(position, PAGE_TOKENS)
                self.pages.setdefault(table[page], [255] * PAGE_TOKENS)[place] = token
        self._before_batch(batch)  # after the writes, as in a backend that fails halfway
        for table, slot, span in zip(tables, slots, spans, strict=True):
            length = positions[span.stop - 1] + 1
            history = [self.pages[table[at // PAGE_TOKENS]][at % PAGE_TOKENS] for at in range(length)]
            assert not self._recurrent or self.slots[slot] == history
            outputs += [fingerprint(history[: positions[i] + 1]) for i in range(span.start, span.stop) if i in selected]
        return (np.array(outputs, np.float32).reshape(-1, WIDTH),)

    def free_memory(self):
        return self._free

    def reserve_cache(self, size):
        self.size = size

    def copy_page(self, source, target):
        self.pages[target] = self.pages[source].copy()

    def copy_slot(self, source, target):
        self.slots[target] = self.slots[source]

    def close(self):
        self.closed = True
