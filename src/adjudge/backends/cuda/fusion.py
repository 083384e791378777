"""A plan as fused ops: each is one kernel, after a GEMM if its op is linear.

A fused op writes its result in the forms in which it is read later, so nothing is converted in a pass of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby

from adjudge.backends.executor import has_cache
from adjudge.checkpoint.weights.formats import PLAIN_FORMATS
from adjudge.plan import ops
from adjudge.plan.ops import Plan, Value
from adjudge.plan.relative import RelativeAttention

Readers = dict[int, list[tuple[ops.Op | None, Value]]]  # by buffer. None reads an output of the plan


class Form(Enum):
    WIDE = auto()  # float32
    OPERAND = auto()  # as the precision's GEMMs take it


@dataclass(frozen=True, eq=False)
class PreparedHeads(ops.Op):
    """All that lies between a decoder's projections and its attention: norms of heads, RoPE and the cache write.

    `out` is the rotated queries.
    """

    query: Value
    key: Value
    value: Value
    query_norm: ops.Norm | None
    key_norm: ops.Norm | None
    rope: ops.Rope  # the queries', which turns as the keys' does
    attention: ops.CachedAttention


@dataclass(frozen=True, eq=False)
class FusedOp:
    op: ops.Op
    norm: ops.Norm | None  # of the op's whole result
    rope: ops.Rope | None  # of the first columns of a linear op's result, in place
    frees: tuple[int, ...]  # the buffers that no later one reads


@dataclass(frozen=True, eq=False)
class Schedule:
    fused_ops: tuple[FusedOp, ...]
    homes: dict[int, int]  # the buffer of a fused RoPE -> the buffer whose first columns it is
    forms: dict[int, set[Form]]  # by home buffer
    gemvs: dict[ops.Op, ops.Norm | None]  # the linear ops that are one kernel, each with the norm that it starts with
    prepared: set[ops.CachedAttention]  # those whose keys and values are in the cache before they run


_ROWWISE = (ops.Embed, ops.GatherRows, ops.Linear, ops.Add, ops.Mul, ops.Activation)
_MULTIPLYING = (ops.HeadLinear, ops.Attention, ops.CachedAttention)


def stays_stored(plan: Plan) -> Callable[[ops.Linear], bool]:
    """Return a test for the weights that keep their file's format. An encoder's plain ones are converted."""
    is_decoder = has_cache(plan)
    return lambda op: is_decoder or op.weight.format not in PLAIN_FORMATS


def joined_linears(plan: Plan) -> list[list[ops.Linear]]:
    """Return the runs of linear ops that can be one product, as queries, keys and values are."""
    is_stored = stays_stored(plan)

    def shared(op: ops.Op) -> tuple[Value, str] | None:
        if isinstance(op, ops.Linear) and is_stored(op) and not (op.function or op.gate or op.residual):
            return op.x, op.weight.format
        return None

    runs = ([op for op in run if isinstance(op, ops.Linear)] for key, run in groupby(plan.ops, shared) if key)
    return [run for run in runs if len(run) > 1]


def schedule(plan: Plan, few_rows: bool = False) -> Schedule:
    """With `few_rows`, as in a decode step, a stored matrix is a GEMV: one kernel from the norm to the residual sum."""
    readers: Readers = defaultdict(list)
    for reader, values in *((op, op.operands) for op in plan.ops), (None, plan.outputs):
        for value in values:
            readers[value.buffer].append((reader, value))
    steps = _with_prepared_heads(plan, readers)
    prepared = {op.attention for op in steps if isinstance(op, PreparedHeads)}
    gemvs = _gemvs(plan, readers) if few_rows else {}
    folded = set(gemvs.values())
    steps = [op for op in steps if op not in folded]

    groups: list[tuple[ops.Op, ops.Norm | None, ops.Rope | None]] = []
    homes: dict[int, int] = {}
    for before, op in zip((None, *steps), steps, strict=False):
        previous = None if before in gemvs else before  # no program of a GEMV has a whole row or head
        if isinstance(op, ops.Norm) and isinstance(previous, _ROWWISE) and _norms_whole_rows(previous, op):
            groups[-1] = previous, op, None
        elif isinstance(op, ops.Rope) and isinstance(previous, ops.Linear) and _rotates_in_place(previous, op, readers):
            groups[-1] = previous, None, op
            homes[op.out.buffer] = previous.out.buffer
        else:
            groups.append((op, None, None))

    forms: dict[int, set[Form]] = {op.out.buffer: set() for op in plan.ops}
    last_use: dict[int, int] = {}
    for step, (op, norm, _) in enumerate(groups):
        last_use |= dict.fromkeys((each.out.buffer for each in (op, norm) if each), step)
        for value, form in _reads(op, gemvs, prepared):
            home = homes.get(value.buffer, value.buffer)
            forms[home].add(form)
            last_use[home] = step
    for value in plan.outputs:
        home = homes.get(value.buffer, value.buffer)
        forms[home].add(Form.WIDE)
        last_use[home] = len(groups)

    frees: dict[int, list[int]] = defaultdict(list)
    for buffer, step in last_use.items():
        frees[step].append(buffer)
    fused_ops = tuple(FusedOp(*group, tuple(frees[step])) for step, group in enumerate(groups))
    return Schedule(fused_ops, homes, forms, gemvs, prepared)


def _reads(op: ops.Op, gemvs: dict[ops.Op, ops.Norm | None], prepared: Container[ops.Op]) -> list[tuple[Value, Form]]:
    if isinstance(op, ops.Linear):
        norm = gemvs.get(op)
        x = norm.x if norm else op.x, Form.WIDE if op in gemvs else Form.OPERAND
        return [x, *([(op.residual, Form.WIDE)] if op.residual else [])]
    if isinstance(op, RelativeAttention):
        terms = [(value, Form.WIDE) for value in (op.query_terms, op.key_terms) if value]
        return [*((value, Form.OPERAND) for value in (op.query, op.key, op.value)), *terms]
    if isinstance(op, ops.Experts):
        return [(op.x, Form.OPERAND), (op.routes, Form.WIDE)]
    if isinstance(op, ops.CachedAttention) and op in prepared:
        return [(op.query, Form.OPERAND)]
    return [(value, Form.OPERAND if isinstance(op, _MULTIPLYING) else Form.WIDE) for value in op.operands]


def _gemvs(plan: Plan, readers: Readers) -> dict[ops.Op, ops.Norm | None]:
    """An RMSNorm that only GEMVs read is left to them, since each of their programs reads the whole row anyway."""
    is_stored = stays_stored(plan)
    gemvs: dict[ops.Op, ops.Norm | None] = {op: None for op in plan.ops if isinstance(op, ops.Linear) and is_stored(op)}
    for norm in plan.ops:
        if isinstance(norm, ops.Norm) and _is_rms(norm, norm.x.width):
            own = [op for op, _ in readers[norm.out.buffer]]
            linears = [op for op in own if isinstance(op, ops.Linear) and op in gemvs and op.x == norm.out]
            if len(set(linears)) == len(own):
                gemvs |= dict.fromkeys(linears, norm)
    return gemvs


def _with_prepared_heads(plan: Plan, readers: Readers) -> list[ops.Op]:
    """Return the plan's ops, with one in the place of the norms and RoPEs before each attention that allows it."""
    writers = {op.out: op for op in plan.ops}
    places = {op.out.buffer: place for place, op in enumerate(plan.ops)}
    steps: list[ops.Op | None] = list(plan.ops)

    def sole_source(value: Value) -> ops.Op | None:
        return writers.get(value) if len(readers[value.buffer]) == 1 else None

    def head_norm(rope: ops.Rope) -> ops.Norm | None:
        norm = sole_source(rope.x)
        return norm if isinstance(norm, ops.Norm) and _is_rms(norm, rope.head_size) else None

    for op in plan.ops:
        if not isinstance(op, ops.CachedAttention):
            continue
        query, key = writers.get(op.query), sole_source(op.key)
        if isinstance(query, ops.GatherRows):
            query = writers.get(query.x)
        if not (isinstance(query, ops.Rope) and isinstance(key, ops.Rope) and _turn_alike(query, key, op)):
            continue
        # The queries are due before their first reader, and all three operands must exist by then.
        place = max(places[value.buffer] for value in (query.out, key.out, op.value))
        first_read = min(places[reader.out.buffer] if reader else len(steps) for reader, _ in readers[query.out.buffer])
        if place >= first_read or steps[place] not in (query, key) or steps[places[query.out.buffer]] is not query:
            continue
        query_norm, key_norm = head_norm(query), head_norm(key)
        for part in query, key, query_norm, key_norm:
            if part:
                steps[places[part.out.buffer]] = None
        sources = (query_norm or query).x, (key_norm or key).x, op.value
        steps[place] = PreparedHeads(query.out, *sources, query_norm, key_norm, query, op)
    return [op for op in steps if op]


def _turn_alike(query: ops.Rope, key: ops.Rope, attention: ops.CachedAttention) -> bool:
    same_heads = query.head_size == key.head_size == attention.head_size == attention.value_size
    return same_heads and query.table is key.table and query.interleaved == key.interleaved


def _is_rms(norm: ops.Norm, width: int) -> bool:
    return not norm.centered and norm.bias is None and norm.weight.size == width


def _norms_whole_rows(op: ops.Op, norm: ops.Norm) -> bool:
    return norm.x == op.out and norm.weight.size == op.out.width


def _rotates_in_place(linear: ops.Linear, rope: ops.Rope, readers: Readers) -> bool:
    """Whether the RoPE is the only reader of the first columns of a plain linear op's result."""
    plain = linear.function is None and linear.gate is None and linear.residual is None
    whole_heads = linear.out.width % rope.head_size == 0
    reads = [value for _, value in readers[linear.out.buffer] if value.column < rope.x.width]
    return plain and whole_heads and rope.x.column == 0 and reads == [rope.x]
