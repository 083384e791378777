// Products of quantized weights and activations that are rounded to bytes, with a scale for each group of weights.
#include "kernels/blocks.h"
#include "kernels/microkernels.h"
#include "kernels/rounded.h"

namespace adjudge::ISA {

template <class Block>
[[gnu::used, gnu::noinline]] void stage_levels(Rows rows, int depth, Vec* staged) {
  auto* groups = reinterpret_cast<typename Block::Levels*>(staged);
  for (; depth > 0; depth -= Block::kValues, rows = rows + Block::kBytes) {
    const Block block(rows);
    for_groups<Block>([&](int g) __attribute__((always_inline)) { *groups++ = block.group(g); });
  }
}

namespace {

template <int kZero>
constexpr bool kWraps = kNarrowSums && kZero == kByteZero;

// The bits of magnitudes rank as integers, with NaN on top.
INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

// The largest of these is what a group's scale must bring down to 127.
template <int kSize, int kZero>
INLINE Ints reaches(const float* x) {
  Ints top{};
  Vec run{};
  UNROLL for (int k = 0; k < kSize; k += kLanes) {
    Vec reach = abs(load(x + k));
    if constexpr (kWraps<kZero>) {
      reach += shuffle(reach, reach, [](int lane) { return lane ^ 1; });
      run = k % (4 * kWrappingQuads) ? run + reach : reach;
      if constexpr (kLanes == 16) run += shuffle(run, run, [](int lane) { return lane ^ 8; });
      // Rounding may add a half to each of a run's eight values.
      if ((k + kLanes) % (4 * kWrappingQuads) == 0)
        top = larger(top, Ints((run + shuffle(run, run, [](int lane) { return lane ^ 4; })) * (127.0f / 251)));
    }
    top = larger(top, Ints(reach));
  }
  return top;
}

template <int kSize, int kZero>
void prepare(const float* token, const float* next_token, int depth, char* target, ptrdiff_t slice_stride) {
  constexpr unsigned kSliceGroups = kMostSliceDepth / kSize;
  const auto place = [&](unsigned group) {
    return reinterpret_cast<Rounded<kSize>*>(target + group / kSliceGroups * slice_stride) + group % kSliceGroups;
  };
  Ints largest[kLanes] = {};
  Bits sums[kLanes] = {};
  // A lane for each of up to kLanes groups.
  for (int first = 0, groups = depth / kSize; first < groups; first += kLanes) {
    const float* const x = token + first * kSize;
    const int count = min(kLanes, groups - first);
    _Pragma("GCC unroll 1") for (int i = 0; i < count; ++i) { largest[i] = reaches<kSize, kZero>(x + i * kSize); }
    // Without its last two bits, a scale times kFloatBase is exact.
    const Vec scales =
        Vec(Bits(Vec(reduce_each(largest, [](Ints a, Ints b) { return larger(a, b); })) * (1.0f / 127)) & ~3u);
    const Vec inverses = scales > 0x1p-120f ? 1.0f / scales : Vec{};
    _Pragma("GCC unroll 1") for (int i = 0; i < count; ++i) {
      const Vec inverse = splat(inverses[i]);
      Bits total{};
      UNROLL for (int k = 0; k < kSize; k += kLanes) {
        if (k % kLineFloats == 0) prefetch(next_token + (first + i) * kSize + k);
        const Bits rounded = Bits(fma(load(x + i * kSize + k), inverse, splat(kFloatBase)));
        const auto bytes = low_bytes(rounded);
        std::memcpy(place(first + i)->quads + k / 4, &bytes, kLanes);
        total += rounded;
      }
      sums[i] = total;
    }
    const Bits base = Bits(splat(kFloatBase));
    const Bits totals = reduce_each(sums, [](Bits a, Bits b) { return a + b; }) - base * kSize;
    Bits fields[] = {base - totals * kZero, Bits(scales), Bits(scales * -kFloatBase), Bits(scales * to_float(totals))};
    interleave_pairs<4, 1, 2>(fields);
    interleave_pairs<4, 1, 1>(fields);
    _Pragma("GCC unroll 1") for (int i = 0; i < count; ++i) {
      const char* const own = reinterpret_cast<char*>(fields + (i & 3)) + (i >> 2) * kChunkBytes;
      std::memcpy(reinterpret_cast<char*>(place(first + i)) + kSize, own, kChunkBytes);
#if defined(NARROW_SUMS)
      if (auto* const group = place(first + i); kWraps<kZero>)
        write_run_starts(group->quads, group->start, group->second_start);
#endif
    }
  }
}

// Adds one group of each vector of rows, times each token, to the sums.
template <class Levels, int kVectors, int kTokens, class Weights, class Tokens>
INLINE void add_group(const Weights& weights, const Tokens& token, Vec (&sums)[kTokens][kVectors]) {
  constexpr bool kWrapping = kNarrowSums && Levels::kBits == 8;
  Dot<Levels::kBits, Levels::kQuads> dots[kTokens][kVectors];
  UNROLL for (int t = 0; t < kTokens; ++t) {
    UNROLL for (int v = 0; v < kVectors; ++v) dots[t][v].total = kWrapping ? Bits{} : Bits{} + token(t).start;
  }
  UNROLL for (int quad = 0; quad < Levels::kQuads; ++quad) {
    Bits levels[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) levels[v] =
        kTokens > 1 ? held(weights(v).levels[quad]) : weights(v).levels[quad];
    UNROLL for (int t = 0; t < kTokens; ++t) {
      const Bits activations = load_quad(token(t).quads, quad);
      if constexpr (kWrapping) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          if (quad % kWrappingQuads == 0) dots[t][v].start_run(quad ? token(t).second_start : token(t).start);
        }
      }
      UNROLL for (int v = 0; v < kVectors; ++v) dots[t][v].add(quad, levels[v], activations);
    }
  }
  UNROLL for (int t = 0; t < kTokens; ++t) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      if constexpr (kWrapping) {  // which starts from zero, and so is converted. The bits are those of `add_scaled`
        static_assert(!Levels::kHasOffset);
        accumulate(sums[t][v], to_float(dots[t][v].total) * token(t).scale, weights(v).factors[0]);
      } else {
        add_scaled(sums[t][v], dots[t][v].total, token(t), weights(v).factors);
      }
    }
  }
}

