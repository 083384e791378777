"""A plan as steps: a kernel's source, and the buffers that it is given."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import jinja2
import numpy as np

from adjudge.backends.webgpu import tuning
from adjudge.backends.webgpu.adapters import Adapter
from adjudge.backends.webgpu.memory import Activations, DeviceMatrix, MatrixLayout, WeightBuffers
from adjudge.backends.webgpu.staging import FIRST_GROUP, AttentionTiles, Input, Selected, Staging
from adjudge.backends.webgpu.submissions import Dispatch
from adjudge.backends.webgpu.tuning import ceil_div
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.errors import DeviceError
from adjudge.plan import ops
from adjudge.plan.batch import Batch
from adjudge.plan.ops import GROUPS, POSITIONS, Plan, RowKind
from adjudge.plan.relative import RelativeAttention, with_relative_tables

OPS = (
    *(ops.Embed, ops.GatherRows, ops.MeanRows, ops.Linear, ops.Norm),
    *(ops.Add, ops.Mul, ops.Activation, ops.Rope, ops.Attention),
)
STAGED = "batch"  # the buffer that `Staging` fills

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("kernels")),
    line_statement_prefix="#",
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
)


@dataclass(frozen=True)
class _Launch:
    """Runs one of its steps. Launches with equal keys have equal grids, so a batch works each out once."""

    steps: tuple[int, ...]
    key: object
    choose: Callable[[Batch], Dispatch]  # whose step counts among these


class ShaderProgram:
    """Making one uploads the weights."""

    def __init__(self, plan: Plan, adapter: Adapter, precision: str, weights: WeightBuffers) -> None:
        plan = with_relative_tables(plan)
        self.activations = Activations(plan)
        self.staging = Staging()
        self.steps: list[tuple[str, list[str]]] = []
        self._adapter, self._half, self._weights = adapter, precision == "fp16", weights
        self._launches: list[_Launch] = []
        for op in plan.ops:
            self._lower(op)

    def dispatches(self, batch: Batch) -> list[Dispatch]:
        """Steps and their grids, in order."""
        chosen: dict[object, Dispatch] = {}
        dispatches = []
        for launch in self._launches:
            if launch.key not in chosen:
                chosen[launch.key] = launch.choose(batch)
            which, across, down, flops = chosen[launch.key]
            dispatches.append(Dispatch(launch.steps[which], across, down, flops))
        return dispatches

    def _lower(self, op: ops.Op) -> None:
        values, weight, section = self.activations, self._weights.whole, self.staging.include
        match op:
            case ops.Embed():
                for rows, piece in self._weights.pieces(op.table).items():
                    self._map(op, {"table": piece}, ids=section(Input(op.source)), piece=rows, scale=op.scale)
            case ops.GatherRows() | ops.MeanRows():
                self._map(op, {"x": values[op.x]}, selected=section(Selected()))
            case ops.Add() | ops.Mul():
                self._map(op, {"x": values[op.x], "y": values[op.y]})
            case ops.Activation():
                self._map(op, {"x": values[op.x]}, function=op.function)
            case ops.Rope():
                if op.interleaved or op.table.shape[1] != op.head_size:
                    raise self._refusal("its RoPE does not turn the two halves of a head")
                half = op.head_size // 2
                reads = {"x": values[op.x].in_runs(half), "table": weight(op.table).in_runs(half)}
                self._map(op, reads, half, positions=section(Input(POSITIONS)))
            case ops.Norm():
                self._norm(op)
            case ops.Linear():
                reads = self._tensors(weight=op.weight, bias=op.bias, gate=op.gate, gate_bias=op.gate_bias)
                reads |= {"residual": values[op.residual]} if op.residual else {}
                self._product(op, reads, 1, op.function)
            case ops.HeadLinear():
                self._product(op, self._tensors(weight=op.weight), op.heads, None)
            case ops.Attention():
                self._attention(op)

    def _map(self, op: ops.Op, reads: dict[str, DeviceMatrix], run: int | None = None, **settings: object) -> None:
        """A thread for every four values of the result."""
        run = run or op.out.width
        quads = op.out.width // run * ceil_div(run, 4)
        step = self._step("map", op, reads, run, op_name=type(op).__name__, quads=quads, **settings)
        self._launch_by_rows(step, op.out.rows, ceil_div(quads, tuning.ROW_THREADS))

    def _norm(self, op: ops.Norm) -> None:
        run = op.weight.size
        reads = {"x": self.activations[op.x].in_runs(run), **self._tensors(weight=op.weight, bias=op.bias)}
        step = self._step("norm", op, reads, run, epsilon=op.epsilon, centered=op.centered)
        self._launch_by_rows(step, op.out.rows, op.out.width // run)

    def _product(
        self,
        op: ops.Linear | ops.HeadLinear,
        others: dict[str, DeviceMatrix],
        heads: int,
        function: ops.Function | None,
    ) -> None:
        kind, width, depth, gated = op.out.rows, op.out.width // heads, op.x.width // heads, "gate" in others
        reads = {"x": self.activations[op.x].in_runs(depth), **others}
        # The selected rows are few and their error goes straight to the answer: one tile serves them, in float32.
        tiles = tuning.tiles_of(self._adapter)[0 if kind is RowKind.TOKENS else -1 :]
        half = self._half and kind is RowKind.TOKENS
        step = partial(self._step, "linear", op, reads, width, function=function, half=half)

        def choose(batch: Batch) -> Dispatch:
            rows = batch.rows(kind)
            tile = tuning.best_tile(self._adapter, tiles, rows, op.out.width, gated)
            across, down = tile.grid(rows, width, gated)
            return Dispatch(tiles.index(tile), across, down * heads, 2 * tile.rows * depth * op.out.width * (1 + gated))

        key = kind, heads, width, depth, gated
        self._launches.append(_Launch(tuple(step(tile=tile) for tile in tiles), key, choose))

    def _attention(self, op: ops.Attention) -> None:
        if op.head_size > tuning.LARGEST_HEAD:
            raise self._refusal(f"its attention heads have over {tuning.LARGEST_HEAD} values")
        tiles = AttentionTiles(op.out.rows, tuning.attention_queries(op.head_size), op.window, op.causal)
        operands = {"query": op.query, "key": op.key, "value": op.value}
        reads = {name: self.activations[value].in_runs(op.head_size) for name, value in operands.items()}
        section, heads = self.staging.include, op.out.width // op.head_size
        sections = {
            "tiles": section(tiles),
            "positions": section(Input(POSITIONS)),
            "groups": section(Input(GROUPS)) if op.grouped else None,
            "selected": section(Selected()) if op.out.rows is RowKind.SELECTED else None,
        }
        reach = 0
        if isinstance(op, RelativeAttention) and op.distances:
            reach, reads["distances"] = op.distances.shape[0] // 2, self._weights.whole(op.distances)
            terms = {"query_terms": op.query_terms, "key_terms": op.key_terms}
            reads |= {name: self.activations[x].in_runs(x.width // heads) for name, x in terms.items() if x}
        step = self._step("attention", op, reads, op.head_size, mask=tiles, scale=op.scale, reach=reach, **sections)

        def choose(batch: Batch) -> Dispatch:
            longest = int(np.diff(batch.offsets[RowKind.TOKENS]).max())
            return Dispatch(0, tiles.count(batch), heads, 4 * tiles.queries * longest * op.out.width)

        self._launches.append(_Launch((step,), (tiles, heads, op.head_size), choose))

    def _launch_by_rows(self, step: int, kind: RowKind, across: int) -> None:
        def choose(batch: Batch) -> Dispatch:
            return Dispatch(0, across, ceil_div(batch.rows(kind), tuning.ROWS))

        self._launches.append(_Launch((step,), (kind, across), choose))

    def _tensors(self, **tensors: Tensor | None) -> dict[str, DeviceMatrix]:
        return {name: self._weights.whole(tensor) for name, tensor in tensors.items() if tensor}

    def _step(self, kernel: str, op: ops.Op, reads: dict[str, DeviceMatrix], run: int, **settings: object) -> int:
        out = self.activations[op.out].in_runs(run)
        layouts = tuple((name, matrix.layout) for name, matrix in reads.items())
        source = _source(kernel, out.layout, layouts, kind=int(op.out.rows), **settings)
        self.steps.append((source, [out.buffer, STAGED, *(matrix.buffer for matrix in reads.values())]))
        return len(self.steps) - 1

    def _refusal(self, problem: str) -> DeviceError:
        return DeviceError(f"the {self._adapter.api} backend cannot run this model: {problem}")


@cache
def _source(kernel: str, out: MatrixLayout, reads: tuple[tuple[str, MatrixLayout], ...], **settings: object) -> str:
    """Sizes are constants in it, so the layers of a model share their kernels."""
    sizes = {"ROWS": tuning.ROWS, "ROW_THREADS": tuning.ROW_THREADS, "FIRST_GROUP": FIRST_GROUP}
    return _TEMPLATES.get_template(f"{kernel}.wgsl").render(out=out, reads=dict(reads), **sizes, **settings)
