"""From tokens' bytes to text that is safe to show: whole characters, and no start of a stop string."""

import codecs
from collections.abc import Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def overlap(text: str, marker: str) -> int:
    """The length of the longest end of `text` that could still grow into `marker`."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) - start if start >= 0 else 0


class TextStream:
    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._decode = _Utf8Decoder("replace").decode
        self._held = ""

    def add(self, data: bytes, is_last: bool) -> str:
        text = self._decode(data, is_last)
        if not self._stops:
            return text
        text = self._held + text
        starts = [start for start in map(text.find, self._stops) if start >= 0]
        if starts:
            self.stopped = True
            return text[: min(starts)]
        safe = len(text) - (0 if is_last else max([overlap(text, stop) for stop in self._stops]))
        self._held = text[safe:]
        return text[:safe]
