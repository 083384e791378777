// How `lane_gemm` multiplies one format.
//
// Each lane holds a row of weights, and so an output column. Weights are transposed a slice of depth at a time, and a
// token's activations are broadcast. Lanes never mix and sums run in order, so every tile gives a token the same bits.
#pragma once

#include "abi.h"
#include "kernels/bytes.h"

namespace adjudge::ISA {

// A task has two vectors of weight rows for a few tokens, which shares the work out finely, or as many as a tile holds.
constexpr int kFewVectors = 2, kMostVectors = kTileSums == 24 ? 4 : 2, kMostTileTokens = 8;
constexpr int kMostSliceDepth = 256;
// Room for a slice of one vector of rows, in any form. The padding spreads the vectors over the cache's sets.
constexpr int kStagedVecs = kMostSliceDepth + 64 / kMostVectors * 16 / kLanes;

// Writes `depth` columns of the rows, a whole number of blocks, in the form that `Multiply` reads.
using Stage = void (*)(Rows rows, int depth, Vec* staged);

// sums [tokens][vectors] += the tokens' slice times staged [vectors][kStagedVecs]. If `first`, they start from zero.
using Multiply = void (*)(const Vec* staged, const char* const* tokens, int depth, Vec* sums, bool first);

// A product with one token, which is bound by memory, and so skips the staging.
struct Gemv {
  Rows rows[kFewVectors];
  const char* ahead[kFewVectors];  // as many bytes as are read of each vector are fetched from here
  const char* token;
  ptrdiff_t slice_stride;  // of the token
  int depth, slice_depth;
};

// Tiles in the registers of a matrix unit. They take prepared tokens, and may read up to kMostUnitTokens of them and of
// their sums, whatever the count. A thread holds the unit for the length of a task.
constexpr int kMostUnitTokens = 16;
struct MatrixUnit {
  Stage stage;  // in place of the microkernels' own
  void (*acquire)();
  void (*multiply)(const Vec* staged, const char* const* tokens, int count, int depth, Vec* sums, bool first);
  void (*release)();
};

struct Tiles {
  int vectors, tokens;  // the most tokens
  Multiply by_tokens[kMostTileTokens];
  const MatrixUnit* unit = nullptr;  // in place of those
};

struct Microkernels {
  int block_values, block_bytes;
  int slice_depth;  // 0 for that of `even_slice_depth`
  Stage stage;
  Tiles few, many;
  void (*gemv)(const Gemv& gemv, Vec* sums);  // may be null
  // Null if tokens are read in place. Otherwise it rewrites one, as slices of `prepared_bytes`, and fetches the next.
  void (*prepare)(const float* token, const float* next_token, int depth, char* target, ptrdiff_t slice_stride);
  int prepared_bytes;
};

const Microkernels& float_microkernels(Format format);
const Microkernels& integer_microkernels(Format format);  // of a quantized format

// These two give the same bits as `integer_microkernels`.
Microkernels amx_integer_microkernels(Format format);
Microkernels i8mm_microkernels(Format format);

Microkernels bf16_microkernels(Format format, bool compensated);  // of a plain format

// A quantized format's `Stage`, which writes its groups of levels. integer_microkernels.cpp has it for every block.
template <class Block>
void stage_levels(Rows rows, int depth, Vec* staged);

// Of a kernel Tile<vectors, tokens>::multiply.
template <template <int, int> class Tile, int kVectors, int kTokens>
constexpr Tiles tiles_of() {
  return []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return Tiles{kVectors, kTokens, {Tile<kVectors, kIndex + 1>::multiply...}};
  }(std::make_integer_sequence<int, kTokens>{});
}

// Fetches kLanes rows as several streams. The processor then runs ahead in each, which gains a tenth over one stream.
// Four at a time were best, and fetching into the L1 cache gained nothing.
template <int kStreams>
struct Ahead {
  Ahead() = default;
  INLINE Ahead(const char* rows, ptrdiff_t row_bytes) : next(rows), stream_bytes(kLanes * row_bytes / kStreams) {}

  template <int kBytes>
  INLINE void fetch() {
    constexpr int kEach = divide_up(kBytes, kStreams);
    UNROLL for (int i = 0; i < kEach; i += kCacheLine) {
      UNROLL for (int stream = 0; stream < kStreams; ++stream) prefetch(next + stream * stream_bytes + i);
    }
    next += kEach;
  }

  // The streams are to be taken in order.
  INLINE void fetch_line(int stream) {
    prefetch(next + stream * stream_bytes);
    if (stream == kStreams - 1) next += kCacheLine;
  }

  const char* next;
  ptrdiff_t stream_bytes;
};

}  // namespace adjudge::ISA
