"""Deciding every row of a table."""

import hashlib
import json
import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import chain, starmap
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from adjudge.checkpoint.cache import file_digest
from adjudge.decisions.calibration import question_digest
from adjudge.errors import FileError, RequestError, SettingError
from adjudge.settings import Settings
from adjudge.tables.answering import Answerer
from adjudge.tables.cells import repaired
from adjudge.tables.columns import Cells
from adjudge.tables.formats import writer_for
from adjudge.tables.inputs import Inputs
from adjudge.tables.journal import Journal, Run
from adjudge.tables.output import beside, replacing
from adjudge.tables.review import ReviewTable, protect_labels
from adjudge.tables.table import Record
from adjudge.writing import destination, naming_failures

Progress = Callable[[int, int], None]  # with the rows that are done, and all rows

_ANSWER_SETTINGS = (
    *("precision", "allow_truncation", "max_len", "head_max_len"),
    *("decimals", "literal_text", "long", "context"),
    *("shortlist_size", "tournament"),
)
_RESUME = "; once that is mended, add --resume to the same command"

log = logging.getLogger("adjudge")


@dataclass
class Summary:
    rows: int
    resumed: int = 0
    failed: int = 0
    first_error: str | None = None
    windowed: int = 0
    truncated: int = 0
    reviews: int = 0  # rows with any answer to review


class TableRun:
    def __init__(self, answerer: Answerer) -> None:
        self._answerer, self._columns, self._inputs = answerer, answerer.columns, answerer.columns.inputs

    def run(self, output: Path | None, resume: bool, progress: Progress, review: Path | None = None) -> Summary:
        """Write every row to `output`, and those that a person should check to `review`. One may be None."""
        first = output or review
        assert first
        table, added, hidden = self._inputs.table, self._columns.added, self._columns.hidden
        state, unchanged = beside(first, "resume"), _stamp(table.path)
        summary = Summary(sum(1 for _ in table.records()))
        write = writer_for(first, summary.rows if output else 0)
        doubtful = ReviewTable(self._columns)
        if output:
            self._columns.warn_of_names()
        with naming_failures(first, _RESUME), ExitStack() as stack:
            _lock(stack, beside(destination(first), "resume.lock"), first)
            journal = Journal(state, self.identity(), hidden + len(added), resume, first)
            stack.callback(journal.close)
            summary.resumed = journal.finished
            if resume and not journal.finished:
                log.warning("there is nothing to resume, so the run starts at the first row")

            def rows() -> Iterator[list[Any]]:
                records = table.records()
                # In this order, `zip` takes no record past the journal's end.
                replayed = starmap(self._recheck, zip(journal.replay(), records, strict=False))
                fresh = self._decide(records, journal, summary.rows, progress)
                for cells, record in chain(replayed, fresh):
                    self._count(summary, cells)
                    if review:
                        doubtful.add(record, cells)
                    yield record.cells + cells[hidden:]

            with ExitStack() as draft:
                if output:
                    write(draft.enter_context(replacing(output, _RESUME)), table, added, rows())
                else:
                    deque(rows(), 0)
                if _stamp(table.path) != unchanged:
                    raise FileError(f"{table.path} changed during the run; delete {state}, and run it again")
            if review:
                doubtful.save(review, _RESUME)
                summary.reviews = len(doubtful)
            journal.close()
            state.unlink()
        return summary

    def identity(self) -> Run:
        inputs, settings, usual = self._inputs, self._columns.settings, Settings()
        flags = {
            name: getattr(settings, name)
            for name in _ANSWER_SETTINGS
            if getattr(settings, name) != getattr(usual, name)
        }
        flags |= {"encoding": inputs.options.encoding, "sheet": inputs.options.sheet}
        flags["text_column"] = [[repaired(name), index] for name, index in inputs.text_columns.items()]
        flags["shortlist"] = settings.shortlist and repaired(str(settings.shortlist))
        flags["review"] = bool(self._columns.hidden) or None
        flags["calibration"] = settings.calibration and file_digest(Path(settings.calibration))
        given = {f"--{name.replace('_', '-')}": value for name, value in flags.items() if value is not None}
        if inputs.table.reinterpreted:
            given["the way that adjudge reads this table"] = 2
        questions = json.dumps([[question.id, question_digest(question)] for question in inputs.questions])
        return Run(
            table=file_digest(inputs.table.path),
            questions=hashlib.sha256(questions.encode()).hexdigest(),
            model=self._answerer.digest,
            flags=given,
        )

    def _recheck(self, cells: Cells, record: Record) -> tuple[Cells, Record]:
        """The journal of an earlier release may hold answers for a row that is now known to be unreadable."""
        try:
            self._inputs.state(record)
        except RequestError as error:
            cells = self._columns.failure(f"{self._inputs.table.place(record)}: {error}")
        return cells, record

    def _decide(
        self, records: Iterator[Record], journal: Journal, rows: int, progress: Progress
    ) -> Iterator[tuple[Cells, Record]]:
        done = journal.finished
        answers = self._answerer.answers(records, range(done, rows), lambda new: progress(done + new, rows))
        with closing(answers):
            for cells, record in answers:
                journal.append(cells)
                yield cells, record

    def _count(self, summary: Summary, cells: Cells) -> None:
        columns = self._columns
        summary.reviews += columns.reviews and any(cell is True for cell in cells)
        error = cells[-1]
        if error:
            summary.failed += 1
            summary.first_error = summary.first_error or error
        else:
            summary.truncated += columns.cuts and cells[-2] > 0
            summary.windowed += columns.windows and cells[-2 - columns.cuts] > 1


def check_outputs(inputs: Inputs, output: Path | None, review: Path | None, calibration: Path | None) -> None:
    """Raise, before a model runs, unless the outputs and the files beside them can be written."""
    if output and review and destination(output).resolve() == destination(review).resolve():
        raise SettingError(f"--output and --review are both {output}; give each its own file")
    for flag, own in ("--output", output), ("--review", review):
        if own:
            writer_for(own, flag=flag)
            for path in own, beside(own, "resume"), beside(destination(own), "resume.lock"):
                inputs.protect(path, calibration)
    if review:
        protect_labels(review, inputs)


def _lock(stack: ExitStack, path: Path, output: Path) -> None:
    def remove() -> None:
        with suppress(OSError):
            path.unlink()

    try:
        stack.enter_context(FileLock(path, timeout=0))
    except Timeout:
        raise FileError(f"another run is writing {output}; wait for it, or choose another output") from None
    stack.callback(remove)


def _stamp(path: Path) -> tuple[int, int] | None:
    if not path.exists():
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns
