"""Embedding, reranking and classifying from Python. `test_texts_upstream.py` checks the numbers themselves."""

import asyncio
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import adjudge
from adjudge import CheckpointError, ClosedError, RequestError, TokenBudgetError
from adjudge.errors import RequestTooLargeError
from adjudge.tasks.classify import ClassifyRequest
from adjudge.tasks.embed import EmbedRequest
from adjudge.tasks.rerank import RerankRequest
from tests.checkpoint.helpers import edit_weights, refused
from tests.support.encoders import random_encoder
from tests.support.sentence_folders import WIDTH

TEXTS = ["my account", "ok", "please cancel the order, now", "a b"]
LONG = "a " * 40 + "b " * 7  # one token more than the fixtures' 48, with the special ones


def test_a_text_has_the_same_bits_alone_and_in_a_long_list(embedder):
    texts = [f"{TEXTS[number % 4]} {number}" for number in range(700)]
    vectors = embedder.embed(text for text in texts)
    assert (vectors.shape, vectors.dtype) == ((700, WIDTH), np.float32)
    for place in 0, 333, 699:
        assert_array_equal(embedder.embed([texts[place]])[0], vectors[place])
    assert_array_equal(asyncio.run(embedder.aembed(np.array(texts))), vectors)


def test_the_async_forms_give_the_same(embedder, reranker, classifier):
    assert_array_equal(asyncio.run(embedder.aembed(TEXTS, 8, "query")), embedder.embed(TEXTS, 8, "query"))
    assert_array_equal(asyncio.run(reranker.arerank("help", TEXTS)), reranker.rerank("help", TEXTS))
    assert asyncio.run(classifier.aclassify(TEXTS)) == classifier.classify(TEXTS)


def test_no_texts_give_no_rows(embedder, reranker, classifier):
    assert embedder.embed([]).shape == (0, WIDTH) and reranker.rerank("help", []).shape == (0,)
    assert classifier.classify([]) == asyncio.run(classifier.aclassify([])) == []


