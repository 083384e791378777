// A linear op on many rows and a plain format, with the rows in the lanes and the weights left as they are stored.
//
// x is packed into panels once, unless it comes that way. A task then owns a block of output columns for a run of
// panels, and goes through the depth in slices, multiplying every panel by the slice's weights, widened to floats. The
// work is a pipeline: while tiles compute one slice, their idle ports widen the next and fetch the one after from
// memory.
#include "kernels/bytes.h"
#include "kernels/formats.h"
#include "kernels/functions.h"
#include "kernels/ops.h"
#include "kernels/panel.h"

namespace adjudge::ISA {
namespace {

// Weight rows in a block: a multiple of every tile and of the vector. A gate takes half of them.
constexpr int kBlockRows = 96;
// One line of padding keeps the rows of a tile in different cache sets.
constexpr int kWideStride = kSliceDepth + kLineFloats;
// Bounds a task's sums, which share the L2 cache with the widened weights. Fewer panels widen each weight more often.
constexpr int kTaskPanels = (kLanes == 16 ? 640 : 512) / (kPanelVectors * kLanes);
// Up to so many rows of x, float32 weights are not staged.
constexpr int kMostInPlaceRows = 64;
// The steps of depth in one round of a tile.
constexpr int kUnroll = max(8, kLanes);

constexpr int tile_rows(int vectors) { return kTileSums / vectors; }

// A slice's weights where they are stored: W's rows, then the gate's.
struct Stored {
  const char* const* rows;
  int count, depth;
  ptrdiff_t offset;  // of the slice within each row, in bytes

  INLINE const char* row(int index) const { return rows[index] + offset; }
};

// The pipeline's work during one slice, done a row at a time between a tile's rounds.
template <class Element>
struct Staging {
  Stored next, later;
  float* wide;
  int pace;  // rounds for each row
  int row = 0, countdown = next.count ? 1 : INT32_MAX;

  // Whole vectors only: the call that copies a part of one would spill a tile's sums.
  INLINE void step() {
    const char *const source = next.row(row), *const upcoming = later.row(row);
    UNROLL for (int i = 0; i <= kSliceDepth * Element::kBytes; i += kCacheLine) prefetch(upcoming + i);
    float* const target = wide + row * kWideStride;
    if (next.depth == kSliceDepth) [[likely]] {
      UNROLL for (int i = 0; i < kSliceDepth; i += kLanes) store(target + i, Element::read(source, i, kLanes));
    } else {
      for (int i = 0; i + kLanes <= next.depth; i += kLanes) store(target + i, Element::read(source, i, kLanes));
    }
    countdown = ++row < next.count ? pace : INT32_MAX;
  }

  // Does what the tiles left. They read whole groups of rows, so the last group is filled with zeros.
  void finish() {
    while (row < next.count) step();
    for (int i = 0, tail = next.depth % kLanes; tail && i < row; ++i) {
      widen<Element>(next.row(i), next.depth - tail, next.depth, wide + i * kWideStride);
    }
    std::memset(wide + row * kWideStride, 0, (round_up(row, kTileSums) - row) * kWideStride * sizeof(float));
  }
};

// The lines of a matrix that an epilogue will touch: a few in each of many rows, which the processor does not foresee.
struct Patch {
  const float* row = nullptr;
  ptrdiff_t stride = 0;
  int rows = 0, columns = 0;

