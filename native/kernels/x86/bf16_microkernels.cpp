// Products of plain formats in bf16 with float32 sums, on AVX-512 BF16.
//
// `bf16` rounds both sides. `compensated` cuts each value into parts of eight bits that sum to it exactly: three for a
// float32, two for an F16. It multiplies parts i and j where i + j < 3, and what that leaves out is about half of
// float32's last place. Two parts of an activation would cost one product in five less, and lose its last eight bits.
//
// Both sides go in steps of 32 columns, as [steps][parts][16 words of two bf16s]. A staged word is a vector of rows.
#include "kernels/formats.h"
#include "kernels/x86/matrix.h"

namespace adjudge::ISA {
namespace {

constexpr int kStep = 2 * kLanes, kExactParts = 3;

// Three parts of 256 columns would not fit in the L1 cache.
constexpr int slice_depth(int token_parts) { return token_parts == 1 ? kMostSliceDepth : kMostSliceDepth / 2; }
constexpr int token_bytes(int token_parts) { return slice_depth(token_parts) / kStep * token_parts * sizeof(Bits); }

// Writes one step's parts, `stride` vectors apart. The columns in a word need only be the same on both sides.
template <int kTokenParts, int kParts>
INLINE void split(Vec first, Vec second, Vec* parts, int stride) {
  if constexpr (kTokenParts == 1) {
    *parts = Vec(to_bf16(first, second));
  } else {
    UNROLL for (int part = 0; part < kParts; ++part) {
      const Bits low = Bits(first) & 0xffff0000, high = Bits(second) & 0xffff0000;
      parts[part * stride] = Vec(Bits(first) >> 16 | high);
      first -= Vec(low);
      second -= Vec(high);
    }
  }
}

template <int kParts>
void prepare(const float* token, const float* next_token, int depth, char* target, ptrdiff_t slice_stride) {
  for (int start = 0; start < depth; start += slice_depth(kParts), target += slice_stride) {
    Vec* parts = reinterpret_cast<Vec*>(target);
    for (int k = start; k < min(depth, start + slice_depth(kParts)); k += kStep, parts += kParts) {
      prefetch(next_token + k);
      prefetch(next_token + k + kLanes);
      const int rest = depth - k - kLanes;
      split<kParts, kParts>(load(token + k, depth - k), rest > 0 ? load(token + k + kLanes, rest) : Vec{}, parts, 1);
    }
  }
}

template <class Element, int kTokenParts, int kParts>
void stage(Rows rows, int depth, Vec* staged) {
  for (int k = 0; k < depth; k += kStep) {
    const char* row = rows.first;
    _Pragma("GCC unroll 4") for (int i = 0; i < kLanes; ++i, row += rows.stride) {
      const Vec first = Element::read(row, k, kLanes), second = Element::read(row, k + kLanes, kLanes);
      split<kTokenParts, kParts>(first, second, staged + i, kLanes);
    }
    _Pragma("GCC unroll 1") for (int part = 0; part < kParts; ++part, staged += kLanes) {
      transpose(*reinterpret_cast<Vec(*)[kLanes]>(staged));
    }
  }
}

template <int kTokenParts, int kWeightParts>
struct Kernel {
  INLINE static const Vec* weights(const Vec* staged, int vector, int step, int part) {
    return staged + vector * kStagedVecs + (step * kWeightParts + part) * kLanes;
  }
  INLINE static const uint32_t* words(const char* token, int step, int part) {
    return reinterpret_cast<const uint32_t*>(token) + (step * kTokenParts + part) * kLanes;
  }

  // Every product is rounded into the sum, so the small parts go first, while that is small too.
  template <int kVectors, int kTokens>
  struct Tile {
    static void multiply(const Vec* staged, const char* const* tokens, int depth, Vec* sums, bool first) {
      Vec tile[kTokens][kVectors] = {};
      _Pragma("GCC unroll 1") for (int pair = kTokenParts * kWeightParts - 1; pair >= 0; --pair) {
        const int token_part = pair / kWeightParts, weight_part = pair % kWeightParts;
        for (int step = 0; token_part + weight_part < kTokenParts && step * kStep < depth; ++step) {
          _Pragma("GCC unroll 2") for (int k = 0; k < kLanes; ++k) {
            Bits levels[kVectors];
            UNROLL for (int v = 0; v < kVectors; ++v) levels[v] = Bits(weights(staged, v, step, weight_part)[k]);
            UNROLL for (int t = 0; t < kTokens; ++t) {
              const Bits values = Bits{} + words(tokens[t], step, token_part)[k];
              UNROLL for (int v = 0; v < kVectors; ++v) accumulate_pairs(tile[t][v], levels[v], values);
            }
          }
        }
      }
      UNROLL for (int t = 0; t < kTokens; ++t) {
        UNROLL for (int v = 0; v < kMostVectors; ++v, ++sums)* sums = first ? tile[t][v] : *sums + tile[t][v];
      }
    }
  };

  static constexpr Tiles kTiles = tiles_of<Tile, kMostVectors, kTileSums / kMostVectors>();
};

template <class Element, int kTokenParts, int kWeightParts>
Microkernels microkernels_of() {
  const Tiles& tiles = Kernel<kTokenParts, kWeightParts>::kTiles;
  return {kStep,
          kStep * Element::kBytes,
          slice_depth(kTokenParts),
          stage<Element, kTokenParts, kWeightParts>,
          tiles,
          tiles,
          nullptr,
          prepare<kTokenParts>,
          token_bytes(kTokenParts)};
}

template <class Element, int kWeightParts>
Microkernels microkernels_of(bool compensated) {
  return compensated ? microkernels_of<Element, kExactParts, kWeightParts>() : microkernels_of<Element, 1, 1>();
}

}  // namespace

Microkernels bf16_microkernels(Format format, bool compensated) {
  if (format == Format::f32) return microkernels_of<F32, kExactParts>(compensated);
  return format == Format::f16 ? microkernels_of<F16, 2>(compensated) : microkernels_of<BF16, 1>(compensated);
}

}  // namespace adjudge::ISA
