// Mixtures of experts: choosing them, and running each chosen one once, on all its rows.
#include "kernels/functions.h"
#include "kernels/gemm.h"
#include "kernels/ops.h"

namespace adjudge::ISA {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr int kRowsPerTask = 8;

// The first of the largest, which is then taken out. It is in range whatever the values are.
INLINE int take_best(float* values, int count) {
  int best = 0;
  float largest = values[0];
  for (int i = 1; i < count; ++i) {
    if (values[i] > largest) largest = values[best = i];
  }
  values[best] = -kInfinity;
  return best;
}

void score(const Op& op, const float* logits, int count, float* scores) {
  if (op.function == Function::sigmoid) {
    return for_vectors(count, [&](int i, int n) { store(scores + i, sigmoid(load(logits + i, n)), n); });
  }
  float largest = logits[0], total = 0;
  for (int i = 1; i < count; ++i) largest = logits[i] > largest ? logits[i] : largest;
  for_vectors(count,
              [&](int i, int n) { store(scores + i, exp2_negative((load(logits + i, n) - largest) * kLog2E), n); });
  for_vectors(count, [&](int i, int n) { total += sum(load(scores + i, n)); });
  for (int i = 0; i < count; ++i) scores[i] /= total;
}

// Takes the experts of all but the best groups out of the ranks.
void keep_groups(const Op& op, float* ranks, int count, float* merits) {
  const int size = count / op.groups;
  for (int group = 0; group < op.groups; ++group) {
    float best = -kInfinity, second = -kInfinity;
    for (const float* rank = ranks + group * size; rank < ranks + (group + 1) * size; ++rank) {
      second = *rank > best ? best : *rank > second ? *rank : second;
      best = *rank > best ? *rank : best;
    }
    merits[group] = best + second;
  }
  for (int kept = 0; kept < op.kept_groups; ++kept) take_best(merits, op.groups);
  for (int i = 0; i < count; ++i) ranks[i] = merits[i / size] == -kInfinity ? ranks[i] : -kInfinity;
}

}  // namespace

void route(const Op& op, const Context& context) {
  const int count = context.x.width, chosen = context.out.width / 2, rows = context.out.rows;
  const ptrdiff_t stride = round_up(count, kLineFloats);
  float* const memory = context.scratch.reserve(context.pool.size() * 3 * stride);
  context.pool.for_each(divide_up(rows, kRowsPerTask), [&](int task, int thread) {
    float *const scores = memory + thread * 3 * stride, *const ranks = scores + stride;
    for (int row = task * kRowsPerTask; row < min(rows, (task + 1) * kRowsPerTask); ++row) {
      score(op, context.x.row(row), count, scores);
      for (int i = 0; i < count; ++i) ranks[i] = scores[i] + (op.bias ? op.bias[i] : 0);
      if (op.groups > 1) keep_groups(op, ranks, count, ranks + stride);
      float *const indices = context.out.row(row), *const weights = indices + chosen, total = 0;
      for (int i = 0; i < chosen; ++i) {
        const int expert = take_best(ranks, count);
        indices[i] = expert;
        total += weights[i] = scores[expert];
      }
      for (int i = 0; i < chosen; ++i) weights[i] *= op.normalized ? op.scalar / (total + 1e-20f) : op.scalar;
    }
  });
}

void experts(const Op& op, const Context& context) {
  const Matrix &routes = context.y, &out = context.out;
  const int chosen = routes.width / 2, visits = out.rows * chosen;  // a visit is one row at one of its experts
  const auto stride = [](int width) { return ptrdiff_t(divide_up(width, kLineFloats) | 1) * kLineFloats; };
  const size_t floats = visits * (stride(op.head_size) + stride(out.width)),
               gemm_floats = op.count * sizeof(Gemm) / sizeof(float);
  float* const memory = context.outer_scratch.reserve(floats + gemm_floats + 2 * size_t(visits) + op.count + 1);
  const Matrix inner{memory, stride(op.head_size), visits, op.head_size};
  const Matrix results{inner.row(visits), stride(out.width), visits, out.width};
  auto* const group = reinterpret_cast<Gemm*>(memory + floats);

  // A counting sort of the visits by expert. `places` says where each went, and `rows` whose each place is.
  auto *const rows = reinterpret_cast<int32_t*>(group + op.count), *const places = rows + visits,
              *const starts = places + visits;
  const auto expert_of = [&](int visit) { return int(routes.row(visit / chosen)[visit % chosen]); };
  std::memset(starts, 0, (op.count + 1) * sizeof *starts);
  for (int visit = 0; visit < visits; ++visit) ++starts[expert_of(visit)];
  for (int expert = 0; expert < op.count; ++expert) starts[expert + 1] += starts[expert];
  for (int visit = visits - 1; visit >= 0; --visit) rows[places[visit] = --starts[expert_of(visit)]] = visit / chosen;

  const auto run = [&](const Matrix& input, const Matrix& output, const auto& describe) {
    int count = 0;
    for (int expert = 0; expert < op.count; ++expert) {
      const int first = starts[expert], visitors = starts[expert + 1] - first;
      if (!visitors) continue;
      Gemm& gemm = group[count++] = {};
      gemm.out = {output.row(first), output.stride, visitors, output.width};
      describe(gemm, op.experts + 3 * expert, first);
    }
    lane_gemm({input}, {group, count}, context);
  };
  run(context.x, inner, [&](Gemm& gemm, const Weight* weights, int first) {
    gemm.weight = weights[0];
    gemm.gate = weights[1];
    gemm.function = Function::silu;
    gemm.input_rows = rows + first;
  });
  run(inner, results, [&](Gemm& gemm, const Weight* weights, int first) {
    gemm.weight = weights[2];
    gemm.first_input_row = first;
  });

  context.pool.for_each(out.rows, [&](int row, int) {
    const float* const weights = routes.row(row) + chosen;
    for_vectors(out.width, [&](int i, int n) {
      Vec total{};
      for (int j = 0; j < chosen; ++j)
        total = fma(load(results.row(places[row * chosen + j]) + i, n), splat(weights[j]), total);
      store(out.row(row) + i, total, n);
    });
  });
}

}  // namespace adjudge::ISA