template <class Levels>
struct Kernel {
  using Token = Rounded<Levels::kSize>;

  template <int kVectors, int kTokens>
  struct Tile {
    static void multiply(const Vec* staged, const char* const* tokens, int depth, Vec* sums, bool first) {
      Vec tile[kTokens][kVectors];
      const Token* x[kTokens];
      UNROLL for (int t = 0; t < kTokens; ++t) {
        x[t] = reinterpret_cast<const Token*>(tokens[t]);
        UNROLL for (int v = 0; v < kVectors; ++v) tile[t][v] = first ? Vec{} : sums[t * kVectors + v];
      }
      for (ptrdiff_t g = 0; g < depth / Levels::kSize; ++g) {
        add_group<Levels>([&](int v) -> auto& { return staged_group<Levels>(staged, v, g); },
                          [&](int t) -> auto& { return x[t][g]; }, tile);
      }
      UNROLL for (int t = 0; t < kTokens; ++t) {
        UNROLL for (int v = 0; v < kVectors; ++v) sums[t * kVectors + v] = tile[t][v];
      }
    }
  };

  // A tile has a sum of integers and one of floats for each of its places. AVX2 gains a tenth by spilling the floats,
  // since each load of weights then serves more tokens.
  static constexpr int kPlaces = kLanes == 8 ? kTileSums : kTileSums / 2;
  static constexpr Tiles kFew = tiles_of<Tile, kFewVectors, kPlaces / kFewVectors>();
  static constexpr Tiles kMany = tiles_of<Tile, kMostVectors, kPlaces / kMostVectors>();
};

template <class Block>
void gemv(const Gemv& work, Vec* sums) {
  using Levels = typename Block::Levels;
  for (int v = 0; v < kFewVectors; ++v) {
    Rows rows = work.rows[v];
    Ahead<4> ahead(work.ahead[v], work.depth / Block::kValues * Block::kBytes);
    const char* slice = work.token;
    Vec sum[1][1] = {};
    for (int left = work.depth; left > 0; left -= kMostSliceDepth, slice += work.slice_stride) {
      const auto* x = reinterpret_cast<const Rounded<Levels::kSize>*>(slice);
      for (const auto* const end = x + min(left, kMostSliceDepth) / Levels::kSize; x < end;
           rows = rows + Block::kBytes) {
        const Block block(rows);
        for_groups<Block>([&](int g) __attribute__((always_inline)) {
          ahead.fetch<divide_up(kLanes * Block::kBytes, Block::kGroups)>();
          const Levels group = block.group(g);
          add_group<Levels>([&](int) -> auto& { return group; }, [&](int) -> auto& { return *x; }, sum);
          ++x;
        });
      }
    }
    sums[v] = sum[0][0];
  }
}

template <class Block, class Levels = typename Block::Levels>
constexpr Microkernels kMicrokernels{Block::kValues,
                                     Block::kBytes,
                                     kMostSliceDepth,
                                     stage_levels<Block>,
                                     Kernel<Levels>::kFew,
                                     Kernel<Levels>::kMany,
                                     gemv<Block>,
                                     prepare<Levels::kSize, Block::kZero>,
                                     kRoundedBytes<Levels::kSize>};

}  // namespace

const Microkernels& integer_microkernels(Format format) {
  return *with_block(format, []<class Block>() { return &kMicrokernels<Block>; });
}

}  // namespace adjudge::ISA
