"""Tile sizes. They are fixed, not searched for at start-up, so that every load compiles the same few kernels.

They were chosen from the compiler's reports, not by timing: none spills registers, and each fits the shared memory of
the smallest GPU that it serves. `tests/backends/cuda/check_compiled.py` holds them to that.
"""

from dataclasses import dataclass, replace

from adjudge.backends.cuda.modes import Mode
from adjudge.errors import DeviceError

_HOPPER = 90
_LARGEST_HEAD = 128
# Without this cap, which is the most there are, the assembler may spill a few to fit in one more program.
_ALL_REGISTERS = 255
_FEW_ROWS = 16  # one tensor core's product
GEMV_ROWS = 4  # up to this many rows each read a matrix for themselves, which gives the GPU many more programs
MOST_PARTS = 4  # into which a product's depth is split
_LEAST_PART_DEPTH = 256  # four steps, which fill the pipeline of loads
_WARP_DEPTH = 512  # a run of 16 weights for each thread


@dataclass(frozen=True)
class AttentionTile:
    """The work of 4 warps in one step."""

    queries: int
    keys: int
    tensor_cores: bool
    registers: int | None = _ALL_REGISTERS

    @property
    def stages(self) -> int:
        """Steps whose keys and values are on their way to shared memory. A window is only three steps long."""
        return 2 if self.tensor_cores else 1

    def with_lookups(self) -> "AttentionTile":
        """Return a tile that leaves registers for the addresses of relative-position terms, one for each score."""
        return replace(self, keys=max(16, self.keys // 2), registers=_ALL_REGISTERS)


@dataclass(frozen=True)
class GemmTile:
    rows: int
    columns: int
    depth: int  # of a step. For split operands, also how far a tensor core sums: more would cost accuracy
    warps: int
    stages: int
    registers: int = _ALL_REGISTERS


@dataclass(frozen=True)
class PagedTile:
    """The work of 4 warps in one step."""

    rows: int  # pairs of a query and a head
    keys: int
    depth: int  # of a piece of a key
    values: int
    splits: int  # programs that share the keys of one tile
    registers: int = _ALL_REGISTERS


@dataclass(frozen=True)
class Tuning:
    attention: AttentionTile
    small_gemm: GemmTile
    large_gemm: GemmTile
    stored_gemms: tuple[GemmTile, GemmTile, GemmTile]  # of one row, a few, and many
    multiprocessors: int
    key_splits: int = 16  # with 8 key heads, one sequence then occupies 128 multiprocessors
    row_values: int = 1024  # 4 warps with 8 values a thread: the 16 bytes of float16 that one instruction can move
    gemv_columns: int = 2  # the fewest that hold a column and its gate

    def gemm_tile(self, rows: int, width: int) -> GemmTile:
        """Large tiles move fewer bytes, which pays once they occupy most of the GPU."""
        large = self.large_gemm
        return large if 3 * rows * width >= 2 * self.multiprocessors * large.rows * large.columns else self.small_gemm

    def depth_parts(self, tile: GemmTile, rows: int, width: int, depth: int) -> int:
        """Return into how many parts to split a product whose tiles alone would leave multiprocessors idle."""
        programs = -(-rows // tile.rows) * -(-width // tile.columns)
        return max(1, min(MOST_PARTS, self.multiprocessors // programs, depth // _LEAST_PART_DEPTH))

    def gemv_tile(self, depth: int, integers: bool) -> GemmTile:
        """Warps split the depth. Integer products round each activation first, and so share it among more columns."""
        warps = min(4, _side(depth) // _WARP_DEPTH or 1)
        return GemmTile(1, self.gemv_columns * (4 if integers else 1), warps * _WARP_DEPTH, warps, 1)

    def stored_tile(self, rows: int) -> GemmTile:
        one, few, many = self.stored_gemms
        return one if rows <= GEMV_ROWS else few if rows <= 2 * _FEW_ROWS else many

    def expert_tile(self, rows: int, share: float) -> GemmTile:
        """Each expert gets this share of the rows. While they rarely meet in one, sorting them would save nothing."""
        one, few, many = self.stored_gemms
        return one if rows <= GEMV_ROWS or rows * share <= 0.5 else few if rows * share <= 2 * _FEW_ROWS else many

    def paged_tile(self, head_size: int, value_size: int, queries: int) -> PagedTile:
        """Past 128 values a head would spill, so programs share it out and each works out the scores for itself."""
        depth = _side(head_size) if head_size <= _LARGEST_HEAD else 64
        values = min(_side(value_size), _LARGEST_HEAD)
        rows = (64 if self.attention.tensor_cores else 32) // (1 if max(head_size, values) <= 64 else 2)
        if queries <= _FEW_ROWS:
            return PagedTile(_FEW_ROWS, min(rows, 32), depth, values, self.key_splits)
        return PagedTile(rows, min(rows, 32), depth, values, 1)


def tune(mode: Mode, capability: int, multiprocessors: int, head_size: int) -> Tuning:
    if not mode.split:  # 32 sums a thread, beside the operands that plain multiply-adds keep in registers
        small = large = GemmTile(64, 64, 16, 4, 2)
    elif capability == _HOPPER:  # 64 sums a thread and 64 for a step's product; 48 KiB a stage
        small, large = GemmTile(64, 64, 64, 4, 4), GemmTile(128, 128, 64, 8, 4)
    else:  # half of that, since the operands pass through registers too
        small, large = GemmTile(64, 64, 32, 4, 4), GemmTile(64, 128, 32, 8, 4)
    attention = _attention_tile(mode, capability, head_size)
    one = GemmTile(1, 2, 512, 1, 1)  # a run of 16 weights for each thread of one warp, which needs no barriers
    if attention.tensor_cores:
        depth = 32 if mode.split and capability != _HOPPER else 64  # four parts of operands pass through registers
        stored = one, GemmTile(_FEW_ROWS, 32, 64, 4, 3), GemmTile(64, 64, depth, 4, 2)
    else:
        stored = one, GemmTile(_FEW_ROWS, 32, 32, 4, 2), GemmTile(64, 64, 16, 4, 2)
    return Tuning(attention, small, large, stored, multiprocessors)


def tune_for_interpreter(mode: Mode, head_size: int) -> Tuning:
    """It sums as an H100 does. Other sides of tiles are large, since the interpreter pays for each operation."""
    tile = _attention_tile(mode, _HOPPER, head_size)
    if mode.operand == "bfloat16":  # it would multiply their bits as integers, so they are widened, as on 7.5
        tile = replace(tile, tensor_cores=False)
    product = GemmTile(256, 256, 64, 4, 2)
    stored = GemmTile(1, 512, 512, 4, 2), GemmTile(_FEW_ROWS, 512, 256, 4, 2), GemmTile(64, 512, 256, 4, 2)
    return Tuning(tile, product, product, stored, 3, key_splits=2, row_values=2**16, gemv_columns=128)


def _side(size: int) -> int:
    """A power of two, and at least as deep as a tensor core's product."""
    return max(16, 1 << (size - 1).bit_length())


def _attention_tile(mode: Mode, capability: int, head_size: int) -> AttentionTile:
    if head_size > _LARGEST_HEAD:
        raise DeviceError(
            f"the CUDA backend takes attention heads of up to {_LARGEST_HEAD} values, not {head_size}; use --device cpu"
        )
    # Triton has no tensor-core code for 7.5, and for float32 it has only TF32.
    tensor_cores = capability >= 80 and mode.operand != "float32"
    side = 64 if tensor_cores else 32  # 64 queries are one Hopper product, and questions rarely fill more
    if head_size > 64:
        return AttentionTile(side // 2, side // 2, tensor_cores)
    keys = side // 2 if mode.split else side  # two parts take twice the shared memory
    # For these, the assembler does better unaided: it fits more programs and spills nothing.
    unaided = capability == _HOPPER or (capability > _HOPPER and not tensor_cores)
    return AttentionTile(side, keys, tensor_cores, None if unaided else _ALL_REGISTERS)