  INLINE void fetch_row() {
    if (rows <= 0) return;
    for (int column = 0; column < columns; column += kLineFloats) prefetch(row + column);
    row += stride;
    --rows;
  }
};

struct FloatRun {
  const float* start;
  int floats;
};

// sums [rows][lanes] (+)= wide [rows][depth] times panel [depth][lanes]. `patches` is null, or two to fetch.
template <int kVectors, class Element>
[[gnu::noinline]] void multiply(const float* panel, const float* wide, int rows, int depth, float* sums, bool first,
                                FloatRun upcoming, Staging<Element>& staging, Patch* patches) {
  constexpr int kPanelRows = kVectors * kLanes, kRows = tile_rows(kVectors);
  // Between them, the tiles fetch the whole of the next panel's slice, however few they are.
  const int fetch_step =
      round_up(divide_up(upcoming.floats, max(1, divide_up(rows, kRows) * (depth / kUnroll))), kLineFloats);
  const float* fetched = upcoming.start;
  int countdown = staging.countdown, round = 0;
  for (; rows > 0; rows -= kRows, wide += kRows * kWideStride, sums += kRows * kPanelRows) {
    Tile<kRows, kVectors> tile;
    const float *features = panel, *weights = wide;
    for (; weights + kUnroll <= wide + depth; features += kUnroll * kPanelRows, weights += kUnroll) {
      for (const float* const end = fetched + fetch_step; fetched < end; fetched += kLineFloats) prefetch(fetched);
      if (--countdown == 0) {
        staging.step();
        countdown = staging.countdown;
      }
      if (patches) patches[++round & 1].fetch_row();
      UNROLL for (int k = 0; k < kUnroll; ++k) tile.multiply_add(features + k * kPanelRows, weights + k, kWideStride);
    }
    for (; weights < wide + depth; features += kPanelRows, ++weights) tile.multiply_add(features, weights, kWideStride);
    if (first) {
      tile.merge_into(sums, [](float*, Vec sum, int) { return sum; });
    } else {
      tile.merge_into(sums, [](float* earlier, Vec sum, int) { return load(earlier) + sum; });
    }
  }
  staging.countdown = countdown;
}

// More rows at a stride of 4 KiB would evict each other from the L1 cache.
constexpr int in_place_rows(int vectors) { return min(8, tile_rows(vectors)); }

// What one tile fetches of the next tile's rows: each pair of those is a stream, which a run's panels share.
struct RowFetch {
  const char* next;
  ptrdiff_t stream_bytes;
  int step_bytes;  // for eight steps of depth
};

// sums [kRows][lanes] = float32 rows, read where they are stored, times a panel. Slices of the depth are summed apart,
// as everywhere. With `kHalfEmpty`, the upper half of the panel's last vector is padding.
template <int kRows, int kVectors, bool kHalfEmpty>
[[gnu::noinline]] void multiply_in_place(const float* panel, const char* const* stored, int depth, int slice_depth,
                                         float* sums, RowFetch fetch) {
  constexpr int kPanelRows = kVectors * kLanes;
  for (int start = 0; start < depth; start += slice_depth) {
    Tile<kRows, kVectors> tile;
    const char* rows[kRows];
    UNROLL for (int i = 0; i < kRows; ++i) rows[i] = stored[i] + start * sizeof(float);
    const auto step = [&](int k) __attribute__((always_inline)) {
      UNROLL for (int i = 0; i < kRows; ++i) {
        const Vec weight = splat(load_scalar<float>(rows[i] + k * sizeof(float)));
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const Vec lanes = load(panel + k * kPanelRows + v * kLanes);
          // A lone AVX-512 product broadcasts its own operand, which `accumulate` would prevent.
          if constexpr (kLanes == 16 && kVectors == 1) {
            tile.sums[i][v] = fma(weight, lanes, tile.sums[i][v]);
          } else if (kHalfEmpty && v == kVectors - 1) {
            accumulate_lower(tile.sums[i][v], weight, lanes);
          } else {
            accumulate(tile.sums[i][v], weight, lanes);
          }
        }
      }
    };
    int left = min(slice_depth, depth - start);
    for (; left >= 8; left -= 8, panel += 8 * kPanelRows, fetch.next += fetch.step_bytes) {
      UNROLL for (int k = 0; k < 8; ++k) {
        if (k % 2 == 0 && k < kRows) prefetch(fetch.next + k / 2 * fetch.stream_bytes);
        step(k);
        asm volatile("" ::: "memory");  // or GCC gathers the fetches into a burst, which stalls what follows
      }
      UNROLL for (int i = 0; i < kRows; ++i) {
        const char* row = rows[i] + 8 * sizeof(float);
        asm volatile("" : "+r"(row));  // or GCC indexes the rows, which costs each multiply-add a second slot
        rows[i] = row;
      }
    }
    for (int k = 0; k < left; ++k) step(k);
    tile.merge_into(sums, [&](float* earlier, Vec sum, int) { return start ? load(earlier) + sum : sum; });
  }
}

struct Slice {
  int task;
  int column, columns;  // of the output
  int rows;             // of weights: the block's columns of W, then the same of the gate
  int panel, panels;
  int start, depth;
};

struct alignas(kCacheLine) PanelWorkspace {
  float wide[2][kBlockRows * kWideStride];
  float sums[kTaskPanels][kBlockRows * kPanelVectors * kLanes];
  int current;     // which of `wide` is being read
  int ready_task;  // whose first slice it holds between tasks
};

template <class Element>
class PanelGemm {
 public:
  PanelGemm(const Op& op, const Context& context)
      : op_(op),
        context_(context),
        depth_(context.x.width),
        slice_depth_(even_slice_depth(depth_)),
        matrices_(op.gate.data ? 2 : 1),
        block_columns_(kBlockRows / matrices_),
        panels_(context.x, context.x.data) {
    const int threads = context.pool.size();
    share_out(threads);
    const size_t workspace_floats = threads * sizeof(PanelWorkspace) / sizeof(float);
    const size_t packed_floats = context.x.layout == Layout::panels ? 0 : panels_.floats();
    workspaces_ = reinterpret_cast<PanelWorkspace*>(context.scratch.reserve(workspace_floats + packed_floats));
    if (context.x.layout == Layout::rows) panels_.data = reinterpret_cast<float*>(workspaces_ + threads);
    for (int thread = 0; thread < threads; ++thread) {
      workspaces_[thread].current = 0;
      workspaces_[thread].ready_task = -1;
    }
  }

