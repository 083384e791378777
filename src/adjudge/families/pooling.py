"""From an encoder's hidden states to a vector for each text: sentence-transformers' pooling and what follows it.

The first token and the mean are taken in the plan. The rest is small or rare, and runs in NumPy. Products use
`einsum`, since BLAS would wake threads of its own, and round a row differently in another batch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from adjudge.backends.reference.stateless import FUNCTIONS
from adjudge.checkpoint.config import damaged
from adjudge.checkpoint.location import PICKLED_WEIGHTS
from adjudge.checkpoint.sentence_modules import Dense, LayerNorm, Normalize, Pooling, PoolingMode, VectorModule
from adjudge.checkpoint.weights.pickles import read_pickle
from adjudge.checkpoint.weights.safetensors import SINGLE_FILE, open_weights
from adjudge.checkpoint.weights.tensor import Floats, Tensor, Weights
from adjudge.errors import CheckpointError, quote
from adjudge.models.blocks import Scope
from adjudge.models.encoder import EncoderConfig
from adjudge.plan.batch import Outputs
from adjudge.plan.ops import Function, Plan
from adjudge.plan.trace import Trace

RowMap = Callable[[Floats], Floats]

_ACTIVATIONS: dict[str, Function | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}
_NORM_EPSILON = 1e-5  # torch's defaults, which the modules cannot change
_LEAST_LENGTH = 1e-12


class PooledHead:
    """An encoder's plan, and the modules that make vectors of its outputs."""

    def __init__(
        self,
        architecture: EncoderConfig,
        weights: Weights,
        pooling: Pooling,
        chain: Sequence[tuple[VectorModule, Path]],
        has_prompts: bool,
    ) -> None:
        self.modes = pooling.modes
        self.skips_prompt = has_prompts and not pooling.include_prompt
        self.pools_in_plan = set(self.modes) <= {"cls", "mean"} and not self.skips_prompt
        self.plan = self._trace(architecture, Scope(Trace(), weights))
        self.width, self.parameters = len(self.modes) * architecture.width, weights.parameters
        self.normalizes = bool(chain) and isinstance(chain[-1][0], Normalize)
        self._layers = [self._layer(*link) for link in chain[: len(chain) - self.normalizes]]

    def pool(self, outputs: Outputs, prompt_tokens: int) -> Outputs:
        """Return a row for each mode, from one text's outputs. `prompt_tokens` includes the leading special ones."""
        if self.pools_in_plan:
            return outputs
        [states] = outputs
        first = min(prompt_tokens, len(states) - 1) if self.skips_prompt else 0
        return tuple(_pooled(mode, states[first:], first)[None] for mode in self.modes)

    def vectors(self, pooled: Sequence[Outputs]) -> Floats:
        """Return [texts, width], before any last Normalize."""
        parts = [np.concatenate(rows) for rows in zip(*pooled, strict=True)]
        x = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        for layer in self._layers:
            x = layer(x)
        return x

    def _trace(self, architecture: EncoderConfig, scope: Scope) -> Plan:
        trace = scope.trace
        if self.pools_in_plan and self.modes == ("cls",):
            return trace.plan(architecture.hidden_states(scope, selected_only=True))
        states = architecture.hidden_states(scope)
        if not self.pools_in_plan:
            return trace.plan(states)
        return trace.plan(*(trace.mean_rows(states) if m == "mean" else trace.gather_rows(states) for m in self.modes))

    def _layer(self, module: VectorModule, folder: Path) -> RowMap:
        """Return a module's function, and note the width and the parameters that it adds."""
        if isinstance(module, Normalize):
            return unit_rows
        weights, width = _module_weights(folder), self.width

        def take(name: str, *shape: int) -> Floats:
            return np.ascontiguousarray(weights.take(name, *shape).to_float32())

        layer: RowMap
        if isinstance(module, LayerNorm):
            layer = partial(_layer_norm, take("norm.weight", width), take("norm.bias", width))
        else:
            assert isinstance(module, Dense)
            self.width = out = module.out_features
            bias = take("linear.bias", out) if module.bias else np.zeros(out, np.float32)
            layer = partial(
                _dense, take("linear.weight", out, width), bias, activation(module.activation_function, folder)
            )
            if module.use_residual:
                layer = partial(_with_residual, layer, None if out == width else take("residual.weight", out, width))
        weights.refuse_leftovers()
        self.parameters += weights.parameters
        return layer


def activation(torch_class: str, where: Path) -> RowMap:
    """Return the function of the torch module that a config names by its class's path."""
    name = torch_class.rpartition(".")[2]
    if not torch_class.startswith("torch.") or name not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise CheckpointError(f"{where} has the activation {quote(torch_class, 120)}; adjudge runs torch's {known}")
    function = _ACTIVATIONS[name]
    return np.asarray if function is None else partial(activated, function)


def activated(function: Function, x: Floats) -> Floats:
    return FUNCTIONS[function](x.astype(np.float64)).astype(np.float32)


def unit_rows(x: Floats) -> Floats:
    lengths = np.sqrt(np.einsum("ij,ij->i", x, x))
    unit: Floats = x / np.maximum(lengths, _LEAST_LENGTH)[:, None]
    return unit


def products(x: Floats, weight: Floats) -> Floats:
    """Return x times the transposed weight."""
    result: Floats = np.einsum("ij,kj->ik", x, weight)
    return result


def _pooled(mode: PoolingMode, states: Floats, first_position: int) -> Floats:
    if mode in ("cls", "lasttoken"):
        row = states[0 if mode == "cls" else -1]
    elif mode == "max":
        row = states.max(axis=0)
    elif mode == "weightedmean":
        row = np.average(states, axis=0, weights=first_position + np.arange(1.0, len(states) + 1))
    else:
        row = states.sum(axis=0, dtype=np.float64) / (len(states) if mode == "mean" else np.sqrt(len(states)))
    return np.array(row, np.float32)  # a copy, so that the batch's states can go


def _dense(weight: Floats, bias: Floats, function: RowMap, x: Floats) -> Floats:
    return function(products(x, weight) + bias)


def _with_residual(layer: RowMap, projection: Floats | None, x: Floats) -> Floats:
    return layer(x) + (x if projection is None else products(x, projection))


def _layer_norm(weight: Floats, bias: Floats, x: Floats) -> Floats:
    spread = np.sqrt(x.var(axis=1, keepdims=True) + _NORM_EPSILON)
    normed: Floats = (x - x.mean(axis=1, keepdims=True)) / spread * weight + bias
    return normed


def _module_weights(folder: Path) -> Weights:
    path = folder / PICKLED_WEIGHTS
    if (folder / SINGLE_FILE).exists() or not path.exists():
        return open_weights(folder)
    tensors = read_pickle(path)
    if not isinstance(tensors, dict) or not all(
        isinstance(n, str) and isinstance(t, Tensor) for n, t in tensors.items()
    ):
        raise damaged(path, "it does not hold tensors by name")
    return Weights(path, tensors)
