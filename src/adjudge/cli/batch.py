"""`adjudge batch`"""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from adjudge.cli import tables
from adjudge.cli.cluster import Address, Replicas, chosen_cluster
from adjudge.cli.options import ModelFlags, one_model, option, switch, with_model_flags
from adjudge.cli.output import print_json, print_table
from adjudge.cluster import Cluster
from adjudge.decisions.questions import Question
from adjudge.errors import SettingError, quote

if TYPE_CHECKING:
    from adjudge.tables.answering import Answerer, Profile
    from adjudge.tables.batch import Summary
    from adjudge.tables.columns import Columns
    from adjudge.tables.estimate import Estimate

log = logging.getLogger("adjudge")


@with_model_flags
def batch(
    flags: ModelFlags,
    source: tables.Sources,
    questions: tables.Questions = None,
    output: Annotated[Path | None, option("FILE", "The table with its answers. Its suffix picks the format.")] = None,
    review: Annotated[Path | None, option("FILE", "The rows to check, least sure first, for `train`.")] = None,
    text_column: tables.TextColumns = None,
    encoding: tables.Encoding = None,
    sheet: tables.Sheet = None,
    resume: Annotated[bool, switch("--resume", "Continue an interrupted run.")] = False,
    dry_run: Annotated[bool, switch("--dry-run", "Only report the rows over budget and the expected time.")] = False,
    json: Annotated[bool, switch("--json", "Print the summary as JSON.")] = False,
    ray: Address = None,
    replicas: Replicas = None,
) -> None:
    """Decide every row of a table."""
    if output is None and review is None and not dry_run:
        raise SettingError("give --output FILE for the answers, --review FILE for the doubtful ones, or --dry-run")
    if dry_run and ray is not None:
        raise SettingError("--dry-run times this machine alone; leave out --ray")
    cluster, settings, table = chosen_cluster(ray, replicas), flags.settings(), tables.table_path(source)

    from adjudge.tables.answering import profile as profile_of
    from adjudge.tables.batch import TableRun, check_outputs
    from adjudge.tables.columns import Columns
    from adjudge.tables.estimate import estimate
    from adjudge.tables.inputs import Inputs

    def open_inputs(asked: Path | tuple[Question, ...]) -> Inputs:
        inputs = Inputs(table, asked, text_column or (), encoding, sheet)
        check_outputs(inputs, output, review, flags.calibration)
        return inputs

    early = open_inputs(questions) if questions else None  # so that a fault in it costs no download
    if dry_run:
        with tables.unrounded_model(flags, source) as model:
            found = estimate(early or open_inputs(profile_of(model, ()).questions), model)
        return print_json(asdict(found)) if json else _show_estimate(found)
    with _model(flags, source, cluster, early.questions if early else ()) as (profile, answerer):
        columns = Columns(early or open_inputs(profile.questions), settings, profile.reviews, review is not None)
        for name in profile.uncalibrated:
            log.warning("question %s is not in the calibration, so all its answers need review", quote(name))
        if review and not columns.reviews:
            log.warning("this model is neither trained nor calibrated, so %s gets every row", review)
        job, start = TableRun(answerer(columns)), time.monotonic()
        try:
            with tables.progress() as progress:
                summary = job.run(output, resume, progress, review)
        except KeyboardInterrupt:
            print("adjudge: interrupted; add --resume to the same command to continue", file=sys.stderr)
            raise
    if json:
        print_json(asdict(summary))
    else:
        _show_summary(summary, output, review, time.monotonic() - start, columns.reviews)
    return tables.fail_on_rows(summary.failed, summary.first_error, "as the output's last column says")


@contextmanager
def _model(
    flags: ModelFlags, source: list[str], cluster: Cluster | None, questions: tuple[Question, ...]
) -> Iterator[tuple["Profile", Callable[["Columns"], "Answerer"]]]:
    """Load the model, here or on a cluster. Yield what it is like, and a way to have it fill in columns."""
    if cluster:
        from adjudge.cluster.batch import ClusterAnswerer, RemoteModel
        from adjudge.cluster.session import connected

        with connected(cluster, flags.settings()) as session:
            remote = RemoteModel(
                session, (one_model(tables.model_source(source), flags.model), flags.variant), questions
            )
            yield remote.profile, partial(ClusterAnswerer, model=remote)
    else:
        from adjudge.tables.answering import LocalAnswerer, profile

        with tables.unrounded_model(flags, source) as model:
            yield profile(model, questions), partial(LocalAnswerer, model=model)


def _show_estimate(found: "Estimate") -> None:
    rare = {"Unreadable or empty": found.unreadable, "Read in windows": found.windowed, "Truncated": found.truncated}
    counts = {"Rows": found.rows, "Over budget": found.over_budget}
    counts |= {name: count for name, count in rare.items() if count} | {"Tokens": found.tokens}
    rows = [(name, f"{count:,}") for name, count in counts.items()]
    print_table([*rows, ("Expected time", tables.duration(found.seconds))], numbers=[1])
    if found.examples:
        print_table([example] for example in found.examples)


def _show_summary(summary: "Summary", output: Path | None, review: Path | None, seconds: float, marks: bool) -> None:
    done = f"wrote {summary.rows:,} rows to {output}" if output else f"decided {summary.rows:,} rows"
    parts = [f"{done} in {tables.duration(seconds)}"]
    counts = {"resumed": summary.resumed, "read in windows": summary.windowed, "truncated": summary.truncated}
    parts += [f"{count:,} {name}" for name, count in counts.items() if count]
    if marks or review:
        parts.append(f"{summary.reviews:,} to review" + (f" in {review}" if review else ""))
    print(f"adjudge: {'; '.join(parts)}", file=sys.stderr)
