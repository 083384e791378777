"""Tokenizing from remembered words gives the library's own tokens."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from adjudge.checkpoint.text import words
from tests.decisions.helpers import metaspace_laya
from tests.support.encoders import write_wordpiece
from tests.support.properties import examples
from tests.support.recorded import requests

PIECES = [
    *" \n\t\r\x1c\x85\xa0\u2003\u200b\u0301\u3000▁'.,1é¨退",
    "  ",
    " ",
    " ",
    "'s",
    "refund",
    "the",
    "[SEP]",
    "[MASK]",
    "<eos>",
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=14).map("".join)


def library(tokenizer):
    return lambda text: tuple(tokenizer.encode(text, add_special_tokens=False).ids)


@pytest.fixture(scope="module", params=["byte-level", "byte-level, literal", "metaspace", "wordpiece"])
def encoders(request, tiny, tmp_path_factory):
    folder = metaspace_laya(tmp_path_factory.mktemp("metaspace")) if request.param == "metaspace" else tiny
    path = folder / "tokenizer/tokenizer.json"
    if request.param == "wordpiece":
        path = tmp_path_factory.mktemp("wordpiece") / "tokenizer.json"
        write_wordpiece(path.parent)
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.encode_special_tokens = "literal" in request.param
    whole = library(tokenizer)
    by_words = words.by_words(whole, path)
    assert by_words is not whole
    return by_words, whole


@examples(500)
@given(TEXTS)
def test_any_text_has_the_librarys_tokens(encoders, text):
    by_words, whole = encoders
    assert by_words(text) == whole(text)


def test_real_states_do_too_while_the_memory_keeps_filling(encoders, monkeypatch):
    monkeypatch.setattr(words, "_MOST_WORDS", 50)
    by_words, whole = encoders
    for body in requests("tickets-250") + requests("edge-cases"):
        text = body["state"] if isinstance(body["state"], str) else json.dumps(body["state"], ensure_ascii=False)
        assert by_words(text) == whole(text)


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.add_tokens(["full refund"]),
        lambda tokenizer: tokenizer.add_tokens([AddedToken("full", rstrip=True)]),
        lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Strip()),
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", pre_tokenizers.ByteLevel(use_regex=False)),
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", pre_tokenizers.Metaspace(split=False)),
    ],
    ids=["a token of two words", "a token that takes a space", "a normalizer", "no pattern", "no split"],
)
def test_a_tokenizer_that_may_join_words_is_used_as_it_is(small, tmp_path, change):
    change(tokenizer := Tokenizer.from_file(str(small / "tokenizer/tokenizer.json")))
    tokenizer.save(str(path := tmp_path / "tokenizer.json"))
    whole = library(tokenizer)
    assert words.by_words(whole, path) is whole
