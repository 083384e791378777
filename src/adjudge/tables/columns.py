"""The columns that `batch` adds to a table, and their cells."""

import logging
from typing import Any

from adjudge.decisions.results import Result
from adjudge.settings import Settings
from adjudge.tables.cells import repaired
from adjudge.tables.formats import Added
from adjudge.tables.inputs import Inputs
from adjudge.tables.stream import chosen, option_names
from adjudge.tables.table import listed, loose

Cells = list[Any]  # one for each added column; the last is the row's error

log = logging.getLogger("adjudge")


class Columns:
    """`settings` are the user's."""

    def __init__(self, inputs: Inputs, settings: Settings) -> None:
        self.inputs, self.settings = inputs, settings
        self.reviews = settings.calibration is not None
        self.windows, self.cuts = settings.long == "windows", settings.allow_truncation
        self.added = self._added()
        self._names = [option_names(question) for question in inputs.questions]

    def cells(self, result: Result) -> Cells:
        """The result must be unrounded."""
        cells: Cells = []
        for question, names, answer in zip(self.inputs.questions, self._names, result.answers.values(), strict=True):
            cells += names[chosen(question, answer)], round(answer.answer_confidence, self.settings.decimals)
            if self.reviews:
                cells.append(answer.review)
        if self.windows:
            cells.append(max((result.usage.windows or {}).values(), default=1))
        if self.cuts:
            cuts = (result.usage.cuts or {}).values()
            cells.append(max((cut.state + cut.instructions + cut.options for cut in cuts), default=0))
        return [*cells, None]

    def failure(self, message: str) -> Cells:
        """A row without answers needs a person too."""
        return [*(True if kind is bool else None for kind in list(self.added.values())[:-1]), repaired(message)]

    def _added(self) -> Added:
        """A name that is taken gets a prefix, since a labelled table has a column for each question."""
        wanted: list[tuple[str, type]] = []
        for question in self.inputs.questions:
            wanted += [(question.id, str), (f"{question.id}_probability", float)]
            wanted += [(f"{question.id}_review", bool)] * self.reviews
        wanted += [("windows", int)] * self.windows + [("tokens_cut", int)] * self.cuts + [("error", str)]
        taken, added, renamed = set(map(loose, self.inputs.table.columns)), {}, []
        for name, kind in wanted:
            own = name
            while loose(own) in taken or own in added:
                own = f"adjudge_{own}"
            added[own] = kind
            renamed += [own] * (own != name)
        if renamed:
            log.warning("some names are taken, so their new columns are %s", listed(renamed))
        return added
