"""Engines that share cores run in turn, since two pools of spinning threads at once are slower than one by one."""

import threading
import time
from collections import deque

_LONGEST_SLICE = 0.5  # seconds for which an engine goes on while another waits


class CoreLock:
    """A first-come lock that the threads of one owner hold together, as the replicas of one model do."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._owner: object = None
        self._holders = 0
        self._waiting: deque[object] = deque()
        self._until = 0.0

    def acquire(self, owner: object) -> None:
        asked, ticket = time.perf_counter(), object()
        with self._changed:
            self._waiting.append(ticket)
            self._changed.wait_for(lambda: self._waiting[0] is ticket and (not self._holders or self._owner is owner))
            self._waiting.popleft()
            self._owner, self._holders = owner, self._holders + 1
            now = time.perf_counter()
            self._until = now + min(now - asked, _LONGEST_SLICE)
            self._changed.notify_all()

    def release(self) -> None:
        with self._changed:
            self._holders -= 1
            if not self._holders:
                self._owner = None  # which holds this lock, so the two would make a cycle
            self._changed.notify_all()

    def give_way(self, owner: object) -> None:
        """Let those who wait go first, once the holder has run for as long as it waited. That shares time evenly."""
        if self._waiting and time.perf_counter() >= self._until:
            self.release()
            self.acquire(owner)
