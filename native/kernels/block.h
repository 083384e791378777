// What every quantized format is to the kernels: a block, made from `Rows`, that gives its groups of levels.
#pragma once

#include "kernels/bytes.h"

namespace adjudge::ISA {

// kSize weights of each row that share a scale: scale * (level - the format's zero) + offset.
template <int kSize_, int kBits_, bool kHasOffset_>
struct Group {
  static constexpr int kSize = kSize_, kQuads = kSize / 4, kBits = kBits_;
  static constexpr bool kHasOffset = kHasOffset_;

  Bits levels[kQuads];          // a byte each
  Vec factors[1 + kHasOffset];  // the scale, then the offset
};

template <int kValues_, int kBytes_, int kGroupSize, int kBits, int kZero_, bool kHasOffset>
struct Block {
  static constexpr int kValues = kValues_, kBytes = kBytes_, kZero = kZero_, kGroups = kValues / kGroupSize;
  using Levels = Group<kGroupSize, dot_bits(kBits), kHasOffset>;
  static constexpr bool kUnrolled = true;  // whether `group` needs its argument to be a constant

  template <class Quad, class... Factors>
  INLINE static Levels make(const Quad& quad, Factors... factors) {
    Levels group{{}, {factors...}};
    UNROLL for (int i = 0; i < Levels::kQuads; ++i) group.levels[i] = quad(i);
    return group;
  }
};

template <class Block, class Body>
INLINE void for_groups(const Body& body) {
  if constexpr (Block::kUnrolled) {
    UNROLL for (int g = 0; g < Block::kGroups; ++g) body(g);
  } else {
    constexpr int kStep = 32 / Block::Levels::kSize;
    _Pragma("GCC unroll 1") for (int step = 0; step < Block::kGroups / kStep; ++step) {
      UNROLL for (int i = 0; i < kStep; ++i) body(step * kStep + i);
    }
  }
}

}  // namespace adjudge::ISA
