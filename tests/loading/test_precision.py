"""`int8` and `adaptive`, and the cache of rounded weights."""

import asyncio
import json
import os
import shutil
import threading

import gguf
import numpy as np
import pytest
import safetensors.numpy

import adjudge
from adjudge.checkpoint.location import Location
from adjudge.checkpoint.weights import quantized
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.decisions.calibration import Calibration, Rule
from adjudge.decisions.request import parse_request
from adjudge.decisions.results import Answer, Result, Usage
from adjudge.measuring.modes import Agreement, agreement
from adjudge.tasks.decide.calibrated import Calibrated
from tests.support import recorded
from tests.support.checkpoints import random_laya
from tests.support.commands import adjudge as command
from tests.support.decoders import random_decider, random_decoder
from tests.support.encoders import random_encoder

TICKETS = recorded.requests("tickets-250")[:6]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "adjudge" / "int8"


def load(folder, precision, **options):
    return adjudge.load(folder, device="cpu", precision=precision, decimals=17, **options)


def results(folder, precision, requests=TICKETS, **options):
    with load(folder, precision, **options) as model:
        assert model.precision == precision
        return list(model.decide_many(requests))


def decision(answer):
    return answer.noul > 0.5 if answer.type == "noul" else max(answer.probabilities, key=answer.probabilities.get)


def test_weights_are_within_half_a_step_as_the_gguf_package_reads_them(tmp_path):
    values = np.random.default_rng(0).standard_normal((40, 96)).astype(np.float32) * np.logspace(-9, 3, 40)[:, None]
    values[3] = 0
    (copy,) = quantized.quantized_copies(Location("", tmp_path), [Tensor("w", "F32", values.astype(np.float32))])
    decoded = gguf.dequantize(copy.data.view(np.uint8), gguf.GGMLQuantizationType.Q8_0)
    steps = np.repeat(abs(values).reshape(40, 3, 32).max(axis=2) / 127, 32, axis=1)
    assert (abs(decoded - values) <= 0.501 * steps + 2.0**-18).all()  # F16 scales end at 2^-24


def test_int8_errs_about_as_much_as_rounding_the_weights_alone(small, tmp_path):
    """Activations are rounded as finely as weights, so the two errors together are near 1.4 times one."""
    file, q8 = shutil.copytree(small, tmp_path / "rounded") / "model.safetensors", gguf.GGMLQuantizationType.Q8_0
    tensors = safetensors.numpy.load(file.read_bytes())
    for name, values in tensors.items():
        if values.ndim == 2 and ".layers." in name:
            tensors[name] = gguf.dequantize(gguf.quantize(values.astype(np.float32), q8), q8)
    safetensors.numpy.save_file(tensors, file)
    exact = results(small, "fp32")
    ours, expected = (agreement(results(*each), exact).mean_change for each in ((small, "int8"), (file.parent, "fp32")))
    assert 0.5 * expected < ours < 2.5 * expected


@pytest.mark.parametrize(("layers", "inner", "is_rounded"), [(6, 8192, True), (12, 8192, False), (6, 96, False)])
def test_only_a_costly_last_layer_is_rounded_and_never_a_head(tmp_path, cache, layers, inner, is_rounded):
    folder = random_encoder(tmp_path / "bert", labels=["a", "b"], num_hidden_layers=layers, intermediate_size=inner)
    load(folder, "int8").close()
    (made,) = cache.glob("*.weights")
    names = made.read_bytes().partition(b"\n")[0].decode()
    assert f"layer.{layers - 1}.attention.self.key" in names
    assert (f"layer.{layers - 1}.intermediate" in names) == is_rounded
    assert "pooler" not in names and "classifier" not in names


def test_the_cache_is_made_once(small, cache):
    first = results(small, "int8")
    (made,) = cache.glob("*.weights")
    before = made.stat()
    assert results(small, "int8") == first
    assert (made.stat().st_ino, made.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-4096],
        lambda content: content + b"\0",
        lambda content: content[:-5000] + bytes([content[-5000] ^ 1]) + content[-4999:],
        lambda content: content.replace(b'"version": 1', b'"version": 2'),
    ],
    ids=["empty", "cut", "longer", "one bit", "another version"],
)
def test_a_damaged_cache_is_made_again(small, cache, damage):
    expected = results(small, "int8", TICKETS[:1])
    (made,) = cache.glob("*.weights")
    whole = made.read_bytes()
    made.unlink()
    made.write_bytes(damage(whole))
    assert results(small, "int8", TICKETS[:1]) == expected
    assert made.read_bytes() == whole


@pytest.mark.parametrize("remembered", [False, True])
def test_new_weights_of_the_same_size_and_date_get_a_new_cache(small, tmp_path, monkeypatch, remembered):
    monkeypatch.setattr("adjudge.checkpoint.cache._WORTH_REMEMBERING", 0 if remembered else 2**40)
    folder, other = shutil.copytree(small, tmp_path / "model"), random_laya(tmp_path / "other" / "model", seed=1)
    results(folder, "int8", TICKETS[:1])
    before = (folder / "model.safetensors").stat()
    shutil.copyfile(other / "model.safetensors", folder / "model.safetensors")
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (folder / "model.safetensors").stat().st_size == before.st_size
    assert results(folder, "int8", TICKETS[:1]) == results(other, "int8", TICKETS[:1])


