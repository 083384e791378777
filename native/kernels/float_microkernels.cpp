// GEMM in float32, with weights in any format.
#include "kernels/blocks.h"
#include "kernels/formats.h"
#include "kernels/microkernels.h"

namespace adjudge::ISA {
namespace {

constexpr int kStep = 32;  // columns that the formats below dequantize at once

struct F32Columns : Words<kStep> {
  using Words::Words;
  INLINE Vec column(int k) const { return Vec((*this)[k]); }
};

struct F16Columns : Halves<kStep> {
  using Halves::Halves;
  INLINE Vec column(int k) const { return from_f16((*this)[k]); }
};

struct BF16Columns : Words<kStep / 2> {
  using Words::Words;
  INLINE Vec column(int k) const { return Vec(k % 2 ? (*this)[k / 2] & 0xffff0000 : (*this)[k / 2] << 16); }
};

// E5M2 is the high byte of an F16.
struct E5M2Columns : Halves<kStep / 2> {
  using Halves::Halves;
  INLINE Shorts high_byte(int k) const { return k % 2 ? (*this)[k / 2] & 0xff00 : (*this)[k / 2] << 8; }
  INLINE Vec column(int k) const { return from_f16(high_byte(k)); }
};

// With one more exponent bit it is an F16 that is 256 times too small, subnormals included.
struct E4M3Columns : E5M2Columns {
  using E5M2Columns::E5M2Columns;
  INLINE Vec column(int k) const {
    const Shorts bits = high_byte(k), magnitude = bits >> 1 & 0x3f80;
    const Shorts not_a_number = (magnitude + 0x80) & 0x4000;  // all ones carry into the new bit
    return from_f16((bits & 0x8000) | magnitude | not_a_number) * 256.0f;
  }
};

template <class Columns>
constexpr int kStepBytes = sizeof(Columns) / kLanes;

template <class Columns>
void stage(Rows rows, int depth, Vec* staged) {
  for (; depth > 0; depth -= kStep, rows = rows + kStepBytes<Columns>, staged += kStep) {
    const Columns columns(rows);
    _Pragma("GCC unroll 8") for (int k = 0; k < kStep; ++k) staged[k] = columns.column(k);
  }
}

template <class Block>
void stage_widened(Rows rows, int depth, Vec* staged) {
  using Levels = typename Block::Levels;
  Levels groups[kMostSliceDepth / Levels::kSize];
  stage_levels<Block>(rows, depth, reinterpret_cast<Vec*>(groups));
  for (const Levels* group = groups; depth > 0; depth -= Levels::kSize, ++group) {
    const Vec offset = Levels::kHasOffset ? group->factors[Levels::kHasOffset] : Vec{};
    for (const Bits quad : group->levels) {
      UNROLL for (int i = 0; i < 4; ++i) {
        *staged++ = fma(to_float(level(quad, i) - Block::kZero), group->factors[0], offset);
      }
    }
  }
}

template <int kVectors, int kTokens>
struct Tile {
  static void multiply(const Vec* staged, const char* const* tokens, int depth, Vec* sums, bool first) {
    Vec tile[kTokens][kVectors] = {};
    const float* x[kTokens];
    UNROLL for (int t = 0; t < kTokens; ++t) x[t] = reinterpret_cast<const float*>(tokens[t]);
    _Pragma("GCC unroll 2") for (ptrdiff_t k = 0; k < depth; ++k) {
      Vec weights[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = staged[v * kStagedVecs + k];
      UNROLL for (int t = 0; t < kTokens; ++t) {
        const Vec value = splat(x[t][k]);
        UNROLL for (int v = 0; v < kVectors; ++v) accumulate(tile[t][v], weights[v], value);
      }
    }
    UNROLL for (int t = 0; t < kTokens; ++t) {
      UNROLL for (int v = 0; v < kVectors; ++v, ++sums)* sums = first ? tile[t][v] : *sums + tile[t][v];
    }
  }
};

// One token's sums with kVectors vectors of rows, while as many are fetched from `upcoming`.
template <class Columns, int kVectors>
void lone_vectors(const Gemv& work, const Rows* rows, const char* const* upcoming, Vec* sums) {
  constexpr int kStreams = 4 / kVectors, kEvery = kStep * kCacheLine / sizeof(Columns);
  const auto* const x = reinterpret_cast<const float*>(work.token);
  Rows first = rows[0], last = rows[kVectors - 1];
  Ahead<kStreams> ahead[kVectors];
  UNROLL for (int v = 0; v < kVectors; ++v) ahead[v] = {upcoming[v], work.depth / kStep * kStepBytes<Columns>};
  for (int start = 0; start < work.depth; start += work.slice_depth) {
    Vec slice[kVectors] = {};
    for (int i = start, end = min(start + work.slice_depth, work.depth); i < end; i += kStep) {
      const Columns one(first), other = kVectors == 2 ? Columns(last) : one;
      UNROLL for (int k = 0; k < kStep; ++k) {
        const Vec value = splat(x[i + k]);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          // Fetches are spread out, since a burst of them stalls all that follows.
          if (k % kEvery == v * kEvery / kVectors) ahead[v].fetch_line(k / kEvery % kStreams);
          accumulate(slice[v], (v ? other : one).column(k), value);
        }
      }
      first = first + kStepBytes<Columns>, last = last + kStepBytes<Columns>;
    }
    UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = start ? sums[v] + slice[v] : slice[v];
  }
}

// At a stride of 2 KiB, the rows of two vectors evict each other from the L1 cache. One vector at a time is bound by
// the latency of its multiply-adds, which keeps up with memory if each takes 32 bytes.
template <class Columns>
void gemv(const Gemv& work, Vec* sums) {
  static_assert(kFewVectors == 2);
  if constexpr (sizeof(Columns) / kStep >= 32) {
    if (work.rows[0].stride % 2048 == 0) {
      lone_vectors<Columns, 1>(work, work.rows, &work.rows[1].first, sums);
      return lone_vectors<Columns, 1>(work, work.rows + 1, work.ahead, sums + 1);
    }
  }
  lone_vectors<Columns, 2>(work, work.rows, work.ahead, sums);
}

constexpr Tiles kFew = tiles_of<Tile, kFewVectors, min(kMostTileTokens, kTileSums / kFewVectors)>();
constexpr Tiles kMany = tiles_of<Tile, kMostVectors, kTileSums / kMostVectors>();

template <class Columns>
constexpr Microkernels kMicrokernels{kStep, kStepBytes<Columns>, 0, stage<Columns>, kFew, kMany, gemv<Columns>, nullptr,
                                     0};

// A slice holds a block of 256, which leaves room in the L1 cache for few vectors.
template <class Block>
constexpr Microkernels kWidening{
    Block::kValues, Block::kBytes, kMostSliceDepth, stage_widened<Block>, kFew, kFew, nullptr, nullptr, 0};

}  // namespace

const Microkernels& float_microkernels(Format format) {
  switch (format) {
    case Format::f32:
      return kMicrokernels<F32Columns>;
    case Format::f16:
      return kMicrokernels<F16Columns>;
    case Format::bf16:
      return kMicrokernels<BF16Columns>;
    case Format::f8_e4m3:
      return kMicrokernels<E4M3Columns>;
    case Format::f8_e5m2:
      return kMicrokernels<E5M2Columns>;
    default:
      return *with_block(format, []<class Block>() { return &kWidening<Block>; });
  }
}

}  // namespace adjudge::ISA
