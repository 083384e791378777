// Activations as AMX takes its second operand: a tile is 16 tokens by 32 features, in bf16.
//
// Lane t of a tile's row r holds features 2r and 2r + 1 of token t. Lanes never mix, so a token's result has the same
// bits in any batch.
//
// In `compensated`, a value x is three parts that sum to it: x0 is its rounding, x1 about 31/32 of what that leaves,
// and x2 the rest. An F16 weight is w0 + w1, and is staged with a third part, w2 = w0 + 32 w1. Then
//
//   x0 w0 + x0 w1 + x1 w0 + x2 w2 = (x0 + x1 + x2) w0 + (x0 + 32 x2) w1,
//
// where 32 x2 is x - x0 to within 2^-12 x. So four products are within 2^-21 of x w, and typically within float32's
// last place. Parts that are plain roundings need five, and with four of those, probabilities move by 1e-4.
#pragma once

#include "kernels/x86/matrix.h"
#include "runtime/context.h"

namespace adjudge::ISA {

constexpr int kTileDepth = 2 * kLanes, kMostParts = 3;
constexpr float kLastPartGain = 32;

struct TileData {
  Bits rows[kTileRows];
};

// Rounds both to bf16 and pairs them. They are left with what the rounding missed.
INLINE Bits take_pairs(Vec& even, Vec& odd, float share = 1) {
  using Halves = uint16_t __attribute__((vector_size(sizeof(Bits))));
  const Halves rounded = Halves(to_bf16(even * share, odd * share));
  const Bits pairs = Bits(shuffle(rounded, rounded, [](int lane) { return lane / 2 + lane % 2 * kLanes; }));
  even -= Vec(pairs << 16);
  odd -= Vec(pairs & 0xffff0000);
  return pairs;
}

// Writes one row of `parts` consecutive tiles, which is 1 or kMostParts.
INLINE void write_pairs(Vec even, Vec odd, int parts, TileData* tiles, int row) {
  tiles[0].rows[row] = take_pairs(even, odd);
  if (parts == 1) return;
  tiles[1].rows[row] = take_pairs(even, odd, 1 - 1 / kLastPartGain);
  tiles[2].rows[row] = take_pairs(even, odd);
}

// Writes feature(k), a vector of tokens, for each k below `width`, as [steps][parts].
template <class Feature>
INLINE void write_features(const Feature& feature, int width, int parts, TileData* tiles) {
  int k = 0;
  for (; k + kTileDepth <= width; k += kTileDepth, tiles += parts) {
    _Pragma("GCC unroll 2") for (int row = 0; row < kTileRows; ++row) {
      write_pairs(feature(k + 2 * row), feature(k + 2 * row + 1), parts, tiles, row);
    }
  }
  const auto padded = [&](int index) { return index < width ? feature(index) : Vec{}; };
  for (int row = 0; k < width && row < kTileRows; ++row)
    write_pairs(padded(k + 2 * row), padded(k + 2 * row + 1), parts, tiles, row);
}

INLINE int parts_of(Layout layout) { return layout == Layout::split_tiles ? kMostParts : layout == Layout::bf16_tiles; }

// The features of one tile of tokens, in a matrix of vectors.
INLINE Vec* vectors_of(const Matrix& matrix, int tile) {
  return reinterpret_cast<Vec*>(matrix.data) + tile * matrix.stride;
}

// A matrix as [tiles of tokens][steps of depth][parts]. Features past the width are zero.
struct TokenTiles {
  TileData* data;
  ptrdiff_t stride;  // between tiles of tokens
  int parts;

  static int tiles_for(int width, int parts) { return divide_up(width, kTileDepth) * parts; }

  // A buffer's room is for whole vectors of rows, so each tile of tokens takes the place of its own rows.
  static TokenTiles of(const Matrix& matrix) {
    return {reinterpret_cast<TileData*>(matrix.data), matrix.stride / kLanes, parts_of(matrix.layout)};
  }

  INLINE TileData* at(int tile, int step) const { return data + tile * stride + step * parts; }
};

// Packs up to 16 rows as [steps][parts]. Missing rows become zero.
void pack_tokens(const float* const* rows, int count, int width, int parts, TileData* tiles);

}  // namespace adjudge::ISA
