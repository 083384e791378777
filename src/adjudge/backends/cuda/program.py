"""A plan as kernel launches. Nothing here waits for the device or reads from it, so a graph can record all of it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from adjudge.backends.cuda.cache import DeviceCache
from adjudge.backends.cuda.device import Device
from adjudge.backends.cuda.fusion import Form, FusedOp, PreparedHeads, Schedule, schedule
from adjudge.backends.cuda.kernels.attention import RelativeTables, attention
from adjudge.backends.cuda.kernels.columns import gather_columns
from adjudge.backends.cuda.kernels.delta import gated_delta
from adjudge.backends.cuda.kernels.experts import mix_experts, route, sort_pairs, tile_fields
from adjudge.backends.cuda.kernels.formats import Target
from adjudge.backends.cuda.kernels.gemm import exact_gemm
from adjudge.backends.cuda.kernels.gemv import Epilogue, gemv
from adjudge.backends.cuda.kernels.heads import HeadSource, prepare_heads
from adjudge.backends.cuda.kernels.mean import mean_rows
from adjudge.backends.cuda.kernels.paged import Paging, paged_attention, write_cache
from adjudge.backends.cuda.kernels.recurrent import Recurrence, causal_conv
from adjudge.backends.cuda.kernels.rope import rope
from adjudge.backends.cuda.kernels.rowwise import Normalization, rowwise
from adjudge.backends.cuda.kernels.stored import Stored, look_up
from adjudge.backends.cuda.kernels.stored_gemm import Pairs, stored_gemm
from adjudge.backends.cuda.modes import Mode
from adjudge.backends.cuda.staging import StagingLayout
from adjudge.backends.cuda.tuning import GEMV_ROWS
from adjudge.backends.cuda.weights import DeviceWeights, padded
from adjudge.checkpoint.weights.formats import PLAIN_FORMATS
from adjudge.plan import ops
from adjudge.plan.ops import GROUPS, POSITIONS, Plan, RowKind, Value
from adjudge.plan.relative import RelativeAttention, with_relative_tables


@dataclass
class _Run:
    layout: StagingLayout
    staged: torch.Tensor  # the batch, on the device
    cache: DeviceCache | None
    schedule: Schedule
    buffers: dict[int, Target] = field(default_factory=dict)
    products: dict[ops.Linear, torch.Tensor] = field(default_factory=dict)  # of joined ops, until each has its turn

    def input(self, name: str) -> torch.Tensor:
        return self.staged[self.layout.inputs[name]]

    def selected(self) -> torch.Tensor:
        return self.staged[self.layout.selected]

    def tiles(self, kind: RowKind) -> torch.Tensor:
        return self.staged[self.layout.tiles[kind]]

    def count(self, kind: RowKind) -> torch.Tensor:
        return self.staged[self.layout.counts[kind]]

    def most(self, kind: RowKind) -> int:
        return self.layout.bucket.most(kind)

    def paging(self, op: ops.Op) -> Paging:
        pages, tables = self.staged[self.layout.pages], self.staged[self.layout.tables]
        return Paging(self._share(op), pages, tables, self.input(POSITIONS))

    def recurrence(self, op: ops.Op) -> Recurrence:
        slots = self.staged[self.layout.slots]
        return Recurrence(self._share(op), slots, self.input(POSITIONS), self.tiles(RowKind.TOKENS))

    def _share(self, op: ops.Op) -> torch.Tensor:
        assert self.cache is not None
        return self.cache.shares[op]


class Program:
    def __init__(self, plan: Plan, mode: Mode, device: Device) -> None:
        plan = with_relative_tables(plan)
        head_size = max((op.head_size for op in plan.ops if isinstance(op, ops.Attention)), default=0)
        self.tuning = device.tune(mode, head_size)
        self._outputs = plan.outputs
        self._device = device
        self._operand_type = getattr(torch, mode.operand)
        self._mode = mode
        self._schedules = {gemvs: schedule(plan, gemvs) for gemvs in (False, True)}
        self._weights = DeviceWeights(plan, mode, device)

    def launch(self, layout: StagingLayout, staged: torch.Tensor, cache: DeviceCache | None) -> list[torch.Tensor]:
        """The plan's outputs, dense and with the bucket's padding rows."""
        run = _Run(layout, staged, cache, self._schedules[layout.bucket.tokens <= GEMV_ROWS])
        for fused in run.schedule.fused_ops:
            self._launch(fused, run)
            for buffer in fused.frees:  # torch hands their memory to later ops
                run.buffers.pop(buffer, None)
        return [self._dense(self._read(run, value)) for value in self._outputs]

    def _launch(self, fused: FusedOp, run: _Run) -> None:
        op, tuning, weights = fused.op, self.tuning, self._weights
        if isinstance(op, ops.Linear):
            (self._gemv if op in run.schedule.gemvs else self._linear)(op, fused, run)
            return
        if isinstance(op, ops.HeadLinear):
            self._keep(run, op.out, self._stored_gemm(op.x, weights.stored[op][0], run, op.out.width, op.heads))
            return
        out, norm = self._allocate(run, op.out), self._norm(run, fused.norm)
        match op:
            case ops.Embed() if op.table.format in PLAIN_FORMATS:
                rowwise(tuning, out, self._table(op), index=run.input(op.source), scale=op.scale, norm=norm)
            case ops.Embed():
                rows = self._device.empty((1, len(run.input(op.source)), op.out.width), torch.float32)
                look_up(tuning, rows, weights.stored[op][0], run.input(op.source))
                rowwise(tuning, out, rows, scale=op.scale, norm=norm)
            case ops.GatherRows():
                rowwise(tuning, out, self._read(run, op.x), index=run.selected(), norm=norm)
            case ops.Norm():
                rowwise(tuning, Target(), self._read(run, op.x), norm=self._norm(run, op, out))
            case ops.Add():
                rowwise(tuning, out, self._read(run, op.x), residual=self._read(run, op.y), norm=norm)
            case ops.Mul():
                rowwise(tuning, out, self._read(run, op.x), gate=self._read(run, op.y), norm=norm)
            case ops.Activation():
                rowwise(tuning, out, self._read(run, op.x), function=op.function, norm=norm)
            case ops.Rope():
                rope(tuning, out, self._read(run, op.x), None, self._table(op), run.input(POSITIONS), op)
            case ops.MeanRows():
                tiles = run.tiles(RowKind.SELECTED)
                mean_rows(out, self._read(run, op.x), tiles, run.layout.tile_queries, len(run.selected()))
            case ops.Attention():
                operands = [self._read(run, value, Form.OPERAND) for value in (op.query, op.key, op.value)]
                selected = run.selected() if op.query.rows is RowKind.SELECTED else None
                tiles, groups = run.tiles(op.query.rows), run.input(GROUPS) if op.grouped else None
                positions, relative = run.input(POSITIONS), self._relative_tables(op, run)
                attention(tuning.attention, out, op, operands, tiles, selected, positions, groups, relative)
            case PreparedHeads():
                self._prepare_heads(op, run, out)
            case ops.CachedAttention():
                query, kind, paging = self._read(run, op.query, Form.OPERAND), op.query.rows, run.paging(op)
                selected, empty = run.selected() if kind is RowKind.SELECTED else None, self._device.empty
                if op not in run.schedule.prepared:
                    key, value = (self._read(run, value, Form.OPERAND) for value in (op.key, op.value))
                    write_cache(tuning, op, paging, key, value, run.count(RowKind.TOKENS))
                paged_attention(tuning, out, op, paging, query, run.tiles(kind), selected, run.most(kind), empty)
            case ops.CausalConv():
                causal_conv(tuning, out, self._read(run, op.x), weights.vectors[op.weight], run.recurrence(op))
            case ops.GatedDelta():
                operands = [self._read(run, value) for value in op.operands]
                gated_delta(tuning, out, op, operands, [weights.vectors[v] for v in op.tensors], run.recurrence(op))
            case ops.GatherColumns():
                gather_columns(tuning, out, weights.indices[op], *(self._read(run, value) for value in op.operands))
            case ops.Route():
                route(tuning, out, op, self._read(run, op.x), weights.vectors.get(op.bias))
            case ops.Experts():
                self._experts(op, run, out)

    def _linear(self, op: ops.Linear, fused: FusedOp, run: _Run) -> None:
        vectors = self._weights.vectors
        product = self._share_of_product(op, run, self._gemm)
        x = product[:, :, : op.out.width]
        gate = None if op.gate is None else product[:, :, padded(op.out.width) :]

        bare = not (op.bias or op.function or op.gate or op.residual or fused.norm)
        if bare and len(x) == 1 and self._forms(run, op.out) == {Form.WIDE}:  # the product is the result, but for RoPE
            run.buffers[op.out.buffer] = out = Target(x)
            if fused.rope is None:
                return
            x = x[:, :, : fused.rope.x.width]
        else:
            out = self._allocate(run, op.out)
        if fused.rope is not None:
            rope(self.tuning, out, x, vectors.get(op.bias), self._table(fused.rope), run.input(POSITIONS), fused.rope)
        else:
            rowwise(
                self.tuning,
                out,
                x,
                bias=vectors.get(op.bias),
                function=op.function,
                gate=gate,
                gate_bias=vectors.get(op.gate_bias),
                residual=None if op.residual is None else self._read(run, op.residual),
                norm=self._norm(run, fused.norm),
            )

    def _gemv(self, op: ops.Linear, fused: FusedOp, run: _Run) -> None:
        if op not in self._weights.joined:
            vectors, residual = self._weights.vectors, op.residual and self._read(run, op.residual)
            epilogue = Epilogue(vectors.get(op.bias), op.function, bool(op.gate), vectors.get(op.gate_bias), residual)
            self._launch_gemv(op, run, self._allocate(run, op.out), self._weights.stored[op][0], epilogue)
            return
        self._keep(run, op.out, self._share_of_product(op, run, self._joined_gemv)[:, :, : op.out.width])

    def _keep(self, run: _Run, value: Value, product: torch.Tensor) -> None:
        """Make a product the value, without a copy if it is read as it is."""
        if len(product) == 1 and self._forms(run, value) == {Form.WIDE}:
            run.buffers[value.buffer] = Target(product)
        else:
            rowwise(self.tuning, self._allocate(run, value), product)

    def _joined_gemv(self, op: ops.Linear, run: _Run) -> torch.Tensor:
        matrix, bias, _ = self._weights.joined[op]
        product = self._device.empty((1, run.layout.bucket.rows(op.x.rows), len(matrix.fields.low)), torch.float32)
        self._launch_gemv(op, run, Target(product), matrix, Epilogue(bias))
        return product

    def _launch_gemv(self, op: ops.Linear, run: _Run, out: Target, matrix: Stored, epilogue: Epilogue) -> None:
        norm, kind = run.schedule.gemvs[op], op.x.rows
        x = self._read(run, norm.x if norm else op.x)
        gemv(self.tuning, out, x, self._norm(run, norm, Target()), matrix, epilogue, run.count(kind), run.most(kind))

    def _share_of_product(
        self, op: ops.Linear, run: _Run, multiply: Callable[[ops.Linear, _Run], torch.Tensor]
    ) -> torch.Tensor:
        """Return the op's product, from its first column on. The first of joined ops multiplies for them all."""
        if op not in self._weights.joined:
            return multiply(op, run)
        if op not in run.products:
            product = multiply(op, run)
            run.products = {each: product[:, :, start:] for each, start in self._weights.joined[op].starts.items()}
        return run.products.pop(op)

    def _gemm(self, op: ops.Linear, run: _Run) -> torch.Tensor:
        """Every product is float32. Given a 16-bit one, cuBLAS may add its partial sums in 16 bits too."""
        if op in self._weights.matrices:
            weights = self._weights.matrices[op]
        else:
            joined = self._weights.joined.get(op)
            stored = joined.matrix if joined else self._weights.stored[op][0]
            matrix = stored.fields.low
            if self._mode.exact or matrix.dtype != self._operand_type:
                return self._stored_gemm(op.x, stored, run, len(matrix))
            weights = [matrix.T]  # cuBLAS reads it as it is stored
        x = self._read(run, op.x, Form.OPERAND)
        rows, (depth, width) = x.shape[1], weights[0].shape
        if self._mode.exact:
            parts = self.tuning.depth_parts(self.tuning.gemm_tile(rows, width), rows, width, depth)
            product = self._device.empty((parts, rows, width), torch.float32)
            exact_gemm(self.tuning, product, x, *weights)
        else:
            product = self._device.empty((1, rows, width), torch.float32)
            self._device.multiply(product[0], x[0], *weights)
        return product

    def _stored_gemm(self, value: Value, weight: Stored, run: _Run, width: int, heads: int = 1) -> torch.Tensor:
        x, most = self._read(run, value, Form.OPERAND), run.most(value.rows)
        tile = self.tuning.stored_tile(most)
        parts = self.tuning.depth_parts(tile, most, width, weight.depth)
        product = self._device.empty((parts, x.shape[1], width), torch.float32)
        stored_gemm(self.tuning, tile, product, x, weight, run.count(value.rows), most, heads)
        return product

    def _relative_tables(self, op: ops.Attention, run: _Run) -> RelativeTables:
        if not isinstance(op, RelativeAttention):
            return RelativeTables()
        terms = (None if value is None else self._read(run, value) for value in (op.query_terms, op.key_terms))
        return RelativeTables(self._weights.vectors[op.distances], *terms)

    def _prepare_heads(self, op: PreparedHeads, run: _Run, out: Target) -> None:
        query, key = (
            HeadSource(self._read(run, value), self._norm(run, norm, Target()))
            for value, norm in ((op.query, op.query_norm), (op.key, op.key_norm))
        )
        value, paging, count = self._read(run, op.value), run.paging(op.attention), run.count(RowKind.TOKENS)
        table = self._table(op.rope)
        prepare_heads(self.tuning, out, op, query, key, value, table, paging, count, self._mode.split)

    def _experts(self, op: ops.Experts, run: _Run, out: Target) -> None:
        tuning, empty, (gate, up, down) = self.tuning, self._device.empty, self._weights.stored[op]
        x, routes = self._read(run, op.x, Form.OPERAND), self._read(run, op.routes)
        count, most, experts, chosen = run.count(op.x.rows), run.most(op.x.rows), len(op.gate), op.routes.width // 2
        rows, tile = x.shape[1] * chosen, tuning.expert_tile(most, chosen / experts)
        pairs = Pairs(chosen, routes)
        if tile.rows > 1:
            order, tiles = (empty((size,), torch.int32) for size in (rows, tile_fields(rows, experts, tile.rows)))
            pairs = Pairs(chosen, None, order, tiles)
            sort_pairs(tuning, pairs, routes, count, experts, tile.rows)

        gated, factors = empty((2, 1, rows, down.depth), torch.float32)
        stored_gemm(tuning, tile, gated, x, gate, count, most, pairs=pairs)
        stored_gemm(tuning, tile, factors, x, up, count, most, pairs=pairs)
        inner = empty((len(x), rows, down.depth), x.dtype)
        rowwise(tuning, Target(None, inner), gated, function="silu", gate=factors)
        results = empty((1, rows, op.out.width), torch.float32)
        stored_gemm(tuning, tile, results, inner, down, count, most, pairs=pairs)
        mix_experts(tuning, out, results, routes, most)

    def _table(self, op: ops.Embed | ops.Rope) -> torch.Tensor:
        """A plain one."""
        return self._weights.stored[op][0].fields.low[None]

    def _norm(self, run: _Run, op: ops.Norm | None, out: Target | None = None) -> Normalization:
        if op is None:
            return Normalization()
        vectors = self._weights.vectors
        out = self._allocate(run, op.out) if out is None else out
        return Normalization(vectors[op.weight], vectors.get(op.bias), op.epsilon, out, op.centered)

    def _allocate(self, run: _Run, value: Value) -> Target:
        forms, shape = self._forms(run, value), (run.layout.bucket.rows(value.rows), value.width)
        run.buffers[value.buffer] = target = Target(
            self._device.empty((1, *shape), torch.float32) if Form.WIDE in forms else None,
            self._device.empty((1 + self._mode.split, *shape), self._operand_type) if Form.OPERAND in forms else None,
        )
        return target

    def _read(self, run: _Run, value: Value, form: Form = Form.WIDE) -> torch.Tensor:
        target = run.buffers[run.schedule.homes.get(value.buffer, value.buffer)]
        matrix = target.wide if self._stored_as(form) is Form.WIDE else target.operand
        assert matrix is not None
        return matrix[:, :, value.column : value.column + value.width]

    def _forms(self, run: _Run, value: Value) -> set[Form]:
        return set(map(self._stored_as, run.schedule.forms[value.buffer]))

    def _stored_as(self, form: Form) -> Form:
        return Form.WIDE if self._operand_type == torch.float32 else form

    def _dense(self, matrix: torch.Tensor) -> torch.Tensor:
        if not matrix.is_contiguous():
            dense = self._device.empty(matrix.shape, torch.float32)
            rowwise(self.tuning, Target(dense), matrix)
            matrix = dense
        return matrix[0]
