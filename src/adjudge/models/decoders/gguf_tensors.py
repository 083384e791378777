"""A GGUF's tensors under one set of names, whichever converter wrote the file."""

from dataclasses import replace

from adjudge.checkpoint.weights.tensor import Tensor, Weights
from adjudge.models.decoders.config import DecoderConfig


def separate_tensors(weights: Weights, config: DecoderConfig) -> Weights:
    """Cuts fused projections into views of their rows, and renames Ollama's tensors.

    A tensor that the file has in both forms is left as it is, for the model to refuse.
    """
    tensors = dict(weights.tensors)
    for layer in range(config.num_hidden_layers):
        prefix = f"blk.{layer}."
        if f"{prefix}ssm_dt" in tensors and f"{prefix}ssm_dt.bias" not in tensors:
            tensors[f"{prefix}ssm_dt.bias"] = tensors.pop(f"{prefix}ssm_dt")
        for fused, parts in config.fused_in_gguf(layer).items():
            for kind, columns in ("weight", [config.hidden_size]), ("bias", []):
                name = f"{prefix}{fused}.{kind}"
                rows = {f"{prefix}{part}.{kind}": count for part, count in parts.items()}
                if name in tensors and tensors.keys().isdisjoint(rows):
                    tensors |= _split_rows(weights.take(name, sum(rows.values()), *columns), rows)
                    del tensors[name]
    return Weights(weights.path, tensors)


def _split_rows(tensor: Tensor, rows: dict[str, int]) -> dict[str, Tensor]:
    if len(tensor.shape) == 1:  # a vector's blocks would run across the cuts
        tensor = Tensor(tensor.name, "F32", tensor.to_float32())
    parts, start = {}, 0
    for name, count in rows.items():
        parts[name] = replace(tensor[start : start + count], name=name)
        start += count
    return parts
