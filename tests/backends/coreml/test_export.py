"""`adjudge convert --to coreml`, and running what it wrote."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import adjudge
from adjudge import CheckpointError, DeviceError, SettingError
from adjudge.backends.coreml import PACKAGES_VARIABLE, runtime
from adjudge.backends.coreml.package import CONTENT, read_description
from adjudge.cli.convert import convert
from adjudge.conversion.coreml import export
from tests.backends.coreml.samples import SAMPLE, assert_official_answers, checkpoint
from tests.checkpoint.helpers import edit_json, refused
from tests.support import commands
from tests.support.decoders import random_decoder

SOURCE = SAMPLE / "checkpoint"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/model.mlpackage"


def load(monkeypatch, *packages, source=SOURCE, **settings):
    monkeypatch.setenv(PACKAGES_VARIABLE, os.pathsep.join(map(str, packages)))
    return adjudge.load(source, device="coreml", decimals=12, **settings)


def test_wrong_flags_get_one_line(out):
    for flags, fragment in [
        ({"to": "onnx"}, "use gguf or coreml"),
        ({"kind": "F16"}, "--type does not go with --to coreml"),
        ({"to": "gguf", "buckets": "128"}, "--buckets does not go with --to gguf"),
        ({"precision": "bf16"}, "use fp32 or fp16"),
        *(({"buckets": text}, "such as 128,256,512") for text in ("", "many", "0,128", "64", "128,16384")),
    ]:
        with refused(SettingError, fragment):
            convert(out, str(SOURCE), **flags)
    done = commands.adjudge("convert", SOURCE, "--to", "coreml", "-o", out.with_suffix(".gguf"))
    assert done.returncode == 2 and "such as model.mlpackage" in done.stderr


def test_a_folder_that_is_no_package_is_never_replaced(out):
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    with refused(SettingError, "no Core ML package"):
        export(SOURCE, out, overwrite=True)


@pytest.mark.full
def test_a_package_from_linux_runs_in_its_own_precision_and_buckets(out, mac, monkeypatch, capfd, tmp_path):
    with monkeypatch.context() as linux:
        linux.setattr(runtime, "is_available", lambda: False)
        convert(out, str(SOURCE), to="coreml", precision="fp16", buckets="200,100")
        with refused(CheckpointError, "is a language model", "--to gguf"):
            export(random_decoder(tmp_path / "decoder"), out, overwrite=True)
    printed, noise = capfd.readouterr()
    assert printed.startswith(f"{out}: fp16, buckets of 100, 200 tokens") and "when a Mac loads it" in printed
    assert (noise, list(out.parent.iterdir())) == ("", [out])
    assert len({file.stat().st_mode for file in out.rglob("*") if file.is_file()}) == 1
    for copy in "copy0", "copy1":
        with load(monkeypatch, out, source=checkpoint(tmp_path / copy)) as model:
            assert_official_answers(model, tolerance=0.02)
            assert model.precision == "fp16"
    assert mac.compiled == [str(out)] and set(mac.buckets) <= {100, 200}
    with refused(DeviceError, "exported in fp16"):
        load(monkeypatch, out, precision="fp32")
    with load(monkeypatch, out, SAMPLE / "model.mlpackage", precision="fp32") as model:
        assert model.precision == "fp32"
    edit_json(tmp_path / "copy0/encoder/config.json", local_attention=2)
    with refused(SettingError, "no package that was exported from the files of copy0"):
        load(monkeypatch, out, source=tmp_path / "copy0")


@pytest.mark.full
def test_the_old_package_stays_unless_the_new_one_is_whole_and_right(out, mac, monkeypatch):
    def interrupted(path, target):
        if path.name == out.name and target == out:
            raise KeyboardInterrupt
        os.replace(path, target)  # noqa: PTH105

    shutil.copytree(SAMPLE / "model.mlpackage", out)
    with refused(SettingError, "exists", "--overwrite"):
        export(SOURCE, out, "fp16")
    with monkeypatch.context() as patch, refused(CheckpointError, "cannot be written", "GB free"):
        patch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 0))
        export(SOURCE, out, "fp16", overwrite=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", interrupted)
        export(SOURCE, out, "fp16", overwrite=True, check=False)
    mac.distort = np.negative
    with refused(DeviceError, "self-check"):
        export(SOURCE, out, "fp16", overwrite=True)
    assert (read_description(out).precision, list(out.parent.iterdir())) == ("fp32", [out])
    mac.distort = None
    assert export(SOURCE, out, "fp16", overwrite=True) == (read_description(out), True)
    assert (read_description(out).precision, list(out.parent.iterdir())) == ("fp16", [out])


@pytest.mark.full
def test_a_stored_package_of_version_1_still_runs(mac, monkeypatch):
    with load(monkeypatch, SAMPLE / "model.mlpackage") as model:
        assert_official_answers(model)
    assert mac.compiled == [str((SAMPLE / "model.mlpackage").resolve())]


@pytest.mark.full
def test_a_package_that_cannot_be_used_says_why(out, mac, monkeypatch):
    import coremltools

    file = shutil.copytree(SAMPLE / "model.mlpackage", out) / CONTENT / "model.mlmodel"
    spec = coremltools.utils.load_spec(str(file))
    metadata = spec.description.metadata.userDefined
    good = json.loads(metadata["adjudge"])
    for changes, fragment in [
        ({"version": 2, "buckets": "new"}, "format version 2, and this adjudge reads up to 1; upgrade"),
        ({"buckets": []}, "damaged metadata: buckets"),
        ({"channels": ["ids"]}, "other inputs"),
        (None, "not made by adjudge"),
    ]:
        metadata.clear()
        metadata.update({"adjudge": json.dumps(good | changes)} if changes else {})
        file.write_bytes(spec.SerializeToString())
        with refused(adjudge.AdjudgeError, fragment):
            load(monkeypatch, out)
    os.truncate(file, 1000)
    for path in out, out.parent / "absent.mlpackage":
        with refused(CheckpointError, "not a whole Core ML package"):
            load(monkeypatch, path)
