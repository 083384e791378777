"""Downloads through the hubs' own libraries, from a mock hub on loopback."""

import json
import os
import shlex
import socket
import subprocess
import sys

import pytest

from tests.checkpoint.helpers import INDEX, WEIGHTS, shard
from tests.checkpoint.hub_user import User
from tests.checkpoint.mock_hub import commit_of

pytestmark = [pytest.mark.full, pytest.mark.sampled(3)]  # each test starts processes

LAYA = "convaiinnovations/laya"
AGENT, CONFIGS = (
    "rl_agent_config.json",
    ["encoder/config.json", "rl_agent_config.json", "tokenizer/tokenizer_config.json"],
)
NEEDED = sorted([*CONFIGS, WEIGHTS, "tokenizer/tokenizer.json"])
CLUTTER = dict.fromkeys(["README.md", "config.json", "pytorch_model.bin", "onnx/model.onnx", "encoder/custom.py"], b"?")
# A client reports a model's name and its max_len, which tells the variants apart.
ENGLISH, MULTILINGUAL = ["laya", 100], ["laya-multilingual", 101]


def files_of(folder, max_len, prefix=""):
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}
    files[AGENT] = json.dumps(json.loads(files[AGENT]) | {"max_len": max_len}).encode()
    return {prefix + name: content for name, content in files.items()}


@pytest.fixture
def hub(hub, small):
    hub.repos[LAYA] = files_of(small, 100) | files_of(small, 101, "multilingual/") | CLUTTER
    return hub


@pytest.fixture(params=["Hugging Face", "ModelScope"])
def user(request, tmp_path, hub):
    return User(tmp_path, hub, modelscope=request.param == "ModelScope")


hugging_face_only = pytest.mark.parametrize("user", ["Hugging Face"], indirect=True)
modelscope_only = pytest.mark.parametrize("user", ["ModelScope"], indirect=True)


def test_only_the_needed_files_are_downloaded_and_then_work_offline(hub, user):
    assert user.run("load", "") == [ENGLISH]
    assert sorted(hub.sent) == NEEDED
    assert "100%" in user.stderr
    assert user.run("load", ":multilingual") == [MULTILINGUAL]
    assert set(hub.sent[5:]) <= {f"multilingual/{name}" for name in NEEDED}  # equal contents may be shared
    hub.requests = 0
    assert user.run("load", LAYA, f"{LAYA}:ml") == [ENGLISH, MULTILINGUAL]
    assert (hub.requests, user.stderr) == (0, "")


def test_aliases_and_standalone_repositories_give_their_variant(small, hub, user):
    hub.repos[f"{LAYA}-multilingual"] = files_of(small, 102)
    aliases = [f"{owner}/laya{suffix}" for owner in ("verdict-models", "sgyaqing") for suffix in ("", "-multilingual")]
    standalone = [f"{LAYA}-multilingual", f"{LAYA}-multilingual:multilingual"]
    assert user.run("load", *aliases, *standalone) == [ENGLISH, MULTILINGUAL] * 2 + [["laya-multilingual", 102]] * 2


def test_shards_are_downloaded_with_their_index(folder, hub, user):
    shards = shard(folder, 2)
    hub.repos["me/tuned"] = files_of(folder, 103)
    assert user.run("load", "me/tuned", "me/tuned") == [["tuned", 103]] * 2
    assert sorted(hub.sent) == sorted({*NEEDED, INDEX, *shards} - {WEIGHTS})


def test_a_repository_that_cannot_run_is_refused_before_its_weights_are_fetched(small, hub, user):
    whole = files_of(small, 100)
    hub.repos |= {
        "me/notes": {"README.md": b"?"},
        "me/unfinished": {name: content for name, content in whole.items() if name != "tokenizer/tokenizer.json"},
        "me/albert": {"config.json": b'{"model_type": "albert"}', "tokenizer.json": b"{}", WEIGHTS: b"?"},
    }
    expected = {
        "me/notes": "holds no model",
        "me/unfinished": "lacks tokenizer/tokenizer.json",
        "me/albert": "does not run 'albert' models",
        f"{LAYA}:typed": "has no typed-decisions variant",
    }
    for line, fragment in zip(user.run("load", *expected), expected.values(), strict=True):
        assert line.startswith("CheckpointError") and fragment in line
    assert hub.sent == ["config.json"]


def test_pull_fetches_a_new_revision_and_keeps_other_variants_usable(small, hub, user):
    user.run("load", "", ":multilingual")
    hub.repos[LAYA] |= files_of(small, 104)
    hub.sent.clear()
    assert user.run("pull", "") == [["laya", 104]]
    assert hub.sent == [AGENT]
    hub.requests = 0
    assert user.run("load", "", ":multilingual") == [["laya", 104], MULTILINGUAL]
    assert hub.requests == 0


