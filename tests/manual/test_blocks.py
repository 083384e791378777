"""The manual's commands and snippets, run as they are written."""

import shutil

import pytest

from adjudge.checkpoint.sources.source import DEFAULT_MODEL, VARIANTS
from adjudge.conversion import convert
from adjudge.loading.bases import DEFAULT_BASE
from tests.checkpoint.adapters import random_adapter
from tests.checkpoint.mock_hub import MockHub
from tests.manual.pages import PAGES, ROOT
from tests.manual.reader import Reader
from tests.support.commands import adjudge
from tests.support.decoders import random_decoder
from tests.support.encoders import random_encoder

BART = "facebook/bart-large-mnli"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WITH_REAL_OUTPUT = {"tables.md": BART, "training.md": DEFAULT_BASE}  # each page with the model that printed it
SLOW = ["coreml.md", "choosing-a-model.md", "agents.md", "training.md"]  # each takes over ten seconds


@pytest.fixture(scope="module")
def files(small, tmp_path_factory):
    """What the pages expect a reader to have."""
    folder = tmp_path_factory.mktemp("files")
    shutil.copytree(ROOT / "examples", folder / "examples")
    shutil.copy(ROOT / "examples/requests.jsonl", folder)
    shutil.copytree(small, folder / "MODEL")
    base = random_decoder(folder / "base-model")
    random_adapter(folder / "my-adapter", base)
    convert(base, folder / "model.gguf", "Q8_0", check=False)
    return folder


@pytest.fixture(scope="module")
def hub_variables(small, files, tmp_path_factory):
    """They lead to a hub on loopback, which has random models under the published names."""
    hub, laya, cache = MockHub(), _contents(small), tmp_path_factory.mktemp("cache")
    hub.repos = {
        DEFAULT_MODEL: laya | {f"{variant}/{name}": data for variant in VARIANTS[1:] for name, data in laya.items()},
        BART: laya,
        DEFAULT_BASE: _contents(random_encoder(cache / "embedder")),
        "cross-encoder/ms-marco-MiniLM-L6-v2": _contents(random_encoder(cache / "reranker", labels=["LABEL_0"])),
        SENTIMENT: _contents(random_encoder(cache / "classifier", labels=["NEGATIVE", "POSITIVE"])),
        "HuggingFaceTB/SmolLM2-135M-Instruct": _contents(files / "base-model"),
        "Qwen/Qwen3-0.6B-GGUF": {"Qwen3-0.6B-Q8_0.gguf": (files / "model.gguf").read_bytes()},
    }
    folders = {name: str(cache / name) for name in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")}
    unset = dict.fromkeys(("HF_TOKEN", "HF_HUB_OFFLINE", "ADJUDGE_USE_MODELSCOPE", "VERDICT_USE_MODELSCOPE"), "")
    yield folders | unset | {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "*", "no_proxy": "*"}
    hub.stop()


def _contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.verify] * (name in SLOW)) for name, page in PAGES.items() if page.blocks],
)
def test_a_page_works_with_random_models(name, files, hub_variables, tmp_path):
    folder = shutil.copytree(files, tmp_path / "files")
    with Reader(folder, hub_variables, compares_output=name not in WITH_REAL_OUTPUT) as reader:
        reader.follow(PAGES[name])


@pytest.mark.verify
@pytest.mark.parametrize("name", WITH_REAL_OUTPUT)
def test_a_page_shows_what_the_real_model_prints(name, files, tmp_path):
    pulled = adjudge("pull", WITH_REAL_OUTPUT[name])
    assert pulled.returncode == 0, pulled.stderr
    with Reader(shutil.copytree(files, tmp_path / "files"), {"HF_HUB_OFFLINE": "1"}) as reader:
        reader.follow(PAGES[name])
