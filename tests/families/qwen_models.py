"""Checkpoints of Base Labs, pplx-decider, d3 and Clef with seeded weights, written without torch."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from adjudge.families.causal import label_tokens
from tests.support.decoders import CHAT_TEMPLATE, random_decoder, write_tokenizer

FAMILIES = ("base-labs", "d3", "pplx-decider-v1.3", "pplx-decider-v1.2", "clef")
JOINT = ("pplx-decider-v1.2", "clef")
# A softmax layer before the last, or the mask could not change what the last token sees.
LAYERS = ["linear_attention", "full_attention", "linear_attention", "full_attention"]
THINKING_OFF = CHAT_TEMPLATE + "{{ '<think>\\n\\n</think>\\n\\n' }}"
TEMPERATURES = {"choice": 1.7, "choice:2": 0.6, "noul": 2.5}
CODE_TEMPERATURE = 1.554
OVERRIDES = {"readout": "slot_lm", "attention": {"full_attention": "block_bidirectional"}}
CLEF_HEAD = {"width": 16, "routing_layers": 2, "layers": 2, "heads": 4, "feedforward": 24}

_LAYOUTS = {
    "pplx-decider-v1.2": {"version": 3, "template": "joint-question-inline-readout-v1", "readout_offset": 0},
    "pplx-decider-v1.3": {"version": 4, "template": "joint-chunked-readout-v1"},
}


def random_model(folder, family, **options):
    """`options` are those of `random_decoder`."""
    options = {"layer_types": LAYERS, "tie_word_embeddings": family != "clef"} | options
    hidden = options.setdefault("hidden_size", 64)
    if family == "base-labs":
        options["modeling_overrides"] = OVERRIDES
    random_decoder(folder, "qwen3_5", **options)
    write_tokenizer(folder, THINKING_OFF, labels=True)
    if family == "base-labs":
        _write(folder / "readout.json", {})
        _write(folder / "calibration.json", {"temperatures": TEMPERATURES})
    elif family == "clef":
        _write(folder / "joint_head_config.json", CLEF_HEAD | {"hidden_size": hidden})
        save_file(_clef_head(hidden), folder / "joint_head.safetensors")
    else:
        _add_code_readout(folder, family, hidden)
    return folder


def _write(path, content):
    path.write_text(json.dumps(content))


def _add_code_readout(folder, family, hidden):
    """The weights become those of a bare multimodal backbone."""
    path, rng = folder / "model.safetensors", np.random.default_rng(3)
    tensors = {name.replace("model.", "language_model.", 1): values for name, values in load_file(path).items()}
    save_file(tensors | {"visual.merger.norm.weight": np.ones(4, np.float32)}, path)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    codes = label_tokens(lambda text: tokenizer.encode(text).ids)
    save_file({"weight": 0.3 * rng.standard_normal((len(codes), hidden), np.float32)}, folder / "readout.safetensors")
    config = {"codes": list(codes), "token_ids": list(codes.values()), "temperature": CODE_TEMPERATURE}
    config |= {"attention_mode": "noncausal_full_attention", "pooling": "last"}
    if family == "d3":
        config |= {"format_id": "d3-code-readout-v1", "prompt": "d3"}
    else:
        _write(folder / "joint_config.json", _LAYOUTS[family])
    _write(folder / "decision_config.json", config)


def _clef_head(hidden):
    rng, tensors = np.random.default_rng(4), {}
    width, inner = CLEF_HEAD["width"], CLEF_HEAD["feedforward"]

    def add(name, *shape, bias=True):
        weight = rng.standard_normal(shape, np.float32)
        tensors[f"{name}weight"] = weight * np.float32(shape[1] ** -0.5) if len(shape) > 1 else 1 + weight / 5
        if bias:
            tensors[f"{name}bias"] = rng.standard_normal(shape[0], np.float32) / 5

    def add_layer(prefix, norms, attentions, up, down):
        for name in norms:
            add(f"{prefix}.{name}.", width)
        for name in attentions:
            add(f"{prefix}.{name}.in_proj_", 3 * width, width)
            add(f"{prefix}.{name}.out_proj.", width, width)
        add(f"{prefix}.{up}.", inner, width)
        add(f"{prefix}.{down}.", width, inner)

    add("hidden_norm.", hidden)
    for name in "memory", "question", "option_question", "global", "option_context", "option_lexical":
        add(f"{name}_projection.", width, hidden, bias=False)
    add("type_embedding.", 3, width, bias=False)
    for name in "option_summary", "field", "option":
        add(f"{name}_norm.", width)
    add("residual_scorer.0.", width, 4 * width)
    add("residual_scorer.3.", 1, width)
    for i in range(CLEF_HEAD["routing_layers"]):
        norms = "query_norm", "memory_norm", "feedforward_norm"
        add_layer(f"evidence_layers.{i}", norms, ["attention"], "feedforward.0", "feedforward.3")
    for i in range(CLEF_HEAD["layers"]):
        add_layer(f"layers.{i}", ["norm1", "norm2", "norm3"], ["self_attn", "multihead_attn"], "linear1", "linear2")
    scalars = {"prior_logit_scale": 1.5, "joint_logit_scale": 5.0, "residual_gate": -2.5}  # one is past the clamp
    return tensors | {name: np.array(value, np.float32) for name, value in scalars.items()}
