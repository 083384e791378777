"""`evaluate`'s report, on the answers of the fits that left each row out."""

from collections.abc import Sequence
from pathlib import Path

from adjudge.decisions.trained import TrainedConfig
from adjudge.tables.evaluation import evaluate
from adjudge.tables.observing import Observations
from adjudge.tables.output import replacing
from adjudge.tables.report import render
from adjudge.training.trainer import Learned


def write_report(
    path: Path, name: str, tables: Sequence[Path], config: TrainedConfig, learned: list[Learned], errors: list[str]
) -> None:
    seen = Observations({each.question: each.observations() for each in learned}, errors)
    source = f"{', '.join(table.name for table in tables)} (cross-validated)"
    page = render(evaluate(name, source, seen, config.calibration(name)))
    with replacing(path) as file:
        file.write(page.encode())
