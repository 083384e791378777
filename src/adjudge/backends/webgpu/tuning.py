"""Tile and batch sizes. They follow from GPUs' register files and workgroup memory; none has been timed on one."""

from dataclasses import dataclass

from adjudge.backends.webgpu.adapters import Adapter

# A workgroup of the row-wise kernels has ROW_THREADS threads for each of ROWS rows.
ROWS, ROW_THREADS = 4, 64
LARGEST_HEAD = 128


@dataclass(frozen=True)
class Tile:
    """A workgroup's share of a product. It has 16 threads down and `across` across, with 8 columns each."""

    rows: int
    across: int
    depth: int  # terms between two barriers. Rows and columns of this depth take about 16 KiB of workgroup memory
    unrolled: bool = True

    def grid(self, rows: int, width: int, gated: bool) -> tuple[int, int]:
        """Neighbouring workgroups read the same weights, so those come from memory once."""
        return ceil_div(rows, self.rows), ceil_div(width, self.across * (4 if gated else 8))


# 8 x 8 sums in a thread make 16 multiplications of each vector read, and leave room for two workgroups on a unit.
# The smaller tiles read more, but one question's 100 rows then still give every unit work.
GPU_TILES = (Tile(128, 16, 16), Tile(64, 8, 32), Tile(32, 4, 32))
# A software driver takes seconds to compile an unrolled kernel, and runs it no faster.
SOFTWARE_TILES = (Tile(128, 16, 16, unrolled=False),)


def tiles_of(adapter: Adapter) -> tuple[Tile, ...]:
    """Largest first."""
    return SOFTWARE_TILES if adapter.kind == "software" else GPU_TILES


def best_tile(adapter: Adapter, tiles: tuple[Tile, ...], rows: int, width: int, gated: bool) -> Tile:
    """The largest that fills the GPU, and of whose rows at most a quarter are padding. wgpu does not count units."""
    enough = 128 if adapter.kind == "discrete" else 24
    for tile in tiles:
        down, across = tile.grid(rows, width, gated)
        if down * across >= enough and 4 * rows >= 3 * down * tile.rows:
            return tile
    return tiles[-1]


def batch_tokens(adapter: Adapter) -> int:
    """1,024 tokens of the largest encoder are 0.7 TFLOP, for which an integrated GPU may take a second."""
    return 4096 if adapter.kind == "discrete" else 1024


def submission_flops(adapter: Adapter) -> int:
    """A driver's watchdog times each submission, and results may be wrong after it strikes.

    A discrete GPU then needs 0.1 TFLOP/s to stay within 2 s, and any other a quarter of that.
    """
    return 200 * 10**9 if adapter.kind == "discrete" else 50 * 10**9


def attention_queries(head_size: int) -> int:
    """Of a workgroup. With 32 keys and the scores, they must fit 32 KiB."""
    return 32 if head_size <= 64 else 16


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
