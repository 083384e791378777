"""`adjudge train`"""

import os
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from adjudge.checkpoint.sources.source import is_gguf_file, locate
from adjudge.cli import tables
from adjudge.cli.options import Json, ModelFlags, Variant, one_model, option, with_model_flags
from adjudge.cli.output import print_json, print_lines, print_table
from adjudge.decisions.questions import Question
from adjudge.decisions.trained import StoredBase, StoredHead, TrainedConfig
from adjudge.families.family import Family
from adjudge.families.features import FeatureFamily
from adjudge.families.trained import Trained
from adjudge.loading.bases import DEFAULT_BASE, base_sources, describe_base
from adjudge.loading.families import catalog, open_family
from adjudge.loading.loader import start_model

_UNUSED_FLAGS = ["decimals", "calibration", "long", "fallback", "shortlist", "shortlist_size", "tournament"]

_Sources = Annotated[
    list[str],
    typer.Argument(
        metavar="[MODEL] TABLE...",
        help=f"The base: an embedder or a decision model [default: {DEFAULT_BASE}]; then tables of labelled rows.",
    ),
]


class _Base(NamedTuple):
    family: Family
    stored: StoredBase
    questions: tuple[Question, ...]  # that the named model stores


@partial(with_model_flags, without=_UNUSED_FLAGS)
def train(
    flags: ModelFlags,
    source: _Sources,
    output: Annotated[Path, option("FOLDER", "The trained model. One that is there already is replaced.")],
    questions: Annotated[
        Path | None, option("FILE", "A JSON object of questions by id. [default: one for each label column]")
    ] = None,
    label_column: tables.LabelColumns = None,
    text_column: tables.TextColumns = None,
    max_error: tables.MaxError = 0.05,
    report: Annotated[Path | None, option("FILE", "An HTML report on the rows, each as if it were new.")] = None,
    encoding: tables.Encoding = None,
    sheet: tables.Sheet = None,
    variant: Variant = None,
    json: Json = False,
) -> None:
    """Train a small, fast model on labelled rows. Its answers say when they need review."""
    tables.check_max_error(max_error)
    has_model = len(source) > 1 and _names_model(source[0])
    named = one_model(source[0] if has_model else None, flags.model)
    paths = [tables.table_path([each]) for each in source[has_model:]]
    settings = flags.settings()

    from adjudge.tables.examples import open_labelled, read_examples
    from adjudge.tables.output import REPORT
    from adjudge.training.features import extract_features
    from adjudge.training.folder import require_folder, write_folder
    from adjudge.training.texts import distinct_texts, require_two_labels, warn_of_rare_labels
    from adjudge.training.trainer import learn

    require_folder(output)
    # The default stores no question, so a fault in a table is reported before any download.
    base = _open_base(named, variant, flags.literal_text, output) if named else None
    asked = questions or (base.questions if base and not label_column else None)
    examples = read_examples(open_labelled(paths, asked, label_column or (), text_column or (), encoding, sheet))
    if report:
        for inputs in examples.tables:
            inputs.protect(report, kind=REPORT)
    texts = distinct_texts(examples.rows)
    require_two_labels(examples.questions, texts)
    base = base or _open_base(DEFAULT_BASE, variant, flags.literal_text, output)

    _say(f"reading {len(texts):,} texts with {base.family.location.name}")
    with closing(start_model(FeatureFamily(base.family), settings).decider) as model, tables.progress() as progress:
        features, errors = extract_features(model, examples.questions, texts, progress)
    for question in examples.questions:
        warn_of_rare_labels(question, texts)
    _say("fitting, and cross-validating")
    learned = learn(features, max_error)
    config = write_folder(output, base.stored, model, learned, max_error)
    _say(f"wrote {output}")
    errors = examples.errors + errors
    if report:
        from adjudge.training.report import write_report  # which loads matplotlib

        write_report(report, output.resolve().name, paths, config, learned, errors)
        _say(f"wrote {report}")
    (print_json if json else _show)(_summary(output, config))
    tables.fail_on_rows(len(errors), next(iter(errors), None), "which the training leaves out")


def _names_model(argument: str) -> bool:
    """Tell a model from a table. What does not exist is a table only if it is named like one."""
    from adjudge.tables.output import TABLE_SUFFIXES

    path = Path(argument)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return False
    return not os.path.isfile(path) or is_gguf_file(path)  # noqa: PTH113 - Path.is_file raises on a long name


def _open_base(source: str, variant: str | None, literal_text: bool, output: Path) -> _Base:
    """A trained model stands for its own base and questions, so that it can be trained again."""
    family = open_family(locate(source, variant, catalog()), literal_text)
    questions = family.questions
    if isinstance(family, Trained):
        sources, variant = base_sources(family.config.base, family.location.folder), family.config.base.variant
        family = family.base
        source = next(filter(family.location.folder.is_relative_to, sources), sources[0])
    return _Base(family, describe_base(family, source, variant, output), questions)


def _summary(output: Path, config: TrainedConfig) -> dict[str, Any]:
    questions = {name: _evidence(stored) for name, stored in config.questions.items()}
    return {"model": str(output), "base": config.base, "max_error": config.max_error, "questions": questions}


def _evidence(stored: StoredHead) -> dict[str, Any]:
    rule = stored.rule
    return {
        "rows": stored.labelled_rows,
        "judged": rule.rows,
        "commonest": stored.commonest,
        "accuracy_before": stored.accuracy_before,
        "accuracy_after": stored.accuracy_after,
        "threshold": rule.threshold,
        "automated": rule.accepted,
        "mistakes": rule.mistakes,
        "error_bound": rule.error_bound,
    }


def _show(summary: dict[str, Any]) -> None:
    header = ["Question", "Rows", "Before", "After", "Automated", "Mistakes", "Error at most"]
    questions = summary["questions"]
    print_table([(name, *_cells(each)) for name, each in questions.items()], header, range(1, len(header)))
    if any(each["accuracy_before"] is None for each in questions.values()):
        print_lines("* the commonest label alone, since an embedder answers only a choice")


def _cells(found: dict[str, Any]) -> list[str]:
    before = f"{found['commonest']:.1%}*" if found["accuracy_before"] is None else f"{found['accuracy_before']:.1%}"
    cells = [
        f"{found['rows']:,}",
        before,
        f"{found['accuracy_after']:.1%}",
        f"{found['automated'] / found['judged']:.0%}",
    ]
    if found["threshold"] is None:
        return [*cells, "", ""]
    return [*cells, f"{found['mistakes']:,} of {found['automated']:,}", f"{found['error_bound']:.1%}"]


def _say(line: str) -> None:
    print(f"adjudge: {line}", file=sys.stderr)
