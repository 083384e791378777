"""What `convert` writes, held against its source, llama.cpp's converter and llama.cpp itself."""

import json
import re

import numpy as np
import pytest

from adjudge.checkpoint.location import Location
from adjudge.checkpoint.text.tokenizer_files import open_tokenizer
from adjudge.checkpoint.weights.gguf import read_gguf
from adjudge.checkpoint.weights.safetensors import open_weights
from adjudge.conversion import convert
from adjudge.conversion.tokens import SPLIT_PROBE
from tests.checkpoint.adapters import ALPHA, RANK, random_adapter
from tests.checkpoint.helpers import edit_json
from tests.models.running import logits, opened
from tests.support import llama_cpp
from tests.support.decoders import ARCHITECTURES, random_decoder, write_weights
from tests.support.recorded import requests

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CASES = {name: (name, {}) for name in ARCHITECTURES} | {
    "tied, biased, llama3": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "rope_scaling": LLAMA3}),
    "linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "yarn": ("qwen3", {"rope_scaling": YARN}),
    "yarn with a gain": ("qwen3", {"rope_scaling": YARN | {"attention_factor": 1.5}}),
    "deepseek yarn": ("deepseek_v3", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
}


def make(folder, case, **options):
    """Its matrices are F16 already, so that an F16 file loses nothing."""
    architecture, config = CASES[case]
    return random_decoder(folder / case, architecture, config=config, **{"dtype": "F16"} | options)


def to_gguf(folder, kind="F16", check=False):
    convert(folder, out := folder.with_name(f"{folder.name}-{kind}.gguf"), kind, check=check)
    return out


def rewrite(folder, change):
    tensors = {name: tensor.to_float32() for name, tensor in open_weights(folder).tensors.items()}
    write_weights(folder, {name: ("F32", np.ascontiguousarray(values)) for name, values in change(tensors).items()})


@pytest.mark.parametrize("case", CASES)
def test_an_f16_file_gives_its_sources_logits(tmp_path, case):
    folder = make(tmp_path, case)
    np.testing.assert_allclose(logits(to_gguf(folder)), logits(folder), atol=1e-4, rtol=0)


def test_a_multimodal_checkpoint_with_stacked_experts_gives_the_same_file(tmp_path):
    def as_published(tensors):
        for layer in (f"model.layers.{i}.mlp.experts" for i in range(4)):
            gate, up, down = (
                np.stack([tensors.pop(f"{layer}.{e}.{part}_proj.weight") for e in range(6)])
                for part in ("gate", "up", "down")
            )
            tensors |= {f"{layer}.gate_up_proj": np.concatenate([gate, up], 1), f"{layer}.down_proj": down}
        unused = dict.fromkeys(
            ["model.visual.blocks.0.norm1.weight", "mtp.layers.0.input_layernorm.weight"], np.ones(4, "f")
        )
        return {re.sub(r"^model\.", "model.language_model.", name): values for name, values in tensors.items()} | unused

    folder = make(tmp_path, "qwen3_5_moe")
    plain = to_gguf(folder).rename(tmp_path / "plain.gguf")
    rewrite(folder, as_published)
    assert_same_tensors(to_gguf(folder), plain)


def assert_same_tensors(ours, theirs):
    """Ours are never fused, so that older readers take them. Opening a decoder cuts the fused ones apart."""
    ours, theirs = read_gguf(ours).weights.tensors, opened(theirs).weights.tensors
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert (tensor.format, tensor.shape) == (theirs[name].format, theirs[name].shape), name
        # Only what is computed, such as an exponential, may differ in its last bit.
        rtol = 1e-6 if name.endswith(("ssm_a", "rope_freqs.weight")) else 0
        np.testing.assert_allclose(tensor.to_float32(), theirs[name].to_float32(), rtol=rtol, err_msg=name)


@pytest.mark.parametrize("case", ["llama", "qwen3_5_moe", "deepseek_v3"])
def test_the_size_of_a_piece_changes_nothing(tmp_path, case, monkeypatch):
    whole = to_gguf(folder := make(tmp_path, case)).rename(tmp_path / "whole.gguf")
    monkeypatch.setattr("adjudge.checkpoint.weights.writing._RUN_VALUES", 700)
    assert to_gguf(folder).read_bytes() == whole.read_bytes()


@pytest.mark.parametrize(("kind", "step"), [("Q8_0", 1 / 254), ("Q4_0", 1 / 8)])
def test_quantized_weights_are_within_a_step_of_the_originals(tmp_path, kind, step):
    folder = make(tmp_path, "deepseek_v3")
    exact, rounded = (read_gguf(to_gguf(folder, each)).weights.tensors for each in ("F16", kind))
    formats = {name: tensor.format for name, tensor in rounded.items()}
    assert formats["blk.1.ffn_up_exps.weight"] == kind and formats["output.weight"] == "Q8_0"
    assert formats["blk.1.ffn_gate_inp.weight"] == formats["output_norm.weight"] == "F32"
    for name, tensor in exact.items():
        values = tensor.to_float32()
        np.testing.assert_allclose(rounded[name].to_float32(), values, atol=1.2 * step * abs(values).max(), rtol=0)


def test_fp8_shards_and_rows_that_fill_no_block_convert(tmp_path):
    folder = random_decoder(tmp_path / "model", dtype="F8_E4M3", shards=2, intermediate_size=80)
    tensors = read_gguf(to_gguf(folder, "Q8_0", check=True)).weights.tensors
    assert (tensors["blk.0.ffn_up.weight"].format, tensors["blk.0.ffn_down.weight"].format) == ("Q8_0", "F16")


