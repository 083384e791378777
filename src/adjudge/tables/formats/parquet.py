"""Parquet. From one Parquet file to another, the input's columns pass through with their types."""

import datetime
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from adjudge.errors import FileError, first_line
from adjudge.tables.cells import ABSENT, cell_text, narrowed, repaired
from adjudge.tables.table import Record, Table, distinct

_GROUP_ROWS = 4096
_TYPES = {
    frozenset([bool]): pa.bool_(),
    frozenset([int]): pa.int64(),
    frozenset([float]): pa.float64(),
    frozenset([int, float]): pa.float64(),
    frozenset([datetime.datetime]): pa.timestamp("us"),
}
_EXACT_INTEGERS = 2**53  # past this a float would change one, so its column is text unless all are integers


class ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            self.schema = file.schema_arrow
        self.columns = self.schema.names

    def records(self) -> Iterator[Record]:
        numbers = count(1)
        for batch in self.batches():
            for cells in zip(*map(_values, batch.columns), strict=True):
                yield Record(next(numbers), list(cells))

    def batches(self) -> Iterator[Any]:
        with self._open() as file:
            yield from file.iter_batches(_GROUP_ROWS, use_threads=False)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            # Without a buffer, a whole row group is read at once.
            with self.path.open("rb") as raw, pq.ParquetFile(raw, buffer_size=2**16, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise FileError(f"{self.path} cannot be read as Parquet: {first_line(error)}") from error


def _values(column: Any) -> list[Any]:
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):
        return list(map(_value, column))


def _value(scalar: Any) -> Any:
    """Python has no value for a broken string, or a time in nanoseconds."""
    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        if isinstance(scalar, pa.StringScalar):
            return scalar.as_buffer().to_pybytes().decode(errors="surrogateescape")
        return scalar.cast(pa.string()).as_py()


def write(file: BinaryIO, table: Table, added: Mapping[str, type], rows: Iterable[Sequence[Any]]) -> None:
    rows, width = iter(rows), len(table.columns)
    new = [pa.field(repaired(name), _arrow_type({kind})) for name, kind in added.items()]
    if isinstance(table, ParquetTable):
        schema = pa.schema([*table.schema, *new], table.schema.metadata)
        groups = (
            [*batch.columns, *_arrays([row[width:] for row in islice(rows, len(batch))], new)]
            for batch in table.batches()
            if len(batch)
        )
    else:
        schema = pa.schema([*zip(distinct(table.columns), _column_types(table), strict=True), *new])
        groups = (_arrays(group, schema) for group in iter(lambda: list(islice(rows, _GROUP_ROWS)), []))
    with pq.ParquetWriter(file, schema) as writer:
        for arrays in groups:
            writer.write_batch(pa.record_batch(arrays, schema=schema))


def _column_types(table: Table) -> list[Any]:
    kinds: list[set[type]] = [set() for _ in table.columns]
    huge = [0] * len(kinds)
    for record in table.records():
        for index, cell in enumerate(record.cells):
            if cell is not None and cell is not ABSENT:
                kinds[index].add(type(narrowed(cell)))
                if type(cell) is int:
                    huge[index] = max(huge[index], abs(cell))
    return [
        pa.string() if largest >= (2**63 if each == {int} else _EXACT_INTEGERS) else _arrow_type(each)
        for each, largest in zip(kinds, huge, strict=True)
    ]


def _arrow_type(kinds: set[type]) -> Any:
    return _TYPES.get(frozenset(kinds), pa.string())


def _arrays(rows: Sequence[Sequence[Any]], fields: Iterable[Any]) -> list[Any]:
    arrays = []
    for field, cells in zip(fields, zip(*rows, strict=True), strict=True):
        values = [None if cell is ABSENT else cell for cell in cells]
        if field.type == pa.string():
            values = [None if value is None else repaired(cell_text(value)) for value in values]
        arrays.append(pa.array(values, field.type))
    return arrays
