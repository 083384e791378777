// The ops that treat each row on its own.
#include "kernels/formats.h"
#include "kernels/functions.h"
#include "kernels/gemm.h"
#include "kernels/ops.h"
#include "kernels/panel.h"
#include "kernels/rope.h"
#include "kernels/x86/tile_ops.h"

namespace adjudge::ISA {
namespace {

constexpr int kValuesPerTask = 8192;  // a few microseconds of work, which repays handing it to another thread

template <class Body>
void for_rows(const Context& context, const Body& body) {
  const int rows = context.out.rows, step = max(1, kValuesPerTask / context.out.width);
  context.pool.for_each(divide_up(rows, step), [&](int task, int) {
    for (int row = task * step; row < min(rows, (task + 1) * step); ++row) body(row);
  });
}

// The sum of term(x) over a row. Four partial sums hide the latency of an addition.
template <class Term>
INLINE float row_sum(const float* x, int width, const Term& term) {
  Vec partial[4] = {};
  int column = 0;
  for (; column + 4 * kLanes <= width; column += 4 * kLanes) {
    UNROLL for (int i = 0; i < 4; ++i) partial[i] += term(load(x + column + i * kLanes));
  }
  float total = sum((partial[0] + partial[1]) + (partial[2] + partial[3]));
  for (; column < width; ++column) total += term(x[column]);
  return total;
}

}  // namespace

void embed(const Op& op, const Context& context) {
  const int width = context.out.width;
  for_rows(context, [&](int row) {
    float* const out = context.out.row(row);
    const int index = context.batch.inputs[op.input][row];
    if (is_plain(op.weight.format)) {
      with_element(op.weight.format,
                   [&]<class Element>(Element) { widen<Element>(row_of(op.weight, index), 0, width, out); });
    } else {
      dequantize_row(op.weight, index, width, out);
    }
    if (op.scalar != 1) for_vectors(width, [&](int i, int n) { store(out + i, load(out + i, n) * op.scalar, n); });
  });
}

void gather_rows(const Context& context) {
  for_rows(context, [&](int row) {
    std::memcpy(context.out.row(row), context.x.row(context.batch.selected[row]), context.out.width * sizeof(float));
  });
}

void mean_rows(const Context& context) {
  const auto& offsets = context.batch.offsets;
  context.pool.for_each(context.batch.sequences, [&](int sequence, int) {
    const int first = offsets[token_rows][sequence], end = offsets[token_rows][sequence + 1];
    for_vectors(context.out.width, [&](int i, int n) {
      Vec total{};
      for (int token = first; token < end; ++token) total += load(context.x.row(token) + i, n);
      for (int row = offsets[selected_rows][sequence]; row < offsets[selected_rows][sequence + 1]; ++row) {
        store(context.out.row(row) + i, total / float(end - first), n);
      }
    });
  });
}

void norm(const Op& op, const Context& context) {
  const Matrix& out = context.out;
  if constexpr (kHasTiles) {
    if (context.x.layout >= Layout::vectors || out.layout >= Layout::vectors) return tile_norm(op, context);
  }
  const int width = out.width;
  const auto normalize = [&](int row, float* target) {
    const int size = op.head_size;
    const float *const scale = op.scale, *const bias = op.bias;
    for (const float *x = context.x.row(row), *const end = x + width; x < end; x += size, target += size) {
      const float mean = op.centered ? row_sum(x, size, [](auto value) { return value; }) / size : 0;
      const float variance = row_sum(x, size, [&](auto value) { return (value - mean) * (value - mean); }) / size;
      const float inverse = 1 / __builtin_sqrtf(variance + op.scalar);
      for_vectors(size, [&](int i, int n) {
        store(target + i, fma((load(x + i, n) - mean) * inverse, load(scale + i, n), bias ? load(bias + i, n) : Vec{}),
              n);
      });
    }
  };
  if (out.layout == Layout::rows) return for_rows(context, [&](int row) { normalize(row, out.row(row)); });
  // Each thread packs a vector of rows while they are still in its own cache.
  float* const scratch = context.scratch.reserve(context.pool.size() * kLanes * out.stride);
  Panels(out, out.data).for_each_vector(context.pool, [&](int first, float* target, int lanes, int thread) {
    float* const rows = scratch + thread * kLanes * out.stride;
    for (int i = 0; i < min(kLanes, out.rows - first); ++i) normalize(first + i, rows + i * out.stride);
    pack_vector(rows, out.stride, out.rows - first, width, target, lanes);
  });
}

void elementwise(const Op& op, const Context& context) {
  for_rows(context, [&](int row) {
    for_vectors(context.out.width, [&](int i, int n) {
      Vec value = load(context.x.row(row) + i, n);
      if (op.code == OpCode::add) value += load(context.y.row(row) + i, n);
      if (op.code == OpCode::mul) value *= load(context.y.row(row) + i, n);
      store(context.out.row(row) + i, activate(op.function, value), n);
    });
  });
}

void gather_columns(const Op& op, const Context& context) {
  const Matrix &x = context.x, &y = context.y;
  for_rows(context, [&](int row) {
    float* out = context.out.row(row);
    for (const int32_t* run = op.runs; run < op.runs + 2 * op.count; out += run[1], run += 2) {
      const float* const source = run[0] < x.width ? x.row(row) + run[0] : y.row(row) + (run[0] - x.width);
      if (run[1] == 1) {
        *out = *source;
      } else {
        std::memcpy(out, source, run[1] * sizeof(float));
      }
    }
  });
}

void rope(const Op& op, const Context& context) {
  for_rows(context, [&](int row) {
    rotate(op, context.batch.positions[row], context.x.row(row), context.out.width, context.out.row(row));
  });
}

}  // namespace adjudge::ISA
