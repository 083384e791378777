"""`adjudge batch`"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from adjudge.cli import tables
from adjudge.cli.cluster import Address, Replicas, chosen_cluster
from adjudge.cli.options import ModelFlags, one_model, option, switch, with_model_flags
from adjudge.cli.output import print_json, print_table
from adjudge.cluster import Cluster
from adjudge.errors import SettingError

if TYPE_CHECKING:
    from adjudge.tables.answering import Answerer
    from adjudge.tables.batch import Summary
    from adjudge.tables.columns import Columns
    from adjudge.tables.estimate import Estimate


@with_model_flags
def batch(
    flags: ModelFlags,
    source: tables.Sources,
    questions: tables.Questions,
    output: Annotated[Path | None, option("FILE", "The table with its answers. Its suffix picks the format.")] = None,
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
    if output is None and not dry_run:
        raise SettingError("give --output FILE for the answers, or --dry-run")
    if dry_run and ray is not None:
        raise SettingError("--dry-run times this machine alone; leave out --ray")
    cluster = chosen_cluster(ray, replicas)
    settings, inputs = flags.settings(), tables.open_inputs(source, questions, text_column, encoding, sheet)

    from adjudge.tables.batch import TableRun, check_output
    from adjudge.tables.columns import Columns
    from adjudge.tables.estimate import estimate

    if output is not None:
        check_output(inputs, output, flags.calibration)
    if output is None or dry_run:
        with tables.unrounded_model(flags, source) as model:
            found = estimate(inputs, model)
        return print_json(asdict(found)) if json else _show_estimate(found)
    with _answerer(flags, source, Columns(inputs, settings), cluster) as answerer:
        job, start = TableRun(answerer), time.monotonic()
        try:
            with tables.progress() as progress:
                summary = job.run(output, resume, progress)
        except KeyboardInterrupt:
            print("adjudge: interrupted; add --resume to the same command to continue", file=sys.stderr)
            raise
    if json:
        print_json(asdict(summary))
    else:
        _show_summary(summary, output, time.monotonic() - start, flags.calibration is not None)
    return tables.fail_on_rows(summary.failed, summary.first_error, "as the output's last column says")


@contextmanager
def _answerer(
    flags: ModelFlags, source: list[str], columns: "Columns", cluster: Cluster | None
) -> Iterator["Answerer"]:
    if cluster:
        from adjudge.cluster.batch import ClusterAnswerer
        from adjudge.cluster.session import connected

        with connected(cluster, columns.settings) as session:
            yield ClusterAnswerer(session, one_model(tables.model_source(source), flags.model), flags.variant, columns)
    else:
        from adjudge.tables.answering import LocalAnswerer

        with tables.unrounded_model(flags, source) as model:
            yield LocalAnswerer(columns, model)


def _show_estimate(found: "Estimate") -> None:
    rare = {"Unreadable or empty": found.unreadable, "Read in windows": found.windowed, "Truncated": found.truncated}
    counts = {"Rows": found.rows, "Over budget": found.over_budget}
    counts |= {name: count for name, count in rare.items() if count} | {"Tokens": found.tokens}
    rows = [(name, f"{count:,}") for name, count in counts.items()]
    print_table([*rows, ("Expected time", tables.duration(found.seconds))], numbers=[1])
    if found.examples:
        print_table([example] for example in found.examples)


def _show_summary(summary: "Summary", output: Path, seconds: float, calibrated: bool) -> None:
    parts = [f"wrote {summary.rows:,} rows to {output} in {tables.duration(seconds)}"]
    counts = {"resumed": summary.resumed, "read in windows": summary.windowed, "truncated": summary.truncated}
    parts += [f"{count:,} {name}" for name, count in counts.items() if count]
    parts += [f"{summary.reviews:,} to review"] * calibrated
    print(f"adjudge: {'; '.join(parts)}", file=sys.stderr)
