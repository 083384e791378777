"""What is decided before Ray starts."""

import logging
import sys

import pytest

from adjudge.cli import main
from adjudge.cluster.placement import Placement, check_device, place
from adjudge.errors import AdjudgeError, SettingError
from adjudge.settings import Settings

CPUS = [{}, {"CPU": 16.0}, {"CPU": 8.0}]  # a head often has none
GPUS = [{"CPU": 4.0}, {"CPU": 32.0, "GPU": 4.0}, {"CPU": 16.0, "GPU": 1.0}]


@pytest.mark.parametrize(
    ("nodes", "replicas", "settings", "expected"),
    [
        (CPUS, None, {}, (2, 8, 0)),
        (CPUS, 1, {}, (1, 16, 0)),
        (CPUS, 4, {}, (4, 5, 0)),
        (CPUS, 6, {"threads": 4}, (6, 4, 0)),
        (CPUS, None, {"threads": 12}, (1, 12, 0)),
        (GPUS, None, {}, (5, 8, 1)),
        (GPUS, None, {"device": "cuda", "replicas": 2, "threads": 2}, (2, 2, 2)),
        (GPUS, None, {"device": "cpu"}, (3, 16, 0)),
        (GPUS, 1, {"precision": "int8"}, (1, 32, 0)),
    ],
)
def test_a_reservation_matches_the_flags(nodes, replicas, settings, expected):
    assert place(nodes, replicas, Settings(**settings)) == Placement(*expected)


@pytest.mark.parametrize(
    ("replicas", "settings", "message"),
    [
        (25, {}, "room for 24 of 25 replicas of 1 CPU: it has 24 CPUs and 0 GPUs on 3 nodes"),
        (2, {"threads": 12}, "room for 1 of 2 replicas of 12 CPUs"),
        (None, {"device": "cuda"}, "room for 0 of 1 replica of 1 CPU and 1 GPU"),
    ],
)
def test_replicas_that_cannot_fit_are_refused(replicas, settings, message):
    with pytest.raises(AdjudgeError, match=message):
        place(CPUS, replicas, Settings(**settings))


def test_a_gpu_cannot_be_named():
    with pytest.raises(SettingError, match="use --device cuda"):
        check_device(Settings(device="cuda:1"))


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("serve m --ray", 1, "extra `ray`"),
        ("serve m --ray --replicas 2", 1, "extra `ray`"),
        ("serve m --ray=auto", 1, "extra `ray`"),
        ("serve m --ray [::1]:6379", 1, "extra `ray`"),
        ("batch m t --questions q --ray --output o", 1, "extra `ray`"),
        ("serve --ray owner/model", 2, "put it last"),
        ("serve m --ray ray://127.0.0.1:10001", 2, "HOST:PORT"),
        ("serve m --ray 127.0.0.1:99999", 2, "HOST:PORT"),
        ("serve m --ray --replicas 0", 2, "above 0"),
        ("serve m --replicas 2", 2, "needs --ray"),
        ("batch m t --questions q --dry-run --ray", 2, "leave out --ray"),
    ],
)
def test_the_flags_without_the_extra(words, status, message, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(sys, "argv", ["adjudge", *words.split()])
    monkeypatch.setattr(logging.getLogger("adjudge"), "handlers", [])
    with pytest.raises(SystemExit) as ending:
        main()
    [line] = capsys.readouterr().err.splitlines()
    assert ending.value.code == status and message in line
