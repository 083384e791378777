"""Keys that are not read: which are refused, and which earn a warning."""

import asyncio
import json

import pytest

from adjudge import FileError, RequestError
from adjudge.decisions.request import parse_request
from adjudge.decisions.stored import read_questions
from tests.checkpoint.helpers import refused
from tests.decisions.helpers import ask, choice, noul

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WORD = "instructions"
SLIPS = {
    *(WORD[:i] + WORD[i + 1 :] for i in range(len(WORD))),
    *(WORD[:i] + WORD[i] + WORD[i:] for i in range(len(WORD))),
    *(WORD[:i] + WORD[i + 1] + WORD[i] + WORD[i + 2 :] for i in range(len(WORD) - 1)),
}
OTHER_NAMES = ["Instructions", "INSTRUCTION", " instructions", "question", "Question", "qestion", "claim", "prompt"]


def test_instructions_under_another_name_are_refused(model):
    for key in *sorted(SLIPS), *OTHER_NAMES:
        for question in {"type": "noul"}, noul(None), choice(["a", "b"], None):
            with refused(RequestError, "question 'guard'", '"instructions" is missing', repr(key)):
                model.decide("late", {"guard": question | {key: "It is late."}})


@pytest.mark.parametrize(
    ("body", "key"),
    [
        ({"state": "late", "questions": {"q": {"type": "choice", "options": ["a", "b"]}}}, "options"),
        ({"state": "late", "questions": {"q": {"type": "score", "critera": ["a", "b"]}}}, "critera"),
        ({"input": "late", "questions": {"q": noul()}}, "input"),
    ],
)
def test_a_refusal_for_a_missing_key_names_the_one_in_its_place(body, key):
    with refused(RequestError, "is missing", repr(key)):
        parse_request(body)


@pytest.mark.parametrize(
    ("question", "key", "fragment"),
    [
        (noul(), "examples", "question 'q': the key 'examples'"),
        (noul(), "question", "the key 'question'"),
        (noul(), "critera", 'did you mean "criteria"'),
        (noul(), "min_confidence", "the key 'min_confidence'"),
        (noul(), 7, "the key 7"),
        (choice(["a", "b"]), "optionOrder", 'did you mean "option_order"'),
        ({"type": "noul"}, "description", "asked by its id.*'description'"),
        ({"type": "noul"}, "question_id", "asked by its id.*'question_id'"),
    ],
)
def test_another_key_of_a_question_is_named_and_changes_nothing(model, question, key, fragment):
    with pytest.warns(UserWarning, match=fragment):
        result = model.decide("late", {"q": question | {key: "x"}})
    assert result == model.decide("late", {"q": question})


def test_every_method_warns_at_its_callers_line(model):
    body = {"state": "late", "questions": {"q": noul(examples=[])}}

    async def asynchronously():
        await model.adecide(**body)
        async for _ in model.adecide_many([body | {"min_confidance": 0.5}]):
            pass

    with pytest.warns(UserWarning) as caught:
        model.decide(**body)
        list(model.decide_many([body | {"min_confidance": 0.5}]))
        asyncio.run(asynchronously())
    assert ["'examples'" in str(each.message) for each in caught] == [True, False, True] * 2
    assert "'min_confidance'" in str(caught[1].message) and '"min_confidence"' in str(caught[1].message)
    assert {each.filename for each in caught} == {__file__}


def test_what_real_clients_send_earns_no_warning(model):
    sent = {"model": "jev-latest", "task": "english", "lang_guess": "en", "id": "a", "keep_alive": "5m", "hooks": None}
    assert ask(model, "late", {"q": noul()}, **sent) == ask(model, "late", {"q": noul()})


def test_thousands_of_keys_earn_a_few_short_lines():
    body = {"state": "late", "questions": {}, **{f"{i}\n" + "k" * 500: 1 for i in range(5000)}}
    warnings = parse_request(body).warnings
    assert len(warnings) == 17 and "4,984 more" in warnings[-1]
    assert all(len(line) < 200 and "\n" not in line for line in warnings)


def test_a_questions_file_is_held_to_the_same_rules(tmp_path, caplog):
    path = tmp_path / "questions.json"
    path.write_text(json.dumps({"q": noul(examples=["late"])}))
    assert len(read_questions(path)) == 1 and "question 'q': the key 'examples'" in caplog.text
    path.write_text(json.dumps({"q": {"type": "noul", "question": "It is late."}}))
    with pytest.raises(FileError, match=r"questions\.json: question 'q'.* the key 'question'"):
        read_questions(path)