def test_an_interrupted_build_leaves_no_file(small, cache, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        load(small, "int8")
    assert [path.suffix for path in cache.iterdir() if path.suffix != ".lock"] == []


def test_without_a_writable_cache_the_weights_stay_in_memory(small, tmp_path, monkeypatch, caplog):
    expected = results(small, "adaptive", TICKETS[:1])
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert results(small, "adaptive", TICKETS[:1]) == expected
    assert "stay in memory" in caplog.text


def test_a_model_too_narrow_for_blocks_says_so(tmp_path):
    folder = random_decoder(tmp_path / "model", hidden_size=24, intermediate_size=40, head_dim=6)
    with pytest.raises(adjudge.DeviceError, match="multiple of 32 inputs"):
        load(folder, "int8")


@pytest.mark.parametrize("family", ["laya", "windows", "decider", "chat with experts"])
def test_adaptive_gives_float32_where_it_reruns_and_int8_elsewhere(small, tmp_path, family):
    folder, options = small, {"long": "windows", "max_len": 150} if family == "windows" else {}
    if family == "decider":
        folder = random_decider(tmp_path / "model")
    elif family == "chat with experts":
        folder = random_decoder(tmp_path / "model", "deepseek_v3")
    with load(folder, "adaptive", **options) as model:
        # Wider than was measured, so that there are questions of both kinds.
        model._decider.margin = max(model._decider.margin, 1.0 if family == "decider" else 0.1)
        ours = list(model.decide_many(TICKETS))
        assert asyncio.run(model.adecide(**TICKETS[0])) == ours[0]
    rough, exact = (results(folder, precision, **options) for precision in ("int8", "fp32"))
    for result, fast, true in zip(ours, rough, exact, strict=True):
        for name, answer in result.answers.items():
            assert answer == (true if name in result.usage.rerun_questions else fast).answers[name]
            assert decision(answer) == decision(true.answers[name])
    assert 0 < agreement(ours, exact).rerun < 1


@pytest.mark.parametrize("kind", ["min_confidence", "calibration"])
def test_a_question_near_a_threshold_is_rerun(small, kind, monkeypatch):
    (rough,), (exact,) = (results(small, precision, TICKETS[:1]) for precision in ("int8", "fp32"))
    with load(small, "adaptive") as model:
        rerun = model.decide(**TICKETS[0]).usage.rerun_questions
        name = next(name for name in rough.answers if name not in rerun)
        # The two precisions fall on different sides of this.
        threshold = (rough.answers[name].answer_confidence + exact.answers[name].answer_confidence) / 2
        if kind == "calibration":
            rule = Rule(temperature=1.0, threshold=threshold)
            fit = Calibration(model="", model_digest="", max_error=0, confidence=0, questions={})
            monkeypatch.setattr(model._decider, "inner", Calibrated(model._decider.inner, fit))
            monkeypatch.setattr(Calibrated, "rule", lambda *_: rule)
        result = model.decide(**TICKETS[0], min_confidence=threshold if kind == "min_confidence" else None)
    assert name in result.usage.rerun_questions
    flagged = result.answers[name].review or result.answers[name].low_confidence
    assert bool(flagged) == (exact.answers[name].answer_confidence < threshold)


def test_the_margin_is_measured_once_and_again_when_its_file_is_damaged(small, cache, caplog):
    def margin():
        caplog.clear()
        with load(small, "adaptive") as model:
            return model._decider.margin, "measuring" in caplog.text

    first, measured = margin()
    assert first > 0 and measured
    assert margin() == (first, False)
    (path,) = cache.glob("*.margin")
    path.write_bytes(path.read_bytes()[:-3])
    assert margin() == (first, True)


@pytest.mark.parametrize("ending", ["cancel", "fail"])
def test_a_second_pass_ends_with_its_request(small, ending, monkeypatch):
    with load(small, "adaptive") as model:
        decider, exact = model._decider, model._decider.exact
        model._decider.margin, queued, seconds = 100.0, threading.Event(), []
        monkeypatch.setattr(exact, "submit", lambda jobs: (seconds.extend(jobs), queued.set()))
        decider.submit(pending := decider.prepare(parse_request(TICKETS[0])))
        assert queued.wait(300) and not pending.job.ended
        if ending == "cancel":
            pending.job.cancel()
        else:
            seconds[0].end(adjudge.DeviceError("it failed"))
        with pytest.raises(adjudge.AdjudgeError, match="cancelled" if ending == "cancel" else "it failed"):
            decider.finish(pending)
    assert seconds[0].ended


def test_a_chat_model_in_adaptive_writes_in_float32(tmp_path):
    folder, texts = random_decoder(tmp_path / "model"), []
    for precision in "adaptive", "fp32":
        with load(folder, precision) as model:
            texts.append(model.logits([1, 2, 3]).tobytes())
    assert texts[0] == texts[1]


def test_agreement_counts_decisions_and_changes():
    def result(yes, shares, rerun):
        sure = {"confidence": 1, "answer_confidence": 1}
        answers = {"a": Answer(type="noul", noul=yes, **sure), "b": Answer(type="score", probabilities=shares, **sure)}
        return Result("", answers, Usage(0, 0, rerun_questions=rerun))

    ours, exact = result(0.5625, {"0": 0.75, "1": 0.25}, ["b"]), result(0.4375, {"0": 1.0, "1": 0.0}, None)
    assert agreement([ours], [exact]) == Agreement(2, 0.5, 0.1875, 0.25, 0.5)


def test_bench_compares_the_chosen_mode_on_the_users_requests(small, tmp_path):
    (file := tmp_path / "requests.json").write_text(json.dumps(TICKETS[:3]))
    done = command("bench", small, "--input", file, "--precision", "int8", "--seconds", 0, "--json")
    modes = json.loads(done.stdout)["modes"]
    expected = agreement(*(results(small, precision, TICKETS[:3]) for precision in ("int8", "fp32")))
    assert [mode["precision"] for mode in modes] == ["fp32", "int8"]
    assert modes[1]["agreement"]["questions"] == 15
    assert modes[1]["agreement"]["mean_change"] == pytest.approx(expected.mean_change)
