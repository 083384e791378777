"""A layer's experts, which a file holds as one tensor for each or as stacks."""

from adjudge.models.decoders.scope import DecoderScope
from adjudge.plan.ops import Value

_NAMES = ("gate_proj", "up_proj", "down_proj")


def experts(
    scope: DecoderScope, x: Value, routes: Value, count: int, inner: int, names: tuple[str, str, str] = _NAMES
) -> Value:
    """`names` are those of one expert's gate, up and down matrices."""
    shapes = (inner, x.width), (inner, x.width), (x.width, inner)
    if "gate_up_proj" in scope:
        both, down = scope.take("gate_up_proj", count, 2 * inner, x.width), scope.take("down_proj", count, *shapes[2])
        matrices = [(both[e][:inner], both[e][inner:], down[e]) for e in range(count)]
    elif scope.gguf:
        gate, up, down = (scope.take(name, count, *shape) for name, shape in zip(_NAMES, shapes, strict=True))
        matrices = [(gate[e], up[e], down[e]) for e in range(count)]
    else:
        matrices = []
        for e in range(count):
            gate, up, down = (scope.take(f"{e}.{n}.weight", *shape) for n, shape in zip(names, shapes, strict=True))
            matrices.append((gate, up, down))
    return scope.trace.experts(x, routes, *zip(*matrices, strict=True))
