// The instructions of AVX-512 BF16 and AMX.
//
// They are written as assembly, so no file needs a compiler flag that could let them into other code. GCC 12's
// intrinsics also fail to say what memory they read, and lose the stores before them.
#pragma once

#include "kernels/microkernels.h"

#ifdef EMULATE_AVX512
#include "testing/matrix_model.h"
#endif

namespace adjudge::ISA {

constexpr int kTileRows = 16;

// The operand of `ldtilecfg`.
struct alignas(64) TileShapes {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// Tiles 0 to 3 hold sums, 4 and 5 tokens, and 6 and 7 weights, for products over so many bytes of depth.
constexpr int kTokenTile = 4, kWeightTile = 6;
template <uint8_t kBytes>
constexpr TileShapes kShapes{.row_bytes = {64, 64, 64, 64, kBytes, kBytes, 64, 64},
                             .rows = {16, 16, 16, 16, 16, 16, kBytes / 4, kBytes / 4}};

#ifdef EMULATE_AVX512
#define INSTRUCTION(modelled, ...) model::modelled
#else
#define INSTRUCTION(modelled, ...) asm volatile(__VA_ARGS__)
#endif

// 32 values, each rounded to the nearest bf16.
INLINE Bits to_bf16(Vec first, Vec second) {
  Bits pairs;
  INSTRUCTION(vcvtne2ps2bf16(&pairs, &second, &first), "vcvtne2ps2bf16 %2, %1, %0" : "=v"(pairs) : "v"(second),
              "v"(first));
  return pairs;
}

// Each lane adds the products of its two bf16s.
INLINE void accumulate_pairs(Vec& sum, Bits a, Bits b) {
  INSTRUCTION(vdpbf16ps(&sum, &a, &b), "vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

template <uint8_t kBytes>
void acquire_tiles() {
  INSTRUCTION(ldtilecfg(&kShapes<kBytes>), "ldtilecfg %0" : : "m"(kShapes<kBytes>) : "memory");
}

// Until then, the system saves 8 KiB more at each switch of threads, and the core may not sleep deeply.
inline void release_tiles() { INSTRUCTION(tilerelease(), "tilerelease" : :); }

template <int kTile>
INLINE void zero_tile() {
  INSTRUCTION(tilezero(kTile), "tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
INLINE void load_tile(const void* rows, ptrdiff_t stride) {
  INSTRUCTION(tileloadd(kTile, rows, stride), "tileloadd (%1,%2,1), %%tmm%c0" : : "i"(kTile), "r"(rows),
              "r"(stride) : "memory");
}

// The same for rows that will not be read again while they are in the L1 cache.
template <int kTile>
INLINE void stream_tile(const void* rows, ptrdiff_t stride) {
  INSTRUCTION(tileloadd(kTile, rows, stride), "tileloaddt1 (%1,%2,1), %%tmm%c0" : : "i"(kTile), "r"(rows),
              "r"(stride) : "memory");
}

template <int kTile>
INLINE void store_tile(void* rows, ptrdiff_t stride) {
  INSTRUCTION(tilestored(kTile, rows, stride), "tilestored %%tmm%c0, (%1,%2,1)" : : "i"(kTile), "r"(rows),
              "r"(stride) : "memory");
}

// Both are signed.
template <int kSums, int kTokens, int kWeights>
INLINE void multiply_byte_tiles() {
  INSTRUCTION(tdpbssd(kSums, kTokens, kWeights), "tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kTokens),
              "i"(kWeights));
}

template <int kSums, int kTokens, int kWeights>
INLINE void multiply_bf16_tiles() {
  INSTRUCTION(tdpbf16ps(kSums, kTokens, kWeights), "tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums),
              "i"(kTokens), "i"(kWeights));
}

#undef INSTRUCTION

// Calls body.operator()<i>() for each i below kCount. A tile's number is a part of its instruction.
template <int kCount, class Body>
INLINE void for_constants(const Body& body) {
  if constexpr (kCount > 1) for_constants<kCount - 1>(body);
  body.template operator()<kCount - 1>();
}

// Tokens' slices of kBytes, one after another, as a tile loads them. Only those that an expert was given are copied.
template <int kBytes>
struct Adjacent {
  INLINE Adjacent(const char* const* tokens, int count) : first(tokens[0]) {
    bool adjacent = true;
    for (int t = 1; t < count; ++t) adjacent &= tokens[t] == tokens[t - 1] + kBytes;
    if (adjacent) return;
    for (int t = 0; t < count; ++t) std::memcpy(copies + t * kBytes, tokens[t], kBytes);
    first = copies;
  }

  const char* first;
  alignas(kCacheLine) char copies[kMostUnitTokens * kBytes];
};

}  // namespace adjudge::ISA
