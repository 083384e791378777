"""Laya: ModernBERT, a few plain transformer layers, a scorer for the option markers, and the act head."""

import math
from dataclasses import dataclass

import numpy as np

from adjudge.checkpoint.weights.tensor import Floats, Weights
from adjudge.models.blocks import Scope, feed_forward, layer_norm, linear
from adjudge.models.modernbert import ModernBertConfig, encoder
from adjudge.plan.ops import Plan, Value
from adjudge.plan.trace import Trace

TYPES = "types"  # the input that holds the question's type, for every token

_QUESTION_TYPES = 3
_HEAD_SIZE = 64
_ACT_WIDTH = 256
_ACT_FEATURES = 4

# Beyond 6, GELU is 0 or x to within 1e-8. Lines of 1/512 are within 4e-7 of it, which is float32's own error there.
_GELU_RANGE = 6
_GELU_STEPS = 512


@dataclass(frozen=True, eq=False)
class ActHead:
    """What is left of the act head after the plan. It needs a softmax over one question's options, and is tiny."""

    feature_weight: Floats  # [features, _ACT_WIDTH]
    weight: Floats  # [actions, _ACT_WIDTH]
    bias: Floats  # [actions]

    def logits(self, projected: Floats, shares: list[float]) -> list[float]:
        """`projected` is the plan's second output at the first token; `shares` is the softmax without temperature."""
        count = max(len(shares), 2)
        best, second = sorted([*shares, 0.0], reverse=True)[:2]
        entropy = -sum([share * math.log(max(share, 1e-9)) for share in shares]) / math.log(count)
        # These products are far too small to wake BLAS threads, which would spin against the kernels' own.
        x = np.dot(np.array((best, best - second, entropy, count / 255), np.float32), self.feature_weight)
        x += projected
        logits: list[float] = (self.weight.dot(_gelu(x)) + self.bias).tolist()
        return logits


def _gelu_segments() -> tuple[Floats, Floats]:
    """The line through each step of GELU, as offsets and slopes. The first is y = 0, and the last y = x."""
    xs = np.arange(2 * _GELU_RANGE * _GELU_STEPS + 1) / _GELU_STEPS - _GELU_RANGE
    ys = xs * (1 + np.fromiter(map(math.erf, xs / math.sqrt(2)), np.float64)) / 2
    slopes = np.diff(ys) * _GELU_STEPS
    return np.r_[0, (ys[:-1] - slopes * xs[:-1])[1:], 0].astype(np.float32), np.r_[0, slopes[1:], 1].astype(np.float32)


_GELU_OFFSETS, _GELU_SLOPES = _gelu_segments()
# An array is a faster operand than a scalar, which NumPy converts on every call.
_LOW, _HIGH, _STEPS = (np.full(_ACT_WIDTH, n, np.float32) for n in (-_GELU_RANGE, _GELU_RANGE, _GELU_STEPS))


def _gelu(x: Floats) -> Floats:
    """NumPy has no erf, and 256 calls of Python's cost as much as the rest of an answer. NaN stays NaN."""
    step = ((np.fmin(np.fmax(x, _LOW), _HIGH) - _LOW) * _STEPS).astype(np.intp)
    return _GELU_OFFSETS.take(step) + _GELU_SLOPES.take(step) * x


def laya(
    weights: Weights, config: ModernBertConfig, head_layers: int, actions: int, parallel_options: bool
) -> tuple[Plan, ActHead | None]:
    """Trace Laya. A sequence selects its first token and its markers.

    The outputs are [selected, 1], and [selected, 256] for the act head. With no `actions` there is no such head.
    """
    trace = Trace()
    scope, width = Scope(trace, weights), config.hidden_size
    x = encoder(scope / "encoder", config, grouped=parallel_options)
    x = trace.add(x, trace.embed(scope.take("type_emb.weight", _QUESTION_TYPES, width), TYPES))
    for i in range(head_layers):
        x = _head_layer(scope / "head.layers" / i, x, last=i == head_layers - 1)
    if not head_layers:
        x = trace.gather_rows(x)
    scores = feed_forward(scope / "scorer.1", scope / "scorer.3", layer_norm(scope / "scorer.0", x), width, "gelu", 1)
    if not actions:
        weights.refuse_leftovers()
        return trace.plan(scores), None

    act_weight = scope.take("act_head.0.weight", _ACT_WIDTH, width + _ACT_FEATURES)
    projected = trace.linear(x, act_weight[:, :width], scope.take("act_head.0.bias", _ACT_WIDTH))
    act_head = ActHead(
        np.ascontiguousarray(act_weight[:, width:].to_float32().T),
        scope.take("act_head.2.weight", actions, _ACT_WIDTH).to_float32(),
        scope.take("act_head.2.bias", actions).to_float32(),
    )
    weights.refuse_leftovers(unused=["temperature"])  # the config's temperatures are the ones that count
    return trace.plan(scores, projected), act_head


def _head_layer(scope: Scope, x: Value, last: bool) -> Value:
    """A pre-norm layer. The last one computes keys and values for every token, and the rest for selected ones."""
    trace, width = scope.trace, x.width
    weight = scope.take("self_attn.in_proj_weight", 3 * width, width)
    bias = scope.take("self_attn.in_proj_bias", 3 * width)
    normed = layer_norm(scope / "norm1", x)
    if last:
        key, value = trace.linear(normed, weight[width:], bias[width:]).split(2)
        query = trace.linear(trace.gather_rows(normed), weight[:width], bias[:width])
        x = trace.gather_rows(x)
    else:
        query, key, value = trace.linear(normed, weight, bias).split(3)
    mixed = trace.attention(query, key, value, heads=max(1, width // _HEAD_SIZE))
    x = trace.add(x, linear(scope / "self_attn.out_proj", mixed, width))
    normed = layer_norm(scope / "norm2", x)
    return trace.add(x, feed_forward(scope / "linear1", scope / "linear2", normed, 4 * width, "relu"))
