"""Where the commands write, and what they say when they cannot."""

import errno
import gc
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from adjudge.tables import output, report
from adjudge.tables.journal import Journal
from tests.support.commands import COMMAND
from tests.tables.helpers import read_rows, write

COMMANDS = {"batch": "out.csv", "evaluate": "out.html", "calibrate": "out.json"}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs links, modes and /dev/full")


@pytest.fixture
def write_to(run, monkeypatch):
    monkeypatch.setattr(report, "render", lambda _: "<!doctype html>")  # the plots take a while
    write("in.csv", [["text", "refund"], *([f"Late {i}", i % 2] for i in range(6))])

    def write_to(command, name, *flags, **options):
        flags += ("--max-error", "0.5") * (command == "calibrate")
        return run(command, "in.csv", "--output", name, *flags, **options)

    return write_to


@pytest.mark.parametrize(
    ("encoding", "text", "has_mark"),
    [
        ("ascii", "Late", False),
        ("ascii", "I was charged twice", False),
        ("ascii", "~{ +AGE- \x1b$B", False),  # which start the escapes of other encodings
        ("utf-8", "Café", False),
        ("utf-8-sig", "Late", True),
        ("utf-16", "Late", True),
        ("cp1252", "Café", True),
    ],
)
def test_a_csv_gets_a_byte_order_mark_only_if_its_input_was_not_plain_utf_8(write_to, encoding, text, has_mark):
    write("in.csv", f"id,text\n0201,{text}\n".encode(encoding))
    write_to("batch", "out.csv")
    assert Path("out.csv").read_text(encoding="utf-8").startswith("\ufeff" * has_mark + "id,text,")


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(("command", "name"), COMMANDS.items())
def test_a_link_is_written_through_and_the_mode_kept(write_to, command, name):
    target = Path("kept", name)
    Path(name).symlink_to(target)
    assert "kept does not exist" in write_to(command, name, status=1).stderr
    target.parent.mkdir()
    write_to(command, name)
    whole = target.read_bytes()
    for mode in 0o600, 0o664:
        write(target, "").chmod(mode)
        write_to(command, name)
        assert Path(name).is_symlink() and target.read_bytes() == whole
        assert stat.S_IMODE(target.stat().st_mode) == mode and list(target.parent.iterdir()) == [target]


def test_the_drafts_of_a_private_output_are_private(write_to, monkeypatch):
    modes = {}
    write("out.csv", "").chmod(0o600)
    monkeypatch.setattr(os, "fsync", lambda _: modes.update({p.name: p.stat().st_mode for p in Path().glob("out*")}))
    write_to("batch", "out.csv")
    assert stat.S_IMODE(modes["out.csv.partial"]) == stat.S_IMODE(modes["out.csv.resume"]) == 0o600


@pytest.mark.parametrize("command", ["evaluate", "calibrate"])
def test_a_file_of_another_kind_is_not_replaced(write_to, command):
    for name in "answers.csv", "answers.XLSX", "config.json", "notes":
        write(name, '{"mine": 1}')
        assert name in write_to(command, name, status=2).stderr
        assert Path(name).read_text() == '{"mine": 1}'
    Path(COMMANDS[command]).symlink_to("answers.csv")
    write_to(command, COMMANDS[command], status=2)
    write_to(command, "new.csv", status=2)
    for _ in range(2):
        write_to(command, "own")


def test_a_link_to_itself_is_refused(write_to):
    Path("out.csv").symlink_to("out.csv")
    assert "leads back to itself" in write_to("batch", "out.csv", status=1).stderr


@pytest.mark.parametrize(("command", "name"), COMMANDS.items())
def test_a_full_disk_names_the_file_and_keeps_the_old_one(write_to, monkeypatch, command, name):
    write_to(command, name)
    before = Path(name).read_bytes()
    monkeypatch.setattr(os, "fsync", no_space)
    line = write_to(command, name, status=1).stderr.splitlines()[-1]
    assert f"{name} cannot be written: No space left" in line and ("--resume" in line) == (command == "batch")
    assert Path(name).read_bytes() == before and not list(Path().glob("*.partial"))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_every_writer_fails_in_one_line_on_a_full_disk(write_to, monkeypatch, suffix):
    monkeypatch.setattr(output, "open_like", lambda *_: Path("/dev/full").open("wb", buffering=0))  # noqa: SIM115
    line = write_to("batch", f"out.{suffix}", status=1).stderr.splitlines()[-1]
    assert f"out.{suffix} cannot be written: No space" in line
    gc.collect()  # a writer that was left open complains when it is collected


def test_a_run_that_filled_the_disk_resumes(write_to, monkeypatch):
    append, turns = Journal.append, iter(range(3))
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", lambda *all_: no_space() if next(turns, None) is None else append(*all_))
        assert "out.csv cannot be written" in write_to("batch", "out.csv", status=1).stderr
    assert "2 resumed" in write_to("batch", "out.csv", "--resume").stderr and len(read_rows("out.csv")) == 6


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_the_report_is_written_whatever_became_of_stdout(write_to, monkeypatch, flags):
    monkeypatch.setattr(sys, "stdout", None)
    write_to("evaluate", "closed.html", *flags)
    with Path("/dev/full").open("w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        assert "stdout cannot be written: No space" in write_to("evaluate", "full.html", *flags, status=1).stderr
    assert Path("closed.html").read_bytes() == Path("full.html").read_bytes() != b""


@pytest.mark.usefixtures("write_to")
def test_the_report_is_written_after_the_reader_of_a_pipe_has_left(smallest):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "evaluate", smallest, "in.csv", "--questions", "questions.json", "--device", "cpu"]
    with os.fdopen(writer, "w") as pipe:
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert done.stderr.endswith("wrote in-report.html\n") and "<svg" in Path("in-report.html").read_text("utf-8")
