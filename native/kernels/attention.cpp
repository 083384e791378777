// Tiled attention with a running softmax. Memory does not grow with the length, and keys that no query of a panel can
// see are skipped. Queries sit in the lanes, so the softmax never mixes lanes.
#include "kernels/attention.h"

#include "kernels/formats.h"
#include "kernels/functions.h"
#include "kernels/ops.h"
#include "kernels/panel.h"
#include "kernels/query_panel.h"
#include "kernels/relative_scores.h"
#include "kernels/x86/tile_ops.h"

namespace adjudge::ISA {
namespace {

// One tile's keys and values (24 KiB at a head size of 64) stay in the L1 cache for all panels of a block.
constexpr int kKeyTile = 48;
constexpr int kBlockPanels = kBlockQueries / kPanelRows;

// kPanelRows queries of one head.
struct Queries {
  float *queries, *mixed;  // [head_size][kPanelRows]; `mixed` is the weighted sum of values so far
  int row, rows;           // of the output
  QueryMask mask;
  Vec largest[2], total[2];  // of the scores so far, and of their exponentials relative to the largest
};

class FloatHead {
 public:
  static size_t floats(const Op& op, int tokens) {
    const size_t own = (2 * kBlockPanels + 1) * panel_floats(op) + 2 * size_t(tokens) * AttentionTask::padded_size(op);
    return own + RelativeScores::floats(op, tokens);
  }

  static void run(const AttentionTask& task, float* memory) {
    const FloatHead head(task, memory);
    for (int row = task.first_row; row < task.end_row; row += kBlockQueries) {
      head.attend(row, min(row + kBlockQueries, task.end_row));
    }
  }

 private:
  FloatHead(const AttentionTask& task, float* memory)
      : task_(task),
        size_(task.op.head_size),
        stride_(AttentionTask::padded_size(task.op)),
        range_(task, task.first_row, task.end_row),
        panels_(memory),
        features_(reinterpret_cast<Vec*>(panels_ + 2 * kBlockPanels * panel_floats(task.op))),
        keys_(panels_ + (2 * kBlockPanels + 1) * panel_floats(task.op)),
        values_(keys_ + ptrdiff_t(range_.end - range_.first) * stride_),
        scale_(task.op.runs ? kLog2E * task.op.scalar : kLog2E / __builtin_sqrtf(size_)),
        relative_(task, range_, values_ + ptrdiff_t(range_.end - range_.first) * stride_) {
    for (int token = range_.first; token < range_.end; token += kLanes) {
      task.read_rows(task.context.y, token, min(kLanes, range_.end - token), keys_ + offset_of(token));
      task.read_rows(task.context.z, token, min(kLanes, range_.end - token), values_ + offset_of(token));
    }
    if (task.op.runs) relative_.project_keys(keys_, stride_, scale_, panels_);
  }

  static int panel_floats(const Op& op) { return AttentionTask::padded_size(op) * kPanelRows; }
  INLINE ptrdiff_t offset_of(int token) const { return ptrdiff_t(token - range_.first) * stride_; }

  void attend(int first_row, int end_row) const {
    Queries panels[kBlockPanels];
    const int count = divide_up(end_row - first_row, kPanelRows);
    int first_key = range_.end, end_key = range_.first;
    for (int p = 0; p < count; ++p) {
      const int row = first_row + p * kPanelRows;
      open(panels[p], row, min(kPanelRows, end_row - row), panels_ + 2 * p * panel_floats(task_.op));
      first_key = min(first_key, panels[p].mask.keys.first);
      end_key = max(end_key, panels[p].mask.keys.end);
    }
    for (int key = first_key; key < end_key; key += kKeyTile) {
      for (int p = 0; p < count; ++p) {
        const KeyRange& seen = panels[p].mask.keys;
        const int first = max(key, seen.first), end = min(key + kKeyTile, seen.end);
        if (first < end) absorb(panels[p], first, end - first);
      }
    }
    for (int p = 0; p < count; ++p) {
      write_panel(task_, panels[p].mixed, panels[p].total, panels[p].row, panels[p].rows, features_);
    }
  }

  void open(Queries& panel, int row, int rows, float* memory) const {
    panel.queries = memory;
    panel.mixed = memory + panel_floats(task_.op);
    panel.row = row;
    panel.rows = rows;
    panel.mask = QueryMask(task_, row, rows);
    std::memset(panel.mixed, 0, panel_floats(task_.op) * sizeof(float));
    for (int v = 0; v < 2; ++v) {
      if (v * kLanes < rows)
        task_.read_lanes(task_.context.x, row + v * kLanes, min(kLanes, rows - v * kLanes), features_);
      for (int k = 0; k < size_; ++k) store(panel.queries + k * kPanelRows + v * kLanes, features_[k] * scale_);
      panel.largest[v] = splat(-0x1p127f);  // finite, so that a tile with no visible key gives no NaN
      panel.total[v] = Vec{};
    }
    if (task_.op.runs) relative_.project_queries(panel.queries, row, rows);
  }

