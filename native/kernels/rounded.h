// What all integer products share, so that they give the same bits whichever instruction makes their dot products.
#pragma once

#include "kernels/microkernels.h"

namespace adjudge::ISA {

// kSize activations of one token.
template <int kSize>
struct Rounded {
  uint32_t quads[kSize / 4];
  uint32_t start;      // of a dot product: the bits of kFloatBase, less the weights' zero times the sum of the bytes
  float scale, shift;  // as `scaled` takes them
  union {
    float sum;              // of the activations, for the weights' offset
    uint32_t second_start;  // where sums wrap, this and `start` are those of the two runs
  };
};

template <int kSize>
constexpr int kRoundedBytes = kMostSliceDepth / kSize * sizeof(Rounded<kSize>);  // of a token's slice

template <class Levels>
INLINE const Levels& staged_group(const Vec* staged, int vector, ptrdiff_t group) {
  return reinterpret_cast<const Levels*>(staged + vector * kStagedVecs)[group];
}

// `dot` is a group's dot product, from the token's `start`. `factors` are the group's.
template <int kSize, int kFactors>
INLINE void add_scaled(Vec& sum, Bits dot, const Rounded<kSize>& token, const Vec (&factors)[kFactors]) {
  accumulate(sum, scaled(dot, splat(token.scale), splat(token.shift)), factors[0]);
  if constexpr (kFactors > 1) accumulate(sum, splat(token.sum), factors[1]);
}

}  // namespace adjudge::ISA
