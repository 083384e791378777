"""`adjudge ask`"""

from contextlib import closing
from typing import Annotated

from adjudge.cli.options import Json, ModelFlags, option, with_model_flags
from adjudge.cli.output import print_json, print_lines, print_table
from adjudge.decisions.request import parse_request
from adjudge.decisions.results import Answer, Usage
from adjudge.errors import SettingError

_ID = "question"
_BAR_WIDTH = 30


@with_model_flags
def ask(
    flags: ModelFlags,
    state: Annotated[str, option("TEXT", "What the question is about.")],
    question: Annotated[str | None, option("TEXT", "What to decide. [default: the model's own questions]")] = None,
    options: Annotated[
        list[str] | None, option("X", "One of the answers to choose from. Repeat it.", "--option")
    ] = None,
    levels: Annotated[list[str] | None, option("X", "A level of a scale, lowest first. Repeat it.", "--level")] = None,
    json: Json = False,
) -> None:
    """Ask one question. With no options or levels, it is yes/no."""
    if options and levels:
        raise SettingError("give --option for a choice or --level for a score, not both")
    if question is None and (options or levels):
        raise SettingError("--option and --level belong to a question; give --question")
    kind = "choice" if options else "score" if levels else "noul"
    definition = {"type": kind, "instructions": question, "criteria": options or levels or None}
    request = None if question is None else parse_request({"state": state, "questions": {_ID: definition}})
    with closing(flags.open()) as decider:
        if request is None and not decider.questions:
            raise SettingError(f"{decider.name} stores no question; give --question")
        [result] = decider.run(request or parse_request({"state": state}, decider.questions))
    if json:
        print_json(result)
        return
    for name, answer in result.answers.items():
        if question is None:
            print_lines(f"{name}:")
        _show(answer, result.model)
    _show_usage(result.usage)


def _show(answer: Answer, model: str) -> None:
    from rich.progress_bar import ProgressBar

    shares = _shares(answer)
    best = max(shares, key=lambda pair: pair[1])
    print_table(
        [
            (">" if pair is best else "", pair[0], f"{pair[1]:.1%}", ProgressBar(1, pair[1], _BAR_WIDTH))
            for pair in shares
        ],
        numbers=[2],
    )
    if answer.score is not None:
        print(f"score {answer.score:.2f} on a scale from 0 to {len(shares) - 1}")
    if answer.label_mass is not None:
        print(f"the options have {answer.label_mass:.1%} of the probability of the model's reply")
    if answer.review is not None:
        print("a person should review this answer" if answer.review else "this answer needs no review")
    if answer.model not in (None, model):
        print_lines(f"the fallback, {answer.model}, gave this answer")


def _show_usage(usage: Usage) -> None:
    for labels in (usage.left_out or {}).values():
        print(f"options left out of the last round: {len(labels):,}")
    for count in (usage.windows or {}).values():
        print(f"the state was read in {count} overlapping windows")
    for cut in (usage.cuts or {}).values():
        print(f"tokens cut: {cut.state} of the state, {cut.instructions} of the question, {cut.options} of the options")


def _shares(answer: Answer) -> list[tuple[str, float]]:
    if answer.noul is not None:
        return [("yes", answer.noul), ("no", 1 - answer.noul)]
    return [((answer.legend or {}).get(key, key), share) for key, share in (answer.probabilities or {}).items()]
