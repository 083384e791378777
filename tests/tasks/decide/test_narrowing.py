"""Shortlists and tournaments, against the same steps taken by hand."""

import numpy as np
import pytest

import adjudge
from tests.support.encoders import random_encoder
from tests.support.sentence_folders import pooling, sentence_folder
from tests.tables.helpers import QUESTIONS, example_texts, smallest_laya

TEXTS = example_texts()[:3]
LABELS = sorted({word for text in example_texts() for word in text.split() if word.isalpha() and word.islower()})[
    :200:2
]
FLAGS = {"device": "cpu", "threads": 1, "decimals": 17}


@pytest.fixture(scope="module")
def laya(tmp_path_factory):
    return smallest_laya(tmp_path_factory.mktemp("narrowing") / "laya")


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return sentence_folder(tmp_path_factory.mktemp("narrowing") / "embedder", pooling())


@pytest.fixture(scope="module")
def plain(laya):
    with adjudge.load(laya, **FLAGS) as model:
        yield model


def choice(labels, **more):
    return {"topic": {"type": "choice", "instructions": "Which topic?", "criteria": list(labels), **more}}


def nearest(embedder, text, count):
    with adjudge.load(embedder, **FLAGS) as model:
        state, *options = model.embed([text, *LABELS])
    cosines = options @ state / np.linalg.norm(options, axis=1)
    return [LABELS[index] for index in sorted(np.argsort(-cosines)[:count])]


def winners(model, text, labels):
    count = -(-len(labels) // 16)
    groups = [labels[i * len(labels) // count : (i + 1) * len(labels) // count] for i in range(count)]
    return [model.decide(text, choice(group)).answers["topic"].choice for group in groups]


def assert_decided_among(result, plain, text, kept):
    answer, alone = result.answers["topic"], plain.decide(text, choice(kept)).answers["topic"]
    assert list(answer.probabilities.items()) == [(label, alone.probabilities.get(label, 0)) for label in LABELS]
    assert answer.choice == alone.choice
    assert result.usage.left_out == {"topic": [label for label in LABELS if label not in kept]}


def test_the_refusal_names_both_flags(plain):
    with pytest.raises(adjudge.TokenBudgetError, match="--shortlist EMBEDDER or --tournament"):
        plain.decide(TEXTS[0], choice(LABELS))


@pytest.mark.parametrize("kind", ["laya", "nli"])
def test_a_shortlist_has_the_nearest_options(kind, laya, embedder, tmp_path):
    source = laya if kind == "laya" else random_encoder(tmp_path, "deberta-v2", ["entailment", "not_entailment"])
    with adjudge.load(source, shortlist=embedder, **FLAGS) as model, adjudge.load(source, **FLAGS) as plain:
        for text, result in zip(TEXTS, model.decide_many(TEXTS, QUESTIONS | choice(LABELS)), strict=True):
            assert_decided_among(result, plain, text, nearest(embedder, text, 16))
            assert plain.decide(text, QUESTIONS).answers.items() <= result.answers.items()
        assert model.decide(TEXTS[0], QUESTIONS) == plain.decide(TEXTS[0], QUESTIONS)


def test_the_winners_of_groups_meet_in_a_final(laya, plain):
    with adjudge.load(laya, tournament=True, **FLAGS) as model:
        for text in TEXTS:
            before = model._decider.engine.activity.tokens
            result = model.decide(text, choice(LABELS))
            assert_decided_among(result, plain, text, winners(plain, text, LABELS))
            assert result.usage.input_tokens == model._decider.engine.activity.tokens - before
        backwards = model.decide(text, choice(LABELS, option_order=list(range(len(LABELS)))[::-1]))
        assert_decided_among(backwards, plain, text, winners(plain, text, LABELS[::-1]))


def test_a_shortlist_plays_the_tournament(laya, embedder, plain):
    with adjudge.load(laya, shortlist=embedder, shortlist_size=40, tournament=True, **FLAGS) as model:
        finalists = winners(plain, TEXTS[0], nearest(embedder, TEXTS[0], 40))
        assert_decided_among(model.decide(TEXTS[0], choice(LABELS)), plain, TEXTS[0], finalists)


@pytest.mark.parametrize("way", ["shortlist", "tournament"])
def test_fewer_options_are_shown_where_sixteen_do_not_fit(way, laya, embedder):
    narrowing = {"shortlist": embedder} if way == "shortlist" else {"tournament": True}
    with adjudge.load(laya, head_max_len=40, allow_truncation=True, **narrowing, **FLAGS) as model:
        for labels in LABELS, LABELS[:15]:
            usage = model.decide(TEXTS[0], choice(labels)).usage
            assert usage.cuts is None and 2 <= len(labels) - len(usage.left_out["topic"]) < 15


def test_a_state_is_limited_by_the_model_and_not_by_its_embedder(laya, embedder):
    with adjudge.load(laya, shortlist=embedder, max_len=4096, **FLAGS) as model:
        assert model.decide("My parcel is late again. " * 100, choice(LABELS)).usage.state_tokens_dropped == 0
        with pytest.raises(adjudge.TokenBudgetError, match="max_len 4,096"):
            model.decide("My parcel is late again. " * 1000, choice(LABELS))


def test_flags_that_cannot_work_are_refused(laya):
    with pytest.raises(adjudge.SettingError, match="laya is no embedder"):
        adjudge.load(laya, shortlist=laya, **FLAGS)
    with pytest.raises(adjudge.SettingError, match="--shortlist-size needs --shortlist"):
        adjudge.load(laya, shortlist_size=8, **FLAGS)
    with pytest.raises(adjudge.SettingError, match="shortlist_size must be an integer from 2"):
        adjudge.load(laya, shortlist=laya, shortlist_size=1, **FLAGS)


@pytest.mark.verify
def test_a_tournament_is_the_official_runtime_s(tiny):
    import laya
    from laya.shortlist import predict_tournament

    agent = laya.load(str(tiny), device="cpu")
    with adjudge.load(tiny, tournament=True, device="cpu") as model:
        for text in TEXTS:
            official = predict_tournament(agent, text, choice(LABELS))["answers"]["topic"]["probabilities"]
            own = model.decide(text, choice(LABELS)).answers["topic"].probabilities
            assert own == pytest.approx(dict.fromkeys(LABELS, 0) | official, abs=2e-4)
