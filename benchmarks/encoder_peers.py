"""Ordinary encoders on sentence-transformers or transformers, ONNX Runtime and OpenVINO, from text to result.

Each `open_*` returns a function from texts, or pairs of texts, and a batch size to a row of outputs for each.
"""

import os
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from adjudge.checkpoint.cache import cache_root

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Peer = Callable[[list[Any], int], np.ndarray]
Feed = dict[str, np.ndarray]


@dataclass(frozen=True)
class Encoder:
    repo: str
    task: str  # embed, rerank, classify or decide


def open_torch(encoder: Encoder, threads: int) -> Peer:
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer

    torch.set_num_threads(threads)
    if encoder.task == "embed":
        embedder = SentenceTransformer(encoder.repo, device="cpu")
        return lambda texts, size: embedder.encode(texts, batch_size=size)
    if encoder.task == "rerank":
        reranker = CrossEncoder(encoder.repo, device="cpu")
        return lambda pairs, size: reranker.predict(pairs, batch_size=size)[:, None]
    model = _torch_model(encoder)

    @torch.inference_mode()
    def run(feed: Feed) -> np.ndarray:
        return model(**{name: torch.from_numpy(values) for name, values in feed.items()})[0].numpy()

    return _from_text(encoder, run)


def open_onnx_runtime(encoder: Encoder, threads: int, int8: bool = False) -> Peer:
    """The graph has passed the transformer optimizer. In int8 each column of a matrix has its own scale."""
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    onnxruntime.disable_telemetry_events()
    plain = _exported(encoder)
    path = optimized = plain.with_name("optimized.onnx")
    if not optimized.exists():
        graph = optimize_model(str(plain), "bert", opt_level=0)
        fused = {name: count for name, count in graph.get_fused_operator_statistics().items() if count}
        print(f"ONNX Runtime fused {fused}", file=sys.stderr)
        graph.save_model_to_file(str(optimized))
    if int8 and not (path := plain.with_name("int8.onnx")).exists():
        # Without VNNI, eight bits would saturate its sums.
        options = {"per_channel": True, "reduce_range": True}
        quantize_dynamic(optimized, path, **options, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    return _from_text(encoder, lambda feed: session.run(None, feed)[0])


def open_openvino(encoder: Encoder, threads: int, calibration: list[Any] | None = None) -> Peer:
    """With `calibration` inputs, weights and activations are int8, by NNCF's recipe for transformers."""
    import openvino

    core, path = openvino.Core(), _exported(encoder)
    if calibration and not (path := path.with_name("int8.xml")).exists():
        import nncf

        feeds = nncf.Dataset([feed for _, feed in _Batches(encoder)(calibration, 1)])
        with redirect_stdout(sys.stderr):
            source = core.read_model(_exported(encoder))
            model = nncf.quantize(source, feeds, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(calibration))
        openvino.save_model(model, path, compress_to_fp16=False)
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    settings |= {} if calibration else {"INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(path, "CPU", settings).create_infer_request()
    return _from_text(encoder, lambda feed: request.infer(feed)[0])


class _Batches:
    """Tokenizes with the library itself, and pads batches of inputs that are sorted by their tokens."""

    def __init__(self, encoder: Encoder) -> None:
        from transformers import AutoConfig, AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(encoder.repo).backend_tokenizer
        self._tokenizer.no_padding()
        self._fields = {"input_ids": "ids", "attention_mask": "attention_mask"}
        if getattr(AutoConfig.from_pretrained(encoder.repo), "type_vocab_size", 0) > 1:
            self._fields["token_type_ids"] = "type_ids"

    def __call__(self, inputs: list[Any], size: int) -> list[tuple[list[int], Feed]]:
        """Return each batch's places among the inputs, and its tensors."""
        tokenizer = self._tokenizer
        encoded = tokenizer.encode_batch_fast(inputs) if len(inputs) > 1 else [tokenizer.encode(*_parts(inputs[0]))]
        order = sorted(range(len(inputs)), key=lambda place: -len(encoded[place]))
        batches = []
        for start in range(0, len(order), size):
            places = order[start : start + size]
            for place in places[1:]:
                encoded[place].pad(len(encoded[places[0]]))
            feed = {name: [getattr(encoded[place], key) for place in places] for name, key in self._fields.items()}
            batches.append((places, {name: np.array(rows, np.int64) for name, rows in feed.items()}))
        return batches


def _parts(text_or_pair: Any) -> tuple[str, ...]:
    return (text_or_pair,) if isinstance(text_or_pair, str) else text_or_pair


def _from_text(encoder: Encoder, run: Callable[[Feed], np.ndarray]) -> Peer:
    batches = _Batches(encoder)

    def answer(inputs: list[Any], size: int) -> np.ndarray:
        rows = {}
        for places, feed in batches(inputs, size):
            output = run(feed)
            if encoder.task == "embed":
                output = (feed["attention_mask"][:, None].astype(np.float32) @ output)[:, 0]
                output /= np.linalg.norm(output, axis=1, keepdims=True)
            rows.update(zip(places, output, strict=True))
        return np.array([rows[place] for place in range(len(inputs))])

    return answer


def _torch_model(encoder: Encoder, **options: str) -> Any:
    from transformers import AutoModel, AutoModelForSequenceClassification

    loader = AutoModel if encoder.task == "embed" else AutoModelForSequenceClassification
    return loader.from_pretrained(encoder.repo, dtype="float32", **options).eval()


def _fusable_attention(module: Any, heads: int, x: Any, attention_mask: Any = None, **_: Any) -> tuple[Any, None]:
    """Attention in the steps that ONNX Runtime's optimizer recognises. It fuses none of transformers 5's."""
    is_bert = hasattr(module, "query")
    layers = (module.query, module.key, module.value) if is_bert else (module.q_lin, module.k_lin, module.v_lin)
    width = layers[0].out_features
    projected = [layer(x) for layer in layers]
    query, key, value = (each.view(*each.size()[:2], heads, width // heads).permute(0, 2, 1, 3) for each in projected)
    scores = query @ key.transpose(-1, -2) / (width // heads) ** 0.5 + attention_mask
    mixed = (scores.softmax(-1) @ value).permute(0, 2, 1, 3).contiguous()
    mixed = mixed.view(*mixed.size()[:2], width)
    return mixed if is_bert else module.out_lin(mixed), None


def _exported(encoder: Encoder) -> Path:
    import torch

    path = cache_root() / "encoder-peers" / encoder.repo / "model.onnx"
    if path.exists():
        return path
    [(_, feed)] = _Batches(encoder)(["a short text", "a somewhat longer text than that"], 2)

    class Named(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = _torch_model(encoder, attn_implementation="eager")
            for module in self.model.modules():
                if type(module).__name__ in ("BertSelfAttention", "DistilBertSelfAttention"):
                    module.forward = partial(_fusable_attention, module, self.model.config.num_attention_heads)

        def forward(self, *tensors: Any) -> Any:
            inputs = dict(zip(feed, tensors, strict=True))
            if self.model.config.model_type != "deberta-v2":  # the optimizer fuses attention around this mask alone
                inputs["attention_mask"] = (1.0 - inputs["attention_mask"][:, None, None, :].float()) * -10000.0
            return self.model(**inputs)[0]

    path.parent.mkdir(parents=True, exist_ok=True)
    axes = {name: {0: "batch", 1: "tokens"} for name in feed}
    with warnings.catch_warnings(action="ignore"):
        example, draft = tuple(map(torch.from_numpy, feed.values())), path.with_suffix(".draft")
        torch.onnx.export(
            Named().eval(), example, draft, input_names=list(feed), dynamic_axes=axes, dynamo=False, opset_version=17
        )
    return draft.rename(path)