  void absorb(Queries& panel, int first_key, int keys) const {
    alignas(kCacheLine) float scores[kKeyTile * kPanelRows];
    const int size = size_;
    const ptrdiff_t stride = stride_;
    multiply_panel(panel.queries, keys_ + offset_of(first_key), stride, keys, size, scores);
    if (task_.op.runs) relative_.add(panel.row, panel.rows, first_key, keys, scores);
    if (QueryMask::is_needed(task_.op)) panel.mask.apply(first_key, keys, scores);

    Vec decay[2];
    for (int v = 0; v < 2; ++v) {
      float* const half = scores + v * kLanes;
      Vec largest = panel.largest[v], total{};
      for (int j = 0; j < keys; ++j) largest = at_least(load(half + j * kPanelRows), largest);
      for (int j = 0; j < keys; ++j) {
        const Vec share = exp2_negative(load(half + j * kPanelRows) - largest);
        store(half + j * kPanelRows, share);
        total += share;
      }
      decay[v] = exp2_negative(panel.largest[v] - largest);
      panel.largest[v] = largest;
      panel.total[v] = fma(panel.total[v], decay[v], total);
    }

    const float* const value = values_ + offset_of(first_key);
    for_tiles(size, [&](int k, auto tile) __attribute__((always_inline)) {
      for (int j = 0; j < keys; ++j) tile.multiply_add(scores + j * kPanelRows, value + j * stride + k, 1);
      tile.merge_into(panel.mixed + k * kPanelRows,
                      [&](float* earlier, Vec sum, int v) { return fma(load(earlier), decay[v], sum); });
    });
  }

  const AttentionTask& task_;
  const int size_, stride_;
  const KeyRange range_;
  float* const panels_;
  Vec* const features_;  // of kLanes queries, on their way in or out
  float *const keys_, *const values_;
  const float scale_;  // which makes scores powers of two
  const RelativeScores relative_;
};

// The choice depends on the sequence alone, and never on its batch.
AttentionKernel kernel_for([[maybe_unused]] const Op& op, [[maybe_unused]] const Context& context,
                           [[maybe_unused]] int tokens) {
  if constexpr (kHasTiles) {
    constexpr int kLeastIntegerTokens = 256;  // below this, attention is too small a part to repay any rounding
    if (op.arithmetic == Arithmetic::bf16) return kTileAttention;
    if (op.arithmetic == Arithmetic::integer && context.extension != Extension::none && tokens >= kLeastIntegerTokens)
      return kIntegerAttention;
  }
  return {FloatHead::floats, FloatHead::run};
}

// Each token's cosines and sines, in the layout of vectors.
Matrix gather_angles(const Op& rope, const Context& context) {
  const int rows = context.x.rows, tiles = divide_up(rows, kLanes), width = round_up(rope.count, kLanes);
  float* const angles = context.outer_scratch.reserve(size_t(tiles + context.pool.size()) * kLanes * width);
  context.pool.for_each(tiles, [&](int tile, int thread) {
    float* const gathered = angles + ptrdiff_t(tiles + thread) * kLanes * width;
    const int count = min(kLanes, rows - tile * kLanes);
    for (int i = 0; i < count; ++i) {
      const char* const source = row_of(rope.weight, context.batch.positions[tile * kLanes + i]);
      std::memcpy(gathered + i * width, source, rope.count * sizeof(float));
    }
    pack_vector(gathered, width, count, rope.count, angles + ptrdiff_t(tile) * kLanes * width, kLanes);
  });
  return {angles, width, rows, rope.count, Layout::vectors};
}

void attend(const Op& op, const Rotation& rotation, const Context& context) {
  constexpr int kThreadTasks = 4;
  const int32_t *const rows = context.batch.offsets[op.x.kind], *const tokens = context.batch.offsets[token_rows];
  const int sequences = context.batch.sequences, heads = context.out.width / op.head_size;
  size_t own_floats = 0;
  for (int s = 0; s < sequences; ++s) {
    const int length = tokens[s + 1] - tokens[s];
    const size_t floats = kernel_for(op, context, length).floats(op, length);
    if (floats > own_floats) own_floats = floats;
  }
  const size_t thread_floats = own_floats + AttentionTask::scratch_floats(op);
  float* const memory = context.scratch.reserve(context.pool.size() * thread_floats + sequences + 1);

  // Each task copies its keys and values, so tasks are as long as they can be while every thread has a few. Under a
  // window they need not be, and short ones stay in the cache.
  const int shared = divide_up(context.out.rows, divide_up(kThreadTasks * context.pool.size(), heads));
  const int task_rows =
      round_up(op.window < 0 ? shared : min(shared, 4 * max(op.window, kBlockQueries)), kBlockQueries);
  auto* const tasks_before = reinterpret_cast<int32_t*>(memory + context.pool.size() * thread_floats);
  tasks_before[0] = 0;
  for (int s = 0; s < sequences; ++s)
    tasks_before[s + 1] = tasks_before[s] + divide_up(rows[s + 1] - rows[s], task_rows);
  const int head_tasks = tasks_before[sequences];
  context.pool.for_each(heads * head_tasks, [&](int task, int thread) {
    const int index = task % head_tasks;
    int s = 0;
    while (tasks_before[s + 1] <= index) ++s;
    const int row = rows[s] + (index - tasks_before[s]) * task_rows, column = task / head_tasks * op.head_size;
    float* const own = memory + thread * thread_floats;
    const AttentionKernel kernel = kernel_for(op, context, tokens[s + 1] - tokens[s]);
    kernel.run({op, context, rotation, column, tokens[s], tokens[s + 1], row, min(row + task_rows, rows[s + 1]),
                own + own_floats},
               own);
  });
}

}  // namespace

void attention(const Op& op, const Context& context) { attend(op, {}, context); }

void rope_attention(const Op& rope, const Context& context) {
  const Op& op = (&rope)[1];
  Value keys = rope.x;
  keys.column += op.y.column;
  Context own = context;
  own.out = context.arena[op.out];
  own.y = context.arena[keys];
  own.z = context.arena[op.z];
  attend(op, {&rope, context.x.layout == Layout::vectors ? gather_angles(rope, context) : Matrix{}}, own);
}

}  // namespace adjudge::ISA
