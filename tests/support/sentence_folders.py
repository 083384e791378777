"""Small random models in sentence-transformers' layout, and texts that are hard to tokenize."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support.encoders import random_encoder

WIDTH = 64
TEXTS = [
    "I was charged twice for the March invoice.",
    "ok",
    "The export button shows a blank page since the update, and nobody answers my emails about it.",
    "Please cancel my account",
]
ODD_TEXTS = [
    " ",
    "  two  spaces\tand a tab\r\n",
    "a [PAD] b [SEP] c [CLS] d [MASK] e",
    "<pad> x </s> y <s> z <mask> <unk>",
    "love it 😍👩‍👩‍👧 ÉCOLE İstanbul ΟΔΟΣ 订单没有到",
    "null\x00 and\u200b zero\u00a0width ﬁ",
]
OLD = "sentence_transformers.models"
NEW = {
    "Transformer": "sentence_transformers.base.modules.transformer",
    "Pooling": "sentence_transformers.sentence_transformer.modules.pooling",
    "Dense": "sentence_transformers.base.modules.dense",
    "LayerNorm": "sentence_transformers.sentence_transformer.modules.layer_norm",
    "Dropout": "sentence_transformers.sentence_transformer.modules.dropout",
    "Normalize": "sentence_transformers.base.modules.normalize",
}
NORMALIZE = ("Normalize", None)


def pooling(mode="mean", **more):
    return "Pooling", {"embedding_dimension": WIDTH, "pooling_mode": mode, **more}


def old_pooling(*modes):
    switches = {f"pooling_mode_{mode}": True for mode in modes}
    return "Pooling", {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": False, **switches}


def dense(inputs, outputs, activation=None, **more):
    stated = {"activation_function": f"torch.nn.modules.{activation}"} if activation else {}
    return "Dense", {"in_features": inputs, "out_features": outputs, "bias": True, **stated, **more}


def sentence_folder(folder, *modules, architecture="bert", labels=None, transformer=None, old=False, **settings):
    """Write an encoder and the `modules` after it, each a name and a config. `settings` are the whole model's."""
    folder = random_encoder(folder, architecture, labels)
    rng, entries = np.random.default_rng(1), []
    for index, (name, config) in enumerate([("Transformer", None), *modules]):
        path = f"{index}_{name}" if index else ""
        package = OLD if old else NEW.get(name, OLD)
        entries.append({"idx": index, "name": str(index), "path": path, "type": f"{package}.{name}"})
        if config is not None:
            write_json(folder / path / "config.json", config)
            tensors = {
                key: rng.normal(0, 0.2, shape).astype(np.float32) for key, shape in _shapes(name, config).items()
            }
            if tensors:
                save_file(tensors, folder / path / "model.safetensors")
    write_json(folder / "modules.json", entries)
    write_json(folder / "sentence_bert_config.json", transformer or {"do_lower_case": False})
    if settings:
        write_json(folder / "config_sentence_transformers.json", settings)
    return folder


def chain_reranker(folder, **settings):
    scores = dense(WIDTH, 1, "linear.Identity", module_output_name="scores")
    modules = pooling("cls"), dense(WIDTH, WIDTH, "activation.GELU", bias=False), ("LayerNorm", {"dimension": WIDTH})
    return sentence_folder(folder, *modules, scores, model_type="CrossEncoder", **settings)


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def _shapes(name, config):
    if name == "LayerNorm":
        return {"norm.weight": config["dimension"], "norm.bias": config["dimension"]}
    if name != "Dense":
        return {}
    matrix = config["out_features"], config["in_features"]
    shapes = {"linear.weight": matrix} | ({"linear.bias": matrix[0]} if config["bias"] else {})
    return shapes | ({"residual.weight": matrix} if config.get("use_residual") and matrix[0] != matrix[1] else {})