  // The panels' place in the scratch buffer depends only on x and the threads, so they serve the op's siblings too.
  void pack() const {
    const Matrix& x = context_.x;
    panels_.for_each_vector(context_.pool, [&](int row, float* target, int lanes, int) {
      pack_vector(x.row(row), x.stride, x.rows - row, depth_, target, lanes);
    });
  }

  void run() const {
    context_.pool.for_each(tasks_, [&](int task, int thread) {
      if constexpr (Element::kBytes == sizeof(float)) {
        if (context_.x.rows <= kMostInPlaceRows) return run_in_place(task, workspaces_[thread]);
      }
      run_task(task, workspaces_[thread]);
    });
  }

 private:
  // Each thread gets an equal share of the columns. With many threads those get narrow, and panels are shared out too.
  void share_out(int threads) {
    const int width = context_.out.width, least_runs = divide_up(panels_.count, kTaskPanels);
    int64_t shortest = INT64_MAX;
    for (int groups = 1; groups <= min(panels_.count, threads); ++groups) {
      const int wanted = divide_up(width, threads / groups);
      const int columns = round_up(wanted, wanted < block_columns_ ? kLanes / 4 : kLanes);
      const int runs = round_up(least_runs, groups);
      const int64_t span = int64_t(columns) * divide_up(panels_.count, groups);
      if (runs > panels_.count || (groups > 1 && 10 * span >= 9 * shortest)) continue;
      shortest = span, share_columns_ = columns, runs_ = runs;
    }
    share_blocks_ = divide_up(share_columns_, block_columns_);
    tasks_ = divide_up(width, share_columns_) * runs_ * share_blocks_;
  }

  Slice first_slice(int task) const {
    if (task >= tasks_) return {task, 0, 0, 0, 0, 0, 0, depth_};
    const int share = task / share_blocks_ / runs_, run = task / share_blocks_ % runs_;
    const int column = share * share_columns_ + task % share_blocks_ * block_columns_;
    const int end = min(context_.out.width, min(column + block_columns_, (share + 1) * share_columns_));
    const int columns = max(0, end - column);
    const int panel = int64_t(run) * panels_.count / runs_, panels = int64_t(run + 1) * panels_.count / runs_ - panel;
    return {task, column, columns, columns * matrices_, panel, columns ? panels : 0, 0, min(slice_depth_, depth_)};
  }

