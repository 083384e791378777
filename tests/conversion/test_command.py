"""`adjudge convert`: its report, its refusals, and what it leaves on the disk."""

import re
import sys
import tracemalloc

import pytest

from adjudge import CheckpointError, SettingError, conversion
from adjudge.conversion import convert
from tests.checkpoint.adapters import random_adapter
from tests.checkpoint.helpers import edit_json, refused
from tests.support.commands import adjudge
from tests.support.decoders import random_decoder


@pytest.fixture
def folder(tmp_path):
    return random_decoder(tmp_path / "model", "qwen3")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/model.gguf"


def test_an_adapter_becomes_one_file_that_generates(tmp_path, folder, out):
    random_adapter(tmp_path / "tuned", folder, base_model_name_or_path="/elsewhere")
    done = adjudge("convert", tmp_path / "tuned", "--base", folder, "-o", out, "--type", "f16")
    assert (done.returncode, done.stderr, list(out.parent.iterdir())) == (0, "", [out])
    assert done.stdout.startswith(f"{out}: F16, ") and "3 of 3 sample questions get the same answer" in done.stdout
    assert float(re.search(r"probability is ([\d.]+)\.", done.stdout)[1]) < 0.005
    assert adjudge("generate", out, "-p", "Hello", "-n", 2).returncode == 0


def test_the_reported_error_grows_as_the_format_shrinks(folder, out):
    errors = [convert(folder, out, kind, overwrite=True).error for kind in conversion.TYPES]
    assert 0 < errors[0] < errors[1] / 5 and errors[1] < errors[2] / 5


def test_a_model_that_is_sensitive_to_rounding_passes_the_check(tmp_path, out):
    assert convert(random_decoder(tmp_path / "hybrid", "qwen3_5_moe"), out, "Q4_0").error > 0.5


def test_a_file_is_replaced_only_on_request_even_if_it_appears_meanwhile(folder, out):
    with refused(SettingError, "exists", "--overwrite"):
        convert(folder, out, "F16", check=False, progress=lambda *_: out.write_text("mine"))
    with refused(SettingError, "exists", "--overwrite"):
        convert(folder, out, "F16", progress=pytest.fail)
    assert out.read_text() == "mine"
    convert(folder, out, "F16", overwrite=True, check=False)
    assert out.read_bytes().startswith(b"GGUF")


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")
def test_a_link_is_written_through_and_the_mode_kept(tmp_path, folder, out):
    target = tmp_path / "kept.gguf"
    target.touch(0o600)
    out.symlink_to(target)
    convert(folder, out, "F16", overwrite=True, check=False)
    assert out.is_symlink() and target.read_bytes().startswith(b"GGUF") and target.stat().st_mode & 0o777 == 0o600
    out.unlink()
    out.symlink_to(folder / "config.json")
    with refused(SettingError, "another kind of file"):
        convert(folder, out, "F16", overwrite=True)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_run_that_breaks_off_leaves_the_old_file_and_nothing_else(folder, out, failure):
    def fail(written, total):
        if written > total / 2:
            raise failure

    out.write_text("old")
    with pytest.raises((KeyboardInterrupt, CheckpointError), match=r"^$|cannot be written: No space"):
        convert(folder, out, "Q8_0", overwrite=True, progress=fail)
    assert (list(out.parent.iterdir()), out.read_text()) == ([out], "old")


@pytest.mark.parametrize(
    ("step", "wrong", "fragment"),
    [
        ("gguf_settings", {"qwen3.rope.freq_base": 10.0}, "too much for Q8_0"),
        ("gguf_vocabulary", {"tokenizer.ggml.normalizer.nfc": False}, "other tokens"),
    ],
)
def test_the_check_catches_a_wrong_conversion(folder, out, monkeypatch, step, wrong, fragment):
    right = getattr(conversion, step)
    monkeypatch.setattr(conversion, step, lambda *arguments: right(*arguments) | wrong)
    with refused(CheckpointError, fragment, "not kept"):
        convert(folder, out, "Q8_0")
    assert not any(out.parent.iterdir())


def test_memory_does_not_grow_with_a_tensor(tmp_path, out, monkeypatch):
    monkeypatch.setattr("adjudge.checkpoint.weights.writing._RUN_VALUES", 2**15)
    folder = random_decoder(tmp_path / "wide", dtype="BF16", intermediate_size=2**14, num_hidden_layers=1)
    tracemalloc.start()
    try:
        convert(folder, out, "Q4_0", check=False)
        assert tracemalloc.get_traced_memory()[1] < 4 * 64 * 2**14 / 2  # half of one matrix in float32
    finally:
        tracemalloc.stop()


def test_what_cannot_be_converted_gets_one_line(tmp_path, folder, out, small):
    for arguments, fragment in [
        ((folder, out, "Q4_K_M"), "use F16, Q8_0, Q4_0"),
        ((folder, out.with_suffix(".bin"), "F16"), "such as model.gguf"),
        ((folder, tmp_path / "gone/model.gguf", "F16"), "does not exist"),
        ((folder, out, "F16", folder), "--base is for adapters"),
    ]:
        with refused(SettingError, fragment):
            convert(*arguments)
    with refused(CheckpointError, "not a language model"):
        convert(small, out, "F16")
    convert(folder, out, "F16", check=False)
    with refused(CheckpointError, "a GGUF already"):
        convert(out, out, "Q4_0", overwrite=True)
    random_adapter(tmp_path / "tuned", folder)
    with refused(CheckpointError, "does not fit the base"):
        convert(tmp_path / "tuned", out, "F16", random_decoder(tmp_path / "other", hidden_size=32), overwrite=True)
    edit_json(folder / "tokenizer.json", pre_tokenizer={"type": "Whitespace"})
    with refused(CheckpointError, "no GGUF name"):
        convert(folder, out, "F16", overwrite=True)


@pytest.mark.parametrize(
    ("architecture", "config", "fragment"),
    [
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding window"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "without experts"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0, "truncate": False}}, "YaRN"),
        ("deepseek_v3", {"rope_interleave": False}, "RoPE"),
    ],
)
def test_a_setting_that_gguf_would_lose_is_refused(tmp_path, out, architecture, config, fragment):
    with refused(CheckpointError, "GGUF cannot describe", fragment):
        convert(random_decoder(tmp_path / "model", architecture, config=config), out, "F16")
