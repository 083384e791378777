"""`owner/name@REVISION`, against a hub whose repository moves on."""

import pytest

from adjudge import CheckpointError, DownloadError, SettingError
from adjudge.checkpoint.sources.source import locate
from tests.checkpoint.gguf_files import write_gguf
from tests.checkpoint.helpers import ANY_GGUF, refused
from tests.checkpoint.mock_hub import commit_of, files_of

CONFIG = "rl_agent_config.json"


def find(source):
    return locate(source, None, ANY_GGUF)


@pytest.fixture
def commits(mirror, small):
    old = files_of(small)
    new = old | {CONFIG: old[CONFIG] + b"\n"}
    mirror.repos["o/laya"] = new
    mirror.revisions = dict.fromkeys([commit_of(old), commit_of(old)[:8], "v1.0", "refs/pr/1"], old)
    return commit_of(old), commit_of(new)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("revision", ["{}", "{:.8}", "v1.0", "refs/pr/1"])
def test_a_pin_gives_its_own_files_and_then_works_offline(mirror, commits, revision, go_offline):
    old, new = commits
    source = f"o/laya@{revision.format(old)}"
    pinned = find(source)
    assert (pinned.name, pinned.pinned) == ("laya", f"o/laya@{old}")
    assert files_of(pinned.folder) == mirror.revisions[old]
    assert find("o/laya").pinned == f"o/laya@{new}"
    go_offline()
    assert [find(each).folder.name for each in (source, pinned.pinned, "o/laya")] == [old, old, new]


def test_a_pin_and_a_quantization_come_in_either_order(mirror, tmp_path):
    files = mirror.repos["o/m"] = dict.fromkeys(["m-Q4_0.gguf", "m-Q8_0.gguf"], write_gguf(tmp_path / "m").read_bytes())
    commit = commit_of(files)
    for source in f"o/m@{commit}:Q8_0", f"o/m:Q8_0@{commit}", "o/m:Q8_0":
        assert (find(source).file.name, find(source).pinned) == ("m-Q8_0.gguf", f"o/m@{commit}:Q8_0")


def test_a_pin_that_cannot_be_honoured_is_refused(mirror, commits, monkeypatch):
    find("o/laya")
    for source in "o/laya@", "o/laya@../main", "o/laya@a b":
        with refused(CheckpointError, "is not a revision"):
            find(source)
    mirror.failures["revision"] = 404, {}
    with refused(DownloadError, "does not have the revision"):
        find("o/laya@v2")
    monkeypatch.setenv("ADJUDGE_USE_MODELSCOPE", "1")
    with refused(SettingError, "ModelScope"):
        find("o/laya@v1.0")