def test_only_a_few_batches_of_a_long_list_are_held(embedder):
    texts = [f"order {number}" for number in range(4000)]
    tracemalloc.start()
    embedder.embed(texts, dimensions=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 1000  # a text's sequence and outputs take over 1,500 bytes


@pytest.mark.parametrize(
    ("texts", "fragment"),
    [
        ("ok", "for one, write [text]"),
        (None, "texts must be a list of strings, not None"),
        ({"a": "b"}, "not a dict"),
        ({"a"}, "not a set"),
        (b"ok", "not a bytes"),
        (["ok", None], "text 2 must be a string, not None"),
        (["ok", float("nan")], "text 2 must be a string, not nan"),
        (["ok", "fine", ""], "text 3 is empty"),
        (["ok", "\ud800"], "text 2 has a lone surrogate"),
    ],
    ids=ascii,
)
def test_what_is_no_list_of_texts_is_refused(embedder, reranker, classifier, texts, fragment):
    for method in embedder.embed, classifier.classify, lambda texts: reranker.rerank("help", texts):
        with refused(RequestError, fragment):
            method(texts)


def test_other_arguments_are_checked(embedder, reranker, classifier):
    for dimensions in 0, WIDTH + 1, 2.0, True, "8":
        with refused(RequestError, "dimensions must be an integer from 1 to 64"):
            embedder.embed(TEXTS, dimensions)
    with refused(RequestError, "no prompt named 'other'", "'passage'"):
        embedder.embed(TEXTS, prompt_name="other")
    with refused(RequestError, "allow_truncation must be True or False"):
        embedder.embed(TEXTS, allow_truncation="no")
    for query, fragment in ("", "the query is empty"), (None, "the query must be a string"):
        with refused(RequestError, fragment):
            reranker.rerank(query, TEXTS)
    with refused(RequestError, "text 1 has 3 parts"):
        classifier.classify([("a", "b", "c")])


def test_a_text_that_is_too_long_is_refused_before_the_others_run(embedder):
    activity = embedder._decider.engine.activity
    before = activity.sequences
    with refused(TokenBudgetError, "text 2,001 has 49 tokens, and max_len is 48", "--allow-truncation"):
        embedder.embed([f"order {number}" for number in range(2000)] + [LONG])
    assert activity.sequences == before
    with refused(TokenBudgetError, "the first 896 characters of text 1 have 448 tokens"):
        embedder.embed(["a " * 5_000_000])


def test_a_cut_keeps_the_end_that_is_asked_for(embedder):
    task = embedder._loaded.embedder
    assert_array_equal(embedder.embed([LONG], allow_truncation=True), embedder.embed([LONG[:-2]]))
    [result] = task.run(EmbedRequest(texts=[LONG], allow_truncation=True, keeps_end=True))
    assert_array_equal(result.values, embedder.embed([LONG[2:]]))
    assert (result.tokens, result.dropped_tokens) == (48, 1)
    with pytest.raises(RequestTooLargeError):
        task.prepare(EmbedRequest(texts=["a b c"] * 2), allowance=9)


def test_a_request_can_overrule_the_model_s_normalizing(embedder):
    def vectors(**fields):
        return embedder._loaded.embedder.run(EmbedRequest(texts=TEXTS, **fields))[0].values

    raw = vectors(normalize=False)
    lengths = np.linalg.norm(raw, axis=1, keepdims=True)
    assert lengths.min() > 2
    assert_allclose(vectors(dimensions=8), (raw / lengths)[:, :8], atol=1e-6)
    assert_allclose(
        vectors(dimensions=8, normalize=True), raw[:, :8] / np.linalg.norm(raw[:, :8], axis=1)[:, None], atol=1e-6
    )


def test_token_ids_stand_for_their_text(embedder):
    tokenizer = embedder._decider.family.tokenizer
    bare, framed = (list(tokenizer.encode("my account", framed)) for framed in (False, True))
    vectors = embedder.embed([bare, "my account", framed], prompt_name="query")
    assert (vectors == embedder.embed(["ask: my account"])).all()
    for token in -1, tokenizer.size, "a":
        with refused(RequestError, "text 1", "no token id"):
            embedder.embed([[token]])


def test_scores_come_raw_or_as_probabilities(reranker, classifier):
    task = reranker._loaded.reranker
    [logits] = task.run(RerankRequest(query="help", texts=TEXTS, scores="logit"))
    assert_allclose(reranker.rerank("help", TEXTS), 1 / (1 + np.exp(-logits.values)), atol=1e-6)
    [cut] = task.run(RerankRequest(query="help", texts=["a b " * 900], max_text_tokens=3))
    assert_array_equal(cut.values, reranker.rerank("help", ["a b a"]))

    [logits] = classifier._loaded.classifier.run(ClassifyRequest(texts=TEXTS, raw_scores=True))
    for shares, row in zip(classifier.classify(TEXTS), np.exp(logits.values), strict=True):
        assert shares == pytest.approx(dict(zip(["Bad", "Fair", "Good"], row / row.sum(), strict=True)))
        assert list(shares.values()) == sorted(shares.values(), reverse=True)


def test_a_model_says_what_it_can_do(embedder, reranker, classifier, model):
    for call, message in [
        (lambda: embedder.rerank("a", ["b"]), "embedder cannot rerank: it can only embed and decide"),
        (lambda: embedder.generate("a"), "embedder cannot generate text: it can only embed and decide"),
        (lambda: reranker.embed(["b"]), "reranker cannot embed: it can only rerank, classify and decide"),
        (lambda: classifier.rerank("a", ["b"]), "classifier cannot rerank: it can only classify and decide"),
        (lambda: model.classify(["b"]), "small cannot classify: it can only decide"),
    ]:
        with refused(RequestError, message):
            call()


def test_damaged_weights_and_a_closed_model_give_no_numbers(tmp_path):
    folder = random_encoder(tmp_path / "model")
    edit_weights(folder, {"embeddings.LayerNorm.bias": np.full(WIDTH, np.nan, np.float32)})
    with adjudge.load(folder, device="cpu") as model, refused(CheckpointError, "not a number"):
        model.embed(TEXTS)
    with pytest.raises(ClosedError):
        model.embed(TEXTS)
