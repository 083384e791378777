import shutil
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest

from adjudge.backends.coreml import PACKAGES_VARIABLE, runtime
from tests.backends.coreml.evaluation import predictor


@dataclass
class Mac:
    """Core ML's calls, answered by evaluating the saved program. A compiled model is a copy of its package."""

    compiled: list = field(default_factory=list)
    buckets: list = field(default_factory=list)  # of each call
    distort: object = None  # changes every output

    def compile_model(self, package, destination):
        self.compiled.append(package)
        shutil.copytree(package, destination)

    def load(self, path, compute_units):
        assert path.endswith(".mlmodelc") and compute_units.name == "ALL"
        honest = predictor(Path(path))

        def predict(inputs):
            self.buckets.append(inputs["tokens"].shape[1])
            return {name: self.distort(out) if self.distort else out for name, out in honest(inputs).items()}

        return SimpleNamespace(predict=predict)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(PACKAGES_VARIABLE, raising=False)
    return tmp_path / "cache/adjudge/coreml"


@pytest.fixture
def mac(monkeypatch):
    ct, mac = pytest.importorskip("coremltools"), Mac()
    monkeypatch.setattr(runtime, "is_available", lambda: True)
    monkeypatch.setattr(ct.utils, "compile_model", mac.compile_model)
    monkeypatch.setattr(ct.models, "CompiledMLModel", mac.load)
    monkeypatch.setattr("gc.collect", lambda: 0)  # coremltools calls it after each export, which takes longer
    return mac
