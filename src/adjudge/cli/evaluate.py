"""`adjudge evaluate`"""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from adjudge.cli import tables
from adjudge.cli.options import Json, ModelFlags, option, with_model_flags
from adjudge.cli.output import print_json, print_lines, print_table, visible
from adjudge.decisions.calibration import read_calibration

if TYPE_CHECKING:
    from adjudge.tables.evaluation import QuestionReport

_MISTAKES = 3
_WIDEST_MATRIX = 8  # options; a wider one is only in the report


@partial(with_model_flags, without=["decimals"])
def evaluate(
    flags: ModelFlags,
    source: tables.Sources,
    questions: tables.Questions,
    report: Annotated[
        Path | None, option("FILE", "The HTML report. [default: TABLE-report.html, here]", "--report", "--output")
    ] = None,
    text_column: tables.TextColumns = None,
    encoding: tables.Encoding = None,
    sheet: tables.Sheet = None,
    json: Json = False,
) -> None:
    """Measure a model on labelled rows. A column of labels is named after its question."""
    inputs = tables.open_inputs(source, questions, text_column, encoding, sheet)

    from adjudge.tables import evaluation
    from adjudge.tables.labels import read_labels
    from adjudge.tables.observing import observe
    from adjudge.tables.output import REPORT, replacing
    from adjudge.tables.report import render

    report = report or Path(f"{inputs.table.path.stem}-report.html")
    inputs.protect(report, flags.calibration, kind=REPORT)
    rows = read_labels(inputs)
    with tables.unrounded_model(flags, source) as model, tables.progress() as progress:
        calibration = read_calibration(flags.calibration) if flags.calibration else None
        seen = observe(inputs, rows, model, progress, True)
        found = evaluation.evaluate(model.name, inputs.table.path.name, seen, calibration)
    # Neither output depends on the other: a full disk leaves the summary, and a closed pipe leaves the report.
    try:
        if json:
            print_json(found)
        else:
            for question in found.questions:
                _show(question, found.calibrated)
    finally:
        with replacing(report) as file:
            file.write(render(found).encode())
        print(f"adjudge: wrote {report}", file=sys.stderr)
    tables.fail_on_rows(len(found.errors), next(iter(found.errors), None), "which the figures leave out")


def _show(question: "QuestionReport", calibrated: bool) -> None:
    accuracy = question.accuracy
    lines = [
        f"{question.id}: {accuracy.count:,} of {accuracy.total:,} right, accuracy {accuracy.value:.1%} "
        f"(95% interval {accuracy.low:.1%} to {accuracy.high:.1%})",
        f"the commonest label alone gets {question.baseline:.1%}; calibration error {question.calibration_error:.1%}",
    ]
    wrong = question.automated_mistakes
    if wrong:
        lines.append(
            f"{wrong.total:,} need no review, with an error of {wrong.value:.1%} ({wrong.low:.1%} to {wrong.high:.1%})"
        )
    elif calibrated:
        lines.append("every answer needs review")
    print_lines(*lines, *(f"warning: {warning}" for warning in question.warnings), "")
    count = len(question.options)
    if count <= _WIDEST_MATRIX:
        matrix = [(name, *counts) for name, counts in zip(question.options, question.confusion, strict=True)]
        print_table(matrix, ["Label \\ answer", *map(visible, question.options)], range(1, count + 1))
        print_lines("")
    if question.mistakes:
        rows = [
            (
                each.place,
                each.label,
                f"{each.answer} {each.probability:.0%}",
                each.text[:60] + "..." * (len(each.text) > 60),
            )
            for each in question.mistakes[:_MISTAKES]
        ]
        print_table(rows, ["Surest mistakes", "Label", "Answer", "Text"])
        print_lines("")