def test_an_adapter_converts_as_its_merged_weights_do(tmp_path):
    base = make(tmp_path, "qwen3_5", dtype="BF16")
    products = random_adapter(tmp_path / "tuned", base)
    out = to_gguf(tmp_path / "tuned", check=True)
    rewrite(base, lambda t: t | {name: (t[name] + ALPHA / RANK * each).astype("f") for name, each in products.items()})
    ours, expected = (read_gguf(path).weights.tensors for path in (out, to_gguf(base)))
    different = sum(np.count_nonzero(ours[name].data != tensor.data) for name, tensor in expected.items())
    assert different < 1e-3 * sum(product.size for product in products.values())  # sums that fall on a rounding tie


def test_the_tokenizer_the_templates_and_the_end_tokens_carry_over(tmp_path):
    folder = make(tmp_path, "qwen3")
    named = [{"name": "default", "template": "{{ pad_token }}"}, {"name": "tool_use", "template": "tools"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 6, 7]}')
    out = to_gguf(folder)
    before, after = open_tokenizer(Location("", folder)), open_tokenizer(Location("", tmp_path, out))
    assert read_gguf(out).metadata["tokenizer.ggml.pre"] == "qwen2"
    assert after.encode(text := SPLIT_PROBE + "<think><|im_end|>", True) == before.encode(text, True)
    assert (after.end_ids, after.template.render([]), after.template.render([], [{}])) == (
        {0, 2, 6, 7},
        "<|endoftext|>",
        "tools",
    )
    assert all(
        after.token_bytes(i) == before.token_bytes(i) and after.is_special(i) == before.is_special(i)
        for i in range(1056)
    )


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "starcoder"])
def test_real_vocabularies_survive_the_way_through_tokenizer_json(tmp_path, name):
    path = llama_cpp.source() / f"models/ggml-vocab-{name}.gguf"
    original = open_tokenizer(Location("", path.parent, path))
    folder = random_decoder(tmp_path / "model", vocab_size=original.size, hidden_size=32, tie_word_embeddings=True)
    (folder / "tokenizer.json").write_text(original.to_json(), encoding="utf-8")
    converted = open_tokenizer(Location("", tmp_path, to_gguf(folder)))
    text = path.with_suffix(".gguf.inp").read_text(encoding="utf-8") + json.dumps(requests("tickets-250"))
    assert converted.encode(text, add_special=True) == original.encode(text, add_special=True)


@pytest.mark.full
def test_every_tensor_and_setting_is_what_llama_cpps_converter_writes(tmp_path):
    jobs = {}
    for case, kind in [(case, "F16") for case in CASES] + [("qwen3_5_moe", "Q8_0"), ("deepseek_v3", "Q8_0")]:
        folder = make(tmp_path, case, dtype="BF16")
        flags = ["--no-mtp"] * case.startswith("qwen3_5")
        jobs[to_gguf(folder, kind)] = folder, tmp_path / f"{case}-{kind}-theirs.gguf", kind.lower(), *flags
    llama_cpp.convert_all(jobs.values(), split="qwen2")
    for ours, (_, theirs, *_) in jobs.items():
        assert_same_tensors(ours, theirs)
        found, expected = read_gguf(ours).metadata, read_gguf(theirs).metadata
        for key in found.keys() & expected.keys() - {"general.name"}:
            plain = (list(v) if hasattr(v, "__len__") else v for v in (found[key], expected[key]))
            assert next(plain) == next(plain), key


def llama_cpp_log_probabilities(path, text):
    """The ids of a text's first tokens, and llama.cpp's predictions after those of the second half but the last.

    They are read from a file, since the program can end before it has printed its last lines.
    """
    saved, exact = path.with_suffix(".logits"), ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    flags = ["-c", 128, "-b", 128, "--chunks", 1, "-t", 1, "--no-escape", "--save-all-logits", saved, *exact]
    llama_cpp.run(llama_cpp.tool("llama-perplexity"), "-m", path, "-f", text, *flags)
    context, size, _ = np.fromfile(saved, "<i4", 3, offset=8).tolist()
    rows = np.fromfile(saved, [("step", "<f4"), ("least", "<f4"), ("levels", "<u2", size)], offset=20 + 4 * context)
    ids = np.fromfile(saved, "<i4", context, offset=20)
    return ids.tolist(), rows["least"][:, None] + rows["step"][:, None] * rows["levels"]


@pytest.mark.verify
@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("case", [case for case in CASES if case != "mistral"])  # llama.cpp has no window for it
def test_llama_cpp_runs_the_file_and_predicts_as_we_do(tmp_path, case, kind):
    # It takes only DeltaNet heads whose keys and values have one size, as the published models' have.
    out = to_gguf(make(tmp_path, case, linear_key_head_dim=32), kind)
    (text := tmp_path / "text").write_text(json.dumps(requests("tickets-250")[:8]))
    ids, as_stored = llama_cpp_log_probabilities(out, text)
    assert ids == list(open_tokenizer(Location("", tmp_path, out)).encode(text.read_text())[: len(ids)])
    ours = logits(out, ids)[len(ids) // 2 : -1]
    ours -= np.log(np.exp(ours).sum(axis=1, keepdims=True))
    assert np.median(abs(as_stored - ours)) < (0.005 if kind == "F16" else 0.1)
    # It rounds activations to suit the weights' format. With the same values widened to F32, it does not.
    widened = llama_cpp.quantize(out, tmp_path / "widened.gguf", "F32", "--allow-requantize")
    np.testing.assert_allclose(llama_cpp_log_probabilities(widened, text)[1], ours, atol=1e-3, rtol=0)
