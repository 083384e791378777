// Norms whose input or output has the tokens in the lanes.
#include "kernels/panel.h"
#include "kernels/x86/tile_ops.h"
#include "kernels/x86/token_tiles.h"

namespace adjudge::ISA {
namespace {

// The sum of term(x) over the features. Runs of 64 keep its rounding error as small as that of a sum along a row.
template <class Term>
INLINE Vec feature_sum(const Vec* x, int width, const Term& term) {
  constexpr int kRun = 64, kChains = 4;
  Vec total{};
  int k = 0;
  for (; k + kRun <= width; k += kRun) {
    Vec partial[kChains] = {};
    _Pragma("GCC unroll 2") for (int i = k; i < k + kRun; i += kChains) {
      UNROLL for (int chain = 0; chain < kChains; ++chain) partial[chain] += term(x[i + chain]);
    }
    total += (partial[0] + partial[1]) + (partial[2] + partial[3]);
  }
  Vec rest{};
  for (; k < width; ++k) rest += term(x[k]);
  return total + rest;
}

}  // namespace

void tile_norm(const Op& op, const Context& context) {
  const Matrix &x = context.x, &out = context.out;
  const int width = out.width, room = round_up(width, kLanes);
  auto* const scratch = reinterpret_cast<Vec*>(context.scratch.reserve(size_t(context.pool.size()) * room * kLanes));
  context.pool.for_each(divide_up(out.rows, kLanes), [&](int tile, int thread) {
    const int token = tile * kLanes;
    Vec* const features = x.layout == Layout::vectors ? vectors_of(x, tile) : scratch + thread * room;
    if (x.layout == Layout::rows) {
      pack_vector(x.row(token), x.stride, x.rows - token, width, reinterpret_cast<float*>(features), kLanes);
    }
    const Vec mean = op.centered ? feature_sum(features, width, [](Vec value) { return value; }) / float(width) : Vec{};
    const Vec squares = feature_sum(features, width, [&](Vec value) { return (value - mean) * (value - mean); });
    Vec inverse;
    for (int lane = 0; lane < kLanes; ++lane) inverse[lane] = 1 / __builtin_sqrtf(squares[lane] / width + op.scalar);
    const float *const scale = op.scale, *const bias = op.bias;
    const auto normed = [=](int k) __attribute__((always_inline)) {
      return fma((features[k] - mean) * inverse, splat(scale[k]), bias ? splat(bias[k]) : Vec{});
    };
    if (out.layout == Layout::rows) return unpack_vector(normed, out.rows - token, width, out.row(token), out.stride);
    if (out.layout != Layout::vectors)
      return write_features(normed, width, parts_of(out.layout), TokenTiles::of(out).at(tile, 0));
    Vec* const target = vectors_of(out, tile);
    for (int k = 0; k < width; ++k) target[k] = normed(k);
  });
}

}  // namespace adjudge::ISA
