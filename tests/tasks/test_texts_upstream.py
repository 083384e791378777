"""Embeddings, scores and labels beside those of sentence-transformers and transformers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import adjudge
from adjudge.checkpoint.sources.source import locate
from adjudge.loading.families import catalog
from tests.support.encoders import ENCODERS, random_encoder
from tests.support.sentence_folders import (
    NORMALIZE,
    ODD_TEXTS,
    TEXTS,
    WIDTH,
    chain_reranker,
    dense,
    old_pooling,
    pooling,
    sentence_folder,
)

pytestmark = pytest.mark.full

TOO_LONG = " ".join(f"{number} {TEXTS[number % 4]}" for number in range(70))
EQUAL = ["the order is late", "the card is new", "the page is blank"]
RAGGED = [*TEXTS, *ODD_TEXTS, TOO_LONG]
PROMPTS = {"prompts": {"query": "find the order: ", "passage": "text"}, "default_prompt_name": "passage"}
ALL_MODES = ["lasttoken", "cls", "weightedmean", "max", "mean_sqrt_len_tokens", "mean"]
OLD_MODES = ["lasttoken", "cls_token", "weightedmean_tokens", "max_tokens", "mean_sqrt_len_tokens", "mean_tokens"]
IDENTITY = "torch.nn.modules.linear.Identity"

EMBEDDERS = {
    "no modules": random_encoder,
    "old spelling": lambda at: sentence_folder(
        at, old_pooling(*OLD_MODES), NORMALIZE, old=True, transformer={"max_seq_length": 40, "do_lower_case": True}
    ),
    "no mode": lambda at: sentence_folder(at, old_pooling(), old=True),
    "first token": lambda at: sentence_folder(at, pooling("cls"), NORMALIZE, truncate_dim=20, **PROMPTS),
    "both in the plan": lambda at: sentence_folder(at, pooling(["mean", "cls"])),
    "without the prompt": lambda at: sentence_folder(at, pooling(ALL_MODES, include_prompt=False), **PROMPTS),
    "layers": lambda at: sentence_folder(
        *(at, pooling(), NORMALIZE, dense(WIDTH, 32, use_residual=True), ("Dropout", {"dropout": 0.5})),
        *(("LayerNorm", {"dimension": 32}), dense(32, 32, "activation.ReLU", use_residual=True), NORMALIZE),
    ),
}
RERANKERS = {
    "sigmoid": lambda at: random_encoder(at, labels=["LABEL_0"]),
    "oldest identity": lambda at: random_encoder(
        at, "distilbert", ["LABEL_0"], sbert_ce_default_activation_function=IDENTITY
    ),
    "nested tanh": lambda at: random_encoder(
        at, labels=["relevant"], sentence_transformers={"activation_fn": "torch.nn.modules.activation.Tanh"}
    ),
    "own head": lambda at: sentence_folder(
        at,
        labels=["LABEL_0"],
        transformer={"transformer_task": "sequence-classification"},
        model_type="CrossEncoder",
        activation_fn=IDENTITY,
        **PROMPTS,
    ),
    "chain": chain_reranker,
}


def assert_same(ours, theirs, tolerance=1e-4):
    """Each text alone, in a batch of equal lengths, and in a ragged one."""
    texts = [*EQUAL, *RAGGED]
    expected = np.asarray([theirs([text])[0] for text in texts])
    alone = [ours([text])[0] for text in texts]
    assert_allclose(alone, expected, rtol=0, atol=tolerance)
    assert_allclose([*ours(EQUAL), *ours(RAGGED)], expected, rtol=0, atol=tolerance)


def load(folder):
    return adjudge.load(folder, device="cpu", precision="fp32", allow_truncation=True)


def check_embedder(folder, *calls):
    from sentence_transformers import SentenceTransformer

    theirs = SentenceTransformer(str(folder), device="cpu", local_files_only=True)
    with load(folder) as ours:
        assert_same(ours.embed, theirs.encode)
        for dimensions, prompt in calls:
            expected = theirs.encode(TEXTS, truncate_dim=dimensions, prompt_name=prompt)
            assert_allclose(ours.embed(TEXTS, dimensions, prompt), expected, rtol=0, atol=1e-4)


def check_reranker(folder, long_queries=()):
    from sentence_transformers import CrossEncoder

    theirs, query = CrossEncoder(str(folder), device="cpu", local_files_only=True), "Why was I charged twice?"
    with load(folder) as ours:
        assert_same(lambda texts: ours.rerank(query, texts), lambda texts: theirs.predict([(query, texts[0])]))
        for long in long_queries:
            texts = ["b " * count for count in (9, 126, 127, 140, 200, 300)]
            assert_allclose(ours.rerank(long, texts), theirs.predict([(long, text) for text in texts]), atol=1e-4)


def check_classifier(folder):
    from transformers import pipeline

    theirs = pipeline("text-classification", str(folder), device="cpu", top_k=None, truncation=True)

    def expected(texts):
        return [[each["score"] for each in sorted(row, key=lambda each: each["label"])] for row in theirs(texts)]

    def actual(texts):
        return [[score for _, score in sorted(shares.items())] for shares in ours.classify(texts)]

    with load(folder) as ours:
        assert_same(actual, expected)
        assert list(ours.classify(TEXTS)[0]) == [each["label"] for each in theirs(TEXTS)[0]]
        assert_allclose(actual([tuple(TEXTS[:2])]), expected([{"text": TEXTS[0], "text_pair": TEXTS[1]}]), atol=1e-4)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embedders(name, tmp_path):
    check_embedder(EMBEDDERS[name](tmp_path), (None, "query"), (24, "document"))


@pytest.mark.sampled(7)
@pytest.mark.parametrize("architecture", ENCODERS)
def test_each_architecture_embeds_as_sentence_transformers_saves_it(architecture, tmp_path):
    from sentence_transformers import SentenceTransformer

    first = sentence_folder(tmp_path / "first", pooling("cls"), dense(WIDTH, 8), NORMALIZE, architecture=architecture)
    saved = SentenceTransformer(str(first), device="cpu", local_files_only=True)
    saved.save(str(tmp_path / "saved"), create_model_card=False)
    check_embedder(tmp_path / "saved")


def test_a_module_may_have_pickled_weights(tmp_path):
    import torch
    from safetensors.torch import load_file

    weights = sentence_folder(tmp_path, pooling(), dense(WIDTH, 8), old=True) / "2_Dense/model.safetensors"
    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    check_embedder(tmp_path)


@pytest.mark.parametrize("name", RERANKERS)
def test_rerankers(name, tmp_path):
    check_reranker(RERANKERS[name](tmp_path), ["a " * 140, "a " * 300] if name == "sigmoid" else ())


@pytest.mark.parametrize(
    ("labels", "problem"),
    [
        (["no", "maybe", "yes"], None),
        (["rude", "spam"], "multi_label_classification"),
        (["valence", "arousal"], "regression"),
        (["LABEL_0"], "regression"),
        (["toxic"], None),
        (["entailment", "neutral", "contradiction"], None),
    ],
    ids=str,
)
def test_classifiers(labels, problem, tmp_path):
    check_classifier(random_encoder(tmp_path, labels=labels, problem_type=problem))


@pytest.mark.parametrize(
    ("source", "check"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", check_embedder),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", check_reranker),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", check_classifier),
        pytest.param("sentence-transformers/all-mpnet-base-v2", check_embedder, marks=pytest.mark.verify),
        pytest.param(
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", check_embedder, marks=pytest.mark.verify
        ),
        pytest.param("intfloat/e5-small-v2", check_embedder, marks=pytest.mark.verify),
    ],
)
def test_published_models(source, check):
    check(locate(source, None, catalog()).folder)
