// The terms of an attention score that depend on the distance from the query to the key.
// Of the op, `runs` is the bucket of each distance from -count to count, and `groups` is the number of buckets.
// `weight` and `gate` are the buckets' keys and queries in float32, `bias` is [buckets][heads], and `scalar` the scale.
#pragma once

#include "kernels/formats.h"
#include "kernels/functions.h"
#include "kernels/query_panel.h"

namespace adjudge::ISA {

// Each query and key is multiplied once by all the buckets that it can meet. A score then looks its terms up.
class RelativeScores {
 public:
  static size_t floats(const Op& op, int tokens) {
    const bool projects = op.runs && (op.weight.data || op.gate.data);
    return projects ? size_t(kBlockQueries + round_up(tokens, kPanelRows)) * op.groups : 0;
  }

  RelativeScores(const AttentionTask& task, KeyRange keys, float* memory)
      : task_(task),
        op_(task.op),
        positions_(task.context.batch.positions),
        keys_(keys),
        of_queries_(memory),
        of_keys_(memory + ptrdiff_t(kBlockQueries) * op_.groups) {}

  // `keys` has a row for each token of the range. `panel` is scratch.
  void project_keys(const float* keys, int stride, float scale, float* panel) const {
    if (!op_.gate.data) return;
    const Span queries = query_positions(task_.first_row, task_.end_row);
    for (int first = 0; first < keys_.end - keys_.first; first += kPanelRows) {
      const int count = min(kPanelRows, keys_.end - keys_.first - first);
      for (int lane = 0; lane < kPanelRows; lane += kLanes) {
        const float* const rows = keys + ptrdiff_t(first + min(lane, count)) * stride;
        pack_vector(rows, stride, count - lane, op_.head_size, panel + lane, kPanelRows, scale);
      }
      const Span own = key_positions(keys_.first + first, keys_.first + first + count);
      project(panel, op_.gate, queries, own, of_keys_ + ptrdiff_t(first) * op_.groups);
    }
  }

  // `panel` holds these rows' scaled queries.
  void project_queries(const float* panel, int row, int rows) const {
    if (!op_.weight.data) return;
    project(panel, op_.weight, query_positions(row, row + rows), key_positions(keys_.first, keys_.end), of_panel(row));
  }

  // scores is [keys][kPanelRows].
  void add(int row, int rows, int first_key, int keys, float* scores) const {
    int positions[kPanelRows], buckets[kPanelRows];
    for (int i = 0; i < rows; ++i) positions[i] = positions_[task_.token_of(row + i)];
    const int heads = op_.x.width / op_.head_size, head = task_.column / op_.head_size;
    for (int key = first_key; key < first_key + keys; ++key, scores += kPanelRows) {
      for (int i = 0; i < rows; ++i) buckets[i] = bucket(positions[i] - positions_[key]);
      if (op_.weight.data) {
        const float* const terms = of_panel(row);
        for (int i = 0; i < rows; ++i) scores[i] += terms[buckets[i] * kPanelRows + i];
      }
      if (op_.gate.data) {
        const int index = key - keys_.first, lane = index % kPanelRows;
        const float* const terms = of_keys_ + ptrdiff_t(index - lane) * op_.groups + lane;
        for (int i = 0; i < rows; ++i) scores[i] += terms[buckets[i] * kPanelRows];
      }
      if (op_.bias) {
        for (int i = 0; i < rows; ++i) scores[i] += op_.bias[buckets[i] * heads + head] * kLog2E;
      }
    }
  }

 private:
  struct Span {
    void include(int value) {
      lowest = min(lowest, value);
      highest = max(highest, value);
    }

    int lowest = INT32_MAX, highest = INT32_MIN;
  };

  INLINE int clamped(int distance) const { return min(max(distance, -op_.count), op_.count); }
  INLINE int bucket(int distance) const { return op_.runs[op_.count + clamped(distance)]; }

  // Blocks of queries start at the task's first row, and take turns in the same memory.
  float* of_panel(int row) const {
    return of_queries_ + ptrdiff_t((row - task_.first_row) % kBlockQueries) * op_.groups;
  }

  Span query_positions(int first_row, int end_row) const {
    Span span;
    for (int row = first_row; row < end_row; ++row) span.include(positions_[task_.token_of(row)]);
    return span;
  }

  Span key_positions(int first, int end) const {
    Span span;
    for (int token = first; token < end; ++token) span.include(positions_[token]);
    return span;
  }

  // Fills the rows of terms [buckets][kPanelRows] that lie between these queries and keys.
  void project(const float* panel, const Weight& table, Span queries, Span keys, float* terms) const {
    Span met;
    const int farthest = clamped(queries.highest - keys.lowest);
    for (int distance = clamped(queries.lowest - keys.highest); distance <= farthest; ++distance) {
      met.include(bucket(distance));
    }
    const float* const rows = reinterpret_cast<const float*>(row_of(table, met.lowest)) + task_.column;
    multiply_panel(panel, rows, table.row_bytes / sizeof(float), met.highest + 1 - met.lowest, op_.head_size,
                   terms + met.lowest * kPanelRows);
  }

  const AttentionTask& task_;
  const Op& op_;
  const int32_t* const positions_;
  const KeyRange keys_;
  float *const of_queries_, *const of_keys_;  // [panels][buckets][kPanelRows]
};

}  // namespace adjudge::ISA
