"""`adjudge evaluate`"""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from adjudge.cli import tables
from adjudge.cli.options import Json, ModelFlags, option, with_model_flags
from adjudge.cli.output import print_json, print_lines, print_table, visible
from adjudge.decisions.calibration import read_calibration
from adjudge.decisions.questions import Question
from adjudge.families.trained import Trained

if TYPE_CHECKING:
    from adjudge.tables.evaluation import LabelReport, QuestionReport

_MISTAKES = 3
_WIDEST_MATRIX = 8  # options; with more, the weakest labels and the commonest confusions take its place
_WEAKEST, _CONFUSIONS = 8, 5


@partial(with_model_flags, without=["decimals"])
def evaluate(
    flags: ModelFlags,
    source: tables.Sources,
    questions: tables.Questions = None,
    label_column: tables.LabelColumns = None,
    report: Annotated[
        Path | None, option("FILE", "The HTML report. [default: TABLE-report.html, here]", "--report", "--output")
    ] = None,
    text_column: tables.TextColumns = None,
    encoding: tables.Encoding = None,
    sheet: tables.Sheet = None,
    json: Json = False,
) -> None:
    """Measure a model on labelled rows. A plain text,label table needs no questions."""
    with tables.labelled_table(flags, source, questions, label_column, text_column, encoding, sheet) as (inputs, load):
        from adjudge.tables import evaluation
        from adjudge.tables.labels import read_labels
        from adjudge.tables.observing import observe
        from adjudge.tables.output import REPORT, replacing
        from adjudge.tables.report import render
        from adjudge.tables.table import listed

        report = report or Path(f"{inputs.table.path.stem}-report.html")
        inputs.protect(report, flags.calibration, kind=REPORT)
        # A model that was trained on a sample may lack its rarest labels, and their rows are simply mistakes.
        unknown: dict[Question, list[str]] = {}
        is_trained = questions is None and isinstance(load().family, Trained)
        rows, model = read_labels(inputs, unknown if is_trained else None), load()
        for labels in unknown.values():
            print(f"adjudge: {model.name} never learned {listed(labels)}; those rows are mistakes", file=sys.stderr)
        calibration = read_calibration(flags.calibration) if flags.calibration else None
        if calibration is None and isinstance(model.family, Trained):
            calibration = model.family.config.calibration(model.name)
        with tables.progress() as progress:
            seen = observe(inputs, rows, model, progress, True)
        seen.unknown = unknown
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
    elif calibrated and not question.passed_on:
        lines.append("every answer needs review")
    if question.passed_on:
        passed = question.passed_on
        lines.append(f"{passed.total:,} went to the fallback, which got {passed.value:.1%} of them right")
    print_lines(*lines, *(f"warning: {warning}" for warning in question.warnings), "")
    count = len(question.options)
    if count <= _WIDEST_MATRIX:
        pairs = zip(question.labels, question.confusion, strict=True)
        matrix = [(each.label, *counts, *_shares(each)) for each, counts in pairs]
        header = ["Label \\ answer", *map(visible, question.options), "Precision", "Recall"]
        print_table(matrix, header, range(1, count + 3))
        print_lines("")
    else:
        _show_weaknesses(question)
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


def _show_weaknesses(question: "QuestionReport") -> None:
    weakest = [(each.label, f"{each.rows:,}", *_shares(each)) for each in question.weakest_first()[:_WEAKEST]]
    print_table(weakest, [f"Weakest of {len(question.labels):,} labels", "Rows", "Precision", "Recall"], [1, 2, 3])
    print_lines("")
    if question.confusions:
        confusions = [(each.label, each.answer, f"{each.count:,}") for each in question.confusions[:_CONFUSIONS]]
        print_table(confusions, ["Commonest confusions", "Answered as", "Rows"], [2])
        print_lines("")


def _shares(label: "LabelReport") -> list[str]:
    return ["-" if share is None else f"{share:.1%}" for share in (label.precision, label.recall)]