  // A thread's next task is nearly always the one with the next number.
  Slice after(Slice slice) const {
    slice.start += slice.depth;
    slice.depth = min(slice_depth_, depth_ - slice.start);
    return slice.depth ? slice : first_slice(slice.task + 1);
  }

  // `rows` gets kBlockRows addresses. Those past the slice's own are only ever prefetched.
  void locate(const Slice& slice, const char** rows) const {
    for (int row = 0; row < kBlockRows; ++row) {
      const bool gate = row >= slice.columns;
      const int column = slice.column + row - gate * slice.columns;
      rows[row] = row < slice.rows ? row_of(gate ? op_.gate : op_.weight, column) : op_.weight.data;
    }
  }

  void run_task(int task, PanelWorkspace& workspace) const {
    const char* rows[3][kBlockRows];  // of this task and the next two, which is as far as the pipeline reaches
    int located = -1;
    const auto stored = [&](const Slice& slice) {
      const int ahead = slice.task - task;
      if (ahead > located) locate(slice, rows[located = ahead]);
      return Stored{rows[ahead], slice.rows, slice.depth, slice.start * Element::kBytes};
    };
    Slice slice = first_slice(task), next = after(slice);
    if (slice.panels) {
      const int end =
          slice.panel + slice.panels < panels_.count ? panels_[slice.panel + slice.panels].token : context_.x.rows;
      context_.count_work(task, slice.rows, end - panels_[slice.panel].token);
    }
    const Stored own = stored(slice);
    if (workspace.ready_task != task)
      Staging<Element>{own, stored(next), workspace.wide[workspace.current], 1}.finish();
    for (; slice.task == task; slice = next, next = after(next)) {
      const int rounds = slice.panels * (slice.rows / tile_rows(panels_.least_vectors)) * (slice.depth / kUnroll);
      const int pace = max(1, rounds / kBlockRows);
      Staging<Element> staging{stored(next), stored(after(next)), workspace.wide[workspace.current ^ 1], pace};
      compute(slice, next, workspace, staging);
      staging.finish();
      workspace.current ^= 1;
    }
    workspace.ready_task = slice.task;
  }

  // Few rows meet each weight only a few times, so staging float32 weights would not repay its copy.
  void run_in_place(int task, PanelWorkspace& workspace) const {
    const Slice slice = first_slice(task), next = first_slice(task + 1);
    if (!slice.panels) return;
    const char* rows[kBlockRows];
    locate(slice, rows);
    const Panel first = panels_[slice.panel], last = panels_[slice.panel + slice.panels - 1];
    const int lanes = last.token + last.lanes() - first.token;
    const ptrdiff_t stream_bytes = 2 * op_.weight.row_bytes;
    context_.count_work(task, slice.rows, min(lanes, context_.x.rows - first.token));
    with_count<kPanelVectors>(first.vectors, [&](auto widest) {
      constexpr int kRows = in_place_rows(widest);
      for (int row = 0; row < slice.rows; row += kRows) {
        const char* const upcoming = row + kRows < slice.rows ? rows[row + kRows] : row_of(op_.weight, next.column);
        for (int p = 0; p < slice.panels; ++p) {
          const Panel panel = panels_[slice.panel + p];
          const RowFetch fetch{upcoming + stream_bytes * (panel.token - first.token) / lanes, stream_bytes,
                               divide_up(kCacheLine * panel.lanes(), lanes)};
          const bool half_empty = panel.token + panel.lanes() - context_.x.rows >= kLanes / 2;
          with_count<decltype(widest)::value>(panel.vectors, [&](auto vectors) {
            constexpr bool kCanHalve = kLanes == 16 && vectors > 1;
            const auto kernel =
                half_empty ? multiply_in_place<kRows, vectors, kCanHalve> : multiply_in_place<kRows, vectors, false>;
            kernel(panel.packed, rows + row, depth_, slice_depth_, workspace.sums[p] + row * panel.lanes(), fetch);
          });
        }
      }
    });
    for (int p = 0; p < slice.panels; ++p) finish(slice, panels_[slice.panel + p], workspace.sums[p]);
  }

