"""JSON Lines: an object on each line, whose keys are the columns."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from adjudge.decisions.content import nests_deeper
from adjudge.decisions.strict_json import MAX_DEPTH, parse_json
from adjudge.errors import FileError, RequestError
from adjudge.tables.cells import ABSENT, Number, as_json, is_damaged, repaired
from adjudge.tables.formats.text import choose_encoding, read_lines
from adjudge.tables.table import ReadOptions, Record, Table, distinct

UNREAD = "adjudge_unread"  # the column that keeps a line which is no JSON object

_MOST_COLUMNS = 10_000
_AS_TYPED = json.JSONDecoder(parse_float=Number, parse_constant=Number)


class JsonLinesTable(Table):
    unit = "line"

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self._encoding = path, choose_encoding(path, options.encoding)
        keys: dict[str, None] = {}
        first_error = None
        for number, members, error in self._objects():
            keys.update(dict.fromkeys(members))
            first_error = first_error or (error and f"line {number}: {error}")
            if len(keys) > _MOST_COLUMNS:
                raise FileError(f"{path} has over {_MOST_COLUMNS:,} different keys; give every line the same ones")
        if not keys.keys() - {UNREAD}:
            raise FileError(f"{path} is not JSON Lines ({first_error})" if first_error else f"{path} is empty")
        self.columns = sorted(keys, key=lambda key: key == UNREAD)

    def records(self) -> Iterator[Record]:
        for number, members, error in self._objects():
            yield Record(number, [members.get(key, ABSENT) for key in self.columns], error)

    def _objects(self) -> Iterator[tuple[int, dict[str, Any], str | None]]:
        for number, line in enumerate(map(str.strip, read_lines(self.path, self._encoding)), 1):
            if not line:
                continue
            try:
                _require_object(line)
            except RequestError as error:
                yield number, {UNREAD: line}, str(error)
            else:
                damage = f"it has bytes that are not {self._encoding}; correct it" if is_damaged(line) else None
                yield number, _AS_TYPED.decode(line), damage


def _require_object(line: str) -> None:
    members = parse_json(line)
    if not isinstance(members, dict):
        raise RequestError("it is not an object; put one object on each line")
    if line.count("[") + line.count("{") > MAX_DEPTH and nests_deeper(members, MAX_DEPTH):
        raise RequestError(f"it is nested more than {MAX_DEPTH} levels deep")


def write(file: BinaryIO, table: Table, added: Iterable[str], rows: Iterable[Sequence[Any]]) -> None:
    names = distinct([*table.columns, *added])
    for row in rows:
        line = as_json({name: cell for name, cell in zip(names, row, strict=True) if cell is not ABSENT})
        # Many readers end a line at these three.
        line = line.replace("\u2028", r"\u2028").replace("\u2029", r"\u2029").replace("\x85", r"\u0085")
        file.write(f"{repaired(line)}\n".encode())
