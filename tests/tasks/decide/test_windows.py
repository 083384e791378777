"""`--long windows`"""

import json
from itertools import pairwise

import pytest
from tokenizers import Tokenizer

import adjudge
from tests.decisions.helpers import choice, noul, score, token_rows, words, wordwise_laya
from tests.server.process import Server
from tests.support import commands
from tests.support.decoders import random_decider, random_decoder

QUESTIONS = {"team": choice(["billing", "sales", "other"]), "urgency": score(["low", "high"]), "refund": noul()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return wordwise_laya(tmp_path_factory.mktemp("windows") / "wordwise")


@pytest.mark.parametrize("truncation", [False, True])
def test_an_answer_is_that_of_the_deciding_window(folder, truncation):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer/tokenizer.json"))
    ids = tokenizer.encode(state := words(150), add_special_tokens=False).ids
    with adjudge.load(folder, max_len=80, decimals=17, long="windows", allow_truncation=truncation) as model:
        result = model.decide(state, QUESTIONS)
        assert not result.usage.truncated and result.usage.state_tokens == len(ids)
        for name, question in QUESTIONS.items():
            (empty,), rows = (token_rows(model, each, {name: question}) for each in ("", state))
            windows = [list(row[len(empty) - 1 : -1]) for row in rows]
            starts, size = [ids.index(window[0]) for window in windows], 80 - len(empty)
            assert windows == [ids[start : start + size] for start in starts]
            assert (starts[0], starts[-1] + size) == (0, len(ids)) and result.usage.windows[name] == len(windows)
            assert all(0 < second - first <= size / 2 for first, second in pairwise(starts))
            alone = [model.decide(" ".join(state.split()[start : start + size]), {name: question}) for start in starts]
            assert all(each.usage.windows is None for each in alone)
            answers = [each.answers[name] for each in alone]
            assert result.answers[name] == max(answers, key=lambda each: each.noul or each.answer_confidence)


@pytest.mark.parametrize("make", [random_decoder, random_decider])
def test_each_window_of_a_decoder_keeps_the_words_around_the_state(tmp_path, make):
    tokenizer = Tokenizer.from_file(str(make(tmp_path / "model") / "tokenizer.json"))
    with adjudge.load(tmp_path / "model", device="cpu", max_len=200, long="windows") as model:
        rows = token_rows(model, words(150), question := {"q": noul()})
        assert model.decide(words(150), question).usage.windows == {"q": len(rows)}
    for row in rows:
        text = tokenizer.decode(row)
        assert len(row) == 200 and text.count("Context:") == text.count("\n\nQuestion: Is it so?") == 1


def test_a_question_that_leaves_no_room_is_still_refused(folder):
    with adjudge.load(folder, max_len=32, long="windows") as model, pytest.raises(adjudge.TokenBudgetError):
        model.decide(words(150), {"q": noul()})
    with pytest.raises(adjudge.SettingError, match="refuse or windows"):
        adjudge.load(folder, long="cut")


def test_commands_and_routes_say_that_they_used_windows(folder):
    flags = ("--device", "cpu", "--long", "windows", "--max-len", "80")
    body = {"state": words(150), "questions": {"noul": noul("Late?")}}
    (line,) = commands.json_lines(commands.adjudge("decide", folder, *flags, stdin=json.dumps(body)))
    assert (count := line["results"][0]["usage"]["windows"]["noul"]) > 2
    with Server(folder, *flags, "--max-call-tokens", "1000") as server:
        claim = {"state": body["state"], "claim": "Late?", "messages": []}
        decisions = {"input": body["state"], "questions": [{"type": "predicate", "instructions": "Late?"}]}
        for path, sent in ("systemone", body), ("noul", claim), ("chat/completions", claim), ("decisions", decisions):
            assert list(server.answer(f"/v1/{path}", sent)["usage"]["windows"].values()) == [count]
        assert b"--max-call-tokens" in server.post("/v1/noul", claim | {"state": words(150) * 9}).body
