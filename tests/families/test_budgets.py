"""Token budgets, counted by hand on a tokenizer that has a token for each word.

A row is CLS, the question text, SEP, a span for each option, SEP, the state, SEP. The question text is two words and
the instructions; a span is a marker and the option. max_len is 512 and head_max_len 192 unless a case sets them.
"""

import pytest

from adjudge import TokenBudgetError
from tests.checkpoint.helpers import refused
from tests.decisions.helpers import ask, choice, words


def request(state=1, instructions=1, options=(1, 1), **budgets):
    """Each part by its number of words."""
    labels = [words(count, first=100 + i) for i, count in enumerate(options)]
    return {"state": words(state, 400), "questions": {"q": choice(labels, words(instructions))}, **budgets}


# The largest request that fits; one that is a token larger; its refusal; and its length and cuts when truncated.
LIMITS = {
    "an option has over 48 tokens": (
        request(options=(48, 1)),
        request(options=(49, 1)),
        ["has 49 tokens, and the limit is 48"],
        (4 + 3 + 51 + 1, {"options": 1}),
    ),
    "the options leave under 16 tokens of the head": (
        request(options=(44, 43, 43, 42)),
        request(options=(45, 43, 43, 42)),
        ["options have 177 tokens", "head_max_len 192", "--head-max-len to 193"],
        (4 + 3 + 44 + 44 + 44 + 43 + 1, {"options": 2}),
    ),
    "the question text is longer than the options leave": (
        request(instructions=186),
        request(instructions=187),
        ["have 193 tokens, and head_max_len is 192", "--head-max-len"],
        (4 + 192 + 1, {"instructions": 1}),
    ),
    "the state is longer than its room": (
        request(state=501),
        request(state=502),
        ["the state has 502 tokens", "max_len 512", "room for 501", "--max-len"],
        (512, {"state": 1}),
    ),
    "the head is over its budget though nothing is cut": (
        request(instructions=2, options=[3] * 47),
        request(instructions=3, options=[3] * 47),
        ["have 193 tokens, and head_max_len is 192"],
        (4 + 193 + 1, None),
    ),
    "the row is over max_len with no state": (
        request(state=0, max_len=11),
        request(state=0, max_len=10),
        ["has 11 tokens, and max_len is 10"],
        (10, None),
    ),
}


@pytest.mark.parametrize(("fits", "over", "fragments", "truncated"), LIMITS.values(), ids=LIMITS)
def test_a_limit_is_exact_and_is_refused_or_reported(wordwise, fits, over, fragments, truncated):
    result = ask(wordwise, **fits)
    assert result.usage.cuts is None and result == ask(wordwise, **fits, allow_truncation=True)
    with refused(TokenBudgetError, "question 'q'", *fragments, "--allow-truncation"):
        ask(wordwise, **over)
    usage = ask(wordwise, **over, allow_truncation=True).to_dict()["usage"]
    assert (usage["input_tokens"], usage.get("cuts", {}).get("q")) == truncated


def test_the_head_max_len_that_a_refusal_suggests_is_enough(wordwise):
    assert ask(wordwise, **request(options=(45, 43, 43, 42), head_max_len=193)).usage.cuts is None


@pytest.mark.parametrize("body", [request(state=0, max_len=7), request(options=[1] * 600)], ids=["short row", "many"])
def test_a_marker_past_max_len_is_refused_even_with_truncation(wordwise, body):
    with refused(TokenBudgetError, "question 'q'", "options do not fit in max_len", "--max-len"):
        ask(wordwise, **body, allow_truncation=True)


def test_the_last_marker_may_be_the_last_token(wordwise):
    usage = ask(wordwise, **request(max_len=8), allow_truncation=True).to_dict()["usage"]
    assert (usage["input_tokens"], usage["cuts"]) == (8, {"q": {"state": 1, "options": 1}})


def test_usage_reports_each_questions_own_loss(wordwise):
    questions = {name: choice(["w1", "w2"], words(count)) for name, count in [("a", 1), ("b", 11), ("c", 31)]}
    assert ask(wordwise, words(495), questions, allow_truncation=True).to_dict()["usage"] == {
        "input_tokens": 506 + 512 + 512,
        "output_tokens": 0,
        "state_tokens": 495,
        "state_tokens_dropped": 24,
        "truncated": True,
        "truncated_questions": ["b", "c"],
        "cuts": {"b": {"state": 4}, "c": {"state": 24}},
    }


@pytest.mark.parametrize(
    ("shape", "keeps_end"),
    [(str, False), (lambda text: {"text": text}, False), (lambda text: [text], True), (lambda text: (text,), True)],
    ids=["string", "object", "list", "tuple"],
)
def test_an_array_loses_its_start_and_any_other_state_its_end(wordwise, shape, keeps_end):
    def answers(start, end):
        state = shape(f"{words(9, start)} {words(600)} {words(9, end)}")
        return ask(wordwise, state, {"q": choice(["w1", "w2"])}, allow_truncation=True).answers

    assert (answers(700, 800) == answers(900, 800)) == keeps_end
    assert (answers(700, 800) == answers(700, 900)) != keeps_end


def test_options_that_a_cut_makes_equal_are_reported(wordwise):
    labels = [f"{words(3)} w{100 + i}" for i in range(39)] + ["w999"]
    usage = ask(wordwise, "w1", {"q": choice(labels)}, allow_truncation=True).to_dict()["usage"]
    assert usage["options"] == {"q": {"total": 40, "distinct": 2, "tokens_per_option": 4}}
    assert usage["cuts"] == {"q": {"options": 39}}
