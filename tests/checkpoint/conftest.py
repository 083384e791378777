import shutil

import pytest
from huggingface_hub import constants

from tests.checkpoint.mock_hub import MockHub


@pytest.fixture
def folder(small, tmp_path):
    """A copy of the small checkpoint, free to damage."""
    return shutil.copytree(small, tmp_path / "model")


@pytest.fixture
def hub():
    server = MockHub()
    yield server
    server.stop()


@pytest.fixture
def mirror(hub, tmp_path, monkeypatch):
    """The hub, as the one from which this process downloads into an empty cache."""
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache/hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    for name in "ADJUDGE_USE_MODELSCOPE", "VERDICT_USE_MODELSCOPE":
        monkeypatch.delenv(name, raising=False)
    return hub


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
