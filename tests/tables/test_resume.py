import hashlib
import json
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

from adjudge.errors import DeviceError
from adjudge.families.family import Family
from adjudge.tasks.decide.decider import Decider
from tests.server.process import wait_until
from tests.support.commands import COMMAND
from tests.tables.helpers import QUESTIONS, TICKETS, example_texts, read_rows, smallest_laya, write
from tests.tables.test_batch import FORMATS, load

STATE = Path("out.csv.resume")
SAMPLE = Path(__file__).parents[1] / "data/stored/resume-1.jsonl"


@pytest.fixture
def interrupt(run, monkeypatch):
    """Runs a batch that fails after some rows."""

    def interrupt(rows, *flags, error=KeyboardInterrupt, status=130):
        turns, finish = iter(range(rows)), Decider.finish

        def failing(*arguments):
            if next(turns, None) is None:
                raise error
            return finish(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(Decider, "finish", failing)
            return run("batch", "in.csv", *flags, status=status)

    write("in.csv", TICKETS)
    return interrupt


@pytest.mark.parametrize("suffix", FORMATS)
def test_finished_rows_are_on_disk_and_not_repeated(run, interrupt, monkeypatch, suffix):
    flags = ("--output", output := Path(f"out.{suffix}"))
    run("batch", "in.csv", *flags)
    whole = load(suffix)
    output.unlink()
    assert "--resume" in interrupt(2, *flags).stderr and not output.exists()
    interrupt(1, *flags, "--resume", error=DeviceError("gone"), status=1)
    states, prepare = [], Decider.prepare
    monkeypatch.setattr(Decider, "prepare", lambda self, each: states.append(each.state) or prepare(self, each))
    assert "3 resumed" in run("batch", "in.csv", *flags, "--resume").stderr
    assert list(filter(None, states)) == [TICKETS[4][1]]
    assert load(suffix) == whole and list(Path().glob("out*")) == [output]


def test_a_state_that_was_cut_anywhere_resumes_to_the_same_bytes(run, interrupt):
    write("in.csv", [*TICKETS[:2], ["009", "", "Bern"], *TICKETS[2:]])
    run("batch", "in.csv", status=1)
    whole = Path("out.csv").read_bytes()
    interrupt(3)
    state = STATE.read_bytes()
    ends = [i + step for i, byte in enumerate(state) if byte == ord("\n") for step in (0, 1)]
    for cut in 0, *ends, *random.Random(0).sample(range(len(state)), 8):
        write(STATE, state[:cut] + b"\0" * 9 * (cut > ends[0] and cut % 2))  # a power cut can leave zeros
        write("out.csv.partial", "left over")
        run("batch", "in.csv", "--resume", status=1)
        assert Path("out.csv").read_bytes() == whole


def test_killed_again_and_again_equals_one_run(run, smallest):
    texts = example_texts()
    write("in.csv", [["id", "text"], *([i, f"{i} {texts[i % len(texts)]}"] for i in range(1200))])
    run("batch", "in.csv", "--output", "whole.csv")
    flags = ["--questions", "questions.json", "--output", "out.csv", "--device", "cpu", "--threads", "1", "--resume"]
    for size in 0, 2000, 9000:
        with subprocess.Popen([*COMMAND, "batch", smallest, "in.csv", *flags], stderr=subprocess.DEVNULL) as process:
            wait_until(lambda size=size: STATE.exists() and STATE.stat().st_size >= size)
            process.kill()
    assert json.loads(run("batch", "in.csv", "--resume", "--json").stdout)["resumed"] > 100
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()


def test_a_change_is_refused_and_the_state_kept(run, interrupt, smallest):
    interrupt(2)
    state = STATE.read_bytes()

    def refusal(*flags, **options):
        return run("batch", "in.csv", "--resume", *flags, status=1, **options).stderr

    assert "add --resume" in run("batch", "in.csv", status=1).stderr
    assert "the model changed" in refusal(model=smallest_laya(Path("other/smallest"), seed=1))
    assert "--long changed" in refusal("--long", "windows")
    assert "--text-column changed" in refusal("--text-column", "city")
    write("questions.json", QUESTIONS | {"refund": {"type": "noul"}})
    assert "the questions changed" in refusal()
    write("questions.json", json.dumps(QUESTIONS, indent=4))
    write("in.csv", Path("in.csv").read_bytes().replace(b"011", b"012"))
    assert "the table changed" in refusal()
    assert STATE.read_bytes() == state
    write("in.csv", TICKETS)
    assert "2 resumed" in run("batch", "in.csv", "--resume", model=shutil.copytree(smallest, "moved")).stderr


def test_two_runs_cannot_share_an_output(run):
    with FileLock("out.csv.resume.lock"):
        assert "another run is writing" in run("batch", write("in.csv", TICKETS), status=1).stderr


def test_version_1_resumes_and_a_newer_one_is_refused(run, monkeypatch):
    monkeypatch.setattr(Family, "digest", json.loads(SAMPLE.read_text().splitlines()[0])["model"])
    write("in.csv", TICKETS)
    write(STATE, SAMPLE.read_text().replace('"version":1', '"version":2'))
    assert "version 2, and this adjudge reads up to 1" in run("batch", "in.csv", "--resume", status=1).stderr
    write(STATE, "my own notes")
    assert 'is not an "adjudge-resume" file' in run("batch", "in.csv", status=1).stderr
    shutil.copy(SAMPLE, STATE)
    assert "2 resumed" in run("batch", "in.csv", "--resume").stderr
    stored = [json.loads(line)[1] for line in SAMPLE.read_text().splitlines()[1:]]
    assert [float(row["team_probability"]) for row in read_rows("out.csv")[:2]] == stored


def test_a_version_1_state_gives_no_answers_to_rows_that_are_now_read_otherwise(run, monkeypatch):
    header, *rows = SAMPLE.read_text().splitlines(keepends=True)
    monkeypatch.setattr(Family, "digest", json.loads(header)["model"])

    def resume(content):
        digest = hashlib.sha256(write("in.csv", content).read_bytes()).hexdigest()
        write(STATE, "".join([header.replace(json.loads(header)["table"], digest), *rows]))
        return run("batch", "in.csv", "--resume", status=1).stderr

    assert "reads this table changed" in resume('id\ttext\n1\t"Broken\n2\tMine is 27"\n3\tLate\n')
    assert "2 resumed" in resume("id,text,city\n1,Late,Bern\n2,Dear team\nrefund me,Rome\n")
    assert [bool(row["team"]) for row in read_rows("out.csv")] == [True, False, False]
