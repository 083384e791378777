"""The encoders of `benchmarks.gpu`, from text to result, beside transformers in the same type with sorted batches."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import adjudge
from benchmarks.gpu_timing import compile_kernels, median_seconds, pair, row, table
from tests.support.encoders import random_encoder

Encode = Callable[[list[str]], Any]

_MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12, "num_hidden_layers": 6}
_DISTILBERT = {"dim": 768, "hidden_dim": 3072, "n_heads": 12, "n_layers": 6}
_DEBERTA = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12}
_DEBERTA |= {"pooler_hidden_size": 768, "position_buckets": 256, "max_position_embeddings": 512}
# By the model whose shapes they have: the architecture, the labels and the sizes.
_MODELS = {
    "all-MiniLM-L6-v2": ("bert", None, _MINILM),
    "ms-marco-MiniLM-L6-v2": ("bert", ["score"], _MINILM),
    "distilbert-base": ("distilbert", ["negative", "positive"], _DISTILBERT),
    "deberta-v3-base": ("deberta-v2", ["negative", "positive"], _DEBERTA),
}
_QUERY = "Why was my card payment declined?"
_PEER_BATCH = 128


def prepare(options: argparse.Namespace) -> None:
    for name, (architecture, labels, sizes) in _MODELS.items():
        random_encoder(options.scratch / name, architecture, labels, **(sizes if options.size == "large" else {}))
    settings = [{"device": options.device, "precision": precision} for precision in options.precisions]
    compile_kernels([(options.scratch / name, each) for name in list(_MODELS)[1:] for each in settings])


def measure(options: argparse.Namespace) -> None:
    states = [str(body["state"]) for body in options.tickets]
    texts = [f"{copy} {state[: 40 + 10 * copy]}" for copy in range(10) for state in states]  # no two are equal
    table("adjudge / transformers", "Shapes", "Precision", "One text, ms", "Texts/s together", "Ratios", "Error")
    for precision in options.precisions:
        for name, (_, labels, _) in _MODELS.items():
            with adjudge.load(options.scratch / name, device=options.device, precision=precision) as model:
                engines = _ours(model, labels), _peer(options.scratch / name, labels, options.device, precision)
                one = median_seconds([partial(each, texts[:1]) for each in engines], 10 * options.rounds)
                many = median_seconds([partial(each, texts) for each in engines], options.rounds)
                error = np.abs(np.subtract(*(each(texts) for each in engines))).max()
            times, rates = (
                pair(f"{1000 * each:.2f}" for each in one),
                pair(f"{len(texts) / each:,.0f}" for each in many),
            )
            row(name, precision, times, rates, f"{one[1] / one[0]:.2f}, {many[1] / many[0]:.2f}", f"{error:.1e}")


def _ours(model: Any, labels: list[str] | None) -> Encode:
    if labels is None:
        return model.embed
    if len(labels) == 1:
        return lambda texts: model.rerank(_QUERY, texts)[:, None]
    return lambda texts: [[shares[label] for label in labels] for shares in model.classify(texts)]


def _peer(folder: Path, labels: list[str] | None, device: str, precision: str) -> Encode:
    import torch
    from transformers import AutoModel, AutoModelForSequenceClassification, PreTrainedTokenizerFast

    kind, dtype = AutoModelForSequenceClassification if labels else AutoModel, "float16" if "16" in precision else None
    model = kind.from_pretrained(folder, dtype=dtype or "float32").to(device)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), pad_token="[PAD]")
    is_reranker = labels is not None and len(labels) == 1

    def run(texts: list[str]) -> torch.Tensor:
        parts = ([_QUERY] * len(texts), texts) if is_reranker else (texts,)
        inputs = tokenizer(*parts, padding=True, return_token_type_ids=is_reranker, return_tensors="pt").to(device)
        outputs = model(**inputs)[0].float()
        if labels is None:
            mask = inputs["attention_mask"][:, :, None]
            return (outputs * mask).sum(1) / mask.sum(1)
        return outputs.sigmoid() if is_reranker else outputs.softmax(1)

    @torch.inference_mode()
    def encode(texts: list[str]) -> np.ndarray:
        order = np.argsort([len(text) for text in texts])
        batches = (order[start : start + _PEER_BATCH] for start in range(0, len(texts), _PEER_BATCH))
        return torch.cat([run([texts[i] for i in batch]) for batch in batches]).cpu().numpy()[order.argsort()]

    return encode
