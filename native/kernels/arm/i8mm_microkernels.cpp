// Integer products with Arm's `smmla`, which multiplies eight bytes of two tokens by eight bytes of two rows: twice the
// work of an `sdot`. A lone token stays with `sdot`.
#include "kernels/blocks.h"
#include "kernels/rounded.h"

namespace adjudge::ISA {
namespace {

// Two pairs of tokens make 16 sums, which leaves room for one pair's activations and the dot products in flight.
constexpr int kTileTokens = 4;

// Each two quads of four rows become eight bytes of rows 0 and 1, then the same of rows 2 and 3.
template <class Block>
void stage(Rows rows, int depth, Vec* staged) {
  using Levels = typename Block::Levels;
  stage_levels<Block>(rows, depth, staged);
  for (auto* group = reinterpret_cast<Levels*>(staged); depth > 0; depth -= Levels::kSize, ++group) {
    interleave_pairs<4, 1, 1>(group->levels);
  }
}

// Two tokens' share of one group.
template <int kSize>
struct Pair {
  INLINE Pair(const Rounded<kSize>& a, const Rounded<kSize>& b) : starts{a.start, a.start, b.start, b.start} {
    UNROLL for (int i = 0; i < kSize / 8; i += 2) {
      const Bits first = load<Bits>(a.quads + 2 * i), second = load<Bits>(b.quads + 2 * i);
      octets[i] = interleave<4, 2, false>(first, second);
      octets[i + 1] = interleave<4, 2, true>(first, second);
    }
  }

  // dots[i] gets token i's dot product with each row.
  INLINE void multiply(const Bits* levels, Bits (&dots)[2]) const {
    dots[0] = dots[1] = starts;
    UNROLL for (int i = 0; i < kSize / 4; ++i) {
      dots[i % 2] = Bits(vmmlaq_s32(Ints(dots[i % 2]), int8x16_t(octets[i / 2]), int8x16_t(levels[i])));
    }
    interleave_pairs<4, 2, 1>(dots);
  }

  Bits starts, octets[kSize / 8];
};

template <class Levels>
struct Kernel {
  using Token = Rounded<Levels::kSize>;

  template <int kVectors, int kTokens>
  struct Tile {
    static void multiply(const Vec* staged, const char* const* tokens, int depth, Vec* sums, bool first) {
      Vec tile[kTokens * kVectors];
      UNROLL for (int i = 0; i < kTokens * kVectors; ++i) tile[i] = first ? Vec{} : sums[i];
      for (ptrdiff_t g = 0; g < depth / Levels::kSize; ++g) {
        const auto token = [&](int t) -> auto& { return reinterpret_cast<const Token*>(tokens[t])[g]; };
        UNROLL for (int t = 0; t < kTokens; t += 2) {
          const Pair<Levels::kSize> pair(token(t), token(min(t + 1, kTokens - 1)));
          UNROLL for (int v = 0; v < kVectors; ++v) {
            const Levels& group = staged_group<Levels>(staged, v, g);
            Bits dots[2];
            pair.multiply(group.levels, dots);
            add_scaled(tile[t * kVectors + v], dots[0], token(t), group.factors);
            if (t + 1 < kTokens) add_scaled(tile[(t + 1) * kVectors + v], dots[1], token(t + 1), group.factors);
          }
          asm volatile("" ::: "memory");  // or the weights are kept for the next pair, on the stack
        }
      }
      UNROLL for (int i = 0; i < kTokens * kVectors; ++i) sums[i] = tile[i];
    }
  };

  static constexpr Tiles kFew = tiles_of<Tile, kFewVectors, kTileTokens>();
  static constexpr Tiles kMany = tiles_of<Tile, kMostVectors, kTileTokens>();
};

}  // namespace

Microkernels i8mm_microkernels(Format format) {
  Microkernels kernels = integer_microkernels(format);
  with_block(format, [&]<class Block>() {
    kernels.stage = stage<Block>;
    kernels.few = Kernel<typename Block::Levels>::kFew;
    kernels.many = Kernel<typename Block::Levels>::kMany;
  });
  return kernels;
}

}  // namespace adjudge::ISA
