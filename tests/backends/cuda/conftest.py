from dataclasses import replace

import pytest

from adjudge.backends.cuda.driver import list_gpus
from adjudge.backends.cuda.modes import MODES, modes_of
from tests.backends.cuda.plans import INTERPRETED


@pytest.fixture(autouse=True)
def _gpu(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        return
    if not INTERPRETED and not list_gpus():
        (pytest.fail if request.config.option.markexpr == "gpu" else pytest.skip)("no NVIDIA GPU is visible")
    if not request.function.__name__.startswith("test_answers"):  # 8 graphs warm up sooner than 48
        monkeypatch.setattr("adjudge.backends.cuda.device.batch_tokens_for", lambda _: 256)


@pytest.fixture(autouse=True)
def _quicker_interpreter(monkeypatch):
    """It computes every integer twice, for an overflow check that only its debug mode reads."""
    if INTERPRETED:
        from triton.runtime.interpreter import interpreter_builder as builder

        monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


@pytest.fixture(params=MODES)
def precision(request):
    if not INTERPRETED and not any(request.param in modes_of(gpu) for gpu in list_gpus()):
        pytest.skip(f"no GPU here has {request.param}")
    return request.param
