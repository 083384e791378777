"""`--device coreml`, from `load` to answers. Only the last test runs Core ML itself."""

import os
import sys

import numpy as np
import pytest

import adjudge
from adjudge import DeviceError, TokenBudgetError
from adjudge.backends import coreml, open_executors
from adjudge.backends.coreml import runtime
from adjudge.backends.reference import ReferenceExecutor
from adjudge.measuring.modes import agreement
from adjudge.plan.batch import pack
from tests.backends.coreml.samples import assert_official_answers, checkpoint
from tests.checkpoint.helpers import TICKET, edit_json, refused
from tests.support import op_cases
from tests.support.decoders import random_decoder
from tests.support.recorded import TOLERANCE, largest_difference, requests
from tests.support.standins import standin


def load(folder, device="coreml", **settings):
    return adjudge.load(folder, device=device, decimals=12, **settings)


def difference_from_official(model, tiny, count):
    results = model.decide_many(requests("tickets-250")[:count])
    return largest_difference([result.to_dict() for result in results], "tickets-250", tiny)


def test_other_systems_are_told_before_anything_is_looked_for_imported_or_written(small, cache, monkeypatch):
    monkeypatch.setattr(runtime, "is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "coremltools", None)
    for folder in small, small / "missing":
        with refused(DeviceError, "needs macOS"):
            load(folder)
    assert not cache.exists()


def test_what_core_ml_cannot_do_gets_one_line(small, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "is_available", lambda: True)
    monkeypatch.setitem(sys.modules, "coremltools", None)
    with refused(DeviceError, "only encoders", "--device cpu"):
        load(random_decoder(tmp_path / "decoder"))
    for precision in "bf16", "int8", "adaptive":
        with refused(DeviceError, f"no {precision} mode", "fp32 or fp16"):
            load(small, precision=precision)
    with refused(DeviceError, "extra `coreml`"):
        load(small)


@pytest.mark.full
def test_the_tiny_stand_in_gives_the_official_answers(tiny, mac):
    with load(tiny) as model:
        assert (model.backend, model.precision) == ("coreml", "fp32")
        assert sorted(mac.buckets) == [128, 512]  # the self-check's two sequences, and its full batch
        assert difference_from_official(model, tiny, 1) <= TOLERANCE


@pytest.fixture(scope="module")
def base():
    return standin("base")


@pytest.mark.verify
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", TOLERANCE), ("fp16", 0.02)])
def test_a_pretrained_encoder_with_its_outliers(base, mac, precision, tolerance):
    ticket = {"state": TICKET["state"], "questions": dict([*TICKET["questions"].items()][:2])}
    with load(base, precision=precision) as ours, load(base, device="cpu", precision="fp32") as cpu:
        found = agreement([ours.decide(**ticket)], [cpu.decide(**ticket)])
    assert found.equal_decisions == 1 and found.largest_change <= tolerance


@pytest.mark.full
def test_sequences_share_the_smallest_bucket_that_holds_them(mac):
    case = op_cases.Case("buckets")
    plan = case.trace.plan(case.trace.mean_rows(case.input(4)))
    (executor,) = open_executors(plan, "coreml", "auto", 1, 1)
    for lengths, buckets in [
        ((1,), [64]),
        ((30, 34), [64]),
        ((30, 35), [128]),
        ((256, 256, 1), [512, 64]),
        ((1024, 10, 600, 200, 100), [1024, 64, 1024, 384]),
    ]:
        batch, mac.buckets = pack(plan, case.rows(lengths)), []
        np.testing.assert_allclose(executor.run(batch), ReferenceExecutor(plan).run(batch), rtol=0, atol=1e-5)
        assert mac.buckets == buckets
    with refused(TokenBudgetError, "1,025 tokens", "holds 1,024", "--buckets"):
        executor.run(pack(plan, case.rows((1025,))))


@pytest.mark.full
def test_the_compiled_model_is_kept_and_made_again_when_anything_is_off(tmp_path, mac, cache, monkeypatch):
    def spoil_unnoticed(file):
        status = file.stat()
        file.write_bytes(bytes(status.st_size))
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))

    folder = checkpoint(tmp_path / "model")
    load(folder).close()
    load(folder.rename(tmp_path / "moved")).close()
    (entry,) = filter(os.path.isdir, cache.iterdir())
    assert len(mac.compiled) == 1 and {path.name for path in entry.iterdir()} == {"model.mlmodelc", "stamp.json"}
    for count, change in enumerate(
        [
            lambda: os.truncate(next(entry.rglob("weight.bin")), 100),
            lambda: spoil_unnoticed(next(entry.rglob("model.mlmodel"))),
            lambda: monkeypatch.setattr(coreml, "__version__", "99"),
            lambda: edit_json(tmp_path / "moved/encoder/config.json", model_name="changed"),
        ],
        start=2,
    ):
        change()
        with load(tmp_path / "moved") as model:
            assert_official_answers(model)
        assert len(mac.compiled) == count


@pytest.mark.full
def test_core_ml_is_lost_only_while_it_fails_on_padding_too(tmp_path, mac):
    def fail(output):
        if errors:
            raise RuntimeError(errors.pop())
        return output

    with load(checkpoint(tmp_path / "model")) as model:
        mac.distort = fail
        for errors, lost in (["the batch"], False), (["the device"] * 2, True):
            with refused(DeviceError, "Core ML failed", errors[0]):
                model.decide("late", {"late": {"type": "noul"}})
            assert bool(model._decider.executor.lost()) == lost
        model.decide("late", {"late": {"type": "noul"}})
        assert model._decider.executor.lost() is None


@pytest.mark.full
def test_a_failing_core_ml_is_reported_and_leaves_no_part_behind(tmp_path, mac, cache, monkeypatch):
    def fail(*_):
        raise RuntimeError("Error: no reason\nand much more")

    folder = checkpoint(tmp_path / "model")
    with monkeypatch.context() as patch, refused(DeviceError, "cannot compile", "no reason"):
        patch.setattr("coremltools.utils.compile_model", fail)
        load(folder)
    assert [path.suffix for path in cache.iterdir()] == [".lock"]
    mac.distort = np.negative
    with refused(DeviceError, "Core ML failed its self-check"):
        load(folder, precision="fp16")
    mac.distort = None
    with load(folder, precision="fp16") as model:
        assert_official_answers(model, tolerance=0.02)
        mac.distort = fail
        with refused(DeviceError, "Core ML failed", "no reason"):
            assert_official_answers(model)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "model.safetensors"))
    with refused(DeviceError, "cannot be written", "XDG_CACHE_HOME"):
        load(folder)


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "darwin", reason="predict needs macOS")
def test_core_ml_itself_gives_the_official_answers(tiny, tmp_path):
    with load(tiny) as model:
        assert difference_from_official(model, tiny, 50) <= TOLERANCE
    with load(checkpoint(tmp_path / "model"), precision="fp16") as model:
        assert_official_answers(model, tolerance=0.02)
