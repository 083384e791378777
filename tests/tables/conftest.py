import logging
import sys
from subprocess import CompletedProcess

import pytest

import adjudge
from adjudge.cli import main
from tests.tables.helpers import QUESTIONS, smallest_laya, write


@pytest.fixture(scope="session")
def smallest(tmp_path_factory):
    return smallest_laya(tmp_path_factory.mktemp("tables") / "smallest")


@pytest.fixture(scope="session")
def oracle(smallest):
    with adjudge.load(smallest, device="cpu", threads=1, decimals=17) as model:
        yield model


@pytest.fixture
def run(smallest, tmp_path, monkeypatch, capsys):
    """Runs a table command in this process, in a folder that has questions.json."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    write("questions.json", QUESTIONS)

    def run(command, table, *flags, model=smallest, status=0, questions="questions.json"):
        usual = ["--device", "cpu", "--threads", "1", *(["--questions", questions] if questions else [])]
        if command == "batch" and "--output" not in flags:
            usual += ["--output", "out.csv"]
        monkeypatch.setattr(sys, "argv", ["adjudge", *map(str, [command, model, table, *usual, *flags])])
        monkeypatch.setattr(logging.getLogger("adjudge"), "handlers", [])
        with pytest.raises(SystemExit) as ending:
            main()
        done = CompletedProcess(sys.argv, ending.value.code, *capsys.readouterr())
        assert done.returncode == status, done.stderr
        return done

    return run
