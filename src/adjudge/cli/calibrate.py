"""`adjudge calibrate`"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec

from adjudge.cli import tables
from adjudge.cli.options import ModelFlags, option, with_model_flags
from adjudge.cli.output import print_table
from adjudge.decisions.calibration import FittedRule
from adjudge.errors import SettingError
from adjudge.tasks.decide.routing import AUTO


@partial(with_model_flags, without=["decimals", "calibration", "fallback"])
def calibrate(
    flags: ModelFlags,
    source: tables.Sources,
    output: Annotated[Path, option("FILE", "The calibration, as JSON.")],
    questions: tables.Questions = None,
    label_column: tables.LabelColumns = None,
    max_error: tables.MaxError = 0.05,
    text_column: tables.TextColumns = None,
    encoding: tables.Encoding = None,
    sheet: tables.Sheet = None,
) -> None:
    """Fit, from labelled rows, the probability above which an answer needs no review."""
    tables.check_max_error(max_error)
    if flags.variant == AUTO:
        raise SettingError(f"a calibration belongs to one model, and --variant {AUTO} has two; name one of them")
    if flags.precision == "adaptive":  # without a threshold to be near, it would give int8's probabilities
        print("adjudge: fitting in fp32, in which adaptive answers whatever is near a threshold", file=sys.stderr)
        flags = replace(flags, precision="fp32")
    with tables.labelled_table(flags, source, questions, label_column, text_column, encoding, sheet) as (inputs, load):
        from adjudge.tables import calibrating
        from adjudge.tables.labels import read_labels
        from adjudge.tables.observing import observe
        from adjudge.tables.output import CALIBRATION, replacing

        inputs.protect(output, kind=CALIBRATION)
        rows = read_labels(inputs)
        calibrating.require_rows(rows, max_error)
        model = load()
        with tables.progress() as progress:
            found = observe(inputs, rows, model, progress)
    calibration = calibrating.calibrate(model, found, max_error)
    with replacing(output) as file:
        file.write(msgspec.json.format(msgspec.json.encode(calibration)) + b"\n")
    header = ["Question", "Rows", "Temperature", "Threshold", "Automated", "Mistakes", "Error at most"]
    print_table([(name, *_cells(rule)) for name, rule in calibration.questions.items()], header, range(1, len(header)))
    print(f"adjudge: wrote {output}", file=sys.stderr)
    tables.fail_on_rows(len(found.errors), next(iter(found.errors), None), "which the fit leaves out")


def _cells(rule: FittedRule) -> list[str]:
    cells = [f"{rule.rows:,}", f"{rule.temperature:.2f}"]
    if rule.threshold is None:
        return [*cells, "none", "0%", "", ""]
    automated = f"{rule.accepted / rule.rows:.0%}"
    return [
        *cells,
        f"{rule.threshold:.4f}",
        automated,
        f"{rule.mistakes:,} of {rule.accepted:,}",
        f"{rule.error_bound:.1%}",
    ]
