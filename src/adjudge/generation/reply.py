"""Splitting a chat reply into reasoning, text and tool calls, with the same result however it arrives."""

import re
from enum import Enum, auto

from adjudge.generation.results import ToolCall
from adjudge.generation.text import overlap
from adjudge.generation.tool_formats import HERMES, CallFormat, Schemas

Brackets = tuple[str, str]


class _Place(Enum):
    START = auto()
    THOUGHT = auto()
    TEXT = auto()
    CALLS = auto()


def thought_brackets(template: str) -> Brackets:
    return ("[THINK]", "[/THINK]") if "[THINK]" in template else ("<think>", "</think>")


class ReplyParser:
    """Whitespace around reasoning and before calls is dropped. Calls come at the end.

    A call that the model broke comes as text. One that a limit or a stop string cut short is left out.
    """

    def __init__(
        self,
        brackets: Brackets,
        in_thought: bool,
        calls: CallFormat = HERMES,
        schemas: Schemas | None = None,
        trims_start: bool = False,
        must_call: bool = False,
    ) -> None:
        """Without `schemas` there are no calls. `trims_start` is for tokenizers that put a space before a text."""
        self.markers = [*brackets, *(calls.markers if schemas else ())]
        self._brackets, self._calls, self._schemas = brackets, calls, schemas or {}
        self._opening = calls.opening if schemas else None
        self._place = _Place.THOUGHT if in_thought else _Place.START
        self._trims = in_thought or trims_start  # whether whitespace at the start of this place is dropped
        self._must_call = must_call
        self._has_text = False
        self._held = ""

    def resume(self) -> None:
        """Starts in the middle of a thought or a text, where a leading space counts."""
        self._trims = False
        if self._place is _Place.START:
            self._place, self._has_text = _Place.TEXT, not self._must_call

    def add(self, text: str, is_last: bool, is_cut: bool = False) -> tuple[str, str, list[ToolCall]]:
        """Returns the new reasoning, text and calls. `is_cut` says that the model did not end the reply itself."""
        self._held += text
        reasoning = content = ""
        if self._place is _Place.START:
            self._read_start(is_last)
        if self._place is _Place.THOUGHT:
            reasoning = self._read_thought(is_last)
        if self._place is _Place.TEXT:
            content = self._read_text(is_last, is_cut)
        if self._place is _Place.CALLS and is_last:
            calls, rest = self._calls.read(self._held, self._schemas)
            if is_cut and self._holds_call():
                rest = ""
            return reasoning, content + ("\n" if calls and rest and self._has_text else "") + rest, calls
        return reasoning, content, []

    def _read_start(self, is_last: bool) -> None:
        opening, start = self._brackets[0], self._held.lstrip()
        if start.startswith(opening):
            self._place, self._held, self._trims = _Place.THOUGHT, start.removeprefix(opening), True
        elif is_last or not opening.startswith(start):
            self._place = _Place.TEXT

    def _read_thought(self, is_last: bool) -> str:
        self._trim()
        thought, closing, rest = self._held.partition(self._brackets[1])
        if not closing:
            return self._held.rstrip() if is_last else self._release(self._brackets[1])
        self._place, self._held, self._trims = _Place.TEXT, rest, True
        return thought.rstrip()

    def _read_text(self, is_last: bool, is_cut: bool) -> str:
        self._trim()
        if self._must_call:
            self._place = _Place.CALLS
            return ""
        if self._opening:
            start = self._held.find(self._opening)
            if start >= 0:
                self._place = _Place.CALLS
                return self._take(len(self._held[:start].rstrip()))
            if not is_last or (is_cut and overlap(self._held, self._opening) > 1):
                text = self._release(self._opening)
                self._has_text |= bool(text)
                return text
        elif self._schemas and not self._has_text:
            if self._held.lstrip().startswith("{"):
                self._place = _Place.CALLS
            if self._place is _Place.CALLS or not (is_last or self._held.strip()):
                return ""
        return self._take(len(self._held))

    def _holds_call(self) -> bool:
        """Where calls have no marker, other JSON starts as they do, and only a tool's name tells them apart."""
        named = re.match(r'\s*\{\s*"name":\s*"([^"]+)"', self._held)
        return bool(self._must_call or self._opening or (named and named[1] in self._schemas))

    def _trim(self) -> None:
        if self._trims:
            self._held = self._held.lstrip()
            self._trims = not self._held

    def _release(self, marker: str) -> str:
        """All but what may be the start of the marker, and the whitespace before that."""
        text = self._held[: len(self._held) - overlap(self._held, marker)].rstrip()
        self._held = self._held[len(text) :]
        return text

    def _take(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        self._has_text |= bool(text)
        return text
