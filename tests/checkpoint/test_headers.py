"""A GGUF on a hub is judged by its header, and the usual choice passes over formats that do not run."""

import gguf
import numpy as np
import pytest

import adjudge
from adjudge import CheckpointError
from adjudge.checkpoint.sources.source import locate
from adjudge.checkpoint.sources.unknown_families import GGUF_START
from adjudge.loading.families import catalog
from tests.checkpoint.gguf_files import TENSORS, write_gguf
from tests.checkpoint.helpers import NO_DOWNLOAD, TICKET, refused
from tests.checkpoint.mock_hub import files_of
from tests.support.laya_gguf import OPTION, TEMPLATE, laya_gguf

LONG = {"tokenizer.ggml.tokens": ["x" * 3000] * 800}  # which puts the list of tensors past two attempts
TERNARY = {
    "tensors": TENSORS | {"last": np.zeros((1, 54), np.uint8)},
    "types": {"last": gguf.GGMLQuantizationType.TQ1_0},
}


@pytest.fixture
def repo(tmp_path):
    (tmp_path / "repo").mkdir()
    return tmp_path / "repo"


def refused_unsent(hub, repo, source, *fragments):
    hub.repos["o/m"] = files_of(repo)
    with refused(CheckpointError, "o/m:", *fragments):
        locate(source, None, catalog())
    assert not hub.sent


@pytest.mark.parametrize("source", ["o/m", "o/m:Q4_K_M"])
@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 2}], ids=["whole", "split"])
def test_a_format_that_does_not_run_is_named(mirror, repo, source, options):
    assert write_gguf(repo / "m-Q4_K_M.gguf", LONG, **TERNARY, **options).stat().st_size > 8 * GGUF_START
    refused_unsent(mirror, repo, source, "'last' as TQ1_0")


def test_an_architecture_that_does_not_run_is_named(mirror, repo):
    file = write_gguf(repo / "m.gguf", LONG)
    file.write_bytes(file.read_bytes().replace(b"llama", b"gemma", 1))
    refused_unsent(mirror, repo, "o/m", "the architecture 'gemma'")


def test_a_setting_that_does_not_run_is_named(mirror, repo):
    write_gguf(repo / "m.gguf", {"llama.attn_logit_softcapping": 50.0})
    refused_unsent(mirror, repo, "o/m", "attn_logit_softcapping")


def test_laya_is_downloaded_and_julia_is_not(mirror, repo, small, tmp_path):
    file = laya_gguf(small, tmp_path / "Laya-Q8_0.gguf", "Q8_0")
    template = TEMPLATE.replace(OPTION, "{{ o.description or o.key }}")
    laya_gguf(small, repo / "Julia-1-Q8_0.gguf", "Q8_0", {"tokenizer.chat_template.systemone": template})
    refused_unsent(mirror, repo, "o/m", "the prompt of Julia-1")
    mirror.repos["o/laya"] = {file.name: file.read_bytes()}
    with adjudge.load("o/laya", device="cpu") as remote, adjudge.load(file, device="cpu") as local:
        assert remote.decide(**TICKET).answers == local.decide(**TICKET).answers


def test_the_usual_choice_is_the_first_that_runs(mirror, repo, caplog):
    write_gguf(repo / "m-UD-Q4_K_M.gguf", **TERNARY, split_max_tensors=2)
    write_gguf(repo / "m-Q4_0.gguf", **TERNARY)
    for quant in "Q8_0", "F16":
        write_gguf(repo / f"m-{quant}.gguf")
    mirror.repos["o/m"] = files_of(repo)
    assert locate("o/m", None, NO_DOWNLOAD).name == "m-Q8_0" and mirror.sent == ["m-Q8_0.gguf"]
    assert "using m-Q8_0.gguf, since o/m:m-Q4_0.gguf stores 'last' as TQ1_0" in caplog.text
    mirror.requests = 0
    assert locate("o/m", None, NO_DOWNLOAD).name == locate(repo, None, NO_DOWNLOAD).name == "m-Q8_0"
    assert not mirror.requests


def test_without_headers_a_file_is_passed_over_after_its_download_and_then_in_the_cache(mirror, repo, monkeypatch):
    monkeypatch.setattr("adjudge.checkpoint.sources.hubs.HuggingFace.read_start", lambda *_: b"")
    write_gguf(repo / "m-Q4_K_M.gguf", **TERNARY)
    write_gguf(repo / "m-Q8_0.gguf")
    mirror.repos["o/m"] = files_of(repo)
    assert [locate("o/m", None, NO_DOWNLOAD).name for _ in range(2)] == ["m-Q8_0"] * 2
    assert mirror.sent == ["m-Q4_K_M.gguf", "m-Q8_0.gguf"]
