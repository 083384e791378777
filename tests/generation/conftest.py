import pytest

import adjudge
from adjudge.tasks.generate.generation import Generation
from tests.support import reciting
from tests.support.decoders import random_decoder


@pytest.fixture(scope="session", params=["llama", "qwen3_5"])
def folder(request, tmp_path_factory):
    return random_decoder(tmp_path_factory.mktemp("decoders") / request.param, request.param)


@pytest.fixture(scope="session")
def llm(folder):
    with adjudge.load(folder, device="cpu", threads=1, context=1024) as model:
        yield model


@pytest.fixture
def recites(monkeypatch):
    monkeypatch.setattr(Generation, "extend", reciting.extend)
