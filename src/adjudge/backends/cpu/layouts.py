"""How each buffer is held. Where all its readers agree, it is written in the layout that a GEMM works in."""

from collections import Counter, defaultdict
from itertools import chain, pairwise

from adjudge.checkpoint.weights.formats import PLAIN_FORMATS
from adjudge.plan import ops
from adjudge.plan.ops import Plan, Value

_LINE_FLOATS = 16
_TILE_DEPTH = 32
_TILES = {"bf16": "bf16_tiles", "compensated": "split_tiles"}  # by arithmetic
_TILE_PARTS = {"bf16_tiles": 1, "split_tiles": 3}
_BEST_FIRST = ("bf16_tiles", "split_tiles", "panels", "vectors", "rows")


class Layouts:
    """One of `abi.LAYOUTS` for each buffer.

    On AMX, a GEMM writes 16 tokens of a few columns at a time. As rows those are scattered, which costs as much as the
    products themselves, so what passes between GEMMs, norms and attention stays in vectors.
    """

    def __init__(self, plan: Plan, arithmetics: dict[ops.Op, str], isa: str) -> None:
        self._arithmetics = arithmetics
        self._tile_gemms = {
            op for op in plan.ops if isa == "amx" and isinstance(op, ops.Linear) and arithmetics[op] in _TILES
        }
        self._whole = {op.out.buffer: op.out for op in plan.ops}
        self.fused_ropes = _fused_ropes(plan)
        readable: dict[int, set[str]] = defaultdict(lambda: set(_BEST_FIRST))
        for value in plan.outputs:
            readable[value.buffer] = {"rows"}
        for op in plan.ops:
            for place, value in enumerate(op.operands):
                readable[value.buffer] &= {"rows", *self._reads(op, place, value)}
        self._layouts = {
            op.out.buffer: min(readable[op.out.buffer] & {"rows", *self._writes(op)}, key=_BEST_FIRST.index)
            for op in plan.ops
        }

    def __getitem__(self, value: Value) -> str:
        return self._layouts[value.buffer]

    def stride(self, buffer: Value) -> int:
        """In floats. An odd number of cache lines, so that a column of a buffer spreads over all cache sets."""
        lines = -(-buffer.width // _LINE_FLOATS)
        tile_lines = -(-buffer.width // _TILE_DEPTH) * _TILE_PARTS.get(self[buffer], 0)
        return (max(lines, tile_lines) | 1) * _LINE_FLOATS

    def _reads(self, op: ops.Op, place: int, value: Value) -> list[str]:
        """The layouts beside rows in which the op can read its operand."""
        whole_input = place == 0 and value == self._whole[value.buffer]
        if op in self._tile_gemms:
            return ["vectors", _TILES[self._arithmetics[op]]] if whole_input else ["vectors"]
        if self._is_panel_gemm(op):
            return ["panels"] if whole_input else []
        reads_vectors = isinstance(op, ops.Attention) or op in self.fused_ropes or _norms_whole_rows(op)
        return ["vectors"] if reads_vectors else []

    def _writes(self, op: ops.Op) -> list[str]:
        """The layouts beside rows in which the op can write."""
        if op in self._tile_gemms:
            return ["vectors", *_TILE_PARTS] if op.out.width % _TILE_DEPTH == 0 else ["vectors"]
        if isinstance(op, ops.Linear):
            return ["panels"] if self._is_panel_gemm(op) and not op.residual else []
        if isinstance(op, ops.Norm):
            if not self._tile_gemms:
                return ["panels"]
            return ["vectors", *_TILE_PARTS] if _norms_whole_rows(op) else []
        if isinstance(op, ops.Attention) and op.head_size % _TILE_DEPTH == 0:
            return [*_TILE_PARTS] if self._tile_gemms else []
        return []

    def _is_panel_gemm(self, op: ops.Op) -> bool:
        return isinstance(op, ops.Linear) and op.weight.format in PLAIN_FORMATS and self._arithmetics[op] == "fp32"


def _fused_ropes(plan: Plan) -> set[ops.Op]:
    """The RoPE ops that only the next op reads, an attention, which then turns queries and keys as it reads them.

    The values must share the buffer of what is turned, or the arena might give its place to the attention's output.
    """
    reads = Counter(value.buffer for value in chain(plan.outputs, *(op.operands for op in plan.ops)))
    return {
        rope
        for rope, attention in pairwise(plan.ops)
        if isinstance(rope, ops.Rope)
        and isinstance(attention, ops.Attention)
        and rope.head_size == attention.head_size
        and [attention.query, attention.key] == rope.out.split(2)
        and attention.value.buffer == rope.x.buffer
        and reads[rope.out.buffer] == 2
    }


def _norms_whole_rows(op: ops.Op) -> bool:
    return isinstance(op, ops.Norm) and op.weight.size == op.x.width
