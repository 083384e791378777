"""Each architecture against transformers, from its own files and from those that llama.cpp's converter makes."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from adjudge.checkpoint.sources.source import locate
from adjudge.checkpoint.weights.gguf import read_gguf
from adjudge.loading.families import catalog
from tests.models.oracles import causal_lm, upstream_logits
from tests.models.running import IDS, logits, opened, stepper
from tests.support import llama_cpp
from tests.support.decoders import ARCHITECTURES, FP8_TILE, random_decoder

pytestmark = pytest.mark.full

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MIXED = ["full_attention", "linear_attention", "full_attention", "linear_attention"]

IN_GGUF = {name: (name, {}) for name in ARCHITECTURES} | {
    "mistral": ("mistral", {"sliding_window": None}),  # the converter leaves the window out
    "tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4, "head_dim": None}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    "llama3": ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}}),
    "yarn": ("qwen3", {"rope_parameters": YARN | {"rope_theta": 1e6}, "tie_word_embeddings": True}),
    "yarn-tuned": ("qwen2", {"rope_scaling": YARN | {"attention_factor": 1.3, "beta_fast": 16.0, "beta_slow": 2.0}}),
    "yarn-exact": ("llama", {"rope_scaling": YARN | {"truncate": False}}),
    "qwen3_5-mixed": ("qwen3_5", {"layer_types": MIXED, "linear_num_value_heads": 6, "tie_word_embeddings": True}),
    "deepseek-yarn": ("deepseek_v3", {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}),
    "deepseek-lite": ("deepseek_v3", {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
}
IN_FOLDER = {
    "window": ("mistral", {}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen2-unused-window": ("qwen2", {"sliding_window": 9, "max_window_layers": 0}),
    "qwen3-layer-types": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "qwen3-biases": ("qwen3", {"attention_bias": True}),
    "yarn-scales": ("llama", {"rope_scaling": YARN | {"truncate": False, "mscale": 1.0, "mscale_all_dim": 0.5}}),
    "moe-window": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 9, "norm_topk_prob": False}),
    "moe-dense-layers": ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    "qwen3_5-interval": ("qwen3_5", {"full_attention_interval": 2, "attention_bias": True, "rope_scaling": YARN}),
    "deepseek-halves": ("deepseek_v3", {"rope_interleave": False, "attention_bias": True, "rms_norm_eps": 1e-2}),
}
CASES = IN_GGUF | IN_FOLDER
WITH_EXPERTS = ("qwen3_moe", "qwen3_5_moe", "deepseek_v3", "minimax_m2")
FUSED_QKV = ("llama-biases", "qwen2", "qwen3", "qwen3_5", "qwen3_5_moe", "minimax_m2")
# As DeepSeek-R1-0528-Qwen3-8B has it. transformers ignores the key, and vLLM multiplies YaRN's gain by it, to give 1.
PUBLISHED_YARN = YARN | {"attn_factor": 0.8782488562869419}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """From a case's name to its folder, its model in transformers, and that model's logits."""
    root = tmp_path_factory.mktemp("decoders")

    @cache
    def build(name):
        architecture, config = CASES[name]
        model = causal_lm(folder := random_decoder(root / name, architecture, config=config))
        return folder, model, upstream_logits(model, IDS)

    return build


@pytest.fixture(scope="module")
def converted(case, tmp_path_factory):
    root = tmp_path_factory.mktemp("gguf")
    jobs = [job(case, name, root / f"{name}.gguf") for name in IN_GGUF]
    jobs += [job(case, name, root / f"{name}-qkv.gguf", "--fuse-qkv") for name in FUSED_QKV]
    jobs.append(job(case, "qwen3_5_moe", root / "fused.gguf", "--fuse-gate-up-exps"))
    jobs.append((random_decoder(root / "r1", "qwen3", rope_scaling=PUBLISHED_YARN), root / "r1.gguf", "f32"))
    llama_cpp.convert_all(jobs)
    return root


def job(case, name, out, *flags):
    return case(name)[0], out, "f32", *flags, *["--no-mtp"] * name.startswith("qwen3_5")


def assert_close(found, expected):
    assert expected.std() > 0.5
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", CASES)
def test_folder(case, name, backend):
    folder, _, expected = case(name)
    assert_close(logits(folder, backend=backend), expected)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", IN_GGUF)
def test_gguf(case, converted, name, backend):
    assert_close(logits(converted / f"{name}.gguf", backend=backend), case(name)[2])


@pytest.mark.parametrize("name", FUSED_QKV)
def test_gguf_with_queries_keys_and_values_in_one_tensor(case, converted, name):
    path = converted / f"{name}-qkv.gguf"
    assert not any(tensor.endswith("attn_q.weight") for tensor in read_gguf(path).weights.tensors)
    assert_close(logits(path, backend="cpu"), case(name)[2])


def test_gguf_from_the_older_converter(case, converted, tmp_path):
    older = tmp_path / "older.gguf"
    llama_cpp.convert_all([job(case, "qwen3_5", older)], version=llama_cpp.OLDER_VERSION)
    merged = ["blk.0.attn_qkv_gate.weight" in read_gguf(path).weights for path in (older, converted / "qwen3_5.gguf")]
    assert merged == [False, True]
    assert_close(logits(older), case("qwen3_5")[2])


def test_a_factor_that_cancels_yarns_gain(converted, tmp_path):
    intended = causal_lm(random_decoder(tmp_path, "qwen3", rope_scaling=YARN | {"attention_factor": 1.0}))
    for source in converted / "r1", converted / "r1.gguf":
        assert_close(logits(source), upstream_logits(intended, IDS))


def test_gguf_with_gate_and_up_in_one_stack(case, converted):
    assert "blk.0.ffn_gate_up_exps.weight" in opened(converted / "fused.gguf").weights
    assert_close(logits(converted / "fused.gguf"), case("qwen3_5_moe")[2])


@pytest.mark.parametrize("name", [*ARCHITECTURES, "llama3", "deepseek-yarn", "qwen2-window"])
def test_as_transformers_saves_it(case, name, tmp_path):
    _, model, expected = case(name)
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_close(logits(tmp_path), expected)
    assert opened(tmp_path).parameters >= model.num_parameters()


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_stacked_experts(case, name, tmp_path):
    folder, model, expected = case(name)
    tensors = {key: value.numpy() for key, value in model.state_dict().items()}
    assert any(key.endswith("experts.gate_up_proj") for key in tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(folder / "config.json", tmp_path)
    assert_close(logits(tmp_path), expected)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_multimodal_checkpoint(case, name, tmp_path):
    import transformers

    _, text, expected = case(name)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model(name, text_config=text.config.to_dict(), vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | {"mtp.fc.weight": np.ones((2, 2), np.float32)}
    save_file(tensors, tmp_path / "model.safetensors")
    assert "model.language_model.norm.weight" in tensors
    assert_close(logits(tmp_path), upstream_logits(model, IDS))
    assert_close(logits(tmp_path), expected)


@pytest.mark.parametrize("dtype", ["F16", "BF16", "F8_E4M3"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_narrow_weights(architecture, dtype, tmp_path):
    """torch widens the weights for transformers, whose own FP8 layers need a GPU."""
    import torch
    from safetensors.torch import load_file, save_file

    folder, wide = random_decoder(tmp_path / "narrow", architecture, dtype=dtype, shards=3), tmp_path / "wide"
    tensors = {k: v.float() for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        weight, scales = tensors[name.removesuffix("_scale_inv")], tensors.pop(name)
        weight *= torch.kron(scales, torch.ones(FP8_TILE, FP8_TILE))[: weight.shape[0], : weight.shape[1]]
    wide.mkdir()
    save_file(tensors, wide / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    (wide / "config.json").write_text(json.dumps(config))
    assert dtype in {tensor.format for op in opened(folder).plan(1).ops for tensor in op.tensors}
    assert_close(logits(folder, backend="cpu"), upstream_logits(causal_lm(wide), IDS))


def test_hidden_states(case):
    import torch

    folder, model, _ = case("qwen3_5")
    assert_close(logits(folder, head=False), model.model(torch.tensor([IDS])).last_hidden_state[0].numpy())


@pytest.mark.parametrize("name", ["llama", "linear", "llama3", "yarn", "yarn-scales", "deepseek-yarn"])
def test_rotations_far_into_the_context(case, name):
    """One rounding of a frequency, times 100,000 positions, moves a cosine by up to 0.006."""
    import torch

    folder, model, _ = case(name)
    table = next(op.table for op in opened(folder).plan(100_000).ops if type(op).__name__ == "Rope").data
    positions, half = torch.arange(0, 100_000, 997), table.shape[1] // 2
    cos, sin = model.model.rotary_emb(torch.zeros(1), positions[None])
    np.testing.assert_allclose(table[::997], np.hstack([cos[0, :, :half], sin[0, :, :half]]), rtol=0, atol=1e-6)


def test_smollm2():
    import torch
    from transformers import AutoTokenizer

    folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct", None, catalog()).folder
    messages = [{"role": "user", "content": "Explain, step by step, why the sky is blue."}]
    prompt = list(
        AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    executor, step = stepper(opened(folder).plan(len(prompt) + 64), "cpu")
    with executor:
        ids, rows = [*prompt], [*step(prompt, 0, range(len(prompt)))]
        for _ in range(64):
            ids.append(int(rows[-1].argmax()))
            rows.extend(step(ids[-1:], len(ids) - 1, [0]))
    # If each token is transformers' best after those before it, then its greedy decoding gives the same tokens.
    with torch.inference_mode():
        expected = upstream_logits(causal_lm(folder), ids)
    assert expected[len(prompt) - 1 : -1].argmax(axis=1).tolist() == ids[len(prompt) :]
    np.testing.assert_allclose(rows, expected, rtol=0, atol=1e-3)