def test_pull_repairs_files_that_were_damaged_in_the_cache(hub, user):
    user.run("load", "")
    damaged = [WEIGHTS, AGENT, "tokenizer/tokenizer.json"]
    for name in damaged:
        (path,) = user.home.rglob(name)
        path.chmod(0o644)
        os.truncate(path, path.stat().st_size // 2)
    assert "download it again" in user.error("load", "")
    hub.sent.clear()
    assert user.run("pull", "") == [ENGLISH]
    assert sorted(hub.sent) == damaged


def test_a_download_that_failed_part_way_is_finished_by_the_next_load(hub, user):
    hub.failures[WEIGHTS] = 403, {}
    line = user.error("load", "")
    assert line.startswith(f"DownloadError: {user.hub_name} refused {LAYA};") and "HTTP 403 for " in line
    hub.failures.clear()
    assert user.run("load", "") == [ENGLISH]
    assert sorted(hub.sent) == NEEDED


@hugging_face_only
def test_a_refusal_of_laya_gives_a_command_that_works_with_another_model(small, hub, user):
    hub.repos["facebook/bart-large-mnli"] = files_of(small, 100)
    hub.failures["listing"] = 403, {}
    line, other = user.run("load", "", "facebook/bart-large-mnli")
    assert line.startswith("DownloadError") and "adjudge ask" not in other and not hub.sent
    hub.failures.clear()
    program, *arguments = shlex.split(line.split("`")[1])
    command = [sys.executable, "-m", program, *arguments, "--device", "cpu"]
    done = subprocess.run(command, env=user.variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "billing" in done.stdout, done.stderr


def test_a_private_repository_needs_the_right_token(hub, user):
    hub.token, variable = "right-token", user.token_variable
    assert f"has no model {LAYA}; check the name, or set {variable}" in user.error("load", "")
    line = user.error("load", "", **{variable: "wrong-token"})
    assert "did not accept the token" in line and variable in line and "wrong-token" not in line + user.stderr
    found, missing = user.run("load", "", "me/gone", **{variable: "right-token"})
    assert found == ENGLISH and "has no model me/gone" in missing


@pytest.mark.parametrize(("status", "fragment"), [(403, "refused"), (503, "try again later")])
def test_a_hub_that_declines_is_not_reported_as_a_network_fault(hub, user, status, fragment):
    hub.failures["listing"] = status, {}
    line = user.error("load", "")
    assert line.startswith("DownloadError") and fragment in line and "network" not in line
    assert f"HTTP {status} for " in line


@hugging_face_only
def test_a_listed_file_that_the_hub_lacks_is_named_with_its_request_and_status(hub, user):
    hub.failures[WEIGHTS] = 404, {}
    line = user.error("load", "", HF_ENDPOINT=hub.url.replace("//", "//me:secret@"))
    assert f"lists {WEIGHTS} of {LAYA} but" in line and "has no model" not in line
    assert f"(HTTP 404 for HEAD {hub.url}/{LAYA}/resolve/{commit_of(hub.repos[LAYA])}/{WEIGHTS})" in line


@hugging_face_only
def test_every_file_is_asked_for_at_the_listed_commit_which_other_tools_then_find(hub, user):
    user.run("load", "")
    commit = commit_of(hub.repos[LAYA])
    asked = {path for path in hub.paths if path.startswith((f"/{LAYA}", f"/api/models/{LAYA}/"))}
    assert asked == {f"/{LAYA}/resolve/{commit}/{name}" for name in NEEDED}
    (reference,) = user.home.rglob("refs/main")
    assert reference.read_text() == commit


def test_an_unreachable_hub_names_the_endpoint_variable(user):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        line = user.error("load", "", **{user.endpoint_variable: f"http://127.0.0.1:{closed.getsockname()[1]}"})
    assert f"{user.hub_name} cannot be reached" in line and user.endpoint_variable in line
    assert "Retry" not in user.stderr


@hugging_face_only
def test_a_hub_that_never_answers_times_out(user):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        line = user.error("load", "", HF_ENDPOINT=endpoint, HF_HUB_DOWNLOAD_TIMEOUT="1", HF_HUB_DISABLE_TELEMETRY="1")
    assert "cannot be reached" in line


@hugging_face_only
def test_a_gated_repository_says_to_accept_its_terms(hub, user):
    hub.failures["file"] = 401, {"X-Error-Code": "GatedRepo"}
    assert "is gated on Hugging Face; accept its terms there and set HF_TOKEN" in user.error("load", "")


@hugging_face_only
def test_offline_mode_uses_the_cache_and_explains_what_it_lacks(hub, user):
    user.run("load", "")
    hub.requests = 0
    cached, missing = user.run("load", "", ":multilingual", HF_HUB_OFFLINE="1")
    assert cached == ENGLISH and "HF_HUB_OFFLINE is set" in missing and hub.requests == 0


@pytest.mark.parametrize(
    ("user", "variable", "cache"),
    [
        ("Hugging Face", "HF_HOME", "elsewhere/hub"),
        ("Hugging Face", "XDG_CACHE_HOME", "elsewhere/huggingface/hub"),
        pytest.param("ModelScope", "XDG_CACHE_HOME", "elsewhere/adjudge/modelscope", marks=pytest.mark.full),
    ],
    indirect=["user"],
)
def test_variables_move_the_cache(hub, user, variable, cache):
    assert user.run("load", "", "", **{variable: str(user.home / "elsewhere")}) == [ENGLISH] * 2
    (weights,) = user.home.rglob(WEIGHTS)
    assert weights.is_relative_to(user.home / cache) and sorted(hub.sent) == NEEDED


@modelscope_only
@pytest.mark.parametrize(("value", "hub_name"), [("1", "ModelScope"), ("true", "ModelScope"), ("yes", "Hugging Face")])
def test_verdicts_variable_switches_hubs_too(user, value, hub_name):
    line = user.error("load", "me/gone", ADJUDGE_USE_MODELSCOPE="", VERDICT_USE_MODELSCOPE=value)
    assert f"{hub_name} has no model me/gone" in line


@hugging_face_only
def test_modelscope_without_its_library_names_the_extra(user):
    (user.home / "modelscope.py").write_text("raise ModuleNotFoundError")
    assert "extra `modelscope`" in user.error("load", "", ADJUDGE_USE_MODELSCOPE="1", PYTHONPATH=str(user.home))
