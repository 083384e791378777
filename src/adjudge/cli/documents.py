"""Cutting a file or a pipe into JSON documents, each a request or an array of them."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TextIO

from adjudge.decisions.questions import Question
from adjudge.decisions.request import Request, parse_request
from adjudge.decisions.strict_json import parse_json
from adjudge.errors import RequestError

MAX_CHARACTERS = 64_000_000  # of one document, which is held in memory whole


@dataclass(frozen=True)
class Document:
    place: str  # for messages
    text: str

    def requests(self, stored: tuple[Question, ...] = ()) -> list[tuple[str, Request]]:
        """Return each request with its place. One that has no questions gets the `stored` ones."""
        place = self.place
        try:
            if len(self.text) > MAX_CHARACTERS:
                raise RequestError(f"it has over {MAX_CHARACTERS:,} characters; put each request on a line of its own")
            # Undecodable bytes were kept as surrogates, so the parser sees them again and names the first.
            content = parse_json(self.text.encode(errors="surrogateescape"))
            requests = []
            for number, body in enumerate(content if isinstance(content, list) else [content], 1):
                place = f"{self.place}, request {number}" if isinstance(content, list) else self.place
                requests.append((place, parse_request(body, stored)))
            return requests
        except RequestError as error:
            raise RequestError(f"{place}: {error}") from None


def read_documents(path: Path | None) -> Iterator[Document]:
    """The lines of stdin, as they come; or those of a file, unless the whole file is one document."""
    if path is None or str(path) == "-":
        # Not `sys.stdin`: Python aborts at exit if a daemon thread is still blocked inside that.
        return _documents(open(0, "rb", closefd=False), None)
    try:
        return _documents(path.open("rb"), path)
    except OSError as error:
        raise RequestError(f"{path} cannot be read: {error.strerror}") from error


def _documents(source: io.BufferedReader, path: Path | None) -> Iterator[Document]:
    encoding = json.detect_encoding(source.peek(4)[:4])
    with io.TextIOWrapper(source, encoding, "surrogateescape") as file:
        try:
            lines = _lines(file)
            if path is not None:
                head, whole = _read_head(lines)
                if all(map(str.isspace, head)):
                    raise RequestError(f"{path} is empty")
                if whole:
                    yield Document(path.name, "".join(head))
                    return
                lines = chain(head, lines)
            yield from (
                Document(f"line {number}", line.rstrip()) for number, line in enumerate(lines, 1) if line.strip()
            )
        except UnicodeError as error:
            raise RequestError(f"{path or 'the input'} is not valid {encoding.upper()}; save it as UTF-8") from error


def _lines(file: TextIO) -> Iterator[str]:
    """An overlong line comes cut to just over the limit."""
    while line := file.readline(MAX_CHARACTERS + 1):
        yield line
        while line and not line.endswith("\n"):
            line = file.readline(MAX_CHARACTERS)


def _read_head(lines: Iterator[str]) -> tuple[list[str], bool]:
    """As many lines as it takes to tell whether the file is one document, and whether it is.

    It is unless some line stands alone, as in JSON Lines, and the lines do not parse together.
    """
    head: list[str] = []
    size, blank = 0, True
    for line in lines:
        head.append(line)
        if blank and _is_json(line):
            return head, False
        size, blank = size + len(line), blank and line.isspace()
        if size > MAX_CHARACTERS:
            break
    stands_alone = any(line.startswith(("{", "[")) and _is_json(line) for line in head)
    return head, not stands_alone or _is_json("".join(head))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
