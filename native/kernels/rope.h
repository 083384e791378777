// Rotary position embeddings, a row at a time.
#pragma once

#include "kernels/formats.h"

namespace adjudge::ISA {

// Turns the heads in `width` columns of one token. `op` is a rope op.
INLINE void rotate(const Op& op, int position, const float* x, int width, float* out) {
  const int half = op.count / 2, size = op.head_size;
  const auto* const table = reinterpret_cast<const float*>(row_of(op.weight, position));
  if (op.count < size) std::memcpy(out, x, width * sizeof(float));
  for_vectors(half, [&](int i, int n) __attribute__((always_inline)) {
    const Vec cos = load(table + i, n), sin = load(table + half + i, n);
    for (int at = i; !op.interleaved && at < width; at += size) {
      const Vec u = load(x + at, n), v = load(x + half + at, n);
      store(out + at, u * cos - v * sin, n);
      store(out + half + at, v * cos + u * sin, n);
    }
    // n angles turn two vectors of neighbours.
    const auto turn = [&](int first, int lanes, Vec cosines, Vec sines) __attribute__((always_inline)) {
      for (int at = first; lanes > 0 && at < width; at += size) {
        const Vec pairs = load(x + at, lanes);
        store(out + at, pairs * cosines + shuffle(pairs, pairs, [](int lane) { return lane ^ 1; }) * sines, lanes);
      }
    };
    if (!op.interleaved) return;
    turn(2 * i, 2 * n, interleave<kLanes, 1, false>(cos, cos), interleave<kLanes, 1, false>(-sin, sin));
    turn(2 * i + kLanes, 2 * n - kLanes, interleave<kLanes, 1, true>(cos, cos), interleave<kLanes, 1, true>(-sin, sin));
  });
}

}  // namespace adjudge::ISA
