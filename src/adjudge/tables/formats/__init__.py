"""Each format's reader and writer, by the file's suffix. A format's library is imported only when it is used."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from adjudge.errors import FileError, SettingError, quote
from adjudge.tables.formats import delimited, json_lines
from adjudge.tables.table import ReadOptions, Table

Added = dict[str, type]  # the columns after the input's, of which the last is the error
Rows = Iterable[Sequence[Any]]
Write = Callable[[BinaryIO, Table, Added, Rows], None]

_JSON_LINES = (".jsonl", ".ndjson")
_KNOWN = ".csv, .tsv, .jsonl, .parquet or .xlsx"


def require_table(path: Path) -> None:
    if not path.is_file():
        problem = "is not a regular file; save the table to one" if path.exists() else "does not exist"
        raise FileError(f"the table {quote(str(path), 200)} {problem}")


def open_table(path: Path, options: ReadOptions) -> Table:
    require_table(path)
    suffix = path.suffix.lower()
    if options.sheet is not None and suffix not in (".xlsx", ".xlsm"):
        raise SettingError("--sheet is for .xlsx files")
    if suffix in (".csv", ".tsv", ".tab", ".txt"):
        return delimited.DelimitedTable(path, options)
    if suffix in _JSON_LINES:
        return json_lines.JsonLinesTable(path, options)
    if suffix == ".parquet":
        from adjudge.tables.formats.parquet import ParquetTable

        return ParquetTable(path)
    if suffix in (".xlsx", ".xlsm"):
        from adjudge.tables.formats.excel import ExcelTable

        return ExcelTable(path, options)
    raise FileError(f"{path} is of a kind that adjudge does not read; save it as {_KNOWN}")


def writer_for(path: Path, rows: int = 0, flag: str = "--output") -> Write:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return partial(delimited.write, delimiter="," if suffix == ".csv" else "\t")
    if suffix in _JSON_LINES:
        return json_lines.write
    if suffix == ".parquet":
        from adjudge.tables.formats import parquet

        return parquet.write
    if suffix == ".xlsx":
        from adjudge.tables.formats import excel

        if rows > excel.MOST_ROWS:
            raise FileError(f"the table has {rows:,} rows, and a sheet holds {excel.MOST_ROWS:,}; write .csv instead")
        return excel.write
    raise SettingError(f"{flag} must end in {_KNOWN}, not {quote(path.name)}")