  void compute(const Slice& slice, const Slice& next, PanelWorkspace& workspace, Staging<Element>& staging) const {
    for (int p = 0; p < slice.panels; ++p) {
      const Panel panel = panels_[slice.panel + p];
      const bool within = p + 1 < slice.panels, last = slice.start + slice.depth == depth_;
      const Panel next_panel = panels_[within ? slice.panel + p + 1 : next.panel];
      const FloatRun upcoming{next_panel.feature(within ? slice.start : next.start), next_panel.lanes() * slice_depth_};
      Patch patches[] = {patch(context_.out, slice, panel), patch(context_.y, slice, panel)};
      with_count<kPanelVectors>(panel.vectors, [&](auto vectors) {
        multiply<vectors>(panel.feature(slice.start), workspace.wide[workspace.current], slice.rows, slice.depth,
                          workspace.sums[p], slice.start == 0, upcoming, staging, last ? patches : nullptr);
      });
      if (last) finish(slice, panel, workspace.sums[p]);
    }
  }

  // Where a panel's share of a slice's columns lies in a packed matrix.
  INLINE static float* packed_part(const Matrix& matrix, const Slice& slice, const Panel& panel) {
    return matrix.data + ptrdiff_t(panel.token) * round_up(matrix.width, kLanes) + slice.column * panel.lanes();
  }

  INLINE static Patch patch(const Matrix& matrix, const Slice& slice, const Panel& panel) {
    if (!matrix.data) return {};
    if (matrix.layout == Layout::panels)
      return {packed_part(matrix, slice, panel), panel.lanes(), slice.columns, panel.lanes()};
    const int rows = min(panel.lanes(), matrix.rows - panel.token);
    return {matrix.row(panel.token) + slice.column, matrix.stride, rows, slice.columns};
  }

  // The epilogue of one panel, while its sums are still in the L1 cache.
  [[gnu::noinline]] void finish(const Slice& slice, const Panel& panel, float* sums) const {
    const Matrix &out = context_.out, &residual = context_.y;
    const int columns = slice.columns, lanes = panel.lanes();
    const auto add_bias = [&](const float* bias, float* target) {
      for (int column = 0; column < columns; ++column) {
        for (int i = 0; i < lanes; i += kLanes, target += kLanes) store(target, load(target) + bias[column]);
      }
    };
    float* const gates = sums + columns * lanes;
    if (op_.bias) add_bias(op_.bias + slice.column, sums);
    if (op_.gate_bias) add_bias(op_.gate_bias + slice.column, gates);
    activate(op_.function, sums, columns * panel.vectors);
    if (op_.gate.data) {
      for (int i = 0; i < columns * lanes; i += kLanes) store(sums + i, load(sums + i) * load(gates + i));
    }
    if (out.layout == Layout::panels) {  // never with a residual
      float* const target = packed_part(out, slice, panel);
      for (int i = 0; i < columns * lanes; i += kLanes) store(target + i, load(sums + i));
      return;
    }
    for (int lane = 0; lane < lanes; lane += kLanes) {
      const int row = panel.token + lane;
      unpack_vector([&](int i) { return load(sums + i * lanes + lane); }, out.rows - row, columns,
                    out.row(row) + slice.column, out.stride, residual.data ? residual.row(row) + slice.column : nullptr,
                    residual.stride);
    }
  }

  const Op& op_;
  const Context& context_;
  const int depth_, slice_depth_, matrices_, block_columns_;
  Panels panels_;
  int share_columns_ = 0, share_blocks_ = 0, runs_ = 0, tasks_ = 0;
  PanelWorkspace* workspaces_;
};

}  // namespace

void panel_gemm(const Op& op, const Context& context) {
  with_element(op.weight.format, [&]<class Element>(Element) {
    for (const Op* each = &op; each < &op + op.siblings; ++each) {
      Context own = context;
      own.out = context.arena[each->out];
      const PanelGemm<Element> gemm(*each, own);
      if (each == &op && context.x.layout == Layout::rows) gemm.pack();
      gemm.run();
    }
  });
}

}  // namespace adjudge::ISA
