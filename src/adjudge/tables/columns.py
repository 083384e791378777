"""The columns that `batch` adds to a table, and their cells."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from adjudge.decisions.questions import option_names
from adjudge.decisions.results import Answer, Result
from adjudge.settings import Settings
from adjudge.tables.cells import repaired
from adjudge.tables.formats import Added
from adjudge.tables.inputs import Inputs
from adjudge.tables.stream import chosen
from adjudge.tables.table import listed, loose

Cells = list[Any]  # any runners-up, and then one for each added column; the last is the row's error

log = logging.getLogger("adjudge")


class Verdict(NamedTuple):
    """One question's cells."""

    answer: str | None
    probability: float | None
    review: bool | None
    model: str | None
    runner_up: str | None
    runner_up_probability: float | None


class Columns:
    """`settings` are the user's. `reviews` says that the model marks answers, even without a calibration."""

    def __init__(self, inputs: Inputs, settings: Settings, reviews: bool = False, runners_up: bool = False) -> None:
        self.inputs, self.settings = inputs, settings
        self.reviews, self.models = reviews or settings.calibration is not None, settings.fallback is not None
        self.windows, self.cuts = settings.long == "windows", settings.allow_truncation
        self.hidden = 2 * len(inputs.questions) * runners_up  # the cells that only a table to review shows
        wanted = self._wanted()
        self.added = free_names(wanted, inputs.table.columns)
        self._renamed = [own for own, (name, _) in zip(self.added, wanted, strict=True) if own != name]
        self._names = [option_names(question) for question in inputs.questions]

    def warn_of_names(self) -> None:
        if self._renamed:
            log.warning("some names are taken, so their new columns are %s", listed(self._renamed))

    def cells(self, result: Result) -> Cells:
        """The result must be unrounded."""
        hidden: Cells = []
        cells: Cells = []
        for question, names, answer in zip(self.inputs.questions, self._names, result.answers.values(), strict=True):
            best = chosen(question, answer)
            cells += names[best], round(answer.answer_confidence, self.settings.decimals)
            if self.reviews:
                cells.append(answer.review)
            if self.models:
                cells.append(answer.model)
            if self.hidden:
                hidden += self._runner_up(names, answer, best)
        if self.windows:
            cells.append(max((result.usage.windows or {}).values(), default=1))
        if self.cuts:
            cuts = (result.usage.cuts or {}).values()
            cells.append(max((cut.state + cut.instructions + cut.options for cut in cuts), default=0))
        return [*hidden, *cells, None]

    def failure(self, message: str) -> Cells:
        """A row without answers needs a person too."""
        blanks = [True if kind is bool else None for kind in list(self.added.values())[:-1]]
        return [*[None] * self.hidden, *blanks, repaired(message)]

    def verdicts(self, cells: Cells) -> list[Verdict]:
        """Read the cells of a row that has runners-up."""
        runners_up, shown = iter(cells), iter(cells[self.hidden :])
        return [
            Verdict(
                answer=next(shown),
                probability=next(shown),
                review=next(shown) if self.reviews else None,
                model=next(shown) if self.models else None,
                runner_up=next(runners_up),
                runner_up_probability=next(runners_up),
            )
            for _ in self._names
        ]

    def _runner_up(self, names: list[str], answer: Answer, best: int) -> tuple[str | None, float | None]:
        yes = answer.noul or 0
        shares = list(answer.probabilities.values()) if answer.probabilities else [1 - yes, yes]
        if len(shares) == 1:
            return None, None
        shares[best] = -1
        share = max(shares)
        return names[shares.index(share)], round(share, self.settings.decimals)

    def _wanted(self) -> list[tuple[str, type]]:
        wanted: list[tuple[str, type]] = []
        for question in self.inputs.questions:
            wanted += [(question.id, str), (f"{question.id}_probability", float)]
            wanted += [(f"{question.id}_review", bool)] * self.reviews + [(f"{question.id}_model", str)] * self.models
        return wanted + [("windows", int)] * self.windows + [("tokens_cut", int)] * self.cuts + [("error", str)]


def free_names(wanted: Sequence[tuple[str, type]], columns: Sequence[str]) -> Added:
    """A name that is taken gets a prefix, since a labelled table has a column for each question."""
    taken, added = set(map(loose, columns)), {}
    for name, kind in wanted:
        while loose(name) in taken or name in added:
            name = f"adjudge_{name}"
        added[name] = kind
    return added
