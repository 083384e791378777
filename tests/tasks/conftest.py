import pytest

import adjudge
from tests.support.encoders import random_encoder
from tests.support.sentence_folders import NORMALIZE, pooling, sentence_folder


def _loaded(folder):
    with adjudge.load(folder, device="cpu", precision="fp32", decimals=17, max_len=48) as model:
        yield model


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts") / "embedder"
    yield from _loaded(sentence_folder(folder, pooling(), NORMALIZE, prompts={"query": "ask: ", "passage": "see: "}))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    yield from _loaded(random_encoder(tmp_path_factory.mktemp("texts") / "reranker", labels=["LABEL_0"]))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    yield from _loaded(random_encoder(tmp_path_factory.mktemp("texts") / "classifier", labels=["Bad", "Fair", "Good"]))
