"""An evaluation as one HTML file that needs no other, and runs no script."""

import io
import re
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from adjudge.tables.evaluation import QuestionReport, Report

_INK, _FAINT, _ACCENT, _MARK = "#5b6472", "#e4e7ec", "#3559d6", "#c2410c"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "adjudge",  # the same report has the same bytes
    "font.size": 10.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _FAINT,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": _FAINT,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 7,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}


def render(report: Report) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["percent"] = "{:.1%}".format
    environment.filters["sentence"] = _sentence
    environment.filters["breakable"] = _breakable
    template = environment.from_string((files("adjudge.tables") / "report.html").read_text("utf-8"))
    with matplotlib.rc_context(_STYLE):
        return template.render(report=report, reliability=_reliability, coverage=_coverage)


def _sentence(message: str) -> Markup:
    """Returns a message of adjudge's own as a sentence, with its commands and flags set as code."""
    parts = re.split(r"(`[^`]+`|--[a-z-]+)", f"{message[0].upper()}{message[1:]}.")
    parts[1::2] = [Markup("<code>{}</code>").format(part.strip("`")) for part in parts[1::2]]
    return Markup().join(parts)


def _breakable(label: str) -> Markup:
    """Let a line break after each underscore, where a browser would not."""
    return Markup("_<wbr>").join(label.split("_"))


def _reliability(question: QuestionReport) -> Markup:
    figure, axes = _axes("Probability of the answer", "Answers that were right")
    stated = [each.probability for each in question.reliability]
    shares = [each.accuracy for each in question.reliability]
    largest = max(each.total for each in shares)
    axes.plot([0, 1], [0, 1], color=_INK, linewidth=0.8, linestyle="--")
    axes.vlines(stated, [each.low for each in shares], [each.high for each in shares], color=_ACCENT, alpha=0.35)
    sizes = [14 + 110 * each.total / largest for each in shares]
    axes.scatter(stated, [each.value for each in shares], sizes, color=_ACCENT, zorder=3, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    return _svg(figure)


def _coverage(question: QuestionReport) -> Markup:
    figure, axes = _axes("Rows automated, surest first", "Error among them")
    points, rows = question.coverage, question.accuracy.total
    covered = [each.total / rows for each in points]
    axes.fill_between(
        covered, [each.low for each in points], [each.high for each in points], color=_ACCENT, alpha=0.13, linewidth=0
    )
    marker = "o" if len(points) < 10 else ""
    axes.plot(covered, [each.value for each in points], color=_ACCENT, marker=marker, zorder=3, clip_on=False)
    cut = question.threshold
    if cut.automated:
        axes.scatter([cut.automated / rows], [cut.mistakes / cut.automated], 50, color=_MARK, zorder=4, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, min(1, max(0.1, 1.3 * points[-1].high, *(each.value for each in points)))))
    return _svg(figure)


def _axes(across: str, up: str) -> tuple[Figure, Any]:
    figure = Figure((4.7, 3.1))
    axes = figure.add_axes((0.15, 0.16, 0.8, 0.8), xlabel=across, ylabel=up)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.locator_params(nbins=6, steps=[1, 2, 5, 10])
    return figure, axes


def _svg(figure: Figure) -> Markup:
    """No user's text is drawn in a plot, so it needs no escaping."""
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])
