// What an encoder's attention kernels share: their tasks, reading and writing a head, and which keys a query sees.
#pragma once

#include "kernels/vector.h"
#include "runtime/context.h"

namespace adjudge::ISA {

constexpr int kPanelRows = 2 * kLanes;  // queries that are computed together, one in each lane
constexpr int kBlockQueries = 128;      // counted from each sequence's start, so that no cut depends on the batch
constexpr float kInfinity = __builtin_inff();

// A rope op that turns queries and keys as they are read.
struct Rotation {
  const Op* op;   // or null
  Matrix angles;  // where they are read as vectors: each token's row of the op's table, in that layout too
};

// Some whole blocks of one sequence's queries, for one head.
struct AttentionTask {
  const Op& op;
  const Context& context;
  const Rotation& rotation;
  int column;                  // of the head
  int first_token, end_token;  // of the sequence
  int first_row, end_row;      // of the queries
  float* scratch;              // for reading

  static int padded_size(const Op& op) { return round_up(op.head_size, 2 * kLineFloats); }
  static int scratch_floats(const Op& op) { return 2 * kLanes * padded_size(op); }

  INLINE int token_of(int row) const { return op.x.kind == selected_rows ? context.batch.selected[row] : row; }

  // These read the head of up to kLanes rows of the context's x, y or z, in any layout.
  // `features` has a row in each lane, and zeros in the others. `target` is [rows][padded_size].
  void read_lanes(const Matrix& matrix, int row, int rows, Vec* features) const;
  void read_rows(const Matrix& matrix, int row, int rows, float* target) const;

  void write_lanes(const Vec* features, int row, int rows) const;
};

// The tokens outside which none of some queries sees a key.
struct KeyRange {
  KeyRange() = default;

  KeyRange(const AttentionTask& task, int first_row, int end_row) : first(task.first_token), end(task.end_token) {
    const int32_t* const positions = task.context.batch.positions;
    int lowest = INT32_MAX, highest = 0;
    for (int row = first_row; row < end_row; ++row) {
      lowest = min(lowest, positions[task.token_of(row)]);
      highest = max(highest, positions[task.token_of(row)]);
    }
    lowest -= reach(task.op);
    highest += task.op.causal ? 0 : reach(task.op);
    // Positions need not rise with the index, so the bounds are searched for. A query's own token ends each search.
    while (positions[first] < lowest || positions[first] > highest) ++first;
    while (positions[end - 1] < lowest || positions[end - 1] > highest) --end;
  }

  static int reach(const Op& op) { return op.window < 0 ? 1 << 30 : op.window; }

  int first, end;
};

// Which keys each of up to kPanelRows queries sees. Lanes past the last query repeat it.
class QueryMask {
 public:
  QueryMask() = default;

  QueryMask(const AttentionTask& task, int row, int rows)
      : keys(task, row, row + rows),
        positions_(task.context.batch.positions),
        groups_(task.op.grouped ? task.context.batch.groups : nullptr) {
    const int reach = KeyRange::reach(task.op);
    for (int i = 0; i < kPanelRows; ++i) {
      const int token = task.token_of(row + min(i, rows - 1)), v = i / kLanes, lane = i % kLanes;
      lowest_[v][lane] = positions_[token] - reach;
      highest_[v][lane] = positions_[token] + (task.op.causal ? 0 : reach);
      group_[v][lane] = groups_ ? groups_[token] : 0;
      common_lowest_ = max(common_lowest_, lowest_[v][lane]);
      common_highest_ = min(common_highest_, highest_[v][lane]);
    }
  }

  // scores [count][kPanelRows] become minus infinity where the query does not see the key.
  INLINE void apply(int first_key, int count, float* scores) const {
    for (int j = 0; j < count; ++j) {
      const int position = positions_[first_key + j], group = groups_ ? groups_[first_key + j] : 0;
      if (!group && position >= common_lowest_ && position <= common_highest_) continue;
      UNROLL for (int v = 0; v < 2; ++v) {
        Ints hidden = (lowest_[v] > position) | (position > highest_[v]);
        if (group) hidden |= (group_[v] != 0) & (group_[v] != group);
        float* const score = scores + j * kPanelRows + v * kLanes;
        store(score, hidden ? splat(-kInfinity) : load(score));
      }
    }
  }

  static bool is_needed(const Op& op) { return op.window >= 0 || op.causal || op.grouped; }

  KeyRange keys;

 private:
  const int32_t *positions_, *groups_;
  Ints lowest_[2], highest_[2], group_[2];
  int common_lowest_ = INT32_MIN, common_highest_ = INT32_MAX;  // the positions that all of them see
};

// A task first copies the keys and values that it needs, so that they lie together in its own cache.
struct AttentionKernel {
  size_t (*floats)(const Op& op, int tokens);  // of a thread's memory, for a sequence of so many tokens
  void (*run)(const AttentionTask& task, float* memory);
};

extern const AttentionKernel kTileAttention;     // in bf16, on AMX
extern const AttentionKernel kIntegerAttention;  // in 16 bits, on AVX-512 VNNI

}  // namespace adjudge::ISA
