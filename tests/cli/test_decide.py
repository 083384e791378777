import json
import os
import signal
import subprocess

import pytest

from adjudge.cli import documents
from adjudge.errors import RequestError
from tests.support import recorded
from tests.support.commands import COMMAND, adjudge, json_lines

REQUEST = {"state": "Zürich\u2028返金", "questions": {"refund": {"type": "noul", "instructions": "Is it a refund?"}}}
LINE = json.dumps(REQUEST, ensure_ascii=False)


def test_tickets_on_stdin_get_the_official_answers(tiny):
    stdin = "".join(json.dumps(body) + "\n" for body in recorded.requests("tickets-250"))
    replies = json_lines(done := adjudge("decide", tiny, "--decimals", 12, "--device", "cpu", stdin=stdin))
    assert (done.returncode, done.stderr, len(replies)) == (0, "", 50)
    assert list(replies[0]) == ["results", "elapsed_ms", "backend", "device"]
    assert replies[0]["backend"] == "cpu"
    recorded.largest_difference([reply["results"][0] for reply in replies], "tickets-250", tiny)


def test_a_file_with_an_array_gets_one_reply(tiny, tmp_path):
    (file := tmp_path / "requests.json").write_text(json.dumps(recorded.requests("edge-cases"), indent=1))
    (reply,) = json_lines(adjudge("decide", "--model", tiny, "--input", file, "--allow-truncation", "--decimals", 12))
    assert len(reply["results"]) == 60
    recorded.largest_difference(reply["results"], "edge-cases", tiny)


def test_a_bad_line_gets_an_error_and_later_lines_are_answered(small):
    bad = {
        b"{oops": "invalid JSON",
        b"7": "must be an object",
        b'{"state": "caf\xe9", "questions": {}}': "not UTF-8",
        b'{"state": NaN, "questions": {}}': '"state" holds NaN',
        b'{"state": "\\ud800", "questions": {}}': "lone surrogate",
        b'{"state": "a", "questions": {"q": {"type": "noul"}, "q": {"type": "noul"}}}': "'q' appears twice",
        b'{"state": "a", "questions": {"q": {"type": "bool"}}}': "question 'q'",
        b"[" * 100_000: "nested",
        json.dumps([REQUEST, REQUEST | {"state": "word " * 600}]).encode(): "request 2: question 'refund': the state",
    }
    replies = json_lines(
        done := adjudge("decide", small, stdin=b"".join(b"%s\n%s\n" % (x, LINE.encode()) for x in bad))
    )
    assert done.returncode == 1
    assert "9 of 18" in done.stderr
    for i, (reply, cause) in enumerate(zip(replies[::2], bad.values(), strict=True)):
        assert list(reply) == ["error"]
        assert reply["error"].startswith(f"line {2 * i + 1}")
        assert cause in reply["error"]
    assert [reply["results"] for reply in replies[1::2]] == [replies[1]["results"]] * len(bad)


def test_an_unknown_key_is_named_once_and_misnamed_instructions_fail_their_line(small):
    odd = REQUEST | {"min_confidance": 0.5}
    misnamed = REQUEST | {"questions": {"q": {"type": "noul", "instruction": "It is late."}}}
    done = adjudge("decide", small, stdin="\n".join(map(json.dumps, [REQUEST | {"id": 1}, odd, odd, misnamed])))
    plain, first, second, failed = json_lines(done)
    assert plain["results"] == first["results"] == second["results"] and "'instruction'" in failed["error"]
    warning, _ = done.stderr.splitlines()
    assert warning.startswith("adjudge: line 2: the key 'min_confidance'")


def test_bench_names_an_unknown_key_of_its_input(small, tmp_path):
    (file := tmp_path / "requests.json").write_text(json.dumps(REQUEST | {"max_length": 9}))
    done = adjudge("bench", small, "--device", "cpu", "--input", file, "--seconds", 0, "--no-modes")
    assert done.returncode == 0 and "the key 'max_length'" in done.stderr


@pytest.fixture
def conversation(small):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "decide", small], **pipes, bufsize=0) as process:
        process.stdin.write(f"{LINE}\n".encode())
        assert b"results" in process.stdout.readline()
        yield process
        process.kill()


def test_a_line_is_answered_while_stdin_stays_open(conversation):
    conversation.stdin.write(b"[]\n")
    assert json.loads(conversation.stdout.readline())["results"] == []
    assert conversation.communicate(timeout=300) == (b"", b"")
    assert conversation.returncode == 0


def test_ctrl_c_ends_it_quietly(conversation):
    conversation.send_signal(signal.SIGINT)
    assert conversation.wait(300) == 130
    assert conversation.stderr.read().strip() == b""


def test_a_reader_that_leaves_ends_it_quietly(conversation):
    conversation.stdout.close()
    conversation.stdin.write(f"{LINE}\n".encode())
    assert conversation.wait(300) == 1
    assert conversation.stderr.read() == b""


def test_output_is_utf8_in_any_locale(small):
    request = {"state": "a", "questions": {"返金": {"type": "choice", "criteria": ["é"]}}}
    done = adjudge("decide", small, stdin=json.dumps(request), env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert json_lines(done)[0]["results"][0]["answers"]["返金"]["choice"] == "é"


def test_the_command_line_of_laya_cpp_works(small, tmp_path):
    (file := tmp_path / "smoke.json").write_text(LINE, encoding="utf-8")
    flags = ["--model", small, "--variant", "english", "--tensor-core-fp32", "--flash-fp32", "--input", file]
    (reply,) = json_lines(adjudge("decide", *flags))
    assert list(reply["results"][0]["answers"]) == ["refund"]


@pytest.mark.parametrize(
    ("content", "sizes"),
    [
        (f"{LINE}\n{LINE}\n".encode(), [1, 1]),
        (f"\n{LINE}\r\n\r\n[{LINE}, {LINE}]".encode(), [1, 2]),
        (f"{LINE}\r{LINE}\r".encode("utf-8-sig"), [1, 1]),
        (f"{LINE}\r\n{LINE}\r\n".encode("utf-16"), [1, 1]),
        (f"[\n{LINE},\n{LINE}\n]\n".encode(), [2]),
        (json.dumps(REQUEST, indent=2).encode("utf-16"), [1]),
        (f"{LINE[:-1]}\nnonsense\n{LINE}\n".encode(), [None, None, 1]),
        (json.dumps(REQUEST, indent=2)[:-1].encode(), [None]),
    ],
)
def test_files_as_people_save_them(tmp_path, content, sizes):
    (file := tmp_path / "input").write_bytes(content)
    for document, size in zip(documents.read_documents(file), sizes, strict=True):
        if size is None:
            with pytest.raises(RequestError, match="invalid JSON"):
                document.requests()
        else:
            assert [request.state for _, request in document.requests()] == [REQUEST["state"]] * size


def test_an_empty_file_is_an_error(tmp_path):
    (file := tmp_path / "input").write_text(" \n")
    with pytest.raises(RequestError, match="is empty"):
        list(documents.read_documents(file))


@pytest.mark.parametrize("length", [201, 202, 1000])
def test_an_overlong_line_is_refused_alone(tmp_path, monkeypatch, length):
    monkeypatch.setattr(documents, "MAX_CHARACTERS", 200)
    (file := tmp_path / "input").write_text(f"{LINE}\n{'x' * length}\n{LINE}\n", encoding="utf-8")
    _, overlong, last = documents.read_documents(file)
    with pytest.raises(RequestError, match="line 2: it has over 200 characters"):
        overlong.requests()
    assert last.requests()[0][0] == "line 3"
