"""Small encoders with seeded weights, in transformers' layout. Writing one needs no torch."""

import json
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from adjudge.checkpoint.config import read_config
from adjudge.checkpoint.weights.tensor import Tensor, Weights
from adjudge.models.architectures import encoder_architectures
from adjudge.models.blocks import Scope
from adjudge.plan.trace import Trace
from tests.support.checkpoints import SPECIAL_TOKENS
from tests.support.recorded import requests

_SHAPES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2}
_DEBERTA_V3 = {"relative_attention": True, "position_buckets": 32, "pos_att_type": ["p2c", "c2p"]}
_DEBERTA_V3 |= {"share_att_key": True, "norm_rel_ebd": "layer_norm", "position_biased_input": False}

# By model_type: the stem of transformers' classes, and the settings.
ENCODERS = {
    "bert": ("Bert", _SHAPES),
    "roberta": ("Roberta", _SHAPES | {"type_vocab_size": 1, "max_position_embeddings": 258}),
    "xlm-roberta": ("XLMRoberta", _SHAPES | {"type_vocab_size": 1, "max_position_embeddings": 258}),
    "distilbert": ("DistilBert", {"dim": 64, "hidden_dim": 96, "n_heads": 2, "n_layers": 2}),
    "mpnet": ("MPNet", _SHAPES | {"max_position_embeddings": 258}),
    "deberta-v2": ("DebertaV2", _SHAPES | _DEBERTA_V3 | {"pooler_hidden_size": 64}),
    "modernbert": ("ModernBert", _SHAPES),
}


class _Drawn(Weights):
    """Has every tensor that is asked for. transformers checks the names and shapes when it loads the result."""

    def __init__(self, seed, prefixed):
        super().__init__(Path("random"), {})
        self._rng, self._prefixed = np.random.default_rng(seed), prefixed

    def __contains__(self, name):
        return self._prefixed and not name.endswith("gamma")

    def take(self, name, *shape):
        if name not in self.tensors:
            is_scale = len(shape) == 1 and name.endswith("weight")
            spread = 0.1 if len(shape) == 1 else 1.5 / shape[1] ** 0.5
            self.tensors[name] = Tensor(name, "F32", self._rng.normal(is_scale, spread, shape).astype(np.float32))
        return super().take(name, *shape)


def random_encoder(folder, model_type="bert", labels=None, seed=0, **settings):
    """Write a bare encoder of 256 tokens, or a classifier with these `labels`. `settings` go into its config."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    stem, usual = ENCODERS[model_type]
    config = {"model_type": model_type, "vocab_size": write_wordpiece(folder), "max_position_embeddings": 256}
    config |= {"pad_token_id": 1, "cls_token_id": 0, "bos_token_id": 0, "sep_token_id": 2, "eos_token_id": 2}
    config |= {"architectures": [f"{stem}ForSequenceClassification" if labels else f"{stem}Model"]}
    if labels:
        config |= {"id2label": dict(enumerate(labels)), "label2id": {label: i for i, label in enumerate(labels)}}
    (folder / "config.json").write_text(json.dumps(config | usual | settings))

    architecture = read_config(folder / "config.json", encoder_architectures()[model_type])
    weights = _Drawn(seed, prefixed=bool(labels))
    if labels:
        architecture.classifier(weights, len(labels))
    else:
        architecture.hidden_states(Scope(Trace(), weights))
    save_file({name: tensor.data for name, tensor in weights.tensors.items()}, folder / "model.safetensors")
    return folder


def write_wordpiece(folder):
    """Write a tokenizer like BERT's, and return its size."""
    vocabulary = _vocabulary()
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "BertTokenizer", "model_max_length": 256, **SPECIAL_TOKENS}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return len(vocabulary)


@cache
def _vocabulary():
    """The tickets' commonest words, and ASCII's characters. The pad has the id that RoBERTa and MPNet expect."""
    text = " ".join(json.dumps(body) for body in requests("tickets-250")).lower()
    words = [word for word, _ in Counter(filter(str.isalpha, text.split())).most_common(300)]
    characters = [chr(code) for code in range(33, 127)]
    tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *characters, *(f"##{each}" for each in characters), *words]
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}
