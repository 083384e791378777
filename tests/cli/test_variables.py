"""The variables that stand for `serve`'s flags, and what its log says."""

import re

import pytest
import typer

from adjudge import AdjudgeError, SettingError
from adjudge.cli import app
from adjudge.server.mcp import metadata, require_sdk
from tests.server.process import Server, wait_until

SERVE = typer.main.get_command(app).commands["serve"]
FLAGS = [
    (flag, each)
    for each in SERVE.params
    for flag in each.opts + each.secondary_opts
    if flag.startswith("--") and each.param_type_name == "option"
]


def parsed(*arguments):
    return SERVE.make_context("serve", list(arguments)).params


def test_every_flag_has_a_variable(monkeypatch):
    for flag, parameter in FLAGS:
        value = "priority" if flag == "--policy" else "7"
        expected = parsed(flag) if parameter.is_flag else parsed(flag, value)
        assert expected != parsed() or parameter.default is True
        with monkeypatch.context() as patch:
            patch.setenv("ADJUDGE_" + flag[2:].upper().replace("-", "_"), "true" if parameter.is_flag else value)
            assert parsed() == expected


@pytest.mark.parametrize(
    ("variable", "text", "arguments", "same_as"),
    [
        ("QUEUE_CAP", "5", ["--queue-cap", "6"], ["--queue-cap", "6"]),
        ("QUEUE_CAP", "", [], []),
        ("MODEL", "my models/a, o/b", [], ["-m", "my models/a", "-m", "o/b"]),
        ("MODEL", "o/b", ["o/a"], ["o/a"]),
        ("MODEL", "o/b", ["-m", "o/a"], ["-m", "o/a"]),
        ("PREFIX_CACHE", "0", [], ["--no-prefix-cache"]),
        ("PREFIX_CACHE", "0", ["--prefix-cache"], []),
        ("NO_ACCESS_LOG", "False", [], []),
        ("RAY", "auto", ["--ray"], ["--ray", "local"]),
        ("PORT", "tcp://127.0.0.1:80", [], []),
    ],
)
def test_a_variable_means_what_its_flag_would(monkeypatch, variable, text, arguments, same_as):
    expected = parsed(*same_as)
    monkeypatch.setenv(f"ADJUDGE_{variable}", text)
    assert parsed(*arguments) == expected


@pytest.mark.parametrize(
    ("variable", "text"), [("QUEUE_CAP", "many"), ("QUEUE_CAP", "0"), ("MCP", "maybe"), ("LOG_LEVEL", "loud")]
)
def test_a_bad_value_names_its_variable(monkeypatch, small, variable, text):
    monkeypatch.setenv(f"ADJUDGE_{variable}", text)
    with pytest.raises(SettingError, match=f"ADJUDGE_{variable}"):
        SERVE.invoke(SERVE.make_context("serve", [str(small)]))


def test_mcp_without_its_sdk_names_the_extra(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "1.26.0")
    with pytest.raises(AdjudgeError, match="extra `mcp`"):
        require_sdk()


@pytest.mark.full
def test_the_access_log_names_the_model_and_the_kind_of_error(small):
    variables = {"ADJUDGE_MODEL": str(small), "ADJUDGE_SERVED_MODEL_NAME": "my model", "ADJUDGE_LOG_LEVEL": "DEBUG"}
    with Server("--device", "cpu", env=variables) as server:
        for body in {"claim": "a"}, {"claim": "a", "state": "late " * 600}, {"claim": " "}:
            server.post("/v1/noul", body)
        assert "--mcp" in server.post("/mcp", {}).json["detail"]
        wait_until(lambda: " 404 " in server.log)
        assert re.findall(r"POST \S+ (\d+) \S+ms (.*)", server.log) == [
            ("200", 'model="my model"'),
            ("400", 'model="my model" error=context_length_exceeded'),
            ("400", "error=invalid_request"),
            ("404", "error=not_found"),
        ]
        assert "a request was refused: the claim is empty" in server.log


@pytest.mark.verify
def test_a_level_above_info_has_no_access_log(small):
    with Server(small, "--device", "cpu", "--log-level", "warning") as server:
        server.answer("/v1/noul", {"claim": "a"})
        server.process.terminate()
        assert server.process.wait(300) == 0 and len(server.log.splitlines()) == 1
