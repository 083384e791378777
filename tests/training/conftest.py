import json
import logging
import sys
from subprocess import CompletedProcess

import pytest

from adjudge.cli import main
from tests.support.encoders import random_encoder
from tests.training.helpers import labelled, write_csv


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return random_encoder(tmp_path_factory.mktemp("bases") / "embedder", num_hidden_layers=1)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def run(command, *arguments, status=0):
        usual = [] if command in ("info", "pull") else ["--device", "cpu", "--threads", "1"]
        monkeypatch.setattr(sys, "argv", ["adjudge", command, *map(str, arguments), *usual])
        monkeypatch.setattr(logging.getLogger("adjudge"), "handlers", [])
        with pytest.raises(SystemExit) as ending:
            main()
        done = CompletedProcess(sys.argv, ending.value.code, *capsys.readouterr())
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture
def train(run, embedder):
    """Trains `model` on rows, and returns the figures by question, and the warnings."""

    def train(rows=None, *flags, base=embedder, header=("text", "label"), status=0):
        table = write_csv("rows.csv", rows or labelled(30), header)
        done = run("train", base, table, "--output", "model", "--json", *flags, status=status)
        return json.loads(done.stdout)["questions"] if done.stdout else None, done.stderr

    return train
